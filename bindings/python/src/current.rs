//! The streams that PyTorch and CuPy have made current on this thread. It imports neither library.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;
use pyo3::{ffi, intern};
use smallvec::SmallVec;

use crate::gil_queue;
use crate::interpreter::ForeignCall;
use crate::scripts::Script::Foreign;
use crate::stream::{DeviceStream, Handle};

pub type Streams = SmallVec<[DeviceStream; 2]>;

/// `aoti_torch_get_current_cuda_stream`, of PyTorch's stable C interface. It needs no GIL, which
/// PyTorch gives up before it frees a tensor.
type TorchStream = unsafe extern "C" fn(device: i32, stream: *mut *mut c_void) -> i32;

/// Set once PyTorch has been imported; to `None` if it has no such function.
static TORCH_STREAM: OnceLock<Option<TorchStream>> = OnceLock::new();

unsafe extern "C" {
    safe fn PyGILState_Check() -> c_int;
}

/// The module of this name, if the program has begun to import it.
#[inline]
pub fn imported<'py>(name: &Bound<'py, PyString>) -> Option<Bound<'py, PyAny>> {
    // SAFETY: the GIL is held. Both results are borrowed, and neither call raises.
    unsafe {
        let module = ffi::PyDict_GetItem(ffi::PyImport_GetModuleDict(), name.as_ptr());
        Bound::from_borrowed_ptr_or_opt(name.py(), module)
    }
}

/// Lets [`side_streams_in_destructor`] ask PyTorch, which has been imported.
pub fn find_torch() -> Option<TorchStream> {
    // SAFETY: nothing is loaded, and the function has this signature in every release.
    *TORCH_STREAM.get_or_init(|| unsafe {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        let library = libc::dlopen(c"libtorch_cuda.so".as_ptr(), flags).as_mut()?;
        let function = libc::dlsym(library, c"aoti_torch_get_current_cuda_stream".as_ptr());
        std::mem::transmute::<*mut c_void, Option<TorchStream>>(function)
    })
}

#[inline]
fn ask_torch(function: TorchStream, device: usize) -> Option<Handle> {
    let mut raw = std::ptr::null_mut();
    // SAFETY: it writes only `raw`.
    (unsafe { function(device as i32, &mut raw) } == 0).then(|| Handle::new(raw as usize))
}

/// Until PyTorch has started CUDA it has no side stream, and to ask for one would start CUDA.
#[inline]
fn torch_has_started(py: Python) -> PyResult<bool> {
    static HAS_STARTED: AtomicBool = AtomicBool::new(false);
    if !HAS_STARTED.load(Relaxed) && imported(intern!(py, "torch.cuda")).is_some() {
        HAS_STARTED.store(Foreign.call(py, "torch_has_started", ())?.is_truthy()?, Relaxed);
    }
    Ok(HAS_STARTED.load(Relaxed))
}

#[inline]
pub fn torch_stream(py: Python, device: usize) -> PyResult<Handle> {
    if !torch_has_started(py)? {
        return Ok(Handle::LEGACY);
    }
    match find_torch().and_then(|function| ask_torch(function, device)) {
        Some(stream) => Ok(stream),
        None => Foreign.call(py, "torch_stream", (device,))?.extract().map(Handle::new),
    }
}

#[inline]
pub fn cupy_stream(py: Python, device: usize) -> PyResult<Handle> {
    static ASK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let find = || {
        let module = imported(intern!(py, "cupy.cuda.stream"))?;
        let function = module.getattr(intern!(py, "get_current_stream")).ok()?;
        Some(ASK.get_or_init(py, || function.unbind()))
    };
    let Some(ask) = ASK.get(py).or_else(find) else { return Ok(Handle::LEGACY) };
    let _foreign = ForeignCall::begin();
    match ask.bind(py).call1((device,)) {
        Ok(stream) => stream.getattr(intern!(py, "ptr"))?.extract().map(Handle::new),
        // A CuPy that finds no GPU has queued no work.
        Err(error) if error.is_instance_of::<pyo3::exceptions::PyException>(py) => {
            Ok(Handle::LEGACY)
        }
        Err(interrupt) => Err(interrupt),
    }
}

/// The current streams for `device`, but for the legacy default stream.
#[inline]
pub fn side_streams(py: Python, device: usize) -> PyResult<Streams> {
    Ok(side_streams_among([torch_stream(py, device)?, cupy_stream(py, device)?], device))
}

/// Like [`side_streams`], on any thread. It never waits for the GIL, and asks CuPy only if it has that.
pub fn side_streams_in_destructor(device: usize) -> Streams {
    let torch = TORCH_STREAM.get().and_then(|function| ask_torch((*function)?, device));
    let has_cupy = |py: Python| imported(intern!(py, "cupy.cuda.stream")).is_some();
    let cupy = (PyGILState_Check() != 0 && Python::attach(has_cupy))
        .then(|| gil_queue::run_in_destructor(|py| cupy_stream(py, device)));
    side_streams_among([torch, cupy.flatten()].map(|it| it.unwrap_or(Handle::LEGACY)), device)
}

#[inline]
fn side_streams_among([first, second]: [Handle; 2], device: usize) -> Streams {
    let mut streams = Streams::new();
    if first != Handle::LEGACY {
        streams.push(DeviceStream { handle: first, device });
    }
    if second != Handle::LEGACY && second != first {
        streams.push(DeviceStream { handle: second, device });
    }
    streams
}
