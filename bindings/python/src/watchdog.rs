//! The hang handler, and the program's own loops under the watchdog.

use std::io::Write;
use std::sync::mpsc;
use std::time::Duration;

use cuda_ipc_cache::watchdog::{self, Hang};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::{Result, closed};
use crate::host::Script::{Callbacks, Records};
use crate::{courier, process};

/// Within the time that the core gives a handler before it ends the process.
const GIL_PATIENCE: Duration = Duration::from_millis(250);

/// The core may end the process once its handler returns, so this one waits for the log record
/// before it and for the program's handler.
pub fn install() {
    watchdog::set_handler(|hang| {
        let (progress, reports) = mpsc::channel();
        let copy = hang.clone();
        courier::send(move |py| {
            let _ = progress.send(());
            let handled = record(py, &copy).and_then(|hang| Callbacks.call(py, "on_hang", (hang,)));
            courier::report(py, handled);
        });
        match reports.recv_timeout(GIL_PATIENCE) {
            Ok(()) => _ = reports.recv(),
            // The stuck thread may hold the GIL, and then `logging` will never say a word.
            Err(_) if !crate::host::is_exiting() => {
                _ = writeln!(std::io::stderr(), "cuda_ipc_cache: {hang}");
            }
            Err(_) => {}
        }
    });
}

fn record<'py>(py: Python<'py>, hang: &Hang) -> PyResult<Bound<'py, PyAny>> {
    let (peer, stuck) = match hang {
        Hang::Peer { peer, .. } => (Some(peer.to_string()), &[][..]),
        Hang::Local(stuck) => (None, &stuck[..]),
        _ => (None, &[][..]),
    };
    let stuck = process::records(stuck, |stuck| {
        let (peer, age) = (stuck.peer.map(|peer| peer.to_string()), stuck.age.as_secs_f64());
        Records.call(py, "Stuck", (&stuck.what, stuck.thread, &stuck.thread_name, peer, age))
    })?;
    Records.call(py, "Hang", (hang.to_string(), peer, stuck))
}

/// Sets the function that is called, on a daemon thread, with each `Hang` here or in a connected
/// peer. `None` removes it.
#[pyfunction]
pub fn set_hang_handler(py: Python, handler: &Bound<PyAny>) -> PyResult<()> {
    Callbacks.call(py, "set_hang_handler", (handler,)).map(drop)
}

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
        process::ready(py)?;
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
