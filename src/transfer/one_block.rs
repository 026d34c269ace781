//! Copies a key's whole range in one call, with no plan.

use std::time::Duration;

use super::local::{Extent, Locals};
use super::plan::{Copies, check_apart};
use super::post::wait_for;
use super::{Op, Post};
use crate::completion::{Outcome, PooledTracker};
use crate::driver::{self, PointerRange};
use crate::monitor::wait::Deadline;
use crate::{Error, RegionCache, RemoteKey, Result};

/// Enough for a small copy to end, at about a microsecond a poll.
const POLLS: usize = 32;

impl RegionCache {
    /// Copies the key's whole range to `local_ptr`, on `device`. `timeout` covers the map and the copy.
    ///
    /// # Safety
    /// The local range is the caller's to write, and stays allocated until the copy is over. After
    /// [`Error::Timeout`] or [`Error::Hung`] it may not be; a [`Transfer`](crate::Transfer) can be
    /// waited for again.
    #[inline]
    pub unsafe fn read(
        &self,
        key: &RemoteKey,
        device: usize,
        local_ptr: u64,
        post: Post,
        timeout: Duration,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(Op::Read, key, device, local_ptr, &post, timeout) }
            .map_err(|error| *error)
    }

    /// Copies from `local_ptr` to the key's whole range, like [`RegionCache::read`].
    ///
    /// # Safety
    /// The local range stays allocated until the copy is over, as for [`RegionCache::read`].
    #[inline]
    pub unsafe fn write(
        &self,
        key: &RemoteKey,
        device: usize,
        local_ptr: u64,
        post: Post,
        timeout: Duration,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(Op::Write, key, device, local_ptr, &post, timeout) }
            .map_err(|error| *error)
    }

    /// The error is boxed, so that success is passed on in a register.
    unsafe fn copy(
        &self,
        op: Op,
        key: &RemoteKey,
        device: usize,
        local_ptr: u64,
        post: &Post,
        timeout: Duration,
    ) -> Outcome {
        op.check_allowed(key)?;
        let (mapping, mut timeout) = match self.map_if_cached(key, device) {
            Some(Ok(mapping)) if !mapping.needs_check() => (mapping, timeout),
            cached => {
                let deadline = Deadline::after(timeout);
                let mapping = cached.unwrap_or_else(|| self.lease_within(key, device, deadline))?;
                mapping.check_pages(0, key.len(), deadline.remaining())?;
                (mapping, deadline.remaining())
            }
        };
        let count = usize::from(key.len != 0);
        if count != 0 {
            let found = driver::pointer_range(local_ptr)?;
            if Extent::of_plain(&found).is_none_or(|it| !it.holds(local_ptr, key.len)) {
                timeout = check_local(found, (local_ptr, key.len), device, timeout)?;
            }
            check_apart(local_ptr, mapping.ptr(), key.len)?;
        }
        let (dst, src) = op.order([local_ptr], [mapping.ptr()]);
        let copies = Copies { dsts: &dst[..count], srcs: &src[..count], lens: &[key.len][..count] };
        let tracker = PooledTracker::new(device);
        let mut submission = tracker.begin()?;
        submission.resources.leases.push(mapping);
        // SAFETY: the caller's promise.
        unsafe { post.submit(&mut submission, copies.into(), None) }?;
        if let Some(outcome) = submission.spin_until_done(if timeout.is_zero() { 1 } else { POLLS })
        {
            return outcome;
        }
        // Its error is the tracker's outcome too, which comes once the GPU is done.
        let _ = submission.commit_watched();
        let is_over = || Ok(tracker.poll(None).transpose().map_err(|error| *error)?.is_some());
        Ok(wait_for(timeout, is_over)?)
    }
}

/// The check of VMM memory, and of a range that is to be refused. Gives what is left of the timeout.
#[inline(never)]
fn check_local(
    found: PointerRange,
    (ptr, len): (u64, u64),
    device: usize,
    timeout: Duration,
) -> Result<Duration> {
    let mut locals = Locals::default();
    locals.add(&found, ptr, device)?;
    locals.find(ptr, len, device)?.map_err(|reason| Error::InvalidBlock { index: 0, reason })?;
    let Some(mapping) = locals.mappings.first() else { return Ok(timeout) };
    let (touched, deadline) = (ptr..ptr + len, Deadline::after(timeout));
    mapping.make_current(&[touched], deadline).map(|()| deadline.remaining())
}
