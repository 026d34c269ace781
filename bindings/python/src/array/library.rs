//! The array libraries that we know, and making their arrays.

use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use super::class::ArrayClass;
use super::dlpack::{self, View};
use super::torch::Torch;
use crate::current;
use crate::interpreter::ForeignCall;
use crate::scripts::Script::Foreign;
use crate::stream::Handle;

/// A library whose arrays we can make.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Library {
    Torch,
    Cupy,
}

impl Library {
    /// The library of an array. It imports none.
    #[inline]
    pub fn of(array: &Bound<PyAny>) -> PyResult<Option<Self>> {
        if Torch::is_known_tensor(array) {
            return Ok(Some(Self::Torch));
        }
        Ok(ArrayClass::of(array)?.library)
    }

    /// The stream on which the library now queues this thread's work for `device`.
    pub fn current_stream(self, py: Python, device: usize) -> PyResult<Handle> {
        match self {
            Self::Torch => current::torch_stream(py, device),
            Self::Cupy => current::cupy_stream(py, device),
        }
    }

    /// An array of the library's over `view`, with no copy and no wait. Any thread may drop `keep`,
    /// with or without the GIL, once the array and its views have gone.
    pub fn wrap<'py>(
        self,
        py: Python<'py>,
        view: View,
        keep: impl Send + 'static,
    ) -> PyResult<Bound<'py, PyAny>> {
        let _foreign = ForeignCall::begin();
        match self {
            Self::Torch => Torch::import(py)?.wrap(py, view, keep),
            Self::Cupy => {
                let capsule = dlpack::capsule(py, view, true, keep)?.unbind();
                Foreign.call(py, "cupy_array", (OneCapsule { capsule, device: view.device },))
            }
        }
    }
}

/// Offers one capsule, since CuPy takes no bare ones.
#[pyclass(frozen, module = "cuda_ipc_cache")]
struct OneCapsule {
    capsule: Py<PyCapsule>,
    device: usize,
}

#[pymethods]
impl OneCapsule {
    #[pyo3(signature = (**_options))]
    fn __dlpack__(&self, _options: Option<&Bound<PyDict>>) -> &Py<PyCapsule> {
        &self.capsule
    }

    fn __dlpack_device__(&self) -> (i32, usize) {
        (dlpack::CUDA, self.device)
    }
}
