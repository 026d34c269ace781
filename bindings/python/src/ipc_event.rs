//! Events that order streams across processes.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyType};

use crate::current::{Streams, side_streams};
use crate::errors::Result;
use crate::stream::Stream;
use crate::{args, start, wait};

/// A CUDA event that lets a stream of one process wait for a stream of another. It pickles, and is
/// then opened for the receiver's current device. Its creator must keep it while others use it.
#[pyclass(frozen, module = "cuda_ipc_cache")]
pub struct IpcEvent(Option<cuda_ipc_cache::IpcEvent>);

impl IpcEvent {
    pub fn event(&self) -> &cuda_ipc_cache::IpcEvent {
        self.0.as_ref().expect("only `drop` takes the event")
    }

    /// The current side streams, unless a stream has been named.
    fn unnamed_streams(&self, py: Python, named: Option<&Bound<PyAny>>) -> PyResult<Streams> {
        named.map_or_else(|| side_streams(py, self.event().device()), |_| Ok(Streams::new()))
    }
}

impl Drop for IpcEvent {
    fn drop(&mut self) {
        wait::drop_without_gil(self.0.take());
    }
}

#[pymethods]
impl IpcEvent {
    #[new]
    #[pyo3(signature = (device=None))]
    fn new(py: Python, device: Option<&Bound<PyAny>>) -> Result<Self> {
        start::ready(py)?;
        let device = args::device(device)?;
        Ok(Self(Some(wait::without_gil(py, || cuda_ipc_cache::IpcEvent::new(device))?)))
    }

    /// Opens the event whose `to_bytes` gave `data`.
    #[classmethod]
    #[pyo3(signature = (data, device=None))]
    fn from_bytes(
        class: &Bound<PyType>,
        data: &Bound<PyAny>,
        device: Option<&Bound<PyAny>>,
    ) -> Result<Self> {
        start::ready(class.py())?;
        let (data, device) = (args::bytes(data)?, args::device(device)?);
        Ok(Self(Some(wait::without_gil(class.py(), || {
            cuda_ipc_cache::IpcEvent::open(&data, device)
        })?)))
    }

    /// The `CUipcEventHandle`.
    fn to_bytes<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.event().to_bytes())
    }

    fn __reduce__<'py>(
        this: &Bound<'py, Self>,
    ) -> PyResult<(Bound<'py, PyAny>, (Bound<'py, PyBytes>,))> {
        Ok((this.get_type().getattr("from_bytes")?, (this.get().to_bytes(this.py()),)))
    }

    /// Makes the event stand for the work now queued on `stream`: by default, on the legacy default
    /// stream and the current ones.
    #[pyo3(signature = (stream=None))]
    fn record(&self, py: Python, stream: Option<&Bound<PyAny>>) -> Result<()> {
        let last = Stream::required(stream)?;
        for current in self.unnamed_streams(py, stream)? {
            current.hold_back(py, last)?;
        }
        Ok(wait::without_gil(py, || self.event().record(&last.stream()))?)
    }

    /// Makes work queued on `stream` from now on wait for the latest record. The default is `record`'s.
    #[pyo3(signature = (stream=None))]
    fn hold_back(&self, py: Python, stream: Option<&Bound<PyAny>>) -> Result<()> {
        let (named, current) = (Stream::required(stream)?, self.unnamed_streams(py, stream)?);
        let mut all = current.into_iter().map(|it| it.handle).chain([named]);
        Ok(wait::without_gil(py, || all.try_for_each(|it| self.event().hold_back(&it.stream())))?)
    }

    /// Whether the work of the latest record is done.
    fn is_done(&self, py: Python) -> Result<bool> {
        Ok(wait::without_gil(py, || self.event().is_done())?)
    }
}
