//! One use of a tracker, from taking it out of the pool to returning it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Waker;
use std::time::Duration;

use super::{
    Guard, KernelResources, Outcome, PolledGuard, Resources, Tracker, poller, pool, spare,
};
use crate::cache::Closer;
use crate::ctx::{Context, GpuEvent, Stream};
use crate::driver::{self, RawStream};
use crate::monitor::alarm::Sleeper;
use crate::{Mapping, PeerId, Result, runtime};

/// A tracker taken from the pool. Dropped while the GPU works, it leaves the tracker to the poller.
pub struct PooledTracker(Option<Arc<Tracker>>);

impl PooledTracker {
    #[inline(always)]
    pub fn new(device: usize) -> Self {
        Self(Some(pool::take(device)))
    }

    #[inline]
    fn tracker(&self) -> &Arc<Tracker> {
        self.0.as_ref().expect("only `drop` takes the tracker")
    }

    /// Locks a tracker that is not in flight, to give it new work.
    #[inline(always)]
    pub fn begin(&self) -> Result<Submission<'_>> {
        let tracker = self.tracker();
        let mut resources = tracker.resources.lock();
        if resources.event.as_ref().is_none_or(|event| event.context.is_forgotten()) {
            pool::renew_event(tracker.device, &mut resources)?;
        }
        resources.failure = None;
        resources.unmarked = false;
        Ok(Submission { tracker, resources })
    }

    /// `None` while the GPU works. After that, how it went. If another thread is asking the driver,
    /// its answer is waited for with this much patience.
    #[inline]
    pub fn poll(&self, patience: Option<Duration>) -> Option<Outcome> {
        self.tracker().try_complete(true, Closer::Caller, patience)
    }

    /// Like `poll`, but a mapping that has to close when its lease ends does so on a library thread.
    #[inline]
    pub fn poll_without_closing(&self) -> Option<Outcome> {
        self.tracker().try_complete(true, Closer::Background, None)
    }

    /// Makes `stream` wait for the work. Fails if the work is known to have failed, since the
    /// event may then stand for only part of the work.
    pub fn hold_back(&self, stream: Stream) -> Result<()> {
        let resources = self.tracker().resources.lock();
        resources.event().hold_back(stream)?;
        resources.outcome().map_err(|error| *error)
    }

    /// Replaces the guard of a tracker that is in flight.
    pub fn keep(&self, guard: &Option<Guard>) {
        let tracker = self.tracker();
        let mut resources = tracker.resources.lock();
        if tracker.in_flight.load(Acquire) {
            resources.guard.clone_from(guard);
        }
    }

    /// Has `waker` woken on completion, and when the watchdog gives up. Poll after this call.
    pub fn wake_on_completion(&self, waker: &Waker) {
        let tracker = self.tracker();
        // The poller may be stuck in the driver with the lock, and an executor must not be.
        match tracker.resources.try_lock_for(Duration::from_millis(1)) {
            Some(mut resources) if tracker.in_flight.load(Acquire) => {
                resources.waker = Some((waker.clone(), Sleeper::new(waker.clone())));
            }
            Some(_) => return,
            None => waker.wake_by_ref(),
        }
        poller::hurry();
    }
}

impl Drop for PooledTracker {
    #[inline(always)]
    fn drop(&mut self) {
        let Some(tracker) = self.0.take() else { return };
        if runtime::is_forked_child() {
            std::mem::forget(tracker);
        } else if tracker.in_flight.load(Acquire) {
            abandon(tracker);
        } else {
            pool::keep_as_spare(tracker);
        }
    }
}

/// Leaves a tracker that is in flight to the poller.
#[cold]
fn abandon(tracker: Arc<Tracker>) {
    // The poller may have just finished with it. Then this is to be the last reference.
    spare::make_unknown(&tracker);
    tracker.abandoned.store(true, Release);
}

/// A tracker that is being given work. Without a commit, its resources are released on drop.
pub struct Submission<'a> {
    tracker: &'a Arc<Tracker>,
    pub resources: PolledGuard<'a, Resources>,
}

impl Submission<'_> {
    #[inline(always)]
    pub fn event(&self) -> &GpuEvent {
        self.resources.event()
    }

    /// The event's context, and the place for what a launch needs.
    pub fn for_kernel(&mut self) -> (&Arc<Context>, &mut KernelResources) {
        let Resources { event, kernel, .. } = &mut *self.resources;
        (&event.as_ref().expect("`begin` has made the event").context, kernel)
    }

    /// A stream for the tracker's work, which others use too only if all streams are busy.
    #[inline(always)]
    pub fn stream(&mut self) -> Result<RawStream> {
        Ok(match &self.resources.stream {
            Some(stream) if !pool::is_shared(stream) => stream.raw,
            _ => {
                let stream = pool::stream(&self.event().context)?;
                self.resources.stream.insert(stream).raw
            }
        })
    }

    /// Like `stream`, for work that must follow that of `earlier`. The event's context is current.
    #[inline]
    pub fn stream_after(&mut self, earlier: Option<&PooledTracker>) -> Result<RawStream> {
        let earlier = earlier.map(PooledTracker::tracker);
        let Some(earlier) = earlier.filter(|earlier| earlier.in_flight.load(Acquire)) else {
            return self.stream();
        };
        let earlier = earlier.resources.lock();
        if earlier.event().context.id == self.event().context.id
            && let Some(stream) = &earlier.stream
        {
            return Ok(self.resources.stream.insert(stream.clone()).raw);
        }
        let stream = self.stream()?;
        driver::stream_wait(stream, earlier.event().raw).map(|()| stream)
    }

    /// Marks the end of the copies on the tracker's own stream. Even if `queued` is an error some of
    /// them may run, so the submission must still be committed.
    #[inline(always)]
    pub fn mark(&mut self, stream: RawStream, queued: Result<()>) {
        let marked = driver::event_record(self.event().raw, stream);
        self.resources.unmarked = marked.is_err();
        if queued.is_err() || marked.is_err() {
            // The caller hears of the error, so no event repeats it.
            (self.resources.failure, self.resources.tag) = (queued.and(marked).err(), None);
        }
    }

    /// For a caller that waits anyway: gives the outcome if the marked copies are over within this
    /// many polls. Then no commit is needed, and no other thread is woken for it.
    #[inline(always)]
    pub fn spin_until_done(&mut self, polls: usize) -> Option<Outcome> {
        for _ in 0..polls {
            if self.resources.is_over() {
                self.resources.end_leases(Closer::Caller);
                self.resources.announce();
                return Some(self.resources.outcome());
            }
        }
        None
    }

    /// Puts marked copies in flight, under the watchdog. Fails if not all of them were queued.
    #[inline(always)]
    pub fn commit_watched(self) -> Outcome {
        let outcome = self.resources.outcome();
        let slot = &self.tracker.slot;
        slot.claim();
        slot.set_peer(self.resources.leases.first().map_or(PeerId::NONE, Mapping::exporter));
        slot.begin(&"a transfer");
        self.commit();
        outcome
    }

    /// Puts the tracker in flight. Its event has been recorded.
    #[inline(always)]
    pub(super) fn commit(mut self) {
        self.tracker.in_flight.store(true, Release);
        if !std::mem::replace(&mut self.resources.listed, true) {
            poller::list(self.tracker.clone());
        }
        if self.resources.note.is_some() || self.resources.tag.is_some() {
            poller::hurry();
        }
    }
}

impl Drop for Submission<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let Resources { leases, guard, note, tag, .. } = &*self.resources;
        if !self.tracker.in_flight.load(Acquire)
            && (!leases.is_empty() || guard.is_some() || note.is_some() || tag.is_some())
        {
            self.resources.release_unused();
        }
    }
}

impl Resources {
    #[cold]
    fn release_unused(&mut self) {
        self.leases.clear();
        (self.guard, self.note, self.tag) = (None, None, None);
    }
}
