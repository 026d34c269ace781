//! The lanes of a queue, one for each exporter with work outstanding, and the fences between them.

use super::batch::{Batch, Columns};
use super::lane::Lane;
use crate::{PeerId, RegionCache};

#[derive(Default)]
pub struct Lanes {
    /// The first `busy` have batches. The others are kept for reuse.
    all: Vec<Lane>,
    busy: usize,
    /// The lane that was last asked for. It may have become another exporter's since.
    current: usize,
    fences: u64,
    columns: Columns,
}

impl Lanes {
    #[inline]
    pub fn busy(&self) -> &[Lane] {
        &self.all[..self.busy]
    }

    pub fn busy_mut(&mut self) -> &mut [Lane] {
        &mut self.all[..self.busy]
    }

    #[inline(always)]
    pub fn current(&mut self) -> Option<&mut Lane> {
        self.all.get_mut(self.current)
    }

    /// The exporter's lane. If that has no batch, the caller puts one in it.
    pub fn make_current(&mut self, exporter: PeerId) -> &mut Lane {
        let found = self.busy().iter().position(|lane| lane.exporter == exporter);
        self.current = found.unwrap_or(self.busy);
        if found.is_none() {
            if self.all.len() == self.busy {
                self.all.push(Lane::new());
            }
            self.all[self.busy].exporter = exporter;
            self.busy += 1;
        }
        &mut self.all[self.current]
    }

    /// How many fences have been made since the queue was last idle.
    pub fn fences(&self) -> u64 {
        self.fences
    }

    pub fn fence(&mut self) {
        self.busy_mut().iter_mut().for_each(Lane::close);
        self.fences += 1;
    }

    /// Starts the closed batches that wait for no fence or map.
    #[inline(never)]
    pub fn start_closed(&mut self, cache: &RegionCache) {
        let lanes = &mut self.all[..self.busy];
        for at in 0..lanes.len() {
            // Only other lanes can be behind a fence: a lane's own batches are in order anyway.
            let others = lanes.iter().enumerate().filter(|(other, _)| *other != at);
            let fences = match self.fences {
                0 => None,
                _ => others.filter_map(|(_, lane)| lane.fences_passed()).min(),
            };
            lanes[at].start(cache, fences.unwrap_or(u64::MAX), &mut self.columns);
        }
    }

    /// Like [`Lanes::start_closed`], after closing the batches that no other thread is adding to.
    pub fn start_finished(&mut self, cache: &RegionCache) {
        self.busy_mut().iter_mut().for_each(Lane::close_if_finished);
        self.start_closed(cache);
    }

    /// The oldest batch of some lane, if it is complete, and its exporter.
    pub fn take_complete_batch(&mut self) -> Option<(PeerId, Box<Batch>)> {
        let at = self.busy_mut().iter_mut().position(Lane::has_complete_batch)?;
        let taken = self.all[at].take_first().map(|batch| (self.all[at].exporter, batch));
        if self.all[at].len() == 0 {
            self.busy -= 1;
            self.all.swap(at, self.busy);
        }
        if self.busy == 0 {
            self.fences = 0;
        }
        taken
    }
}
