//! The class that mappings and buffers derive from.

use std::sync::Arc;

use cuda_ipc_cache::Layout;
use parking_lot::Mutex;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule, PyDict, PyTuple};

use super::hold::{Hold, Source};
use super::read_only::is_read_only;
use crate::args::{self, Size};
use crate::array::{Array, KeepAlive, Library, Producer, dlpack, interface};
use crate::errors::{Result, closed};
use crate::key::Key;
use crate::stream::{Handle, Stream};
use crate::{captures, wait};

/// An array in GPU memory, which PyTorch, CuPy and others wrap with no copy: the base of `Mapping`
/// and `SharedBuffer`.
#[pyclass(frozen, subclass, module = "cuda_ipc_cache")]
pub struct Memory {
    state: Mutex<State>,
    /// The key, which also describes the array.
    #[pyo3(get)]
    pub(super) key: Py<Key>,
    /// The ordinal of the GPU that it is for.
    #[pyo3(get)]
    pub(super) device: usize,
    pub(super) start: u64,
}

struct State {
    hold: Option<Arc<Hold>>,
    is_closed: bool,
    /// A consumer of the array interface holds only this object, so the memory must last as long.
    has_interface_consumer: bool,
}

impl Memory {
    #[inline]
    pub(super) fn new(hold: Hold, key: Py<Key>, device: usize) -> Self {
        let start = match &hold.source {
            Source::Nothing => 0,
            Source::Lease(lease) => lease.ptr(),
            Source::Buffer(buffer) => buffer.ptr(),
            Source::Share(_, start) => *start,
        };
        let state =
            State { hold: Some(Arc::new(hold)), is_closed: false, has_interface_consumer: false };
        Self { state: Mutex::new(state), key, device, start }
    }

    pub(super) fn layout(&self) -> &Layout {
        self.key.get().layout()
    }

    #[inline]
    pub(super) fn with<T>(&self, action: impl FnOnce(&Arc<Hold>) -> T) -> Result<T> {
        let state = self.state.lock();
        let hold = state.hold.as_ref().filter(|_| !state.is_closed);
        Ok(hold.map(action).ok_or_else(|| closed("mapping or buffer"))?)
    }

    pub fn hold(&self) -> Result<Arc<Hold>> {
        self.with(Arc::clone)
    }

    /// For the library's own copies. It knows when those end, so the pointer does not count as exposed.
    fn as_array(&self) -> Result<Array> {
        let (layout, device) = (self.layout().clone(), Some(self.device));
        Ok(Array {
            ptr: self.start,
            layout,
            device,
            keep: Some(KeepAlive::other(self.hold()?)),
            producer: Producer::Unknown,
        })
    }

    /// Closes this object. The memory stays until the last tensor that was made from it has gone.
    #[inline]
    pub(super) fn end(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        let hold = if state.has_interface_consumer { None } else { state.hold.take() };
        drop(state);
        drop_hold(hold);
    }
}

/// Like [`Array::take`], for any array: a mapping, a buffer or another library's.
pub fn take_array(object: &Bound<PyAny>, stream: Option<Handle>) -> Result<Array> {
    match object.cast::<Memory>() {
        Ok(memory) => memory.get().as_array(),
        Err(_) => Array::take(object, stream).map(|mut array| {
            if array.layout.span() > 0 && is_read_only(array.ptr) {
                array.layout = array.layout.with_readonly(true);
            }
            array
        }),
    }
}

#[inline]
pub(super) fn drop_hold(hold: Option<Arc<Hold>>) {
    match hold {
        Some(hold) if hold.buffer().is_some() => wait::drop_without_gil(hold),
        lease => drop(lease),
    }
}

impl Drop for Memory {
    #[inline]
    fn drop(&mut self) {
        drop_hold(self.state.get_mut().hold.take());
    }
}

#[pymethods]
impl Memory {
    /// The device pointer to the start of the range.
    #[getter]
    fn ptr(&self, py: Python) -> Result<u64> {
        captures::watch(py)?;
        self.with(|hold| hold.expose(None)).map(|()| self.start)
    }

    /// The length of the range in bytes.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.layout().span()
    }

    /// The name of the element type.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.key.get().dtype()
    }

    /// The size of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        self.key.get().shape(py)
    }

    /// The step of each dimension, in bytes.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        self.key.get().strides(py)
    }

    /// Whether this object has been closed or released. Tensors made from it may still be in use.
    #[getter]
    fn closed(&self) -> bool {
        self.state.lock().is_closed
    }

    /// Copies bytes to the host: by default, all from `offset` on. It first waits for `stream`, by default
    /// for the legacy default stream and the current ones.
    ///
    /// An array that is not contiguous is read whole, and gives its elements in C order.
    #[pyo3(
        signature = (offset=Size(0), size=None, *, stream=None),
        text_signature = "($self, offset=0, size=None, *, stream=None)"
    )]
    fn read<'py>(
        &self,
        py: Python<'py>,
        offset: Size,
        size: Option<Size>,
        stream: Option<&Bound<PyAny>>,
    ) -> Result<Bound<'py, PyBytes>> {
        self.wait_for_work(py, stream)?;
        self.copy_to_host(py, offset.0, size.map(|size| size.0))
    }

    /// Copies a bytes-like object from the host to `offset`. It first waits as `read` does.
    ///
    /// An array that is not contiguous is written whole, from its elements in C order.
    #[pyo3(
        signature = (data, offset=Size(0), *, stream=None),
        text_signature = "($self, data, offset=0, *, stream=None)"
    )]
    fn write(
        &self,
        py: Python,
        data: &Bound<PyAny>,
        offset: Size,
        stream: Option<&Bound<PyAny>>,
    ) -> Result<()> {
        self.wait_for_work(py, stream)?;
        self.copy_from_host(py, &args::bytes(data)?, offset.0)
    }

    /// A PyTorch tensor over the memory: what `torch.from_dlpack` gives, but faster.
    fn to_torch<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        self.wrap(py, Library::Torch)
    }

    /// A CuPy array over the memory, as `cupy.from_dlpack` gives.
    fn to_cupy<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        self.wrap(py, Library::Cupy)
    }

    /// What `cupy.asarray` tries when there is no `__cuda_array_interface__`.
    fn __cupy_get_ndarray__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        self.wrap_on_current_device(py)
    }

    /// The library has no work of its own on the memory, so `stream` has nothing to wait for.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, usize)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyCapsule>> {
        if copy == Some(true) || dl_device.is_some_and(|asked| asked != self.__dlpack_device__()) {
            let reason = "this memory is shared in place, on its own device; wrap it, then copy it";
            return Err(PyBufferError::new_err(reason).into());
        }
        let stream = stream.map_or(Ok(Some(Handle::LEGACY)), Stream::handle_of)?;
        self.capsule(py, stream, max_version.is_some_and(|(major, _)| major >= 1))
    }

    fn __dlpack_device__(&self) -> (i32, usize) {
        (dlpack::CUDA, self.device)
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        self.with(|_| ())?;
        let interface = interface::describe(py, self.view())?;
        // Again, since another thread may have closed it meanwhile.
        self.hold_for_array(py, None)?;
        self.state.lock().has_interface_consumer = true;
        Ok(interface)
    }

    fn __repr__(this: &Bound<Self>) -> PyResult<String> {
        let (name, memory) = (this.get_type().name()?, this.get());
        let closed = if memory.closed() { ", closed" } else { "" };
        Ok(format!("<{name} {} on device {}{closed}>", memory.layout(), memory.device))
    }
}
