//! Keeps one spare tracker for each thread, in front of the pool that all threads share.
//!
//! A thread takes and keeps its spare with no atomic operation. Other threads cannot take it, but under
//! its lock they can take its event and its stream, which its next use then replaces.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use parking_lot::Mutex;

use super::{Resources, Tracker, pool};
use crate::runtime;

/// The trackers that have been a spare since they last left the pool.
static KNOWN: Mutex<Vec<Arc<Tracker>>> = Mutex::new(Vec::new());

struct Spare(Cell<Option<Arc<Tracker>>>);

thread_local!(static SPARE: Spare = const { Spare(Cell::new(None)) });

impl Drop for Spare {
    fn drop(&mut self) {
        match self.0.take() {
            Some(tracker) if !runtime::is_forked_child() => pool::put_back(tracker),
            inherited => std::mem::forget(inherited),
        }
    }
}

#[inline(always)]
pub fn take() -> Option<Arc<Tracker>> {
    let tracker = SPARE.try_with(|spare| spare.0.take()).ok()??;
    // The lock that comes before any use of the tracker publishes this.
    tracker.is_spare.store(false, Relaxed);
    Some(tracker)
}

/// Hands a tracker back if this thread has a spare already, or is ending.
#[inline(always)]
pub fn keep(tracker: Arc<Tracker>) -> Option<Arc<Tracker>> {
    let mut unkept = Some(tracker);
    let _ = SPARE.try_with(|spare| {
        let kept = spare.0.take().or_else(|| {
            unkept.take().inspect(|tracker| {
                if !tracker.has_been_spare.load(Relaxed) {
                    make_known(tracker);
                }
                tracker.is_spare.store(true, Release);
            })
        });
        // The cell is empty.
        std::mem::forget(spare.0.replace(kept));
    });
    unkept
}

#[cold]
fn make_known(tracker: &Arc<Tracker>) {
    tracker.has_been_spare.store(true, Relaxed);
    KNOWN.lock().push(tracker.clone());
}

/// For a tracker on its way to the pool, or to the poller.
pub fn make_unknown(tracker: &Arc<Tracker>) {
    if tracker.has_been_spare.load(Relaxed) {
        tracker.has_been_spare.store(false, Relaxed);
        tracker.is_spare.store(false, Relaxed);
        KNOWN.lock().retain(|known| !Arc::ptr_eq(known, tracker));
    }
}

/// Takes something from each spare of one device, or of all.
pub fn take_from_each<T>(device: Option<usize>, take: impl Fn(&mut Resources) -> T) -> Vec<T> {
    // Only the poller locks a spare, for a moment. Any other holder has begun to use it.
    const PATIENCE: Duration = Duration::from_millis(10);
    let is_chosen =
        |it: &Tracker| it.is_spare.load(Acquire) && device.is_none_or(|d| d == it.device);
    let spares = Vec::from_iter(KNOWN.lock().iter().filter(|it| is_chosen(it)).cloned());
    let take_from = |tracker: &Arc<Tracker>| {
        let mut resources = tracker.resources.try_lock_for(PATIENCE)?;
        is_chosen(tracker).then(|| take(&mut resources))
    };
    spares.iter().filter_map(take_from).collect()
}
