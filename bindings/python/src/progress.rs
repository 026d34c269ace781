//! The program's own loops under the watchdog.

use cuda_ipc_cache::watchdog;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::{Result, closed};
use crate::start;

/// A loop of the program's under the watchdog. It counts as stuck when the time since its last
/// checkpoint passes the `hang_soft` and `hang_hard` settings.
#[pyclass(frozen, module = "cuda_ipc_cache")]
pub struct Progress(Mutex<Option<watchdog::Progress>>);

impl Progress {
    fn with(&self, action: fn(&watchdog::Progress)) -> Result<()> {
        let done = self.0.lock().as_ref().map(action);
        Ok(done.ok_or_else(|| closed("progress loop"))?)
    }
}

#[pymethods]
impl Progress {
    #[new]
    fn new(py: Python, name: &str) -> Result<Self> {
        start::ready(py)?;
        Ok(Self(Mutex::new(Some(watchdog::Progress::new(name)?))))
    }

    /// Says that the loop is alive. Ends a pause.
    fn checkpoint(&self) -> Result<()> {
        self.with(watchdog::Progress::checkpoint)
    }

    /// Stops watching until the next checkpoint.
    fn pause(&self) -> Result<()> {
        self.with(watchdog::Progress::pause)
    }

    /// Stops watching for good.
    fn close(&self) {
        self.0.lock().take();
    }

    fn __enter__(this: Bound<Self>) -> Bound<Self> {
        this
    }

    #[pyo3(signature = (_class, _value, _traceback, /))]
    fn __exit__(&self, _class: &Bound<PyAny>, _value: &Bound<PyAny>, _traceback: &Bound<PyAny>) {
        self.close();
    }
}
