//! Gathers blocks that come one at a time into batches, for a data mover's progress loop.

mod batch;
mod check;
mod lane;
mod lanes;
mod unflushed;
mod wakeup;

use std::os::fd::{AsFd, BorrowedFd};

use batch::{Batch, QueuedBlock, RunKind};
use lane::Lane;
use lanes::Lanes;
use unflushed::Unflushed;
use wakeup::Wakeup;

use super::Op;
use super::plan::check_apart;
use crate::{Error, PeerId, RegionCache, RemoteKey, Result, runtime};

/// Batches kept for reuse, of at most 128 KiB each.
const MAX_SPARE: usize = 64;
/// Batches that one exporter may have outstanding.
const MAX_BATCHES: usize = 1 << 20;

/// Copies blocks in the order in which they were pushed, with few driver calls. No call waits for a
/// peer or for the GPU.
///
/// Each exporter's blocks run and complete in order, so a later one sees or overwrites the bytes of an
/// earlier one. Exporters do not wait for each other, except at a [fence](CopyQueue::fence). A key that
/// cannot be mapped fails only its own blocks.
///
/// A batch of 8 or more blocks goes to the library's kernels, which the first such batch starts to load
/// in the background. The driver's copies serve until then, and for a batch whose destinations overlap,
/// whose exporter is this process, or whose local memory a kernel cannot reach.
///
/// Blocks do not wait for any stream. Dropping the queue discards those that have not started; the
/// others run to their end, under their leases.
///
/// ```
/// use cuda_ipc_cache::{CopyQueue, Op, RegionCache, SharedBuffer};
/// # let mut config = cuda_ipc_cache::Config::default();
/// # config.driver = unsafe { cuda_ipc_cache::DriverSource::linked(cuda_ipc_cache_sim::resolve) };
/// # cuda_ipc_cache::init(config)?;
/// # let theirs = SharedBuffer::new(0, 4096)?;
/// # theirs.write(0, b"one two")?;
/// # let key = theirs.key().clone();
///
/// let local = SharedBuffer::new(0, 4096)?;
/// let mut queue = CopyQueue::new(RegionCache::global()?)?;
/// // SAFETY: `local` outlives the loop below.
/// unsafe {
///     queue.push(Op::Read, 0, local.ptr(), &key, 4..7, 1)?;
///     queue.push(Op::Read, 0, local.ptr() + 3, &key, 0..3, 2)?;
/// }
/// let mut tags = Vec::new();
/// while queue.is_busy(None) {
///     if let Some(done) = queue.poll()? {
///         done.result?;
///         tags.extend_from_slice(done.tags);
///     }
/// }
/// assert_eq!(tags, [1, 2]);
/// # let mut bytes = [0; 6];
/// # local.read(0, &mut bytes)?;
/// # assert_eq!(&bytes, b"twoone");
/// # Ok::<(), cuda_ipc_cache::Error>(())
/// ```
pub struct CopyQueue {
    cache: RegionCache,
    lanes: Lanes,
    /// The complete batch whose tags `poll` is handing out.
    reporting: Option<(PeerId, Box<Batch>)>,
    unflushed: Unflushed,
    #[allow(clippy::vec_box, reason = "a batch moves in and out by pointer")]
    spare: Vec<Box<Batch>>,
    wakeup: Wakeup,
}

/// Blocks or flushes of a [`CopyQueue`] that have ended in the same way.
#[derive(Debug)]
pub struct Done<'a> {
    /// Whose memory they concern.
    pub exporter: PeerId,
    /// Their tags, in order.
    pub tags: &'a [u64],
    /// After an error the destinations' bytes are undefined, but the GPU is done with them.
    pub result: Result<()>,
}

impl CopyQueue {
    /// An empty queue that maps its keys through `cache`.
    pub fn new(cache: &RegionCache) -> Result<Self> {
        runtime::check()?;
        Ok(Self {
            cache: cache.clone(),
            lanes: Lanes::default(),
            reporting: None,
            unflushed: Unflushed::default(),
            spare: Vec::new(),
            wakeup: Wakeup::new()?,
        })
    }

    /// Appends a copy between `local_ptr` and the bytes `remote` of the key's range, to be made by
    /// `device`. Unless this fails, [`CopyQueue::poll`] reports `tag` once.
    ///
    /// The copy starts at the latest with this thread's next `poll`, `flush`, `submit` or `arm`. A block
    /// that overlaps its own source is refused.
    ///
    /// # Safety
    /// Until the tag is reported, the local range is device memory or pinned host memory that stays
    /// allocated, is no mapping of a key in the queue, and for a read is the caller's to write.
    #[inline(always)]
    pub unsafe fn push(
        &mut self,
        op: Op,
        device: usize,
        local_ptr: u64,
        key: &RemoteKey,
        remote: std::ops::Range<u64>,
        tag: u64,
    ) -> Result<()> {
        let len = remote.end.wrapping_sub(remote.start);
        Error::check_range(remote.start, len, key.len)?;
        let address = key.address + remote.start;
        if local_ptr.abs_diff(address) < len && key.exporter() == runtime::process().id {
            check_apart(local_ptr, address, len)?;
        }
        let thread = runtime::this_thread();
        let batch = match self.lanes.current().and_then(Lane::open_batch) {
            Some(batch) if batch.continues(op, device, key, thread) => batch,
            _ => self.begin_run(op, device, key).map_err(|error| *error)?,
        };
        if batch.push(QueuedBlock { local: local_ptr, remote: address, len }, tag) {
            self.lanes.start_closed(&self.cache);
        }
        Ok(())
    }

    #[inline(never)]
    fn begin_run(
        &mut self,
        op: Op,
        device: usize,
        key: &RemoteKey,
    ) -> Result<&mut Batch, Box<Error>> {
        runtime::check()?;
        let kind = RunKind::new(op, device, key);
        let fences = self.lanes.fences();
        let lane = self.lanes.make_current(key.exporter());
        let thread = runtime::this_thread();
        if lane.open_batch().is_none_or(|batch| batch.thread() != thread) {
            self.unflushed.note_push(key.exporter(), thread);
        }
        if !lane.open_batch().is_some_and(|batch| batch.admits(&kind)) {
            Error::check_limit("batches in a queue", lane.len() + 1, MAX_BATCHES)?;
            lane.open(self.spare.pop().unwrap_or_default(), fences);
        }
        let batch = lane.last().expect("a batch is open");
        batch.begin_run(kind, key);
        Ok(batch)
    }

    /// Starts the exporter's blocks, and has `tag` reported after them. It is reported as failed if
    /// a block of that exporter has failed since the last flush. Among threads that each push and
    /// flush, the one that pushed the block gets the failure too.
    ///
    /// Returns `true`, and reports nothing, if there is neither such a failure nor work outstanding.
    pub fn flush(&mut self, exporter: PeerId, tag: u64) -> Result<bool> {
        runtime::check_not_forked()?;
        let thread = runtime::this_thread();
        let has_pushed = self.unflushed.note_flush(exporter, thread);
        let has_failed = self.unflushed.would_fail(exporter, thread);
        if !has_failed && !self.is_busy(Some(exporter)) {
            return Ok(true);
        }
        let fences = self.lanes.fences();
        let lane = self.lanes.make_current(exporter);
        if lane.len() == 0 {
            lane.open(self.spare.pop().unwrap_or_default(), fences);
        }
        lane.last().expect("the lane has a batch").add_flush(thread, has_pushed, tag);
        self.lanes.start_closed(&self.cache);
        Ok(false)
    }

    /// Makes all later blocks wait for all earlier ones, whatever their exporters.
    pub fn fence(&mut self) {
        self.lanes.fence();
    }

    /// Starts every block that can start, whichever thread pushed it.
    pub fn submit(&mut self) -> Result<()> {
        runtime::check_not_forked()?;
        self.lanes.busy_mut().iter_mut().for_each(Lane::close);
        self.lanes.start_closed(&self.cache);
        Ok(())
    }

    /// Whether any tag of this exporter, or of any, is unreported or came with the last `poll`.
    #[inline]
    pub fn is_busy(&self, exporter: Option<PeerId>) -> bool {
        let lanes = self.lanes.busy().iter().map(|lane| lane.exporter);
        let reporting = self.reporting.as_ref().map(|(exporter, _)| *exporter);
        lanes.chain(reporting).any(|busy| exporter.is_none_or(|asked| asked == busy))
    }

    /// Starts what can start, and reports some of what has ended. Call it until it gives `None`.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<Done<'_>>> {
        if self.lanes.busy().is_empty() && self.reporting.is_none() {
            return Ok(None);
        }
        runtime::check_not_forked()?;
        if self.reporting.as_ref().is_none_or(|(_, batch)| batch.is_reported()) {
            self.find_complete_batch();
        }
        let Some((exporter, batch)) = &mut self.reporting else { return Ok(None) };
        Ok(Some(batch.report(*exporter, &mut self.unflushed)))
    }

    #[inline(never)]
    fn find_complete_batch(&mut self) {
        if let Some((_, mut batch)) = self.reporting.take()
            && self.spare.len() < MAX_SPARE
        {
            batch.clear();
            self.spare.push(batch);
        }
        self.lanes.start_finished(&self.cache);
        self.reporting = self.lanes.take_complete_batch();
    }

    /// Prepares to sleep on the queue's fd, which becomes readable when `poll` has more to do for the
    /// blocks pushed so far. Returns `false` if it has already, and then the caller must not sleep.
    pub fn arm(&mut self) -> Result<bool> {
        runtime::check_not_forked()?;
        if self.reporting.as_ref().is_some_and(|(_, batch)| !batch.is_reported()) {
            return Ok(false);
        }
        self.wakeup.clear();
        self.lanes.start_finished(&self.cache);
        Ok(self.lanes.busy_mut().iter_mut().all(|lane| lane.arm(&self.wakeup)))
    }
}

/// Give it to `poll` or `epoll` after [`CopyQueue::arm`], and never read from it.
impl AsFd for CopyQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }
}

impl std::fmt::Debug for CopyQueue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CopyQueue").field("is_busy", &self.is_busy(None)).finish_non_exhaustive()
    }
}
