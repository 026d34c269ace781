//! The state of the process, from initialisation to exit. Every layer asks; `cleanup` moves it on.
//!
//! A `Drop` may run on any thread at any time, so it keeps to three rules:
//!
//! 1. In a [forked child](is_forked_child) it does nothing. Locks may have been inherited held, and
//!    the resources are the parent's.
//! 2. It gives things back to the driver only through `driver::release`, and starts no GPU work
//!    unless [`may_call_driver`]. What it cannot give back, it leaves to the driver.
//! 3. It waits for no peer once the process [is exiting](is_exiting).

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::{Config, Error, PeerId, Result};

/// Initialisation has succeeded.
const STARTED: u8 = 2;
/// Teardown has begun.
const SHUT_DOWN: u8 = 4;
/// The exit hook has begun.
const EXITING: u8 = 8;
/// This is a forked child.
const FORKED: u8 = 16;
/// Some call has answered `CUDA_ERROR_DEINITIALIZED`.
const DRIVER_GONE: u8 = 32;

static FLAGS: AtomicU8 = AtomicU8::new(0);
static EXIT_THREAD: AtomicUsize = AtomicUsize::new(0);
static PROCESS: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

/// What initialisation fixes.
pub struct Process {
    pub config: Config,
    pub id: PeerId,
    /// Every secret of this process derives from this one, which never leaves it.
    pub master_secret: [u64; 2],
}

#[inline(always)]
fn is(flags: u8) -> bool {
    FLAGS.load(Ordering::Acquire) & flags != 0
}

/// Says whether the flag was clear before.
fn set(flag: u8) -> bool {
    FLAGS.fetch_or(flag, Ordering::SeqCst) & flag == 0
}

pub fn has_started() -> bool {
    is(STARTED)
}

#[inline(always)]
pub fn is_shut_down() -> bool {
    is(SHUT_DOWN)
}

#[inline(always)]
pub fn is_exiting() -> bool {
    is(EXITING)
}

#[inline(always)]
pub fn is_forked_child() -> bool {
    is(FORKED)
}

pub fn driver_is_gone() -> bool {
    is(DRIVER_GONE)
}

/// Whether any thread can count on a driver call being made. After `shutdown` that still holds.
#[inline(always)]
pub fn may_call_driver() -> bool {
    !is(FORKED | EXITING | DRIVER_GONE)
}

// Each of these says whether it made the change.

pub fn mark_started() -> bool {
    set(STARTED)
}

pub fn mark_shut_down() -> bool {
    set(SHUT_DOWN)
}

pub fn mark_forked() -> bool {
    set(FORKED)
}

pub fn mark_driver_gone() -> bool {
    set(DRIVER_GONE)
}

/// Whether new work may start.
#[inline(always)]
pub fn is_running() -> bool {
    FLAGS.load(Ordering::Acquire) == STARTED
}

/// Fails if the library has stopped for good.
#[inline]
pub fn check() -> Result<()> {
    if is(FORKED | SHUT_DOWN | DRIVER_GONE) { Err(why_stopped()) } else { Ok(()) }
}

/// For calls that only finish earlier work, and so stay legal after `shutdown`.
#[inline]
pub fn check_not_forked() -> Result<()> {
    if is(FORKED) { Err(Error::Forked) } else { Ok(()) }
}

#[cold]
pub fn why_stopped() -> Error {
    if is(FORKED) {
        Error::Forked
    } else if is(DRIVER_GONE) {
        Error::DriverShutDown
    } else {
        Error::ShutDown
    }
}

/// Marks the calling thread as the one that runs the exit handlers.
pub fn begin_exit() {
    EXIT_THREAD.store(this_thread(), Ordering::SeqCst);
    set(EXITING);
}

/// Whether another thread is running the exit handlers. The driver is about to go at a moment that
/// this thread cannot know, so it must make no more driver calls.
pub fn other_thread_is_exiting() -> bool {
    is(EXITING) && EXIT_THREAD.load(Ordering::SeqCst) != this_thread()
}

#[inline(always)]
pub fn this_thread() -> usize {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Installs what an attempt at initialisation has chosen. The watchdog may be reading an earlier
/// attempt's, so none is ever freed; instead, an attempt reuses any that has the same settings.
pub fn install(process: Process) {
    static ATTEMPTS: Mutex<BTreeMap<String, &'static Process>> = Mutex::new(BTreeMap::new());
    let settings = format!("{:?}", process.config);
    let kept = *ATTEMPTS.lock().entry(settings).or_insert_with(|| Box::leak(Box::new(process)));
    PROCESS.store(ptr::from_ref(kept).cast_mut(), Ordering::Release);
}

/// # Panics
/// Before initialisation has begun, which every entry point does first.
#[inline]
pub fn process() -> &'static Process {
    // SAFETY: the pointer is null or from `install`, which leaks it.
    unsafe { PROCESS.load(Ordering::Acquire).as_ref() }.expect("the library is initialised")
}

pub fn config() -> &'static Config {
    &process().config
}
