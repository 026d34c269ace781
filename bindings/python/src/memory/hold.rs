//! A lease, a buffer or a share, held by an object and the tensors made from it.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use cuda_ipc_cache::{Mapping, Opened, PeerId, SharedBuffer};
use pyo3::Python;

use super::read_only::ReadOnlyRange;
use crate::errors::Result;
use crate::stream::{DeviceStream, Handle, Stream};
use crate::{captures, current, interpreter};

/// The pointer has been given out, for use on the stream that was promised, if one was.
const EXPOSED: u8 = 1;
/// A consumer has named some other stream.
const OTHER_STREAM: u8 = 2;

pub enum Source {
    /// An empty array.
    Nothing,
    Lease(Mapping),
    Buffer(Box<SharedBuffer>),
    /// An array of an opened share, and the start of its span.
    Share(Arc<OpenShare>, u64),
}

/// Calls a function when it is dropped.
struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    #[inline]
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|release| release());
    }
}

/// A share that this process holds until its last array has gone, and the GPU work then queued is
/// done. Dropping it never blocks and needs no GIL.
pub struct OpenShare {
    read_only: Vec<ReadOnlyRange>,
    opened: Option<Opened>,
}

impl OpenShare {
    /// The graphs that this thread is capturing keep it too.
    pub fn new(py: Python, opened: Opened, sender: Option<PeerId>) -> Result<Arc<Self>> {
        let read_only = opened.ranges().filter(|range| range.is_read_only);
        let read_only =
            read_only.filter_map(|it| ReadOnlyRange::new(sender?, it.ptr, it.len as u64)).collect();
        let share = Arc::new(Self { read_only, opened: Some(opened) });
        captures::watch(py)?;
        for device in share.get().devices() {
            captures::keep_for_graphs(&current::side_streams(py, device)?, &share)?;
        }
        Ok(share)
    }

    #[inline]
    pub fn get(&self) -> &Opened {
        self.opened.as_ref().expect("only `drop` takes it")
    }
}

impl Drop for OpenShare {
    fn drop(&mut self) {
        // Before the sender can reuse the addresses.
        self.read_only.clear();
        match self.opened.take() {
            Some(opened) if !interpreter::is_exiting() => {
                let devices = opened.devices();
                let release = OnDrop(Some(|| opened.release_after_all_work()));
                captures::drop_after_graphs(release, devices, None);
            }
            opened => std::mem::forget(opened),
        }
    }
}

/// Once its pointer has been given out, dropping it never blocks and needs no GIL, as a DLPack
/// deleter requires.
pub struct Hold {
    pub source: Source,
    /// The one stream that the program has promised to use it on.
    promised: Option<Stream>,
    uses: AtomicU8,
    /// Set when the first array is made of a read-only lease.
    pub(super) read_only: OnceLock<Option<Box<ReadOnlyRange>>>,
}

impl Hold {
    #[inline]
    pub fn new(source: Source, promised: Option<Stream>) -> Self {
        Self { source, promised, uses: AtomicU8::new(0), read_only: OnceLock::new() }
    }

    /// Records that the program has the pointer, and may queue GPU work on it: on `stream`, if the
    /// consumer names one.
    #[inline]
    pub fn expose(&self, stream: Option<Handle>) {
        let is_other = stream.zip(self.promise().flatten()).is_some_and(|(used, it)| used != it);
        let uses = if is_other { EXPOSED | OTHER_STREAM } else { EXPOSED };
        // Only ever with the GIL held.
        self.uses.store(self.uses.load(Relaxed) | uses, Relaxed);
    }

    /// The stream that `map` was given, if it was given one. `Some(None)` is `NO_STREAM`.
    #[inline]
    pub fn promise(&self) -> Option<Option<Handle>> {
        self.promised.as_ref().map(|promised| promised.handle)
    }

    pub fn is_exposed(&self) -> bool {
        self.uses.load(Relaxed) != 0
    }

    pub fn buffer(&self) -> Option<&SharedBuffer> {
        match &self.source {
            Source::Buffer(buffer) => Some(buffer),
            _ => None,
        }
    }

    /// Ends a lease on which the program may have queued work.
    fn release_exposed(&mut self, lease: Mapping) {
        // Before the exporter can reuse the addresses.
        self.read_only.take();
        let (device, promise) = (lease.device(), self.promise());
        let Some(handle) = promise.unwrap_or(Some(Handle::LEGACY)) else {
            return lease.release_in_background();
        };
        let (stream, has_all_work) =
            (self.promised.take(), *self.uses.get_mut() & OTHER_STREAM == 0);
        let release = move || {
            let unreleased = match stream.as_ref().filter(|_| has_all_work) {
                Some(_) => lease.try_release_after(&handle.stream()).err().map(|(lease, _)| lease),
                None => Some(lease),
            };
            unreleased.into_iter().for_each(Mapping::release_after_all_work);
        };
        let promised = promise.map(|_| DeviceStream { handle, device });
        captures::drop_after_graphs(OnDrop(Some(release)), [device], promised);
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        let is_exposed = self.is_exposed();
        match std::mem::replace(&mut self.source, Source::Nothing) {
            Source::Nothing | Source::Share(..) => {}
            Source::Lease(lease) if !is_exposed => lease.release_in_background(),
            source if interpreter::is_exiting() => std::mem::forget(source),
            Source::Lease(lease) => self.release_exposed(lease),
            Source::Buffer(buffer) if !is_exposed => drop(buffer),
            Source::Buffer(buffer) => {
                let devices = [buffer.device()];
                let release = OnDrop(Some(|| buffer.release_after_all_work()));
                captures::drop_after_graphs(release, devices, None);
            }
        }
    }
}
