//! One copy, from start to finish.

use std::time::Duration;

use super::local::Locals;
use super::plan::{Copies, check_apart};
use super::post::wait_for;
use super::{Op, Post};
use crate::completion::PooledTracker;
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
    }

    unsafe fn copy(
        &self,
        op: Op,
        key: &RemoteKey,
        device: usize,
        local_ptr: u64,
        post: &Post,
        timeout: Duration,
    ) -> Result<()> {
        op.check_allowed(key)?;
        let (mapping, mut timeout) = match self.map_if_cached(key, device).transpose()? {
            Some(mapping) if !mapping.needs_check() => (mapping, timeout),
            cached => {
                let deadline = Deadline::after(timeout);
                let mapping =
                    cached.map_or_else(|| self.lease_within(key, device, deadline), Ok)?;
                mapping.check_pages(0, key.len(), deadline.remaining())?;
                (mapping, deadline.remaining())
            }
        };
        let count = usize::from(key.len != 0);
        if count != 0 {
            let mut locals = Locals::default();
            let found = locals.find(local_ptr, key.len, device)?;
            found.map_err(|reason| Error::InvalidBlock { index: 0, reason })?;
            check_apart(local_ptr, mapping.ptr(), key.len)?;
            if let Some(range) = locals.mappings.first() {
                let (touched, deadline) =
                    (local_ptr..local_ptr + key.len, Deadline::after(timeout));
                range.make_current(&[touched], deadline)?;
                timeout = deadline.remaining();
            }
        }
        let (dst, src) = op.order([local_ptr], [mapping.ptr()]);
        let copies = Copies { dsts: &dst[..count], srcs: &src[..count], lens: &[key.len][..count] };
        let tracker = PooledTracker::new(device)?;
        let mut submission = tracker.begin();
        submission.resources.leases.push(mapping);
        // SAFETY: the caller's promise.
        unsafe { post.submit(&mut submission, copies.into(), None) }?;
        if let Some(outcome) = submission.spin_until_done(if timeout.is_zero() { 1 } else { POLLS })
        {
            return outcome;
        }
        // Its error is the tracker's outcome too, which comes once the GPU is done.
        let _ = submission.commit_watched();
        wait_for(timeout, || Ok(tracker.poll(None).transpose().map_err(|error| *error)?.is_some()))
    }
}
