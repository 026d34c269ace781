//! Hands a batch to the driver, in as few calls as keep its blocks in order.

use std::ops::Range;

use super::launch::Launcher;
use super::{Batch, RunKind};
use crate::completion::PooledTracker;
use crate::ctx::Current;
use crate::driver::{self, RawStream};
use crate::transfer::engine::copy_blocks;
use crate::transfer::method::MIN_COPIES;
use crate::transfer::overlap;
use crate::transfer::plan::Copies;
use crate::{Mapping, Result, runtime};

/// Room for a batch in the form that the driver takes.
#[derive(Default)]
pub struct Columns {
    local: Vec<u64>,
    mapped: Vec<u64>,
    /// Two mappings may show the same bytes, so writes are compared at the exporter's addresses.
    remote: Vec<u64>,
    lens: Vec<u64>,
    launcher: Launcher,
}

impl Batch {
    /// Queues the copies of the leased keys, after the work of `earlier`.
    pub fn start(&mut self, earlier: Option<&PooledTracker>, columns: &mut Columns) {
        let Some(kind) = self.kind.filter(|_| !self.leases.is_empty()) else { return };
        let Columns { local, mapped, remote, lens, .. } = columns;
        [&mut *local, mapped, remote, lens].into_iter().for_each(Vec::clear);
        self.runs.iter().enumerate().for_each(|(at, run)| {
            let Some(&Ok(shift)) = run.key.and_then(|key| self.keys[key].shift.as_ref()) else {
                return;
            };
            for blocks in self.blocks[self.tags_of(at)].split(|block| block.len == 0) {
                local.extend(blocks.iter().map(|block| block.local));
                mapped.extend(blocks.iter().map(|block| block.remote.wrapping_add(shift)));
                remote.extend(blocks.iter().map(|block| block.remote));
                lens.extend(blocks.iter().map(|block| block.len));
            }
        });
        if let Err(error) = self.submit(kind, earlier, columns) {
            self.leases.drain(..).for_each(Mapping::release_in_background);
            self.failure = Some(Box::new(error));
        }
    }

    /// An error means that nothing was queued.
    fn submit(
        &mut self,
        RunKind { op, device, exporter, .. }: RunKind,
        earlier: Option<&PooledTracker>,
        Columns { local, mapped, remote, lens, launcher }: &mut Columns,
    ) -> Result<()> {
        let tracker = PooledTracker::new(device);
        let mut submission = tracker.begin()?;
        let _current = Current::new(submission.event().context.raw)?;
        let stream = submission.stream_after(earlier)?;
        submission.resources.leases.append(&mut self.leases);
        let (dsts, srcs) = op.order(&local[..], &mapped[..]);
        // In this process's own memory, a block's source may be another's destination.
        let is_own = exporter == runtime::process().id;
        let written = op.order(&local[..], &remote[..]).0;
        let mut conflict = |part: Range<usize>| {
            let spans = written[part.clone()].iter().copied().zip(lens[part].iter().copied());
            is_own || overlap::any(spans).unwrap_or(true)
        };
        let copies = Copies { dsts, srcs, lens };
        let (all, (context, keep)) = (0..lens.len(), submission.for_kernel());
        // SAFETY: the tracker holds the remote ranges and `keep`, and `push` has its caller's promise.
        let queued = unsafe {
            // A launch keeps no order either, and a tracker holds the table of only one.
            if all.len() < MIN_COPIES as usize || conflict(all.clone()) {
                copy_in_order(copies, all, &mut conflict, stream)
            } else if launcher.launch(context, (copies, local), keep, stream) {
                Ok(())
            } else {
                copy_blocks(copies, stream)
            }
        };
        submission.mark(stream, queued);
        // Its error is the tracker's outcome too, which comes once the GPU is done.
        let _ = submission.commit_watched();
        self.tracker = Some(tracker);
        Ok(())
    }
}

/// The driver keeps no order within one batch call, so `part` is halved until no call has a conflict.
///
/// # Safety
/// Every range stays valid until the stream has done the copies.
unsafe fn copy_in_order(
    all: Copies,
    part: Range<usize>,
    conflict: &mut impl FnMut(Range<usize>) -> bool,
    stream: RawStream,
) -> Result<()> {
    let Range { start, end } = part;
    // SAFETY: the caller's promise.
    unsafe {
        match part.len() {
            0 => Ok(()),
            1 => driver::copy(all.dsts[start], all.srcs[start], all.lens[start], stream),
            len if conflict(part) => {
                copy_in_order(all, start..start + len / 2, conflict, stream)?;
                copy_in_order(all, start + len / 2..end, conflict, stream)
            }
            _ => {
                let [dsts, srcs, lens] = [all.dsts, all.srcs, all.lens].map(|it| &it[start..end]);
                copy_blocks(Copies { dsts, srcs, lens }, stream)
            }
        }
    }
}
