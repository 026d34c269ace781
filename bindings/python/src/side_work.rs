//! Lets one thread wait for the work that another had queued on its side streams.

use std::time::Duration;

use cuda_ipc_cache::Milestone;
use pyo3::prelude::*;

use crate::current::{Streams, side_streams};
use crate::errors::Result;
use crate::{start, wait};

/// The work that a thread had queued on its current side streams.
#[pyclass(frozen, module = "cuda_ipc_cache._native")]
pub struct SideWork(Vec<Milestone>);

#[pymethods]
impl SideWork {
    /// This thread's work on the first `devices` GPUs, or `None` if no side stream is current.
    #[staticmethod]
    fn now(py: Python, devices: usize) -> Result<Option<Self>> {
        let mut streams = Streams::new();
        for device in 0..devices {
            streams.extend(side_streams(py, device)?);
        }
        if streams.is_empty() {
            return Ok(None);
        }
        start::ready(py)?;
        let noted = streams.into_iter().map(|stream| stream.milestone());
        // Captured work does not run until the graph is launched.
        let noted = noted.filter(|it| !matches!(it, Err(cuda_ipc_cache::Error::Capturing)));
        Ok(Some(Self(wait::without_gil(py, || noted.collect::<Result<_, _>>())?)))
    }

    fn wait(&self, py: Python) -> Result<()> {
        self.0.iter().try_for_each(|it| wait::until_done(py, Duration::MAX, |slice| it.wait(slice)))
    }
}
