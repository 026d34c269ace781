//! Contexts, and each thread's stack of them.

mod calls;

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

pub use self::calls::*;
use super::Driver;
use super::slab::{self, Slab};
use crate::abi::{CONTEXT_IS_DESTROYED, INVALID_CONTEXT, OUT_OF_MEMORY, Outcome, require};

#[derive(Default)]
pub struct Context {
    handle: AtomicU64,
    /// Zero while inactive; new at each activation.
    id: AtomicU64,
    gpu: AtomicUsize,
    ordinal: AtomicUsize,
    retains: AtomicU64,
    flags: AtomicU32,
    /// A bit for each GPU whose ordinary memory this context's kernels may use.
    pub peers: AtomicU32,
    pub legacy_stream: AtomicU64,
    /// Unfinished work in the legacy stream and in those that synchronise with it.
    pub blocking_work: AtomicU64,
    /// The `Point` that all new work waits for, after `cuCtxWaitEvent`.
    pub barrier: AtomicU64,
}

/// A context's slot is never recycled, so a stream or event can always find its own.
pub struct Contexts {
    slab: Slab<Context>,
    primaries: Vec<u64>,
    /// The latest id. Held while a context is activated or deactivated.
    last_id: Mutex<u64>,
}

/// Ties a stream or event to one activation of a context.
#[derive(Default)]
pub struct Owner {
    index: AtomicUsize,
    id: AtomicU64,
}

/// Has no destructor, so it works in exit handlers and other thread-local destructors.
struct Stack {
    depth: Cell<usize>,
    contexts: [Cell<Option<&'static Context>>; 64],
}

thread_local!(static STACK: Stack = const { Stack { depth: Cell::new(0), contexts: [const { Cell::new(None) }; 64] } });

impl Stack {
    #[inline]
    fn top(&self) -> Option<&'static Context> {
        self.contexts.get(self.depth.get().wrapping_sub(1))?.get()
    }

    fn push(&self, context: &'static Context) -> Outcome {
        self.contexts.get(self.depth.get()).ok_or(OUT_OF_MEMORY)?.set(Some(context));
        self.depth.set(self.depth.get() + 1);
        Ok(())
    }

    fn pop(&self) -> Option<&'static Context> {
        self.top().inspect(|_| self.depth.set(self.depth.get() - 1))
    }
}

impl Context {
    pub fn handle(&self) -> u64 {
        self.handle.load(Relaxed)
    }

    #[inline]
    pub fn id(&self) -> u64 {
        self.id.load(Acquire)
    }

    pub fn gpu(&self) -> usize {
        self.gpu.load(Relaxed)
    }

    pub fn ordinal(&self) -> usize {
        self.ordinal.load(Relaxed)
    }

    #[inline]
    pub(super) fn active(&self) -> Outcome<&Self> {
        require(self.id() != 0, CONTEXT_IS_DESTROYED).map(|()| self)
    }
}

impl Owner {
    pub fn set(&self, context: &Context) {
        self.index.store(slab::index_of(context.handle()), Relaxed);
        self.id.store(context.id(), Relaxed);
    }

    #[inline]
    pub fn is(&self, context: &Context) -> bool {
        self.id.load(Relaxed) == context.id()
    }

    /// Detaches a destroyed object, so that a later reset passes it by.
    pub fn clear(&self) {
        self.id.store(u64::MAX, Relaxed);
    }

    #[inline]
    pub fn get<'a>(&self, driver: &'a Driver) -> Outcome<&'a Context> {
        let context = driver.contexts.slab.at(self.index.load(Relaxed));
        require(self.is(context), CONTEXT_IS_DESTROYED).map(|()| context)
    }
}

impl Contexts {
    pub fn new(gpus: &[usize]) -> Outcome<Self> {
        let mut contexts =
            Self { slab: Slab::new(0x10), primaries: Vec::new(), last_id: Mutex::new(0) };
        contexts.primaries = gpus
            .iter()
            .enumerate()
            .map(|(ordinal, &gpu)| contexts.add(ordinal, gpu))
            .collect::<Outcome<_>>()?;
        Ok(contexts)
    }

    fn add(&self, ordinal: usize, gpu: usize) -> Outcome<u64> {
        self.slab.insert(|handle, context| {
            context.handle.store(handle, Relaxed);
            context.gpu.store(gpu, Relaxed);
            context.ordinal.store(ordinal, Relaxed);
        })
    }
}

impl Driver {
    /// The calling thread's context, which must be active.
    #[inline]
    pub(super) fn current(&self) -> Outcome<&'static Context> {
        STACK.with(Stack::top).ok_or(INVALID_CONTEXT)?.active()
    }

    /// The same for a call that [`Config::context_optional`](crate::Config::context_optional) covers.
    #[inline]
    pub(super) fn current_if_needed(&self) -> Outcome<Option<&'static Context>> {
        match self.current() {
            Err(INVALID_CONTEXT) if self.config.context_optional => Ok(None),
            current => current.map(Some),
        }
    }

    #[inline]
    pub(super) fn context(&self, handle: u64) -> Outcome<&Context> {
        self.contexts.slab.get(handle).ok_or(INVALID_CONTEXT)
    }

    pub(super) fn context_or_current(&self, handle: u64) -> Outcome<&Context> {
        if handle == 0 { self.current() } else { self.context(handle)?.active() }
    }

    fn primary(&self, device: i32) -> Outcome<&Context> {
        self.gpu(device)?;
        self.context(self.contexts.primaries[device as usize])
    }

    fn activate(&self, context: &Context, last_id: &mut u64) {
        if context.id() == 0 {
            std::thread::sleep(Duration::from_millis(self.config.context_delay_ms));
            *last_id += 1;
            context.peers.store(1 << context.gpu(), Relaxed);
            context.barrier.store(0, Relaxed);
            context.id.store(*last_id, Release);
            self.resources().active_contexts[context.ordinal()].add(1);
        }
    }

    fn deactivate(&self, context: &Context) {
        if context.id() != 0 {
            self.wait_to_free(context);
            self.memory().drop_context(self, context);
            self.drop_streams(context);
            self.drop_events(context);
            self.drop_modules(context);
            context.id.store(0, Release);
            self.resources().active_contexts[context.ordinal()].sub(1);
        }
    }
}
