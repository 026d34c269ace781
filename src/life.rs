//! Where the process stands between initialisation and exit. Every layer reads this; `cleanup`
//! moves it on.

use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicUsize, Ordering};

use crate::{Config, Error, PeerId, Result};

/// Initialisation has succeeded.
pub const STARTED: u8 = 2;
/// Teardown has begun.
pub const SHUT_DOWN: u8 = 4;
/// The exit hook has begun.
pub const EXITING: u8 = 8;
/// This is a forked child.
pub const FORKED: u8 = 16;
/// Some call has answered `CUDA_ERROR_DEINITIALIZED`.
pub const DRIVER_GONE: u8 = 32;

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

/// Whether any of `flags` is set.
#[inline(always)]
pub fn is(flags: u8) -> bool {
    FLAGS.load(Ordering::Acquire) & flags != 0
}

/// Sets `flags`, and says whether they were clear before.
pub fn set(flags: u8) -> bool {
    FLAGS.fetch_or(flags, Ordering::SeqCst) & flags == 0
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
pub fn is_bystander() -> bool {
    is(EXITING) && EXIT_THREAD.load(Ordering::SeqCst) != this_thread()
}

fn this_thread() -> usize {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Each attempt at initialisation installs its own settings; none is ever freed.
pub fn install(process: Process) {
    PROCESS.store(Box::into_raw(Box::new(process)), Ordering::Release);
}

/// # Panics
/// Before initialisation has begun, which every entry point sees to.
#[inline]
pub fn process() -> &'static Process {
    // SAFETY: the pointer is null or from `install`, which leaks it.
    unsafe { PROCESS.load(Ordering::Acquire).as_ref() }.expect("the library is initialised")
}

pub fn config() -> &'static Config {
    &process().config
}
