//! The exporter's side.

pub mod sleep;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cuda_ipc_cache::{Error, RegisterOptions, Revocation, register_with};
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::args::Size;
use crate::array::{Array, Producer};
use crate::errors::Result;
use crate::gil_queue::Owner;
use crate::key::Key;
use crate::memory::{Revocable, SharedBuffer, revoke, take_array};
use crate::scripts::Script;
use crate::stream::{DeviceStream, Handle, Stream};
use crate::{gil_queue, interpreter, start, wait};

/// An array of this process's that peers may map. It keeps the array alive until it has been
/// revoked, closed or dropped, and no importer has it mapped.
#[pyclass(frozen, module = "cuda_ipc_cache")]
pub struct Registration {
    /// `None` once it has ended, and for an empty array.
    inner: Mutex<Option<Arc<cuda_ipc_cache::Registration>>>,
    /// The key that admits peers on this node.
    #[pyo3(get)]
    key: Py<Key>,
    keeps_memory: bool,
    /// The program has called `revoke`, and so has heard how that went.
    was_revoked: AtomicBool,
}

/// Closes a registration when it is dropped, so that importers may keep its allocation mapped.
struct Closing(Option<Arc<cuda_ipc_cache::Registration>>);

impl Drop for Closing {
    fn drop(&mut self) {
        // It has an owner, so closing cannot fail.
        let _ = self.0.take().and_then(Arc::into_inner).map(|registration| registration.close());
    }
}

/// Takes an array or a pointer, and waits until importers would find its bytes ready.
fn take_ready(
    source: &Bound<PyAny>,
    size: Option<Size>,
    stream: Option<&Bound<PyAny>>,
) -> Result<Array> {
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
    stream: Option<&Bound<PyAny>>,
    owner: Option<&Bound<PyAny>>,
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
            // For another process's memory, only the layout can say so.
            (false, true) => register(options.read_only()).or_else(|error| match error {
                Error::InvalidArgument(_) => register(options),
                other => Err(other),
            }),
        }?;
        // Even with nothing to keep, since the binding does the long wait itself, where Ctrl-C ends it.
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
pub fn key_for(
    py: Python,
    source: &Bound<PyAny>,
    size: Option<Size>,
    stream: Option<&Bound<PyAny>>,
) -> Result<Key> {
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

/// Revokes many registrations and buffers in one round, under one timeout.
#[pyfunction]
#[pyo3(signature = (registrations, timeout=None))]
pub fn revoke_all(py: Python, registrations: &Bound<PyAny>, timeout: Option<f64>) -> Result<()> {
    let items: Vec<Bound<PyAny>> =
        Script::Foreign.call(py, "items", (registrations,))?.extract()?;
    let (mut all, mut positions, mut ended) = (Vec::new(), Vec::new(), Vec::new());
    for (position, item) in items.iter().enumerate() {
        if let Ok(buffer) = item.cast::<SharedBuffer>() {
            all.push(Revocable::Buffer(buffer.as_super().get().hold()?));
        } else if let Ok(registration) = item.cast::<Registration>() {
            all.extend(registration.get().begin_revoke());
            ended.push(registration.get());
        } else {
            let reason = "revoke_all takes registrations and buffers; a key cannot be revoked";
            return Err(PyTypeError::new_err(reason).into());
        }
        // The core sees none that is empty or has ended.
        positions.resize(all.len(), position);
    }
    revoke(py, all, timeout).map_err(|failure| failure.in_list(items.len(), &positions))?;
    wait::drop_without_gil(Vec::from_iter(ended.iter().map(|ended| ended.inner.lock().take())));
    Ok(())
}

impl Registration {
    fn revocable(&self) -> Option<Revocable> {
        self.inner.lock().clone().map(Revocable::Registration)
    }

    /// The core's registration, unless the array is empty.
    pub fn live(&self) -> Result<Option<Arc<cuda_ipc_cache::Registration>>> {
        match self.inner.lock().clone() {
            None if self.key.get().layout().span() > 0 => Err(Error::Revoked.into()),
            inner => Ok(inner),
        }
    }

    fn begin_revoke(&self) -> Option<Revocable> {
        self.was_revoked.store(true, Relaxed);
        self.revocable()
    }

    fn end(&self) {
        let inner = self.inner.lock().take();
        if let Some(inner) = inner {
            wait::drop_without_gil(Closing(Some(inner)));
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // As in `close`: the program may free a bare pointer's memory as soon as this returns.
        let must_wait = !self.keeps_memory && !*self.was_revoked.get_mut();
        let is_running = !interpreter::is_exiting() && cuda_ipc_cache::is_initialized();
        if let Some(inner) = self.inner.get_mut().clone().filter(|_| must_wait && is_running) {
            gil_queue::run_in_destructor(|py| {
                let timeout = start::peer_timeout(py, None)?;
                Ok(wait::revocation(py, || Revocation::start_drop(&inner, timeout))?)
            });
        }
        self.end();
    }
}

#[pymethods]
impl Registration {
    /// An unwatched key, which holds its handles and so reaches other nodes over NVLink fabric.
    /// Nobody can take it back: from now on `revoke` ends with `UnverifiedError`.
    fn portable_key(&self, py: Python) -> Result<Key> {
        let layout = self.key.get().layout();
        match self.revocable() {
            Some(registration) => registration.portable_key(py, layout),
            None if layout.span() == 0 => Key::of(None, layout.clone()),
            None => Err(Error::Revoked.into()),
        }
    }

    /// Bars new mappings, and waits up to `timeout` seconds, by default the `peer_timeout` setting,
    /// for every importer to let go. After `TimeoutError` it may be called again.
    #[pyo3(signature = (timeout=None))]
    fn revoke(&self, py: Python, timeout: Option<f64>) -> Result<()> {
        revoke(py, self.begin_revoke().into_iter().collect(), timeout)?;
        self.end();
        Ok(())
    }

    /// Has every importer let go of the pages, and keeps the key. It waits like `revoke`, and afterwards
    /// an unmap frees them. Until `resume`, the key raises `SuspendedError`.
    #[pyo3(signature = (timeout=None))]
    fn suspend(&self, py: Python, timeout: Option<f64>) -> Result<()> {
        sleep::suspend(py, &[self], timeout)
    }

    /// Serves the pages that are behind the range now, at the address that each importer had before.
    /// Their bytes must be ready: it waits for no stream.
    #[pyo3(signature = (timeout=None))]
    fn resume(&self, py: Python, timeout: Option<f64>) -> Result<()> {
        sleep::resume(py, &[self], timeout)
    }

    /// Says that the chunks under `size` bytes at `offset`, by default all, have just been swapped, mapped
    /// or unmapped. When it returns, every importer has the new pages, under its leases too.
    ///
    /// No peer may be using the changed chunks meanwhile. The others stay in use.
    #[pyo3(
        signature = (offset=Size(0), size=None, timeout=None),
        text_signature = "($self, offset=0, size=None, timeout=None)"
    )]
    fn refresh(
        &self,
        py: Python,
        offset: Size,
        size: Option<Size>,
        timeout: Option<f64>,
    ) -> Result<()> {
        let rest = (self.key.get().layout().span() as usize).saturating_sub(offset.0);
        sleep::refresh(py, &[(self, offset.0, size.map_or(rest, |size| size.0))], timeout)
    }

    /// Revokes it, and lets go of the array once the importers have, in the background if need be.
    /// With no array or owner to keep the memory, it is `revoke()`.
    fn close(&self, py: Python) -> Result<()> {
        if !self.keeps_memory {
            return self.revoke(py, None);
        }
        self.end();
        Ok(())
    }

    fn __enter__(this: Bound<Self>) -> Bound<Self> {
        this
    }

    #[pyo3(signature = (_class, _value, _traceback, /))]
    fn __exit__(
        &self,
        _class: &Bound<PyAny>,
        _value: &Bound<PyAny>,
        _traceback: &Bound<PyAny>,
    ) -> Result<()> {
        self.close(_class.py())
    }

    fn __repr__(&self) -> String {
        format!("<Registration {}>", self.key.get().layout())
    }
}
