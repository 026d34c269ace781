//! GPU work in flight, and what must live until it is done.
//!
//! A [`Tracker`] is a pooled event with the leases that some work needs. The first thread to see the
//! event done completes the tracker: its owner when that polls, and otherwise the poller thread.

mod all_work;
mod lock;
mod milestone;
mod poller;
mod pool;
mod release;
mod spare;
mod submission;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::Waker;
use std::time::Duration;

pub use all_work::drop_after_all_work;
pub use lock::{PolledGuard, PolledMutex};
pub use milestone::{Milestone, when_done};
pub use release::drop_after;
pub use submission::{PooledTracker, Submission};

use crate::cache::Closer;
use crate::ctx::{GpuEvent, OwnedStream, RelaxedCapture};
use crate::driver;
use crate::monitor::alarm::Sleeper;
use crate::monitor::slot::{Class, OwnedSlot};
use crate::os::thread;
use crate::peer::Permit;
use crate::scheduler::Queue;
use crate::{Error, Event, Mapping, Result, events, runtime};

/// Keeps the host's memory allocated.
pub type Guard = Arc<Box<dyn Send + Sync>>;

/// The memory that a kernel reads its work from, and the module that holds its code.
pub type KernelResources = Option<[Arc<dyn Send + Sync>; 2]>;

/// How a tracker's work went. Boxed, so that success is passed on in a register.
pub type Outcome = Result<(), Box<Error>>;

pub struct Tracker {
    device: usize,
    /// Set and cleared under the lock, so that it can be read while a driver call holds that.
    in_flight: AtomicBool,
    /// Its owner was dropped while it was in flight, so the poller returns it to the pool.
    abandoned: AtomicBool,
    /// Whether it is some thread's spare now, and whether it has been one since it left the pool.
    is_spare: AtomicBool,
    has_been_spare: AtomicBool,
    /// Its index in the poller's list, guarded by that list's lock.
    list_index: AtomicUsize,
    resources: PolledMutex<Resources>,
    /// Shows the watchdog how long a copy has been in flight.
    slot: OwnedSlot,
}

/// What a tracker keeps until its work is done, and whom it then tells.
#[derive(Default)]
pub struct Resources {
    pub leases: Vec<Mapping>,
    pub guard: Option<Guard>,
    /// Room in a mailbox for the notification that is sent if the work succeeds.
    pub note: Option<Permit>,
    /// The notification's bytes. The capacity stays for the next use.
    pub note_bytes: Vec<u8>,
    /// For [`Event::TransferDone`].
    pub tag: Option<u64>,
    /// Told whether the work succeeded. It must not block.
    callback: Option<Box<dyn FnOnce(bool) + Send>>,
    pub kernel: KernelResources,
    /// Missing only before the first use, and in a spare.
    event: Option<GpuEvent>,
    stream: Option<Arc<OwnedStream>>,
    /// The event could not be recorded, so only an idle stream shows that the work is over.
    unmarked: bool,
    failure: Option<Error>,
    waker: Option<(Waker, Sleeper)>,
    /// Whether the tracker is in the poller's list.
    listed: bool,
}

impl Tracker {
    fn new(device: usize) -> Self {
        Self {
            device,
            in_flight: AtomicBool::new(false),
            abandoned: AtomicBool::new(false),
            is_spare: AtomicBool::new(false),
            has_been_spare: AtomicBool::new(false),
            list_index: AtomicUsize::new(0),
            resources: PolledMutex::default(),
            slot: OwnedSlot::new(Class::Other),
        }
    }

    /// Completes the tracker if its work is done. Once it is complete, says how that work went.
    #[inline(always)]
    fn try_complete(
        &self,
        by_owner: bool,
        closer: Closer,
        patience: Option<Duration>,
    ) -> Option<Outcome> {
        let mut resources = match self.resources.try_lock() {
            Some(resources) => resources,
            // The poller must not wait here: the owner may be filling the tracker again.
            None if by_owner && !self.in_flight.load(Acquire) => self.resources.lock(),
            // Whoever has the lock is asking the same question, and may be stuck in the driver.
            None => self.resources.try_lock_for(patience?)?,
        };
        if !self.in_flight.load(Acquire) {
            return Some(resources.outcome());
        }
        if !by_owner {
            // After a reset the event is gone, and must not be asked.
            resources.event().context.was_reset();
        }
        if !resources.is_over() {
            return None;
        }
        resources.end_leases(closer);
        // The owner may leave a tracker that the poller completed unused for long.
        resources.stream.take_if(|stream| !by_owner || pool::is_shared(stream));
        self.slot.end();
        let outcome = resources.outcome();
        if resources.guard.is_some() || resources.waker.is_some() || resources.has_listeners() {
            self.end_with_notice(resources);
        } else {
            self.in_flight.store(false, Release);
        }
        Some(outcome)
    }

    /// Ends work that has a guard to drop, or that someone is to hear of.
    #[inline(never)]
    fn end_with_notice(&self, mut resources: PolledGuard<Resources>) {
        // Both first, so that whoever hears of the end finds the transfer over, and the guard its own.
        let guard = resources.guard.take().and_then(Arc::into_inner);
        self.in_flight.store(false, Release);
        resources.announce();
        let waker = resources.waker.take();
        drop(resources);
        if let Some((waker, _)) = waker {
            thread::catch_panic(|| waker.wake());
        }
        match guard {
            // At exit the driver frees it.
            Some(guard) if runtime::is_exiting() => std::mem::forget(guard),
            Some(guard) => Queue::Drop(self.device).run(|| drop(guard)),
            None => {}
        }
    }
}

impl Resources {
    #[inline(always)]
    pub fn event(&self) -> &GpuEvent {
        self.event.as_ref().expect("`begin` has made the event")
    }

    /// Whether the GPU is done with the memory. An error becomes the tracker's outcome.
    #[inline(always)]
    fn is_over(&mut self) -> bool {
        match self.is_done() {
            Ok(done) => done,
            Err(error) if matches!(*error, Error::ShutDown) => false,
            Err(error) => {
                // Any other error says nothing of whether the GPU still uses the memory.
                let is_over = error.driver_code().is_none_or(|code| code.ends_the_context());
                self.failure.get_or_insert(*error);
                is_over
            }
        }
    }

    #[inline(always)]
    fn is_done(&self) -> Result<bool, Box<Error>> {
        if self.event().context.is_forgotten() {
            let code = crate::DriverCode::CONTEXT_IS_DESTROYED;
            return Err(Box::new(Error::Driver { call: "cuEventQuery", code }));
        }
        RelaxedCapture::during(
            #[inline(always)]
            || match &self.stream {
                Some(stream) if self.unmarked => driver::stream_is_done(stream.raw),
                _ => driver::event_is_done(self.event().raw),
            },
        )
    }

    #[inline(always)]
    fn outcome(&self) -> Outcome {
        self.failure.as_ref().map_or(Ok(()), |error| Err(Box::new(error.clone())))
    }

    #[inline(always)]
    fn end_leases(&mut self, closer: Closer) {
        if self.kernel.is_some() {
            self.kernel = None;
        }
        while let Some(lease) = self.leases.pop() {
            // A copy from or to a dead exporter's memory ends well, and means nothing.
            if let Err(error) = lease.check_exporter_lives() {
                self.failure = Some(error);
            }
            lease.end(closer);
        }
    }

    #[inline(always)]
    fn has_listeners(&self) -> bool {
        self.note.is_some() || self.callback.is_some() || self.tag.is_some()
    }

    #[inline(always)]
    fn announce(&mut self) {
        if self.has_listeners() {
            self.tell_listeners();
        }
    }

    fn tell_listeners(&mut self) {
        if let Some(note) = self.note.take().filter(|_| self.failure.is_none()) {
            note.send(&self.note_bytes);
        }
        if let Some(callback) = self.callback.take() {
            callback(self.failure.is_none());
        }
        if let Some(tag) = self.tag.take() {
            events::emit(Event::TransferDone { tag, error: self.failure.clone() });
        }
    }
}
