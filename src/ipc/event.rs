//! Events that cross processes.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::ctx::{AsStream, Context, Current, GpuEvent, RelaxedCapture};
use crate::driver::{self, HandleBytes};
use crate::{Error, Result, cleanup, runtime};

/// The driver refuses to open an event in the process that made it.
static OWN: Mutex<BTreeMap<HandleBytes, Weak<Shared>>> = Mutex::new(BTreeMap::new());

/// A CUDA event that lets a stream of one process wait for a stream of another.
///
/// A wait binds to the latest record at the time of the call, and an event that was never recorded
/// counts as done. So record first, then tell the other process (a
/// [`Notifier`](crate::Notifier) will do), and let it wait only then.
///
/// The driver sets three rules: the creator keeps its event for as long as others use it; both
/// processes need the same `/dev/shm`; and a GPU wait for a process that has died may never end.
#[derive(Clone, Debug)]
pub struct IpcEvent(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    event: GpuEvent,
    handle: HandleBytes,
    own: bool,
}

impl IpcEvent {
    /// Creates an event on `device`.
    pub fn new(device: usize) -> Result<Self> {
        cleanup::enter()?;
        let event = GpuEvent::new(&Context::of(device)?, true)?;
        let _current = Current::new(event.context.raw)?;
        let handle = driver::event_export(event.raw)?;
        let shared = Arc::new(Shared { event, handle, own: true });
        OWN.lock().insert(handle, Arc::downgrade(&shared));
        Ok(Self(shared))
    }

    /// The `CUipcEventHandle`, for [`IpcEvent::open`] in another process.
    pub fn to_bytes(&self) -> [u8; 64] {
        self.0.handle
    }

    /// The GPU that it was made or opened for.
    pub fn device(&self) -> usize {
        self.0.event.context.ordinal
    }

    /// Opens an event for use with `device`.
    pub fn open(bytes: &[u8], device: usize) -> Result<Self> {
        cleanup::enter()?;
        let handle: HandleBytes = bytes
            .try_into()
            .map_err(|_| Error::InvalidKey { reason: "an event handle is 64 bytes long" })?;
        let own = OWN.lock().get(&handle).and_then(Weak::upgrade);
        if let Some(shared) = own {
            return Ok(Self(shared));
        }
        let event = GpuEvent::open(&Context::of(device)?, &handle)?;
        Ok(Self(Arc::new(Shared { event, handle, own: false })))
    }

    /// Makes the event stand for the work now queued on `stream`, a stream of the event's device.
    pub fn record(&self, stream: &impl AsStream) -> Result<()> {
        let (event, stream) = (self.event()?, stream.as_stream());
        let _current = Current::new(event.context.raw)?;
        if stream.context()? != event.context.raw {
            let reason = "an event can only be recorded on a stream of its own device";
            return Err(Error::InvalidArgument(reason.into()));
        }
        driver::event_record(event.raw, stream.raw())
    }

    /// Makes work queued on `stream` from now on wait for the latest record.
    pub fn hold_back(&self, stream: &impl AsStream) -> Result<()> {
        self.event()?.hold_back(stream.as_stream())
    }

    /// Whether the work of the latest record is done.
    pub fn is_done(&self) -> Result<bool> {
        let event = self.event()?;
        let _relaxed = RelaxedCapture::new()?;
        driver::event_is_done(event.raw)
    }

    pub(crate) fn event(&self) -> Result<&GpuEvent> {
        runtime::check().map(|()| &self.0.event)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.own && !runtime::is_forked_child() {
            OWN.lock().remove(&self.handle);
        }
    }
}
