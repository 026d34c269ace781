//! Moves lists of blocks through the cache.

mod arrays;
mod blocks;
mod engine;
mod future;
mod kernel;
mod last_post;
mod local;
mod method;
mod one_block;
mod op;
mod overlap;
mod page_pattern;
mod pages;
mod pattern;
mod plan;
mod post;
mod queue;
mod spare;
mod table;
mod table_pool;
mod touched;

use std::borrow::{Borrow, Cow};
use std::sync::Arc;
use std::time::Duration;

pub use blocks::{Block, Layer, MAX_BLOCKS, Pages, Strided};
pub use future::Completion;
use kernel::Kernel;
use last_post::{LastPost, State};
pub use method::CopyMethod;
pub use op::Op;
pub use pages::{LocalPages, PageAxes};
use plan::{Plan, lease_first};
pub use post::Post;
pub use queue::{CopyQueue, Done};

use crate::cache::MappedRange;
use crate::completion::{Guard, PolledMutex};
use crate::monitor::wait::Deadline;
use crate::{Error, RegionCache, RemoteKey, Result, runtime};

/// A read or a write of a list of blocks, checked once and posted any number of times.
///
/// While in flight it holds its leases and its [guard](Transfer::keep_alive), even if it is dropped
/// or a wait times out. While idle it holds no lease, so it never keeps an exporter waiting.
///
/// Where destinations overlap, the last block, array or page in the list wins. A destination that
/// overlaps a source is refused.
///
/// ```
/// use cuda_ipc_cache::{Block, Op, Post, RegionCache, SharedBuffer, Transfer};
/// use std::time::Duration;
/// # let mut config = cuda_ipc_cache::Config::default();
/// # config.driver = unsafe { cuda_ipc_cache::DriverSource::linked(cuda_ipc_cache_sim::resolve) };
/// # cuda_ipc_cache::init(config)?;
/// # let theirs = SharedBuffer::new(0, 4096)?;
/// # theirs.write(0, b"one two")?;
/// # let key = theirs.key().clone();
///
/// let local = SharedBuffer::new(0, 4096)?;
/// let blocks = [
///     Block { local_ptr: local.ptr(), remote_offset: 4, len: 3, key_index: 0 },
///     Block { local_ptr: local.ptr() + 3, remote_offset: 0, len: 3, key_index: 0 },
/// ];
/// // SAFETY: `local` outlives the wait.
/// let transfer = unsafe { Transfer::prepare(RegionCache::global()?, Op::Read, 0, &[key], blocks)? };
/// transfer.post(Post::now())?;
/// transfer.wait(Duration::from_secs(10))?;
///
/// let mut bytes = [0; 6];
/// local.read(0, &mut bytes)?;
/// assert_eq!(&bytes, b"twoone");
/// # Ok::<(), cuda_ipc_cache::Error>(())
/// ```
pub struct Transfer {
    cache: Cow<'static, RegionCache>,
    op: Op,
    device: usize,
    kernel: Option<Arc<Kernel>>,
    guard: Option<Guard>,
    state: PolledMutex<State>,
}

impl Transfer {
    /// Checks each block on both sides, maps the keys that they use, and merges neighbours. An error
    /// names the block, and nothing has been copied. `device` is the GPU that does the copying.
    ///
    /// [`Strided::blocks`] and [`Pages::blocks`] describe regular lists in a few words.
    ///
    /// # Safety
    /// Whenever the transfer is in flight, the local ranges must be allocated, and for a read, be the
    /// caller's to write. [`Transfer::keep_alive`] can see to the first.
    #[inline(always)]
    pub unsafe fn prepare<K: Borrow<RemoteKey>>(
        cache: &RegionCache,
        op: Op,
        device: usize,
        keys: &[K],
        blocks: impl IntoIterator<Item = impl Borrow<Block>>,
    ) -> Result<Self> {
        runtime::check()?;
        let blocks = blocks.into_iter();
        let mut plan =
            spare::take(op, blocks.size_hint().1.map(|n| n.saturating_mul(spare::BLOCK_BYTES)));
        plan.add_blocks((cache, device), keys, blocks)?;
        Self::of(cache, device, plan)
    }

    #[inline(always)]
    fn of(cache: &RegionCache, device: usize, mut plan: Box<Plan>) -> Result<Self> {
        let (op, kernel) = (plan.op, CopyMethod::Auto.kernel_for(&mut plan, device)?);
        let state = PolledMutex::new(State { plan: Some(plan), last_post: LastPost::NotPosted });
        Ok(Self { cache: cache.retain(), op, device, kernel, guard: None, state })
    }

    /// Chooses the method for later posts, and returns the one that they will use. That is
    /// [`CopyMethod::Batch`] if the kernel does not load, or cannot reach the local memory.
    pub fn set_method(&mut self, method: CopyMethod) -> Result<CopyMethod> {
        runtime::check()?;
        if let Some(plan) = &mut self.state.get_mut().plan {
            self.kernel = method.kernel_for(plan, self.device)?;
        }
        Ok(self.method())
    }

    /// The method that posts will use, which is never [`CopyMethod::Auto`].
    #[inline]
    pub fn method(&self) -> CopyMethod {
        if self.kernel.is_some() { CopyMethod::Kernel } else { CopyMethod::Batch }
    }

    /// Keeps `guard` until the transfer has been dropped, and the GPU has done its last post.
    pub fn keep_alive(&mut self, guard: impl Send + Sync + 'static) {
        self.guard = Some(Arc::new(Box::new((self.guard.take(), guard))));
        if let LastPost::InFlight(tracker) = &self.state.get_mut().last_post
            && !runtime::is_forked_child()
        {
            tracker.keep(&self.guard);
        }
    }

    /// Whether a post asks an exporter about its pages, as for a [checked](crate::RegisterOptions::checked)
    /// key. See [`Post::check_within`].
    pub fn is_checked(&self) -> bool {
        !runtime::is_forked_child()
            && self.state.lock().plan.as_ref().is_some_and(|plan| {
                plan.keys().any(RemoteKey::is_checked)
                    || plan.locals.mappings.iter().any(MappedRange::is_checked)
            })
    }

    /// Does a post's check of the pages, and copies nothing. The next post checks again, but
    /// finds the new pages mapped. It holds up no post while it waits for an exporter's answer.
    pub fn check_pages(&self, timeout: Duration) -> Result<()> {
        runtime::check()?;
        let (deadline, mut leases) = (Deadline::after(timeout), Vec::new());
        let mut state = self.state.lock();
        let plan = state.plan.as_mut().ok_or(Error::InFlight)?;
        let mapper = (&*self.cache, self.device);
        plan.lease(mapper, &mut leases, |keys| lease_first(mapper, keys, deadline))?;
        let touched = plan.touched(self.device)?.clone();
        drop(state);
        touched.make_current(&leases, deadline)
    }

    /// The keys that the next post would have to map again, and so wait for their exporters.
    pub fn missing_keys(&self) -> Vec<RemoteKey> {
        if runtime::is_forked_child() {
            return Vec::new();
        }
        let state = self.state.lock();
        let keys = state.plan.iter().flat_map(|plan| plan.keys());
        keys.filter(|key| !self.cache.contains(key, self.device)).cloned().collect()
    }
}

impl Drop for Transfer {
    #[inline]
    fn drop(&mut self) {
        let Some(plan) = self.state.get_mut().plan.take() else { return };
        if runtime::is_forked_child() {
            // The guard's memory is the parent's.
            return std::mem::forget(self.guard.take());
        }
        spare::put_back(plan);
    }
}

impl std::fmt::Debug for Transfer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Transfer")
            .field("op", &self.op)
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}
