//! A mutex for what one thread nearly always has to itself. Its unlock is a plain store, so it costs
//! half of what an ordinary one does; in return, those who wait for it poll.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use parking_lot::lock_api::{self, GuardNoSend, RawMutex, RawMutexTimed};

pub type Latch<T> = lock_api::Mutex<RawLatch, T>;
pub type LatchGuard<'a, T> = lock_api::MutexGuard<'a, RawLatch, T>;

pub struct RawLatch(AtomicBool);

impl RawLatch {
    #[cold]
    fn wait(&self, patience: Duration) -> bool {
        const BUSY: Duration = Duration::from_micros(100);
        const LONGEST_NAP: Duration = Duration::from_millis(10);
        let start = Instant::now();
        while self.0.load(Relaxed) || !self.try_lock() {
            match start.elapsed() {
                waited if waited >= patience => return false,
                waited if waited < BUSY => std::thread::yield_now(),
                waited => std::thread::sleep(LONGEST_NAP.min(waited / 16)),
            }
        }
        true
    }
}

// SAFETY: only the thread whose swap finds the flag clear holds the lock, and that swap acquires what
// the last unlock released.
unsafe impl RawMutex for RawLatch {
    const INIT: Self = Self(AtomicBool::new(false));
    type GuardMarker = GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        self.try_lock_for(Duration::MAX);
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        !self.0.swap(true, Acquire)
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        self.0.store(false, Release);
    }
}

// SAFETY: each of these succeeds only by `try_lock`.
unsafe impl RawMutexTimed for RawLatch {
    type Duration = Duration;
    type Instant = Instant;

    #[inline(always)]
    fn try_lock_for(&self, patience: Duration) -> bool {
        self.try_lock() || self.wait(patience)
    }

    fn try_lock_until(&self, deadline: Instant) -> bool {
        self.try_lock_for(deadline.saturating_duration_since(Instant::now()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_admits_one_thread_at_a_time() {
        let count = Latch::new(0);
        let add = || {
            let mut count = count.lock();
            let before = *count;
            std::thread::yield_now();
            *count = before + 1;
        };
        std::thread::scope(|scope| {
            (0..4).for_each(|_| _ = scope.spawn(|| (0..500).for_each(|_| add())));
        });
        let held = count.lock();
        assert_eq!(*held, 2000);
        assert!(count.try_lock_for(Duration::from_millis(1)).is_none());
    }
}
