//! Keeps the interpreter's exit from aborting the process.
//!
//! Any Python code may give up the GIL, and nearly any call of the C API may run Python code: an
//! `__index__`, a `__del__`, the garbage collector. Before 3.14, a daemon thread that asks for the
//! GIL back during exit is ended with `pthread_exit`. glibc then unwinds its stack, which aborts
//! the process at a Rust frame or a `noexcept` C++ one. So a thread that is inside this module
//! sleeps for ever instead, as every daemon thread does from 3.14.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::OnceLock;

use pyo3::ffi;

/// What the unwinder asks about each frame: version, actions, exception class, exception, context.
type Personality = unsafe extern "C" fn(c_int, c_int, u64, *mut c_void, *mut c_void) -> c_int;

/// `_UA_FORCE_UNWIND`: the thread is being ended, and no panic is under way.
const FORCE_UNWIND: c_int = 8;

/// Room for a `struct _pthread_cleanup_buffer`.
type CleanupBuffer = [usize; 4];

unsafe extern "C" {
    /// The writable pointer through which this shared object's frames, and no others, name their
    /// personality routine.
    #[link_name = "DW.ref.rust_eh_personality"]
    static mut PERSONALITY: Personality;

    fn _pthread_cleanup_push(
        buffer: *mut CleanupBuffer,
        handler: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(buffer: *mut CleanupBuffer, execute: c_int);
}

static RUST_PERSONALITY: OnceLock<Personality> = OnceLock::new();

/// From now on, `pthread_exit` stops at the first frame of ours that has anything to clean up. That
/// covers every call from Python, since each begins with a frame that catches panics.
pub fn stop_thread_exit_at_our_frames() {
    unsafe extern "C" fn personality(
        version: c_int,
        actions: c_int,
        class: u64,
        exception: *mut c_void,
        context: *mut c_void,
    ) -> c_int {
        if actions & FORCE_UNWIND != 0 {
            sleep_for_ever(null_mut());
        }
        // SAFETY: the arguments are the unwinder's own.
        unsafe { RUST_PERSONALITY.wait()(version, actions, class, exception, context) }
    }
    // SAFETY: it runs once, as the module is imported, before any other thread can be in our code.
    RUST_PERSONALITY.get_or_init(|| unsafe { (&raw mut PERSONALITY).replace(personality) });
}

/// While it lives, `pthread_exit` stops before it unwinds any frame at all. It goes around calls
/// into other libraries, whose C++ frames would abort before the unwinding reached ours: PyTorch
/// takes the GIL back in destructors. Guards are locals, and so end in reverse order.
pub struct ForeignCall {
    /// Null inside another guard, which serves for both.
    buffer: *mut CleanupBuffer,
}

thread_local!(static IS_GUARDED: Cell<bool> = const { Cell::new(false) });

impl ForeignCall {
    #[inline]
    pub fn begin() -> Self {
        if IS_GUARDED.replace(true) {
            return Self { buffer: null_mut() };
        }
        // glibc runs a handler once the unwinding has passed its buffer, and so runs it first if
        // the buffer is not on the stack.
        let buffer = Box::into_raw(Box::<CleanupBuffer>::new_uninit()).cast();
        // SAFETY: the call fills the buffer, which lives until `drop` has popped it.
        unsafe { _pthread_cleanup_push(buffer, sleep_for_ever, null_mut()) };
        Self { buffer }
    }
}

impl Drop for ForeignCall {
    #[inline]
    fn drop(&mut self) {
        if self.buffer.is_null() {
            return;
        }
        IS_GUARDED.set(false);
        // SAFETY: `begin` made the buffer, and it is the last that this thread pushed.
        unsafe {
            _pthread_cleanup_pop(self.buffer, 0);
            drop(Box::from_raw(self.buffer.cast::<MaybeUninit<CleanupBuffer>>()));
        }
    }
}

extern "C" fn sleep_for_ever(_: *mut c_void) {
    loop {
        // SAFETY: no preconditions.
        unsafe { libc::pause() };
    }
}

/// Whether the interpreter has begun to finalise. What is dropped from then on is left to the
/// core's exit path, which waits for no peer.
pub fn is_exiting() -> bool {
    // SAFETY: it reads a flag, on any thread and at any time.
    unsafe { ffi::Py_IsInitialized() == 0 }
}
