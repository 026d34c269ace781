//! What graph captures need: memory that outlasts the graph, and no drop that fails the capture.
//!
//! CUDA reveals a capture only to those who name its stream. This thread's captures are found through
//! its current streams, and other threads' through the calls that begin them, in `_captures.py`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cuda_ipc_cache::{ExpectedCapture, keep_for_graph};
use pyo3::intern;
use pyo3::prelude::*;

use crate::errors::Result;
use crate::interpreter::ForeignCall;
use crate::scripts::Script::Captures;
use crate::stream::{DeviceStream, Handle, Stream};
use crate::{args, current, start, wait};

/// Comes before the program gets a pointer to memory whose drop will wait for all work. From then on,
/// the core hears of each capture that PyTorch or CuPy begins.
#[inline]
pub fn watch(py: Python) -> PyResult<()> {
    static TORCH: AtomicBool = AtomicBool::new(false);
    static CUPY: AtomicBool = AtomicBool::new(false);
    let start =
        |name| Captures.call(py, name, (wrap_pyfunction!(begin_capture, py)?,))?.is_truthy();
    if !TORCH.load(Relaxed) && current::imported(intern!(py, "torch.cuda.graphs")).is_some() {
        current::find_torch();
        TORCH.store(start("watch_torch")?, Relaxed);
    }
    if !CUPY.load(Relaxed) && current::imported(intern!(py, "cupy.cuda.stream")).is_some() {
        CUPY.store(start("watch_cupy")?, Relaxed);
    }
    Ok(())
}

/// Calls `begin`, which begins a capture on `stream`, and keeps drops from failing that capture.
/// `lasts` says that the stream is never destroyed.
#[pyfunction]
fn begin_capture<'py>(
    begin: &Bound<'py, PyAny>,
    stream: usize,
    device: usize,
    lasts: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, stream, _foreign) = (begin.py(), Handle::new(stream), ForeignCall::begin());
    // A library that has stopped drops nothing, and is no reason for the program's capture to fail.
    let expected = wait::without_gil(py, || ExpectedCapture::new(device));
    let result = begin.call0()?;
    _ = wait::without_gil(py, move || {
        let _expected = expected?;
        match lasts {
            true => cuda_ipc_cache::protect_captures_on(stream.stream(), device),
            false => cuda_ipc_cache::protect_capture(&stream.stream(), device),
        }
    });
    Ok(result)
}

/// Has each graph that one of `streams` is capturing keep `memory`.
#[inline]
pub fn keep_for_graphs<T: Send + Sync + 'static>(
    streams: &[DeviceStream],
    memory: &Arc<T>,
) -> Result<()> {
    for DeviceStream { handle, device } in streams {
        keep_for_graph(&handle.stream(), *device, memory)?;
    }
    Ok(())
}

/// Drops `memory` now, or else with the graphs that this thread is capturing on `devices` or on
/// `promised`. It never waits for the GIL.
#[inline]
pub fn drop_after_graphs<T: Send + Sync + 'static>(
    memory: T,
    devices: impl IntoIterator<Item = usize>,
    promised: Option<DeviceStream>,
) {
    // A forked child must not call into CUDA.
    if !cuda_ipc_cache::is_initialized() {
        return;
    }
    let mut streams = current::Streams::from_iter(promised);
    for device in devices {
        streams.extend(current::side_streams_in_destructor(device));
    }
    if !streams.is_empty() {
        // A destructor has nobody to tell of an error.
        _ = keep_for_graphs(&streams, &Arc::new(memory));
    }
}

/// Keeps arrays that any thread drops from failing the graph capture that has begun on `stream`.
/// A capture that PyTorch or CuPy has begun needs no such call.
#[pyfunction]
#[pyo3(signature = (stream, device=None))]
pub fn protect_capture(
    py: Python,
    stream: &Bound<PyAny>,
    device: Option<&Bound<PyAny>>,
) -> Result<()> {
    start::ready(py)?;
    let (stream, device) = (Stream::required(Some(stream))?, args::device(device)?);
    Ok(wait::without_gil(py, || cuda_ipc_cache::protect_capture(&stream.stream(), device))?)
}
