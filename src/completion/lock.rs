//! A mutex that costs one atomic operation, where an ordinary one costs two.
//!
//! Unlocking is a plain store, which can wake nobody, so the first waiter polls. That suits a lock that
//! is almost never waited for.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, lock_api};

/// A waiter yields for this long, and then sleeps for ever longer, up to `LONGEST_SLEEP`.
const YIELDING: Duration = Duration::from_micros(100);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

pub type PolledMutex<T> = lock_api::Mutex<Raw, T>;
pub type PolledGuard<'a, T> = lock_api::MutexGuard<'a, Raw, T>;

pub struct Raw {
    is_locked: AtomicBool,
    /// Held by the waiter that polls. Later threads queue here, so that none can starve it.
    turn: Mutex<()>,
}

impl Raw {
    #[inline(always)]
    fn take(&self) -> bool {
        !self.is_locked.swap(true, Acquire)
    }

    #[cold]
    fn wait(&self, timeout: Duration) -> bool {
        let start = Instant::now();
        // parking_lot takes a timeout that overflows for none.
        let Some(_turn) = self.turn.try_lock_for(timeout) else { return false };
        while self.is_locked.load(Relaxed) || !self.take() {
            match start.elapsed() {
                waited if waited >= timeout => return false,
                waited if waited < YIELDING => std::thread::yield_now(),
                waited => std::thread::sleep(LONGEST_SLEEP.min(waited / 8)),
            }
        }
        true
    }
}

// SAFETY: only the thread whose swap found `is_locked` clear holds the lock, and that swap acquires what
// the last unlock released.
unsafe impl lock_api::RawMutex for Raw {
    const INIT: Self = Self { is_locked: AtomicBool::new(false), turn: Mutex::new(()) };
    type GuardMarker = lock_api::GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        while !self.try_lock() && !self.wait(Duration::MAX) {}
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        !self.turn.is_locked() && self.take()
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        self.is_locked.store(false, Release);
    }
}

// SAFETY: these take the lock in the same way.
unsafe impl lock_api::RawMutexTimed for Raw {
    type Duration = Duration;
    type Instant = Instant;

    #[inline(always)]
    fn try_lock_for(&self, timeout: Duration) -> bool {
        lock_api::RawMutex::try_lock(self) || self.wait(timeout)
    }

    fn try_lock_until(&self, deadline: Instant) -> bool {
        self.try_lock_for(deadline.saturating_duration_since(Instant::now()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_update_is_lost() {
        let count = PolledMutex::new(0);
        let add = || {
            let mut count = count.lock();
            let before = *count;
            std::thread::yield_now();
            *count = before + 1;
        };
        std::thread::scope(|scope| {
            (0..4).for_each(|_| _ = scope.spawn(|| (0..200).for_each(|_| add())))
        });
        assert_eq!(count.into_inner(), 800);
    }

    #[test]
    fn a_waiter_goes_before_a_thread_that_locks_again() {
        let has_run = PolledMutex::new(false);
        let held = has_run.lock();
        std::thread::scope(|scope| {
            assert!(has_run.try_lock_for(Duration::from_millis(1)).is_none());
            scope.spawn(|| *has_run.lock() = true);
            // SAFETY: the raw lock is only looked at.
            while !unsafe { has_run.raw() }.turn.is_locked() {
                std::thread::yield_now();
            }
            drop(held);
            assert!(*has_run.lock());
        });
    }
}
