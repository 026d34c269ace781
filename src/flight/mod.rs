//! GPU work in flight, and what must live until it is done.
//!
//! A flight is a pooled event, stream and list of leases. Whoever first sees its event done *lands*
//! it: its owner when that polls, and otherwise a background thread.

mod hangar;
mod milestone;
mod poller;
mod release;

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::Waker;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

pub use hangar::forget;
pub use milestone::Milestone;
pub use poller::land_all;

use crate::cache::Closer;
use crate::ctx::{Context, GpuEvent, OwnedStream, PinnedWords, Relaxed, Stream};
use crate::driver::{self, RawStream};
use crate::os::worker::{self, Workers};
use crate::peer::Permit;
use crate::watchdog::slot::{Class, OwnedSlot};
use crate::{Error, Event, Mapping, PeerId, Result, events, life};

/// Keeps the host's memory allocated.
pub type Guard = Arc<dyn Any + Send + Sync>;

/// A guard's destructor is the host's code, and may block.
static DROPPERS: Workers = Workers::new("cic-drop", 1);

pub struct Flight {
    pub event: GpuEvent,
    /// Set and cleared under the lock, so that it can be read while a driver call holds that.
    flying: AtomicBool,
    /// Its owner has gone, so the poller puts it back in the hangar.
    abandoned: AtomicBool,
    /// Where it is in the poller's list, under that list's lock.
    place: AtomicUsize,
    hold: Mutex<Hold>,
    waker: Mutex<Option<Waker>>,
    slot: OwnedSlot,
}

/// What a flight carries.
#[derive(Default)]
pub struct Hold {
    pub leases: Vec<Mapping>,
    pub guard: Option<Guard>,
    /// Sent if all goes well.
    pub note: Option<Permit>,
    /// What the note says. The room stays for the next use.
    pub note_bytes: Vec<u8>,
    /// For [`Event::TransferDone`].
    pub tag: Option<u64>,
    /// Memory that a kernel reads its work from. It stays for the next use.
    pub table: Option<PinnedWords>,
    /// The last kernel that it ran.
    pub code: Option<Guard>,
    stream: Option<Arc<OwnedStream>>,
    /// The event could not be recorded, so only an idle stream shows that the work is over.
    unmarked: bool,
    failure: Option<Error>,
    /// Whether the poller has it.
    listed: bool,
}

/// The use of one flight. Dropped while the GPU works, it leaves the flight to the poller.
pub struct Ticket(Option<Arc<Flight>>);

impl Flight {
    fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self {
            event: GpuEvent::new(context, false)?,
            flying: AtomicBool::new(false),
            abandoned: AtomicBool::new(false),
            place: AtomicUsize::new(0),
            hold: Mutex::default(),
            waker: Mutex::new(None),
            slot: OwnedSlot::new(Class::Other),
        })
    }

    /// Lands the flight if its work is done. Says whether it is on the ground.
    #[inline]
    fn try_land(&self, closer: Closer, patience: Option<Duration>) -> bool {
        if !self.flying.load(Acquire) {
            return true;
        }
        // Whoever has the lock is asking the same question, and may be stuck in the driver.
        let hold = self.hold.try_lock().or_else(|| self.hold.try_lock_for(patience?));
        let Some(mut hold) = hold else { return false };
        if !self.flying.load(Acquire) {
            return true;
        }
        match self.is_done(&hold) {
            Ok(true) => {}
            Ok(false) | Err(Error::ShutDown) => return false,
            Err(error) => {
                // Any other error says nothing of whether the GPU still uses the memory.
                let is_over = error.driver_code().is_none_or(|code| code.ends_the_context());
                hold.failure.get_or_insert(error);
                if !is_over {
                    return false;
                }
            }
        }
        hold.end_leases(closer);
        // First, so that whoever hears of the end finds the transfer over.
        self.flying.store(false, Release);
        hold.announce();
        self.slot.end();
        let guard = hold.guard.take();
        drop(hold);
        self.wake();
        if let Some(guard) = guard.filter(|guard| Arc::strong_count(guard) == 1) {
            // At exit the driver frees it.
            if life::is(life::EXITING) {
                std::mem::forget(guard)
            } else {
                DROPPERS.run(|| drop(guard))
            }
        }
        true
    }

    #[inline]
    fn is_done(&self, hold: &Hold) -> Result<bool> {
        if self.event.context.is_forgotten() {
            return Err(Error::Driver {
                call: "cuEventQuery",
                code: crate::DriverCode::CONTEXT_IS_DESTROYED,
            });
        }
        let _relaxed = Relaxed::new()?;
        match &hold.stream {
            Some(stream) if hold.unmarked => driver::stream_is_done(stream.raw),
            _ => driver::event_is_done(self.event.raw),
        }
    }

    #[inline]
    fn wake(&self) {
        let waker = self.waker.lock().take();
        if let Some(waker) = waker {
            worker::contain(|| waker.wake());
        }
    }
}

impl Hold {
    #[inline]
    fn end_leases(&mut self, closer: Closer) {
        while let Some(lease) = self.leases.pop() {
            // A copy from or to a dead exporter's memory ends well, and means nothing.
            if let Err(error) = lease.check_exporter_lives() {
                self.failure = Some(error);
            }
            lease.end(closer);
        }
    }

    #[inline]
    fn announce(&mut self) {
        if let Some(note) = self.note.take().filter(|_| self.failure.is_none()) {
            note.send(&mut self.note_bytes);
        }
        if let Some(tag) = self.tag.take() {
            events::emit(Event::TransferDone { tag, error: self.failure.clone() });
        }
    }
}

impl Ticket {
    #[inline]
    pub fn new(device: usize) -> Result<Self> {
        hangar::take(device).map(|flight| Self(Some(flight)))
    }

    #[inline]
    pub fn flight(&self) -> &Arc<Flight> {
        self.0.as_ref().expect("only `drop` takes the flight")
    }

    /// Opens the hold of a flight that is on the ground.
    #[inline]
    pub fn board(&self) -> Boarding<'_> {
        let flight = self.flight();
        let mut hold = flight.hold.lock();
        (hold.failure, hold.unmarked) = (None, false);
        Boarding { flight, hold }
    }

    /// `None` while the GPU works. After that, how it went. If another thread is asking the driver,
    /// its answer is waited for with this much patience.
    #[inline]
    pub fn poll(&self, patience: Option<Duration>) -> Option<Result<()>> {
        let flight = self.flight();
        flight
            .try_land(Closer::Caller, patience)
            .then(|| flight.hold.lock().failure.clone().map_or(Ok(()), Err))
    }

    /// Makes `stream` wait for the flight. Fails if the flight is known to have failed, since its
    /// event may then stand for only part of the work.
    pub fn hold_back(&self, stream: Stream) -> Result<()> {
        let flight = self.flight();
        flight.event.hold_back(stream)?;
        flight.hold.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// Replaces the guard of a flight in the air.
    pub fn keep(&self, guard: &Option<Guard>) {
        let flight = self.flight();
        let mut hold = flight.hold.lock();
        if flight.flying.load(Acquire) {
            hold.guard.clone_from(guard);
        }
    }

    /// Has `waker` woken on landing, and when the watchdog gives up. Poll after this call.
    pub fn wake_on_landing(&self, waker: &Waker) {
        let old = self.flight().waker.lock().replace(waker.clone());
        drop(old);
        poller::hurry();
    }
}

impl Drop for Ticket {
    #[inline]
    fn drop(&mut self) {
        let Some(flight) = self.0.take() else { return };
        if life::is(life::FORKED) {
            std::mem::forget(flight);
        } else if flight.flying.load(Acquire) {
            flight.abandoned.store(true, Release);
        } else {
            hangar::put_back(flight);
        }
    }
}

/// A flight that is being loaded. If it does not depart, all that was put in is let go.
pub struct Boarding<'a> {
    flight: &'a Arc<Flight>,
    pub hold: MutexGuard<'a, Hold>,
}

impl<'a> Boarding<'a> {
    #[inline]
    pub fn event(&self) -> &'a GpuEvent {
        &self.flight.event
    }

    /// The flight's own stream.
    #[inline]
    pub fn stream(&mut self) -> Result<RawStream> {
        Ok(match &self.hold.stream {
            Some(stream) => stream.raw,
            None => self.hold.stream.insert(hangar::stream(&self.flight.event.context)?).raw,
        })
    }

    /// Marks the end of the work on the flight's own stream, and departs under the watchdog. Even if
    /// `queued` is an error some of the work may run, so the flight departs all the same.
    #[inline]
    pub fn depart_after(mut self, stream: RawStream, queued: Result<()>) -> Result<()> {
        let marked = driver::event_record(self.flight.event.raw, stream);
        self.hold.unmarked = marked.is_err();
        let outcome = queued.and(marked);
        if let Err(error) = &outcome {
            // The caller hears of the error now, so no event repeats it.
            (self.hold.failure, self.hold.tag) = (Some(error.clone()), None);
        }
        let slot = &self.flight.slot;
        slot.claim();
        slot.set_peer(self.hold.leases.first().map_or(PeerId::NONE, Mapping::exporter));
        slot.begin(&"a transfer");
        self.depart();
        outcome
    }

    /// Departs with the event already recorded.
    #[inline]
    fn depart(mut self) {
        self.flight.flying.store(true, Release);
        if !std::mem::replace(&mut self.hold.listed, true) {
            poller::list(self.flight.clone());
        }
        if self.hold.note.is_some() || self.hold.tag.is_some() {
            poller::hurry();
        }
    }
}

impl Drop for Boarding<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.flight.flying.load(Acquire) {
            self.hold.leases.clear();
            (self.hold.guard, self.hold.note, self.hold.tag) = (None, None, None);
        }
    }
}
