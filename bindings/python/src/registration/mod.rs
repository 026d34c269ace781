//! The class `Registration`, and the ways to end one.

pub mod register;
pub mod sleep;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cuda_ipc_cache::{Error, Revocation};
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::args::Size;
use crate::errors::Result;
use crate::key::Key;
use crate::memory::{Revocable, SharedBuffer, revoke};
use crate::scripts::Script;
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
    /// The program has called `revoke` and seen its outcome, so a drop need not wait again.
    was_revoked: AtomicBool,
}

/// Closes a registration when it is dropped, so that importers may keep its allocation mapped.
struct CloseOnDrop(Option<Arc<cuda_ipc_cache::Registration>>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        // It has an owner, so closing cannot fail.
        let _ = self.0.take().and_then(Arc::into_inner).map(|registration| registration.close());
    }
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
            wait::drop_without_gil(CloseOnDrop(Some(inner)));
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
