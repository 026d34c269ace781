//! Runs all background work. Each [`Queue`] runs its jobs one at a time, in order, and never waits
//! for another queue: a stopped peer or a busy GPU holds up only its own.
//!
//! The queues share one set of threads, which grows to the number of queues that have work.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::OnceLock;
use std::thread::Thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::os::thread;
use crate::{PeerId, Result};

/// Threads that stay, asleep, when there is no work. The others end.
const MAX_IDLE: usize = 4;
/// With this many queues busy at once, further ones wait.
const MAX_THREADS: usize = 1024;
/// The pause after the system has refused a thread.
const RETRY: Duration = Duration::from_millis(50);

/// What a job may have to wait for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queue {
    /// Opens of one exporter's memory for one device.
    Open(PeerId, usize),
    /// The first contact with the sender of a share.
    Connect(PeerId),
    /// Closes of one exporter's memory on one device.
    Close(PeerId, usize),
    /// The keeping of one exporter's mappings, when their registrations close.
    Keep(PeerId),
    /// The following of one exporter's swapped pages.
    Remap(PeerId),
    /// Waits for one exporter's checks of pages, for callers that must not block.
    Verify(PeerId),
    /// One importer's checks of pages.
    Check(u64),
    /// Exports of one device's memory, for the importer with this token.
    Export(u64, usize),
    /// Waits for the work on one device.
    Device(usize),
    /// Looks at the graph captures on one device.
    Captures(usize),
    /// The load of the copy kernels on one device, for callers that must not block.
    Load(usize),
    /// The polling of GPU work in flight.
    Poll,
    /// The polling of receivers' requests about shares.
    ShareRings,
    /// The search for freed memory.
    Sweep,
    /// Short jobs that call neither the driver nor the host.
    Quick,
    /// The host's destructors for one device's memory.
    Drop(usize),
    /// The host's logger.
    Log,
    /// The host's wakers.
    Wake,
    /// One call of the host's hang handler.
    Handler(u64),
}

type Job = Box<dyn FnOnce() + Send>;

struct State {
    /// For each queue that has a job ready or running, the jobs behind that one.
    jobs: BTreeMap<Queue, VecDeque<Job>>,
    /// The jobs that wait only for a thread.
    ready: VecDeque<(Queue, Job)>,
    timers: BTreeMap<(Instant, u64), (Queue, Job)>,
    timers_made: u64,
    threads: usize,
    /// Threads that are running a job.
    busy: usize,
    has_warned: bool,
}

static STATE: Mutex<State> = Mutex::new(State {
    jobs: BTreeMap::new(),
    ready: VecDeque::new(),
    timers: BTreeMap::new(),
    timers_made: 0,
    threads: 0,
    busy: 0,
    has_warned: false,
});
static WORK: Condvar = Condvar::new();
static TIMER_THREAD: OnceLock<Thread> = OnceLock::new();

impl Queue {
    pub fn run(self, job: impl FnOnce() + Send + 'static) {
        let mut state = STATE.lock();
        if !state.push(self, Box::new(job)) {
            return;
        }
        if let Err(error) = find_thread(state) {
            wake_timer_thread();
            if !std::mem::replace(&mut STATE.lock().has_warned, true) {
                log::warn!("{error}; background work waits until a thread can be started");
            }
        }
    }

    /// A delay too long for the clock means never.
    pub fn run_after(self, delay: Duration, job: impl FnOnce() + Send + 'static) {
        let Some(due) = Instant::now().checked_add(delay) else { return };
        let mut state = STATE.lock();
        let is_first = state.next_timer().is_none_or(|next| due < next);
        state.timers_made += 1;
        let order = (due, state.timers_made);
        state.timers.insert(order, (self, Box::new(job)));
        drop(state);
        if is_first {
            wake_timer_thread();
        }
    }

    /// How many jobs wait for an earlier one.
    pub fn backlog(self) -> usize {
        STATE.lock().jobs.get(&self).map_or(0, VecDeque::len)
    }
}

impl State {
    /// Says whether the queue now needs a thread.
    fn push(&mut self, queue: Queue, job: Job) -> bool {
        match self.jobs.entry(queue) {
            Entry::Occupied(jobs) => {
                jobs.into_mut().push_back(job);
                false
            }
            Entry::Vacant(jobs) => {
                jobs.insert(VecDeque::new());
                self.ready.push_back((queue, job));
                true
            }
        }
    }

    fn next_timer(&self) -> Option<Instant> {
        self.timers.first_key_value().map(|((due, _), _)| *due)
    }

    fn lacks_thread(&self) -> bool {
        self.threads - self.busy < self.ready.len() && self.threads < MAX_THREADS
    }
}

/// Names the thread that calls [`run_timers`]. It is unparked whenever it must call it sooner.
pub fn set_timer_thread(thread: Thread) {
    let _ = TIMER_THREAD.set(thread);
}

fn wake_timer_thread() {
    TIMER_THREAD.get().inspect(|thread| thread.unpark());
}

/// Queues the jobs that are due, and starts the threads that the system refused before. Returns
/// how long the caller may sleep.
pub fn run_timers() -> Duration {
    loop {
        let (mut state, now) = (STATE.lock(), Instant::now());
        let due = state.timers.first_entry().filter(|first| first.key().0 <= now);
        let needs_thread = match due.map(|first| first.remove()) {
            Some((queue, job)) => state.push(queue, job),
            None if state.lacks_thread() => true,
            None => return state.next_timer().map_or(Duration::MAX, |due| due - now),
        };
        if needs_thread && find_thread(state).is_err() {
            return RETRY;
        }
    }
}

/// Wakes or starts a thread for a queue that has become ready.
fn find_thread(mut state: MutexGuard<State>) -> Result<()> {
    let grow = state.lacks_thread();
    state.threads += usize::from(grow);
    drop(state);
    WORK.notify_one();
    if grow {
        thread::spawn("cic-worker", serve).inspect_err(|_| STATE.lock().threads -= 1)?;
    }
    Ok(())
}

fn serve() {
    let mut state = STATE.lock();
    loop {
        let Some((queue, job)) = state.ready.pop_front() else {
            if state.threads - state.busy > MAX_IDLE {
                return state.threads -= 1;
            }
            WORK.wait(&mut state);
            continue;
        };
        state.busy += 1;
        MutexGuard::unlocked(&mut state, || thread::catch_panic(job));
        state.busy -= 1;
        match state.jobs.get_mut(&queue).and_then(VecDeque::pop_front) {
            Some(next) => state.ready.push_back((queue, next)),
            None => _ = state.jobs.remove(&queue),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(30);

    #[test]
    fn blocked_queues_hold_up_only_their_own_jobs() {
        let (report, reports) = channel();
        let gates = Vec::from_iter((0..3 * MAX_IDLE).map(|device| {
            let ((open, opened), report) = (channel::<()>(), report.clone());
            Queue::Device(device).run(move || _ = opened.recv());
            Queue::Device(device).run(move || report.send(device).unwrap());
            open
        }));
        Queue::Quick.run(move || report.send(usize::MAX).unwrap());
        assert_eq!(reports.recv_timeout(PATIENCE), Ok(usize::MAX));
        for (device, gate) in gates.into_iter().enumerate() {
            drop(gate);
            assert_eq!(reports.recv_timeout(PATIENCE), Ok(device));
        }
    }
}
