//! The thread that completes the trackers that nobody polls. It sleeps while there are none.
//!
//! A callback on the stream would need no polling, but would cost each post several microseconds,
//! and could not run once the context has failed.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::{Tracker, pool};
use crate::cache::Closer;
use crate::monitor::wait::{Deadline, Wait};
use crate::scheduler::Queue;
use crate::{PeerId, Result, runtime};

/// The pause between two polls starts at `HURRIED` or `USUAL`, and grows to `LONGEST`.
const HURRIED: Duration = Duration::from_micros(20);
const USUAL: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_millis(5);

static LIST: Mutex<List> = Mutex::new(List { trackers: Vec::new(), pause: None });
static HURRY: Condvar = Condvar::new();
/// The poller's pause is so short that [`hurry`] need not wake it.
static IS_QUICK: AtomicBool = AtomicBool::new(false);

struct List {
    /// It keeps its capacity, so that listing a tracker again allocates nothing.
    trackers: Vec<Arc<Tracker>>,
    /// `None` while the poller is not running.
    pause: Option<Duration>,
}

impl List {
    fn remove(&mut self, tracker: &Tracker) {
        let list_index = tracker.list_index.load(Relaxed);
        self.trackers.swap_remove(list_index);
        if let Some(moved) = self.trackers.get(list_index) {
            moved.list_index.store(list_index, Relaxed);
        }
    }
}

/// A tracker stays listed until the poller finds it complete, so most posts need not call this.
#[cold]
pub fn list(tracker: Arc<Tracker>) {
    let mut list = LIST.lock();
    tracker.list_index.store(list.trackers.len(), Relaxed);
    list.trackers.push(tracker);
    match &mut list.pause {
        Some(pause) => *pause = USUAL.min(*pause),
        None => {
            list.pause = Some(USUAL);
            Queue::Poll.run(run);
        }
    }
}

/// Shortens the poller's pause, because a task, a mailbox or an event queue waits for a completion.
#[inline]
pub fn hurry() {
    if !IS_QUICK.load(Relaxed)
        && let Some(pause) = &mut LIST.lock().pause
    {
        *pause = HURRIED;
        IS_QUICK.store(true, Relaxed);
        HURRY.notify_one();
    }
}

fn run() {
    let mut polled_for = Duration::ZERO;
    let mut trackers = Vec::new();
    loop {
        let mut list = LIST.lock();
        let Some(pause) =
            list.pause.filter(|_| !list.trackers.is_empty() && !runtime::is_exiting())
        else {
            list.pause = None;
            return IS_QUICK.store(false, Relaxed);
        };
        list.pause = Some(LONGEST.min(pause + pause / 8));
        IS_QUICK.store(pause < 5 * HURRIED, Relaxed);
        // However many trackers there are, polling takes at most a fifth of a core.
        HURRY.wait_for(&mut list, pause.max(4 * polled_for).min(10 * LONGEST));
        trackers.extend_from_slice(&list.trackers);
        drop(list);
        let start = Instant::now();
        trackers.drain(..).for_each(|tracker| _ = visit(tracker));
        polled_for = start.elapsed();
    }
}

/// Polls a tracker, and takes it off the list if it is complete. Says whether it was.
fn visit(tracker: Arc<Tracker>) -> bool {
    if tracker.in_flight.load(Acquire)
        && tracker.try_complete(false, Closer::Background, None).is_none()
    {
        return false;
    }
    let Some(mut resources) =
        tracker.resources.try_lock().filter(|_| !tracker.in_flight.load(Acquire))
    else {
        return false;
    };
    if std::mem::take(&mut resources.listed) {
        LIST.lock().remove(&tracker);
    }
    // Under the lock: after the unlock, the tracker may be committed and abandoned again.
    let is_abandoned = tracker.abandoned.swap(false, AcqRel);
    drop(resources);
    if is_abandoned {
        pool::put_back(tracker);
    }
    true
}

/// For teardown. The trackers that are still in flight at the deadline keep their leases.
pub fn complete_all(deadline: Deadline) -> Result<()> {
    let wait = Wait::new(&"waiting for copies in flight", PeerId::NONE, deadline);
    loop {
        let mut trackers = LIST.lock().trackers.clone();
        // At exit only copies are waited for. What waits for the host's own work stays leased.
        let is_copy = |tracker: &Tracker| {
            crate::monitor::slot::is_running(tracker.slot.sequence()) || !runtime::is_exiting()
        };
        trackers.retain(|tracker| !visit(tracker.clone()) && is_copy(tracker));
        if trackers.is_empty() {
            return Ok(());
        }
        wait.nap(USUAL)?;
    }
}
