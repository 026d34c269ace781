//! Queues jobs that need the GIL, for threads that do not hold it: log records, callbacks, and
//! references to drop.
//!
//! A job that arises inside a call from Python is run by that call as it returns. The rest go to one
//! daemon thread, which the interpreter knows of and can stop at exit.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::mpsc::{self, Receiver};

use parking_lot::{Condvar, Mutex};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::interpreter::ForeignCall;
use crate::scripts::Script;
use crate::{interpreter, signal_mask};

type Job = Box<dyn FnOnce(Python) + Send>;

static QUEUE: Mutex<Vec<Job>> = Mutex::new(Vec::new());
static ARRIVED: Condvar = Condvar::new();
/// The pid of the process that has the daemon thread, or 0.
static DAEMON_PID: AtomicU32 = AtomicU32::new(0);
/// It cannot start if the library's first use is during exit.
static DAEMON_RUNS: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// `Some` inside [`run_after`].
    static DEFERRED: RefCell<Option<Vec<Job>>> = const { RefCell::new(None) };
    static IS_DAEMON: Cell<bool> = const { Cell::new(false) };
}

/// Has `work` run with the GIL, soon. Never waits for it.
pub fn send(work: impl FnOnce(Python) + Send + 'static) {
    let mut job = Some(Box::new(work) as Job);
    let _ = DEFERRED.try_with(|deferred| {
        deferred.borrow_mut().as_mut().map(|deferred| deferred.extend(job.take()))
    });
    let Some(job) = job else { return };
    // A forked child has no such thread, and may have inherited the lock.
    if ![0, std::process::id()].contains(&DAEMON_PID.load(Relaxed)) {
        return std::mem::forget(job);
    }
    QUEUE.lock().push(job);
    ARRIVED.notify_one();
}

/// Gets a message when the jobs that are now queued have run. `None` if this thread cannot wait for that.
pub fn after_queued_jobs() -> Option<Receiver<()>> {
    if IS_DAEMON.get() || interpreter::is_exiting() || !DAEMON_RUNS.load(Relaxed) {
        return None;
    }
    let (report, done) = mpsc::channel();
    QUEUE.lock().push(Box::new(move |_| _ = report.send(())));
    ARRIVED.notify_one();
    Some(done)
}

/// Runs `work`, and then the jobs that it has sent from this thread.
#[inline]
pub fn run_after<T>(py: Python, work: impl FnOnce() -> T) -> T {
    struct RunOnDrop<'py>(Python<'py>, Option<Vec<Job>>);
    impl Drop for RunOnDrop<'_> {
        #[inline]
        fn drop(&mut self) {
            if let Some(jobs) = DEFERRED.replace(self.1.take()).filter(|all| !all.is_empty()) {
                run_all(self.0, jobs);
            }
        }
    }
    let _run_on_drop = RunOnDrop(py, DEFERRED.replace(Some(Vec::new())));
    work()
}

/// Runs `work` now, on a thread that holds the GIL but cannot raise, and reports its error.
pub fn run_in_destructor<T>(work: impl FnOnce(Python) -> PyResult<T>) -> Option<T> {
    Python::attach(|py| keeping_exception(py, || report(py, work(py))))
}

fn run_all(py: Python, jobs: Vec<Job>) {
    keeping_exception(py, || jobs.into_iter().for_each(|job| job(py)));
}

/// A destructor may be running with an exception on its way up, which must outlast `work`.
fn keeping_exception<T>(_py: Python, work: impl FnOnce() -> T) -> T {
    let _foreign = ForeignCall::begin();
    let [mut class, mut value, mut traceback] = [null_mut(); 3];
    #[allow(deprecated, reason = "their successors are not in the ABI of 3.11")]
    // SAFETY: the GIL is held, and what is fetched is put back once.
    unsafe {
        ffi::PyErr_Fetch(&mut class, &mut value, &mut traceback);
        let result = work();
        ffi::PyErr_Restore(class, value, traceback);
        result
    }
}

/// For the outcome of a job, which has no caller to raise to.
pub fn report<T>(py: Python, outcome: PyResult<T>) -> Option<T> {
    match outcome {
        Ok(value) => return Some(value),
        Err(error) if error.is_instance_of::<pyo3::exceptions::PyKeyboardInterrupt>(py) => {
            // SAFETY: no preconditions. The main thread raises it again at its next check.
            unsafe { ffi::PyErr_SetInterrupt() }
        }
        Err(error) if !interpreter::is_exiting() => error.write_unraisable(py, None),
        Err(_) => {}
    }
    None
}

/// Starts the daemon thread, once.
pub fn start(py: Python) -> PyResult<()> {
    if DAEMON_PID.swap(std::process::id(), Relaxed) == 0 {
        let started = Script::Callbacks.call(py, "start_daemon", (wrap_pyfunction!(serve, py)?,));
        let started = started.inspect_err(|_| DAEMON_PID.store(0, Relaxed))?;
        DAEMON_RUNS.store(started.is_truthy()?, Relaxed);
    }
    Ok(())
}

#[pyfunction]
fn serve(py: Python) {
    signal_mask::block_all();
    IS_DAEMON.set(true);
    loop {
        let jobs = py.detach(|| {
            let mut queue = QUEUE.lock();
            ARRIVED.wait_while(&mut queue, |queue| queue.is_empty());
            std::mem::take(&mut *queue)
        });
        run_all(py, jobs);
    }
}

/// A reference that any thread may drop.
pub struct Owner(ManuallyDrop<Py<PyAny>>);

impl Owner {
    pub fn new(object: &Bound<PyAny>) -> Self {
        Self(ManuallyDrop::new(object.clone().unbind()))
    }

    pub fn get(&self) -> &Py<PyAny> {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let object = unsafe { ManuallyDrop::take(&mut self.0) };
        send(move |py| object.drop_ref(py));
    }
}
