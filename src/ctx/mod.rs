//! Devices and their primary contexts. Whatever runs here leaves the calling thread's context stack
//! and capture mode as it found them.

mod captures;
mod device;
mod graph;
mod marks;
mod stream;

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

pub use device::{
    DeviceInfo, DriverInfo, GpuId, check_supported, current_device, device_of, driver_info,
};
pub use graph::keep_for_graph;
pub use marks::{
    ExpectedCapture, await_marked_work, mark_all_work, marked_work_is_done, protect_capture,
    protect_captures_on,
};
pub use stream::{
    AsStream, GpuEvent, OwnedStream, PinnedWords, Stream, read_device, staged, synchronize,
    write_device,
};

use crate::cleanup::{self, Teardown};
use crate::driver::{self, RawContext};
use crate::{DriverCode, Error, Result, runtime};

/// One retained primary context. A device reset ends it, and the next [`Context::of`] makes another.
#[derive(Debug)]
pub struct Context {
    pub ordinal: usize,
    pub device: i32,
    pub raw: RawContext,
    /// Unlike `raw`, this changes with a reset.
    pub id: u64,
    forgotten: AtomicBool,
}

static CONTEXTS: LazyLock<Mutex<Vec<Option<Arc<Context>>>>> = LazyLock::new(|| {
    cleanup::join(&Contexts);
    Mutex::default()
});

impl Context {
    /// The primary context of a device, which is created if need be.
    pub fn of(ordinal: usize) -> Result<Arc<Self>> {
        if let Some(context) = Self::known(ordinal).filter(|context| !context.was_reset()) {
            return Ok(context);
        }
        // Creating a context takes a second, so no lock is held, and two threads may both retain.
        let new = Arc::new(Self::retain(ordinal)?);
        let mut contexts = CONTEXTS.lock();
        if contexts.len() <= ordinal {
            contexts.resize(ordinal + 1, None);
        }
        if runtime::is_shut_down() {
            return Ok(new);
        }
        let (kept, _spare) = match contexts[ordinal].take() {
            Some(old) if old.id == new.id && !old.is_forgotten() => (old, Some(new)),
            old => (new, old),
        };
        contexts[ordinal] = Some(kept.clone());
        drop(contexts);
        Ok(kept)
    }

    /// The context that was last used for a device. Makes no driver call, so it may have been reset.
    pub fn known(ordinal: usize) -> Option<Arc<Self>> {
        CONTEXTS.lock().get(ordinal).cloned().flatten()
    }

    pub fn check_ordinal(ordinal: usize) -> Result<()> {
        let count = driver::device_count()?;
        if ordinal < count { Ok(()) } else { Err(Error::InvalidDevice { device: ordinal, count }) }
    }

    /// A reference of its own to the primary context, which is not kept for others.
    pub fn retain(ordinal: usize) -> Result<Self> {
        Self::check_ordinal(ordinal)?;
        let device = driver::device(ordinal)?;
        let _relaxed = RelaxedCapture::new()?;
        let raw = driver::retain_primary(device)?;
        let mut context = Self { ordinal, device, raw, id: 0, forgotten: AtomicBool::new(false) };
        context.id = driver::context_id(raw)?;
        Ok(context)
    }

    /// Whether the host has reset the device, and so destroyed all that this context owned.
    pub fn was_reset(&self) -> bool {
        if self.is_forgotten() {
            return true;
        }
        let reset = match driver::context_id(self.raw) {
            Ok(id) => id != self.id,
            Err(error) => error.driver_code() == Some(DriverCode::CONTEXT_IS_DESTROYED),
        };
        if reset {
            self.forgotten.store(true, Ordering::Release);
        }
        reset
    }

    /// Whether a reset has been noticed. Makes no driver call.
    #[inline]
    pub fn is_forgotten(&self) -> bool {
        self.forgotten.load(Ordering::Acquire)
    }

    /// Makes this context current, for calls that may allocate or block.
    pub fn enter(&self) -> Result<(Current, RelaxedCapture)> {
        Ok((Current::new(self.raw)?, RelaxedCapture::new()?))
    }

    /// Gives back something that this context owns, unless a reset has already destroyed it.
    pub fn release(&self, what: &str, give_back: impl FnOnce() -> Result<()>) {
        driver::release(what, || {
            if self.was_reset() {
                return Ok(());
            }
            let _entered = self.enter()?;
            give_back()
        });
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        driver::release("a primary context", || {
            let _relaxed = RelaxedCapture::new()?;
            // SAFETY: `retain` retained it, and whatever uses it holds this `Context`.
            unsafe { driver::release_primary(self.device) }
        });
    }
}

struct Contexts;

impl Teardown for Contexts {
    /// Each context is released when its last holder is gone.
    fn forget(&self, device: Option<usize>) {
        let mut contexts = CONTEXTS.lock();
        let chosen =
            contexts.iter_mut().enumerate().filter(|(i, _)| device.is_none_or(|d| d == *i));
        let taken: Vec<_> = chosen.filter_map(|(_, context)| context.take()).collect();
        drop(contexts);
        for context in &taken {
            // Notes a reset for those who still hold the context.
            context.was_reset();
        }
    }
}

/// Keeps a context current on this thread.
pub struct Current {
    pushed: bool,
    thread_bound: PhantomData<*const ()>,
}

impl Current {
    #[inline(always)]
    pub fn new(context: RawContext) -> Result<Self> {
        let pushed = driver::current_context()? != context;
        if pushed {
            driver::push_context(context)?;
        }
        Ok(Self { pushed, thread_bound: PhantomData })
    }

    /// For queries that any context can answer: the thread's own, or else that of `ordinal`.
    pub fn any(ordinal: usize) -> Result<(Self, Option<Arc<Context>>)> {
        if driver::current_context()? != RawContext::default() {
            return Ok((Self { pushed: false, thread_bound: PhantomData }, None));
        }
        let context = Context::of(ordinal)?;
        Ok((Self::new(context.raw)?, Some(context)))
    }
}

impl Drop for Current {
    #[inline(always)]
    fn drop(&mut self) {
        if self.pushed && driver::pop_context().is_err() {
            // Many calls can report an earlier failure in place of doing their work.
            driver::release("the thread's context stack", || driver::pop_context().map(drop));
        }
    }
}

/// Keeps this thread's calls from invalidating a graph capture on any thread.
pub struct RelaxedCapture {
    before: i32,
    thread_bound: PhantomData<*const ()>,
}

impl RelaxedCapture {
    const MODE: i32 = 2;

    #[inline(always)]
    pub fn new() -> Result<Self> {
        // Many calls can report an earlier failure in place of doing their work. If this one gave
        // up then, the release that waits for it would never be made.
        let relax = || driver::exchange_capture_mode(Self::MODE);
        Ok(Self { before: relax().or_else(|_| relax())?, thread_bound: PhantomData })
    }

    /// Makes one call in this mode, on a hot path: nothing is left to a drop, which may not be inlined, and
    /// the error is boxed, so that success stays in registers.
    #[inline(always)]
    pub fn during<T>(call: impl FnOnce() -> Result<T>) -> Result<T, Box<Error>> {
        let relaxed = ManuallyDrop::new(Self::new()?);
        let result = call().map_err(Box::new);
        relaxed.restore();
        result
    }

    #[inline(always)]
    fn restore(&self) {
        #[cold]
        #[inline(never)]
        fn try_again(mode: i32) {
            let restore = || driver::exchange_capture_mode(mode).map(drop);
            driver::release("the thread's capture mode", restore);
        }
        if self.before != Self::MODE && driver::exchange_capture_mode(self.before).is_err() {
            try_again(self.before);
        }
    }
}

impl Drop for RelaxedCapture {
    #[inline]
    fn drop(&mut self) {
        self.restore();
    }
}

/// Gives back something that belongs to no context.
pub fn release(what: &str, give_back: impl FnOnce() -> Result<()>) {
    driver::release(what, || {
        let _relaxed = RelaxedCapture::new()?;
        give_back()
    });
}
