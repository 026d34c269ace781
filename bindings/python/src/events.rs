//! The process's event queue.

use std::os::fd::{AsFd, AsRawFd};

use cuda_ipc_cache::Event;
use pyo3::prelude::*;

use crate::errors::{Result, exception};
use crate::records::key_record;
use crate::scripts::Script::Records;
use crate::{args, start, wait};

/// The process's one event queue. Events are kept from the moment that the first of these is made.
#[pyclass(frozen, module = "cuda_ipc_cache")]
pub struct Events(&'static cuda_ipc_cache::Events);

#[pymethods]
impl Events {
    #[new]
    fn new(py: Python) -> Result<Self> {
        start::ready(py)?;
        Ok(Self(cuda_ipc_cache::Events::global()?))
    }

    /// The oldest event, or `None` if none comes within `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn next<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> Result<Option<Bound<'py, PyAny>>> {
        let event = wait::interruptibly(py, args::timeout(timeout)?, |slice| self.0.next(slice))?;
        Ok(event.map(|event| record(py, &event)).transpose()?)
    }

    /// An fd that is readable while an event waits, for `select` or `loop.add_reader`.
    fn fileno(&self) -> i32 {
        self.0.as_fd().as_raw_fd()
    }
}

fn record<'py>(py: Python<'py>, event: &Event) -> PyResult<Bound<'py, PyAny>> {
    match event {
        Event::Revoked { key } => Records.call(py, "Revoked", (key_record(py, *key)?,)),
        Event::Suspended { key } => Records.call(py, "Suspended", (key_record(py, *key)?,)),
        Event::Resumed { key } => Records.call(py, "Resumed", (key_record(py, *key)?,)),
        Event::PagesChanged { key } => Records.call(py, "PagesChanged", (key_record(py, *key)?,)),
        Event::PeerGone { peer } => Records.call(py, "PeerGone", (peer.to_string(),)),
        Event::PeerHung { peer } => Records.call(py, "PeerHung", (peer.to_string(),)),
        Event::ImporterGone { peer } => Records.call(py, "ImporterGone", (peer.to_string(),)),
        Event::MapDone { key, device } => {
            Records.call(py, "MapDone", (key_record(py, *key)?, device))
        }
        Event::RevokeDone { key } => Records.call(py, "RevokeDone", (key_record(py, *key)?,)),
        Event::TransferDone { tag, error } => {
            let error = error.as_ref().map(|error| exception(py, error)).transpose()?;
            Records.call(py, "TransferDone", (tag, error))
        }
        Event::Overflow { lost } => Records.call(py, "Overflow", (lost,)),
        _ => Records.call(py, "Event", ()),
    }
}
