//! Blocks of one direction and device that go to the driver together.

mod launch;
mod submit;

use std::ops::Range;
use std::time::Instant;

use hashbrown::HashMap;

pub use self::submit::Columns;
use super::Done;
use super::check::PageCheck;
use super::unflushed::Unflushed;
use crate::completion::PooledTracker;
use crate::runtime::this_thread;
use crate::transfer::Op;
use crate::transfer::engine::MAX_BATCH;
use crate::{Error, Mapping, PeerId, RegionCache, RemoteKey, Result};

/// A key's secret, address and length: among one exporter's keys, all that tells them apart.
type KeyName = [u64; 4];

/// What the blocks of a run have in common.
#[derive(Clone, Copy)]
pub struct RunKind {
    key: KeyName,
    exporter: PeerId,
    thread: usize,
    device: usize,
    op: Op,
}

impl RunKind {
    pub fn new(op: Op, device: usize, key: &RemoteKey) -> Self {
        let [high, low] = key.credential.secret;
        let (exporter, thread) = (key.exporter(), this_thread());
        Self { key: [high, low, key.address, key.len], exporter, thread, device, op }
    }
}

/// One block. `remote` is an address of the exporter's.
#[derive(Clone, Copy)]
pub struct QueuedBlock {
    pub local: u64,
    pub remote: u64,
    pub len: u64,
}

/// Consecutive blocks of one key and thread, or one flush.
struct Run {
    /// The index of its first tag.
    start: usize,
    /// An index into `keys`; `None` for a flush.
    key: Option<usize>,
    thread: usize,
    /// For a flush: whether that thread had pushed since its last one.
    has_pushed: bool,
}

struct Key {
    key: RemoteKey,
    /// What to add to an address of the exporter's. `None` until the map has ended.
    shift: Option<Result<u64, Box<Error>>>,
}

#[derive(Default)]
pub struct Batch {
    pub is_open: bool,
    /// The batch closes when this many more bytes have been pushed.
    pub bytes_left: u64,
    /// How many fences were made before it.
    pub fences: u64,
    /// Its length when that was last found to have changed, and the time of that.
    pub last_change: Option<(usize, Instant)>,
    /// The count of wake-ups when its tracker was last given a waker.
    pub armed_at: Option<u64>,
    /// The kind of the last run. `None` if the batch has only a flush.
    kind: Option<RunKind>,
    blocks: Vec<QueuedBlock>,
    /// The blocks' tags, and then the flushes'.
    tags: Vec<u64>,
    runs: Vec<Run>,
    keys: Vec<Key>,
    /// Indices into `keys`, but for the first.
    key_index: HashMap<KeyName, usize>,
    /// Held here only while other keys are being mapped.
    leases: Vec<Mapping>,
    /// A check of pages that is under way, which holds the leases meanwhile.
    check: Option<PageCheck>,
    tracker: Option<PooledTracker>,
    /// Why the copies of all the mapped keys failed.
    failure: Option<Box<Error>>,
    reported_runs: usize,
}

impl Batch {
    pub fn len(&self) -> usize {
        self.tags.len()
    }

    /// The thread of the last push.
    pub fn thread(&self) -> usize {
        self.kind.map_or(0, |kind| kind.thread)
    }

    pub fn tracker(&self) -> Option<&PooledTracker> {
        self.tracker.as_ref()
    }

    /// Compares word by word: a `RunKind` built for each block would cost as much as all the rest.
    #[inline(always)]
    pub fn continues(&self, op: Op, device: usize, key: &RemoteKey, thread: usize) -> bool {
        self.kind.as_ref().is_some_and(|own| {
            let ([high, low], [id_high, id_low]) = (key.credential.secret, key.exporter().0);
            let keys = (own.key[0] ^ high) | (own.key[1] ^ low);
            let ranges = (own.key[2] ^ key.address) | (own.key[3] ^ key.len);
            let exporters = (own.exporter.0[0] ^ id_high) | (own.exporter.0[1] ^ id_low);
            keys | ranges | exporters == 0
                && own.thread == thread
                && own.device == device
                && own.op == op
        })
    }

    pub fn admits(&self, kind: &RunKind) -> bool {
        self.kind.is_some_and(|own| (own.op, own.device) == (kind.op, kind.device))
    }

    pub fn begin_run(&mut self, kind: RunKind, key: &RemoteKey) {
        let index = match self.keys.first() {
            Some(first) if first.key != *key => {
                *self.key_index.entry(kind.key).or_insert(self.keys.len())
            }
            _ => 0,
        };
        if index == self.keys.len() {
            self.keys.push(Key { key: key.clone(), shift: None });
        }
        self.runs.push(Run {
            start: self.tags.len(),
            key: Some(index),
            thread: kind.thread,
            has_pushed: true,
        });
        self.kind = Some(kind);
    }

    /// Says whether that closed the batch.
    #[inline(always)]
    pub fn push(&mut self, block: QueuedBlock, tag: u64) -> bool {
        self.blocks.push(block);
        self.tags.push(tag);
        self.bytes_left = self.bytes_left.saturating_sub(block.len);
        self.is_open = self.bytes_left != 0 && self.blocks.len() < MAX_BATCH;
        !self.is_open
    }

    pub fn add_flush(&mut self, thread: usize, has_pushed: bool, tag: u64) {
        self.is_open = false;
        self.runs.push(Run { start: self.tags.len(), key: None, thread, has_pushed });
        self.tags.push(tag);
    }

    fn tags_of(&self, run: usize) -> Range<usize> {
        self.runs[run].start..self.runs.get(run + 1).map_or(self.tags.len(), |next| next.start)
    }

    /// Leases the keys, or starts to map them. Says whether each has a lease or an error.
    pub fn lease(&mut self, cache: &RegionCache) -> bool {
        let Some(RunKind { device, op, .. }) = self.kind else { return true };
        let mut all = true;
        for Key { key, shift } in self.keys.iter_mut().filter(|key| key.shift.is_none()) {
            match op.check_allowed(key).and_then(|()| cache.try_lease(key, device)) {
                Ok(Some(mapping)) => {
                    *shift = Some(Ok(mapping.ptr().wrapping_sub(key.address)));
                    self.leases.push(mapping);
                }
                Ok(None) => all = false,
                Err(error) => *shift = Some(Err(Box::new(error))),
            }
        }
        all && ((self.check.is_none() && !self.leases.iter().any(Mapping::needs_check))
            || self.check_pages())
    }

    /// Starts or follows the check of the pages that the blocks touch. Says whether it is over.
    #[cold]
    fn check_pages(&mut self) -> bool {
        let Some(check) = &mut self.check else {
            let mut touched = vec![Vec::new(); self.keys.len()];
            for (at, key) in
                self.runs.iter().enumerate().filter_map(|(at, run)| Some((at, run.key?)))
            {
                if let Some(Ok(shift)) = self.keys[key].shift {
                    let start = |block: &QueuedBlock| block.remote.wrapping_add(shift);
                    touched[key].extend(
                        self.blocks[self.tags_of(at)]
                            .iter()
                            .map(|it| start(it)..start(it) + it.len),
                    );
                }
            }
            self.check = Some(PageCheck::start(std::mem::take(&mut self.leases), touched));
            return false;
        };
        let Some((leases, errors)) = check.outcome() else { return false };
        (self.leases, self.check) = (leases, None);
        errors
            .into_iter()
            .for_each(|(key, error)| self.keys[key].shift = Some(Err(Box::new(error))));
        true
    }

    /// After `start`.
    pub fn is_complete(&mut self) -> bool {
        let Some(tracker) = &self.tracker else { return true };
        let Some(outcome) = tracker.poll_without_closing() else { return false };
        (self.tracker, self.failure) = (None, outcome.err());
        true
    }

    pub fn is_reported(&self) -> bool {
        self.reported_runs == self.runs.len()
    }

    fn error_of(&self, key: usize) -> Option<&Error> {
        let own = self.keys[key].shift.as_ref().and_then(|shift| shift.as_ref().err());
        own.or(self.failure.as_ref()).map(|error| &**error)
    }

    /// Reports the next run, with the runs after it for as long as all have succeeded.
    pub fn report(&mut self, exporter: PeerId, unflushed: &mut Unflushed) -> Done<'_> {
        let Run { start, key, thread, has_pushed } = self.runs[self.reported_runs];
        self.reported_runs += 1;
        let error = match key {
            Some(key) => self.error_of(key).cloned(),
            None => unflushed.flush(exporter, thread, has_pushed),
        };
        match &error {
            Some(error) if key.is_some() => unflushed.add(exporter, thread, error),
            Some(_) => {}
            None => {
                let is_good = |run: &&Run| match run.key {
                    Some(key) => self.error_of(key).is_none(),
                    None => !unflushed.would_fail(exporter, run.thread),
                };
                self.reported_runs +=
                    self.runs[self.reported_runs..].iter().take_while(is_good).count();
            }
        }
        let tags = &self.tags[start..self.tags_of(self.reported_runs - 1).end];
        Done { exporter, tags, result: error.map_or(Ok(()), Err) }
    }

    /// Keeps the capacity.
    pub fn clear(&mut self) {
        (self.last_change, self.armed_at, self.kind, self.failure) = (None, None, None, None);
        self.reported_runs = 0;
        self.blocks.clear();
        self.tags.clear();
        self.runs.clear();
        self.keys.clear();
        if !self.key_index.is_empty() {
            self.key_index.clear();
        }
    }
}
