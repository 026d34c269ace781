//! Carries work that needs the GIL from threads that do not hold it: log records, callbacks, and
//! references to drop.
//!
//! What arises inside a call from Python is done by that call as it returns. The rest goes to one
//! daemon thread, which the interpreter knows of and can stop at exit.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use parking_lot::{Condvar, Mutex};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::host::{self, Script};
use crate::wait;

type Parcel = Box<dyn FnOnce(Python) + Send>;

/// Log records that may wait for the GIL. Any more are dropped.
const MAX_RECORDS: usize = 4096;

static QUEUE: Mutex<Vec<Parcel>> = Mutex::new(Vec::new());
static ARRIVED: Condvar = Condvar::new();
/// The pid of the process that has the daemon thread, or 0.
static HOME: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// `Some` inside [`collecting`].
    static COLLECTED: RefCell<Option<Vec<Parcel>>> = const { RefCell::new(None) };
}

/// Has `work` run with the GIL, soon. Never waits for it.
pub fn send(work: impl FnOnce(Python) + Send + 'static) {
    let mut parcel = Some(Box::new(work) as Parcel);
    let _ = COLLECTED.try_with(|collected| {
        collected.borrow_mut().as_mut().map(|collected| collected.extend(parcel.take()))
    });
    let Some(parcel) = parcel else { return };
    // A forked child has no such thread, and may have inherited the lock.
    if ![0, std::process::id()].contains(&HOME.load(Relaxed)) {
        return std::mem::forget(parcel);
    }
    QUEUE.lock().push(parcel);
    ARRIVED.notify_one();
}

/// Runs `work`, and then what that has sent from this thread.
#[inline]
pub fn collecting<T>(py: Python, work: impl FnOnce() -> T) -> T {
    struct Collection<'py>(Python<'py>, Option<Vec<Parcel>>);
    impl Drop for Collection<'_> {
        #[inline]
        fn drop(&mut self) {
            if let Some(parcels) = COLLECTED.replace(self.1.take()).filter(|all| !all.is_empty()) {
                deliver(self.0, parcels);
            }
        }
    }
    let _collection = Collection(py, COLLECTED.replace(Some(Vec::new())));
    work()
}

fn deliver(py: Python, parcels: Vec<Parcel>) {
    let [mut class, mut value, mut traceback] = [null_mut(); 3];
    // A destructor may be running with an exception on its way up, which must outlast the parcels.
    #[allow(deprecated, reason = "their successors are not in the ABI of 3.11")]
    // SAFETY: the GIL is held, and what is fetched is put back once.
    unsafe {
        ffi::PyErr_Fetch(&mut class, &mut value, &mut traceback);
        parcels.into_iter().for_each(|parcel| parcel(py));
        ffi::PyErr_Restore(class, value, traceback);
    }
}

/// For the outcome of a parcel, which has no caller to raise to.
pub fn report<T>(py: Python, outcome: PyResult<T>) {
    match outcome {
        Err(error) if error.is_instance_of::<pyo3::exceptions::PyKeyboardInterrupt>(py) => {
            // SAFETY: no preconditions. The main thread raises it again at its next check.
            unsafe { ffi::PyErr_SetInterrupt() }
        }
        Err(error) if !host::is_exiting() => error.write_unraisable(py, None),
        _ => {}
    }
}

/// Starts the daemon thread, once.
pub fn start(py: Python) -> PyResult<()> {
    if HOME.swap(std::process::id(), Relaxed) == 0 {
        let started = Script::Callbacks.call(py, "start_daemon", (wrap_pyfunction!(serve, py)?,));
        started.inspect_err(|_| HOME.store(0, Relaxed))?;
    }
    Ok(())
}

#[pyfunction]
fn serve(py: Python) {
    wait::block_signals();
    loop {
        let parcels = py.detach(|| {
            let mut queue = QUEUE.lock();
            ARRIVED.wait_while(&mut queue, |queue| queue.is_empty());
            std::mem::take(&mut *queue)
        });
        deliver(py, parcels);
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
        send(move |py| host::release(py, object));
    }
}

/// Sends the core's log to the logger `cuda_ipc_cache`, which does the filtering.
pub fn forward_logs() {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(log::LevelFilter::Debug);
    }
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        static WAITING: AtomicUsize = AtomicUsize::new(0);
        if WAITING.fetch_update(Relaxed, Relaxed, |n| (n < MAX_RECORDS).then_some(n + 1)).is_err() {
            return;
        }
        // From 40 for an error to 10 for debugging, as `logging` counts.
        let (level, text) = (50 - 10 * record.level() as usize, record.args().to_string());
        send(move |py| {
            WAITING.fetch_sub(1, Relaxed);
            if !host::is_exiting() {
                report(py, Script::Callbacks.call(py, "log", (level, text)));
            }
        });
    }

    fn flush(&self) {}
}
