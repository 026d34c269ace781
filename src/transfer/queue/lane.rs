//! One exporter's batches, in order.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::batch::{Batch, Columns};
use super::wakeup::Wakeup;
use crate::{PeerId, RegionCache, runtime};

/// With nothing else to do, the GPU gets a batch as soon as it has this many bytes.
const EARLY_START: u64 = 1 << 20;
/// A progress thread would cut another thread's list into pieces, so it starts that thread's batch
/// only once the batch has not grown for this long.
const STALL: Duration = Duration::from_micros(200);
/// The longest pause between two checks on a map.
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

pub struct Lane {
    pub exporter: PeerId,
    /// Only the last can be open.
    batches: VecDeque<Box<Batch>>,
    /// How many of them have started.
    started: usize,
}

impl Lane {
    pub fn new() -> Self {
        Self { exporter: PeerId::NONE, batches: VecDeque::new(), started: 0 }
    }

    pub fn len(&self) -> usize {
        self.batches.len()
    }

    #[inline(always)]
    pub fn last(&mut self) -> Option<&mut Batch> {
        self.batches.back_mut().map(|batch| &mut **batch)
    }

    #[inline(always)]
    pub fn open_batch(&mut self) -> Option<&mut Batch> {
        self.last().filter(|batch| batch.is_open)
    }

    pub fn open(&mut self, mut batch: Box<Batch>, fences: u64) {
        self.close();
        (batch.is_open, batch.fences) = (true, fences);
        batch.bytes_left = if self.batches.is_empty() { EARLY_START } else { u64::MAX };
        self.batches.push_back(batch);
    }

    pub fn close(&mut self) {
        if let Some(batch) = self.last() {
            batch.is_open = false;
        }
    }

    /// Closes the open batch, unless another thread is still adding to it.
    pub fn close_if_finished(&mut self) {
        if let Some(batch) = self.open_batch() {
            batch.is_open =
                batch.thread() != runtime::this_thread() && batch.unchanged_for() < STALL;
        }
    }

    /// How many fences were made before its oldest batch.
    pub fn fences_passed(&self) -> Option<u64> {
        self.batches.front().map(|batch| batch.fences)
    }

    /// Starts the closed batches that are behind no more than `fences` fences, up to the first that
    /// waits for a map.
    pub fn start(&mut self, cache: &RegionCache, fences: u64, columns: &mut Columns) {
        while let Some(next) = self.batches.get_mut(self.started)
            && !next.is_open
            && next.fences <= fences
            && next.lease(cache)
        {
            let (started, rest) = self.batches.make_contiguous().split_at_mut(self.started);
            let earlier = started.iter().rev().find_map(|batch| batch.tracker());
            rest[0].start(earlier, columns);
            self.started += 1;
        }
    }

    pub fn has_complete_batch(&mut self) -> bool {
        self.started > 0 && self.batches[0].is_complete()
    }

    /// After `has_complete_batch`.
    pub fn take_first(&mut self) -> Option<Box<Batch>> {
        self.started -= 1;
        self.batches.pop_front()
    }

    /// Arranges for a wake-up when the lane can get further. False if it can now.
    pub fn arm(&mut self, wakeup: &Wakeup) -> bool {
        if let Some(waiting) = self.batches.get_mut(self.started) {
            wakeup.wake_after((waiting.unchanged_for() / 8).clamp(STALL, LONGEST_PAUSE));
        }
        if self.has_complete_batch() {
            return false;
        }
        let Some(first) = self.batches.front_mut().filter(|_| self.started > 0) else {
            return true;
        };
        // A waker is used up by each wake-up.
        if first.armed_at.replace(wakeup.count()) == Some(wakeup.count()) {
            return true;
        }
        first.tracker().inspect(|tracker| tracker.wake_on_completion(&wakeup.waker()));
        !first.is_complete()
    }
}

impl Batch {
    /// The time since a call of this function first saw the batch at its present length.
    fn unchanged_for(&mut self) -> Duration {
        let (len, now) = (self.len(), Instant::now());
        let (_, since) = *self
            .last_change
            .insert(self.last_change.filter(|(known, _)| *known == len).unwrap_or((len, now)));
        now - since
    }
}
