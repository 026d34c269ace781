//! Library threads. They start on first use, sleep when there is no work, and are never joined.

use std::collections::{BTreeMap, VecDeque};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{Error, Result};

/// Starts a thread that takes none of the host's signals.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<Thread> {
    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `blocked`, and `pthread_sigmask` fills `before`.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        // A fault must still reach the host's crash handler.
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let spawned = thread::Builder::new().name(name.into()).spawn(body);
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    spawned.map(|handle| handle.thread().clone()).map_err(|error| Error::Os {
        action: "start a thread",
        errno: error.raw_os_error().unwrap_or(libc::EAGAIN),
    })
}

/// Runs code that may belong to the host (a logger, a destructor, a waker) so that a panic in it
/// does not end a library thread or cross into C. The panic hook has already reported it.
pub fn contain(code: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(code));
}

/// Those that could not start a thread.
static STARVED: Mutex<Vec<&'static Workers>> = Mutex::new(Vec::new());

/// Tries again to start those threads. Says whether there was any.
pub fn feed_the_starved() -> bool {
    let starved = std::mem::take(&mut *STARVED.lock());
    for workers in &starved {
        let state = workers.state.lock();
        if !state.ready.is_empty() || !state.timed.is_empty() {
            workers.wake(state);
        }
    }
    !starved.is_empty()
}

type Job = Box<dyn FnOnce() + Send>;

/// A queue of jobs, served in order by up to `max_threads` threads.
pub struct Workers {
    name: &'static str,
    max_threads: usize,
    state: Mutex<State>,
    work: Condvar,
}

struct State {
    ready: VecDeque<Job>,
    timed: BTreeMap<(Instant, u64), Job>,
    timers_made: u64,
    threads: usize,
    idle: usize,
    was_starved: bool,
}

impl Workers {
    pub const fn new(name: &'static str, max_threads: usize) -> Self {
        let state = State {
            ready: VecDeque::new(),
            timed: BTreeMap::new(),
            timers_made: 0,
            threads: 0,
            idle: 0,
            was_starved: false,
        };
        Self { name, max_threads, state: Mutex::new(state), work: Condvar::new() }
    }

    pub fn run(&'static self, job: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        state.ready.push_back(Box::new(job));
        self.wake(state);
    }

    /// A delay too long for the clock means never.
    pub fn run_after(&'static self, delay: Duration, job: impl FnOnce() + Send + 'static) {
        let Some(due) = Instant::now().checked_add(delay) else { return };
        let mut state = self.state.lock();
        state.timers_made += 1;
        let place = (due, state.timers_made);
        state.timed.insert(place, Box::new(job));
        self.wake(state);
    }

    /// How many jobs wait for a thread.
    pub fn backlog(&self) -> usize {
        self.state.lock().ready.len()
    }

    fn wake(&'static self, mut state: MutexGuard<State>) {
        let grow = state.idle < state.ready.len().max(1) && state.threads < self.max_threads;
        state.threads += usize::from(grow);
        drop(state);
        self.work.notify_one();
        if grow && let Err(error) = spawn(self.name, || self.serve()) {
            let mut state = self.state.lock();
            state.threads -= 1;
            let is_news = !std::mem::replace(&mut state.was_starved, true);
            drop(state);
            let mut starved = STARVED.lock();
            if !starved.iter().any(|workers| std::ptr::eq(*workers, self)) {
                starved.push(self);
            }
            drop(starved);
            crate::watchdog::monitor::rouse();
            if is_news {
                log::warn!("{}: {error}; its work waits until a thread can be started", self.name);
            }
        }
    }

    fn serve(&'static self) {
        let mut state = self.state.lock();
        loop {
            let due = state.timed.first_key_value().map(|((due, _), _)| *due);
            let job = match due {
                Some(due) if due <= Instant::now() => state.timed.pop_first().map(|(_, job)| job),
                _ => state.ready.pop_front(),
            };
            if let Some(job) = job {
                // The job may never return, so another thread takes over the rest.
                if state.timed.is_empty() && state.ready.len() <= state.idle {
                    drop(state)
                } else {
                    self.wake(state)
                }
                contain(job);
                state = self.state.lock();
                continue;
            }
            state.idle += 1;
            match due {
                Some(due) => _ = self.work.wait_until(&mut state, due),
                None => self.work.wait(&mut state),
            }
            state.idle -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn a_job_that_blocks_holds_up_no_timer() {
        static WORKERS: Workers = Workers::new("test", 2);
        let ((fire, fired), (_never, blocked)) = (channel(), channel::<()>());
        WORKERS.run_after(Duration::from_millis(300), move || fire.send(()).unwrap());
        while WORKERS.state.lock().idle == 0 {
            thread::yield_now();
        }
        WORKERS.run(move || _ = blocked.recv());
        fired.recv_timeout(Duration::from_secs(30)).unwrap();
    }
}
