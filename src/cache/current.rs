//! Makes sure that the bytes which a call is about to use lie in the exporter's pages of now. Only
//! checked keys, and imports with holes or old pages, come here.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak, mpsc};
use std::time::Instant;

use rangemap::RangeSet;

use super::Mapping;
use super::peer_range::PeerRange;
use super::upkeep::STORE;
use crate::ctx::{self, Current};
use crate::key::KeyFlags;
use crate::monitor::wait::{Deadline, Wait};
use crate::peer::{MAX_PARTS, Part};
use crate::scheduler::Queue;
use crate::{Error, PeerId, Result, runtime, vmm};

/// One import, and what a call has of it.
struct Use {
    range: Arc<PeerRange>,
    leases: u64,
    is_checked: bool,
    /// Offsets.
    parts: Vec<Range<u64>>,
}

impl Use {
    fn add_parts(&mut self, touched: &[Range<u64>]) {
        let PeerRange { ptr, len, .. } = *self.range;
        self.parts.extend(within(touched, ptr..ptr + len).map(|it| it.start - ptr..it.end - ptr));
    }
}

/// A peer's VMM range that is the local side of a copy, under a lease of the caller's.
#[derive(Clone, Debug)]
pub struct MappedRange(Weak<PeerRange>);

impl MappedRange {
    /// The one whose reservation starts at `ptr`.
    pub fn at(ptr: u64) -> Option<Self> {
        super::origin::peer_range_at(ptr).map(Self)
    }

    /// Whether [`MappedRange::make_current`] asks the exporter.
    pub fn is_checked(&self) -> bool {
        self.0.upgrade().is_some_and(|range| range.has_checked_key.load(Relaxed))
    }

    /// What [`Mapping::ptr_for_copy`] does, for the addresses `touched`, which are in order.
    #[cold]
    pub fn make_current(&self, touched: &[Range<u64>], deadline: Deadline) -> Result<()> {
        let Some(range) = self.0.upgrade() else { return Ok(()) };
        let mut only = Use { range, leases: 0, is_checked: self.is_checked(), parts: Vec::new() };
        only.add_parts(touched);
        match ask_exporters(std::slice::from_ref(&only), deadline) {
            // A dead exporter's pages change no more.
            Ok(()) | Err(Error::PeerGone { .. }) => {}
            Err(error) => return Err(error),
        }
        only.range.update(&only.parts, 0, deadline)?.then_some(()).ok_or(Error::Suspended)
    }
}

/// Sorts ranges of addresses, and joins those that have no room for a chunk between them.
pub fn join_touched(touched: &mut Vec<Range<u64>>, granule: u64) {
    touched.retain(|range| !range.is_empty());
    touched.sort_unstable_by_key(|range| range.start);
    touched.dedup_by(|next, run| {
        let joins = next.start < run.end.saturating_add(granule);
        run.end = if joins { run.end.max(next.end) } else { run.end };
        joins
    });
}

/// Fails with [`Error::Suspended`] if some of the addresses `touched`, which are in order, have no pages.
pub fn make_current(leases: &[Mapping], touched: &[Range<u64>], deadline: Deadline) -> Result<()> {
    if update(leases, touched, deadline)? { Ok(()) } else { Err(Error::Suspended) }
}

/// Like [`make_current`], but says whether they all have pages.
#[cold]
pub(super) fn update(
    leases: &[Mapping],
    touched: &[Range<u64>],
    deadline: Deadline,
) -> Result<bool> {
    runtime::check()?;
    let (mut uses, mut own) = (Vec::<Use>::new(), RangeSet::new());
    let doubtful = leases.iter().filter(|it| it.needs_check()).map(|it| &it.lease);
    STORE.read_imports(doubtful, |lease, import| match (import.peer_range(), lease.entry.view()) {
        (Some(range), _) => {
            let is_checked = lease.entry.key_flags() & KeyFlags::CHECKED.bits() != 0;
            range.has_checked_key.fetch_or(is_checked, Relaxed);
            uses.push(Use { range: range.clone(), leases: 1, is_checked, parts: Vec::new() });
        }
        (None, view) => own.insert(view.ptr..view.ptr + view.len),
    });
    uses.sort_unstable_by_key(|it| (it.range.id.exporter, it.range.ptr));
    uses.dedup_by(|next, first| {
        let is_same = Arc::ptr_eq(&next.range, &first.range);
        first.leases += u64::from(is_same);
        first.is_checked |= is_same && next.is_checked;
        is_same
    });
    uses.iter_mut().for_each(|it| it.add_parts(touched));
    ask_exporters(&uses, deadline)?;
    let mut is_whole = true;
    for Use { range, leases, parts, .. } in &uses {
        is_whole &= range.update(parts, *leases, deadline)?;
    }
    for part in own.into_iter().flat_map(|extent| within(touched, extent)) {
        // This process's own memory is always current, but may be unmapped.
        let _current = Current::any(leases[0].device())?;
        is_whole &= vmm::end_of_chunks(&part)? >= part.end;
        super::own_range::renew_access(part, leases[0].device())?;
    }
    Ok(is_whole)
}

fn within(touched: &[Range<u64>], bounds: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let Range { start, end } = bounds;
    let after = touched[touched.partition_point(|it| it.end <= start)..].iter();
    after.take_while(move |it| it.start < end).map(move |it| it.start.max(start)..it.end.min(end))
}

/// Sends all the questions, and then waits for the answers.
fn ask_exporters(uses: &[Use], deadline: Deadline) -> Result<()> {
    let mut checks = smallvec::SmallVec::<[_; 1]>::new();
    for of_one in uses.chunk_by(|a, b| a.range.id.exporter == b.range.id.exporter) {
        let checked = of_one.iter().filter(|it| it.is_checked);
        let parts = checked.filter_map(|it| Some((it.range.grant.as_ref()?, &it.parts)));
        let mut parts =
            parts.flat_map(|(grant, parts)| parts.iter().map(move |it| (grant, it))).peekable();
        while let Some(&(first, _)) = parts.peek() {
            let some = parts.by_ref().take(MAX_PARTS);
            let some =
                some.map(|(grant, it)| Part { grant: grant.id(), start: it.start, end: it.end });
            checks.push(first.check(some.collect()));
        }
    }
    checks.into_iter().try_for_each(|check| check.wait(deadline))
}

/// Waits for the work that has been marked on a device.
pub(super) fn wait_for_work(device: usize, deadline: Deadline) -> Result<()> {
    let ((report, outcome), since) = (mpsc::channel(), Instant::now());
    Queue::Device(device)
        .run(move || _ = ctx::await_marked_work(device, since, true).then(|| report.send(())));
    let wait =
        Wait::new(&"waiting for the GPU work that may use old pages", PeerId::NONE, deadline);
    loop {
        match outcome.recv_timeout(wait.next_sleep()?) {
            Ok(()) => return Ok(()),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => return Err(Error::ShutDown),
        }
    }
}
