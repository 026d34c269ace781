//! A thread as a sender and a receiver of shares.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use cuda_ipc_cache::{DriverCode, ErrorKind, Mapping, Opened, Result, ShareOptions, Shared, share};
use testkit::{InContext, PATIENCE, cu, pattern};

use super::THREADS;
use super::actor::{Actor, bytes_at};
use super::allocator::Block;
use super::board::{LEN, Letter, Tally};
use super::copies::Source;

/// The most processes that a share passes through.
const MAX_HOPS: usize = 3;

/// What a thread keeps across operations.
#[derive(Default)]
pub struct Shares {
    opened: Vec<(Letter, Opened)>,
    /// A lease by a share's key, and the seed of its bytes. It may outlast the share.
    lease: Option<(u64, Mapping)>,
    /// A share of its own, whose copy nobody may ever open.
    abandoned: Option<Shared>,
}

impl Actor {
    pub fn step_with_shares(&mut self) -> Option<()> {
        let board = self.board;
        board.with_copies.fetch_add(1, SeqCst);
        let done = match self.rng.u8(..16) {
            0..5 => self.send(),
            5..11 => self.receive(),
            11..13 => self.open_late(),
            _ => self.let_go(),
        };
        board.with_copies.fetch_sub(1, SeqCst);
        done
    }

    fn send(&mut self) -> Option<()> {
        let seeds = Vec::from_iter((0..self.rng.usize(1..=2)).map(|_| self.rng.u64(1..)));
        let mut blocks = Vec::from_iter(seeds.iter().map(|_| Block::new(&mut self.rng)));
        let ranges = Vec::from_iter(blocks.iter().map(|block| (block.memory.ptr, LEN)));
        let (stream, mut options) = (self.copies.stream, ShareOptions::new());
        blocks.iter().zip(&seeds).for_each(|(it, seed)| it.memory.write(0, &pattern(*seed, LEN)));
        let source = self.rng.bool().then(|| Block::new(&mut self.rng));
        let is_local = |block: &Block| block.memory.device == self.device;
        if let Some(source) = source.filter(|source| is_local(source) && is_local(&blocks[0])) {
            // The first block gets its bytes only when the stream runs.
            source.memory.write(0, &pattern(seeds[0], LEN));
            blocks[0].memory.write(0, &[0xee; LEN]);
            let _context = InContext::of(self.device);
            cu!(cuMemcpyDtoDAsync_v2(ranges[0].0, source.memory.ptr, LEN, stream.0));
            options = options.after(&stream, self.device);
            blocks.push(source);
        }
        if blocks.iter().all(Block::is_cached) && self.rng.bool() {
            options = options.assume_caching_allocator();
        }
        let (was_queued, blocks) = (blocks.len() > seeds.len(), Arc::new(blocks));
        // SAFETY: the blocks are given out again only when they are dropped.
        let shared = unsafe { share(&ranges, options, blocks.clone()) };
        let shared = self.tolerate(shared.inspect_err(|_| stream.synchronize()), &[])?;
        drop(blocks);
        let is_promised = self.rng.u8(..8) != 0;
        let mut letter = Letter { seeds, is_promised, was_queued, ..Letter::default() };
        self.post(&mut letter, &shared)?;
        self.board.count(Tally::Sends);
        if !letter.is_promised {
            self.shares.abandoned.replace(shared).inspect(Shared::cancel);
            self.board.count(Tally::Abandoned);
        }
        Some(())
    }

    /// Puts a new copy in this thread's slot, and drops the one that nobody has taken from there.
    fn post(&mut self, letter: &mut Letter, shared: &Shared) -> Option<()> {
        letter.bytes = self.tolerate_for(shared.to_bytes(), letter)?;
        letter.id = self.rng.u64(1..u64::MAX / 2);
        letter.through.push((self.number / THREADS, self.life));
        self.take_back_letter();
        self.board.post_letter(self.number, letter);
        Some(())
    }

    fn take_back_letter(&mut self) {
        if let Some(letter) = self.board.take_letter(self.number) {
            drop(Shared::from_bytes(&letter.bytes).unwrap());
            self.board.count(Tally::DroppedUnopened);
        }
    }

    fn any_slot(&mut self) -> usize {
        self.rng.usize(..self.plan.processes * THREADS)
    }

    /// Takes a copy that no other thread gets, so its share cannot have ended.
    fn receive(&mut self) -> Option<()> {
        let slot = self.any_slot();
        let letter = self.board.take_letter(slot)?;
        let shared = Shared::from_bytes(&letter.bytes).unwrap();
        match self.rng.u8(..8) {
            0 if letter.through.len() < MAX_HOPS => {
                let posted = self.post(&mut letter.clone(), &shared);
                posted.inspect(|()| self.board.count(Tally::Forwards))
            }
            1 => self.use_key(&letter, &shared),
            _ => self.open(&letter, &shared),
        };
        drop(shared);
        self.board.release_letter(slot, &letter);
        Some(())
    }

    /// Opens a copy that has had its turn, while its share may be ending.
    fn open_late(&mut self) -> Option<()> {
        let slot = self.any_slot();
        let letter = Letter { is_promised: false, ..self.board.released_letter(slot)? };
        if self.open(&letter, &Shared::from_bytes(&letter.bytes).unwrap()).is_some() {
            self.board.count(Tally::LateOpens);
        }
        Some(())
    }

    fn open(&mut self, letter: &Letter, shared: &Shared) -> Option<()> {
        let device = self.rng.bool().then_some(self.device);
        let opened = self.tolerate_for(shared.open(device, PATIENCE / 2), letter)?;
        self.check_share(letter, &opened);
        self.board.count(Tally::Opens);
        if self.shares.opened.len() < 2 && self.rng.bool() {
            self.shares.opened.push((letter.clone(), opened));
        }
        Some(())
    }

    fn use_key(&mut self, letter: &Letter, shared: &Shared) -> Option<()> {
        let key = self.tolerate_for(shared.keys(PATIENCE / 2), letter)?.remove(0).unwrap();
        let mapped = self.cache().map(&key, self.device);
        let mapping = self.tolerate_for(mapped, letter)?;
        self.drop_share_lease();
        self.shares.lease = Some((letter.seeds[0], mapping));
        self.board.count(Tally::ShareKeys);
        Some(())
    }

    fn drop_share_lease(&mut self) {
        if let Some((seed, mapping)) = self.shares.lease.take() {
            let bytes = bytes_at(mapping.ptr(), LEN, self.device);
            assert!(bytes == pattern(seed, LEN), "wrong bytes behind a share's key: {bytes:?}");
        }
    }

    fn let_go(&mut self) -> Option<()> {
        self.drop_share_lease();
        let (mut letter, opened) = self.shares.opened.pop()?;
        self.check_share(&letter, &opened);
        let first = opened.range(0).unwrap();
        match self.rng.u8(..4) {
            0 if letter.through.len() < MAX_HOPS => {
                let ranges = Vec::from_iter(opened.ranges().map(|range| (range.ptr, range.len)));
                // SAFETY: the owner keeps them mapped.
                let onward = unsafe { share(&ranges, ShareOptions::new(), opened) };
                letter.is_promised = true;
                let onward = self.tolerate_for(onward, &letter)?;
                self.post(&mut letter, &onward)?;
                self.board.count(Tally::SharedOnward);
            }
            1 if first.device == self.device => {
                let stream =
                    self.start_host_copy(first.ptr, Source::Share { seed: letter.seeds[0] });
                opened.release_after(&stream);
            }
            _ => {}
        }
        Some(())
    }

    pub fn finish_shares(&mut self) {
        self.drop_share_lease();
        for (letter, opened) in std::mem::take(&mut self.shares.opened) {
            self.check_share(&letter, &opened);
        }
        self.shares.abandoned.take().inspect(Shared::cancel);
        self.take_back_letter();
    }

    fn check_share(&self, letter: &Letter, opened: &Opened) {
        assert_eq!(opened.ranges().len(), letter.seeds.len());
        for (range, seed) in opened.ranges().zip(&letter.seeds) {
            let bytes = bytes_at(range.ptr, range.len, range.device);
            assert!(bytes == pattern(*seed, LEN), "wrong bytes in a share: {bytes:?}");
        }
        self.tolerate_for(opened.check(), letter);
    }

    /// Like [`Actor::excuse`], for what may have happened to a share.
    #[track_caller]
    fn tolerate_for<T>(&self, result: Result<T>, letter: &Letter) -> Option<T> {
        let has_died = |(seat, life): &(usize, u64)| self.board.lives[*seat].load(SeqCst) != *life;
        let any_died = letter.through.iter().any(has_died);
        let code = result.as_ref().err().and_then(|error| error.driver_code());
        match result.as_ref().map_err(|error| error.kind()) {
            Err(ErrorKind::Revoked) if !letter.is_promised => self.board.count(Tally::LateRefusals),
            // Only a process between can have been the share's last holder.
            Err(ErrorKind::Revoked) if letter.through[1..].iter().any(has_died) => {}
            Err(ErrorKind::PeerGone | ErrorKind::NotShareable) if any_died => {}
            // A fabric handle is void once the memory's creator has died, whoever has adopted it.
            Err(_) if any_died && code == Some(DriverCode::INVALID_HANDLE) => {}
            // A fault in the sender's look at its stream.
            Err(ErrorKind::PeerFailed) if letter.was_queued => self.board.count(Tally::Faults),
            _ => return self.tolerate(result, &[]),
        }
        None
    }
}
