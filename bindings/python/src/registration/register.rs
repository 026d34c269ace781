//! Offers memory to peers: `register`, and the raw `key_for`.

use std::sync::Arc;

use cuda_ipc_cache::{Error, RegisterOptions, register_with};
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use super::Registration;
use crate::args::{Arg, Size};
use crate::array::{Array, Producer};
use crate::errors::Result;
use crate::gil_queue::Owner;
use crate::key::Key;
use crate::memory::take_array;
use crate::stream::{DeviceStream, Handle, Stream};
use crate::{start, wait};

/// Takes an array or a pointer, and waits until importers would find its bytes ready.
fn take_ready(source: &Bound<PyAny>, size: Option<Size>, stream: Arg) -> Result<Array> {
    start::ready(source.py())?;
    // A pointer comes with no protocol, and so with no stream unless one is named.
    let default = size.is_none().then_some(Handle::LEGACY);
    let stream = stream.map_or(Ok(default), Stream::handle_of)?;
    let mut array = match size {
        Some(size) => Array::at(source.extract()?, size)?,
        None => take_array(source, stream)?,
    };
    let (py, Some(handle)) = (source.py(), stream.filter(|_| array.layout.span() > 0)) else {
        return Ok(array);
    };
    let others = array.streams(py)?;
    if size.is_some() {
        array.device = wait::without_gil(py, || cuda_ipc_cache::device_of(array.ptr))?;
    }
    // For memory that is on no device, the core gives the error.
    let named = array.device.map(|device| DeviceStream { handle, device });
    let others = others.into_iter().filter(|it| Some(*it) != named);
    others.chain(named).try_for_each(|stream| stream.wait(py))?;
    Ok(array)
}

/// Lets peers map an array, or `size` bytes at a device pointer, which `owner` may keep allocated.
///
/// It first waits for the work queued on the array, so that whoever gets the key finds the bytes
/// ready; `stream=NO_STREAM` skips that.
///
/// With `readonly`, or a read-only array, peers may only read. Calls that use a key to VMM memory first
/// ask this process whether its pages have been swapped; `checked=False` promises to call `suspend` or
/// `refresh` instead. An `elastic` range may have holes after its first chunk.
#[pyfunction]
#[pyo3(signature = (
    source, /, size=None, *, stream=None, owner=None, readonly=false, checked=true, elastic=false
))]
#[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
pub fn register(
    py: Python,
    source: &Bound<PyAny>,
    size: Option<Size>,
    stream: Arg,
    owner: Arg,
    readonly: bool,
    checked: bool,
    elastic: bool,
) -> Result<Registration> {
    let Array { ptr, layout, keep, producer, .. } = take_ready(source, size, stream)?;
    let keeps_memory = keep.is_some() || owner.is_some();
    let allocator_caches = matches!(producer, Producer::Known(_));
    let keep = (keep, owner.map(Owner::new));
    let inner = wait::without_gil(py, || -> cuda_ipc_cache::Result<_> {
        let keep = keep;
        if layout.span() == 0 {
            return Ok(None);
        }
        let mut options = RegisterOptions::new();
        options = if checked { options.checked() } else { options };
        options = if elastic { options.elastic() } else { options };
        // SAFETY: the registration keeps the array. For a bare pointer, the caller has promised.
        let register = |options| unsafe { register_with(ptr, layout.span() as usize, options) };
        let mut registration = match (readonly, layout.is_readonly()) {
            (false, false) => register(options),
            (true, _) => register(options.read_only()),
            // The core refuses this for another process's memory. The key's layout still says read-only.
            (false, true) => register(options.read_only()).or_else(|error| match error {
                Error::InvalidArgument(_) => register(options),
                other => Err(other),
            }),
        }?;
        // With an owner, even an empty one, the core's drop does not wait. `Registration` does that wait
        // itself, so that Ctrl-C can end it.
        registration.keep_alive(keep);
        if allocator_caches {
            registration.assume_caching_allocator();
        }
        Ok(Some(Arc::new(registration)))
    })?;
    let layout = if readonly { layout.with_readonly(true) } else { layout };
    let key = Py::new(py, Key::of(inner.as_ref().map(|it| it.key()), layout)?)?;
    Ok(Registration { inner: Mutex::new(inner), key, keeps_memory, was_revoked: false.into() })
}

/// A key for `size` bytes at a device pointer, with no registration to keep. It waits for `stream`.
///
/// All ranges in one allocation share one mapping, and the key admits its holder to all of it. Nothing
/// keeps the memory: the program must not free or reuse it until the peers are done with it.
#[pyfunction]
#[pyo3(signature = (source, /, size=None, *, stream=None), text_signature = "(source, /, size, *, stream=None)")]
pub fn key_for(py: Python, source: &Bound<PyAny>, size: Option<Size>, stream: Arg) -> Result<Key> {
    if size.is_none() {
        let reason = "key_for takes a pointer and a size, since it would let an array be reused \
                      under its readers; use share(array) or register(array), which keep it alive";
        return Err(PyTypeError::new_err(reason).into());
    }
    let Array { ptr, layout, .. } = take_ready(source, size, stream)?;
    let len = layout.span() as usize;
    let remote = wait::without_gil(py, move || {
        // SAFETY: the caller has promised to keep the memory for its peers.
        (len > 0).then(|| unsafe { cuda_ipc_cache::key_for(ptr, len) }).transpose()
    })?;
    Key::of(remote.as_ref(), layout)
}

/// Revokes the keys of `key_for` whose memory has been freed, and returns how many allocations had
/// some. The library does this by itself for the memory that peers map.
#[pyfunction]
pub fn collect(py: Python) -> Result<usize> {
    start::ready(py)?;
    Ok(wait::without_gil(py, cuda_ipc_cache::collect)?)
}
