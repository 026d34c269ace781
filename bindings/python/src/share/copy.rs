//! A serialised copy of a share, as a pickler has it.

use cuda_ipc_cache::SerialisedCopy;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyType};
use pyo3::{ffi, intern};

use crate::gil_queue;

/// A code object's address, and the offset of an instruction in it.
type Instruction = (usize, i64);

/// Pickles as the bytes of one serialised copy, and can cancel that copy.
///
/// A pickler keeps it until the pickler is destroyed. If that happens because the very call that made
/// it has raised, no message came of it, and it cancels the copy.
#[pyclass(frozen, module = "cuda_ipc_cache._native")]
pub struct PickledCopy {
    #[pyo3(get)]
    pub data: Py<PyBytes>,
    copy: SerialisedCopy,
    /// The call of the pickler.
    made_by: Option<Instruction>,
}

impl PickledCopy {
    pub fn new(data: Bound<PyBytes>, copy: SerialisedCopy) -> PyResult<Self> {
        Ok(Self { made_by: current_instruction(data.py())?, data: data.unbind(), copy })
    }
}

/// What the innermost Python function is running.
fn current_instruction(py: Python) -> PyResult<Option<Instruction>> {
    // SAFETY: the GIL is held, and the result is null or a borrowed frame.
    let frame = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    let Some(frame) = frame else { return Ok(None) };
    // SAFETY: it is a frame, and the result is a new reference to its code.
    let code =
        unsafe { Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(frame.as_ptr().cast()).cast()) };
    Ok(Some((code.as_ptr() as usize, frame.getattr(intern!(py, "f_lasti"))?.extract()?)))
}

impl Drop for PickledCopy {
    fn drop(&mut self) {
        if self.made_by.is_some()
            && Python::attach(PyErr::occurred)
            && gil_queue::run_in_destructor(current_instruction) == Some(self.made_by)
        {
            self.copy.cancel();
        }
    }
}

#[pymethods]
impl PickledCopy {
    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (&Py<PyBytes>,)) {
        (py.get_type::<PyBytes>(), (&self.data,))
    }

    /// Gives up on the copy. That does nothing once it has been opened.
    fn cancel(&self) {
        self.copy.cancel();
    }

    /// Whether this process is the sender, and has not heard that the copy was opened or dropped.
    fn is_unopened(&self) -> bool {
        self.copy.is_unopened()
    }
}
