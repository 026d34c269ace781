//! A thread as an engine that sleeps and swaps the chunks behind its key, and as a reader of others'.
//!
//! Each chunk begins with its generation, which goes up when its pages are given up.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use cuda_ipc_cache::{
    Block, Error, ErrorKind, Kind, Mapping, Op, Post, RegisterOptions, Registration, Result,
    Transfer, register_with,
};
use testkit::{Key, MIB, Memory, PATIENCE};

use super::THREADS;
use super::actor::{Actor, bytes_at};
use super::board::{Offer, PAGES_SLOT, SLOTS_PER_THREAD, Tally};

const CHUNK: usize = 2 * MIB;
const CHUNKS: usize = 3;

/// One thread's part of the board.
#[repr(C)]
pub struct PageState {
    generations: [AtomicU64; CHUNKS],
    /// Odd while some pages may be missing.
    epoch: AtomicU64,
    /// The host's own protocol, which keeps readers off the chunks that it is swapping.
    is_swapping: [AtomicBool; CHUNKS],
    /// The [`place`] that this thread is reading, or 0.
    reading: AtomicU64,
}

fn place(engine: usize, chunk: usize) -> u64 {
    (engine * CHUNKS + chunk + 1) as u64
}

#[derive(Default)]
pub struct Pages {
    engine: Option<Engine>,
    lease: Option<(Offer, Mapping)>,
    transfer: Option<(Offer, usize, Transfer)>,
}

struct Engine {
    registration: Registration,
    memory: Memory,
    /// Whether it calls `suspend` and `refresh`. Otherwise its registration is checked.
    announces: bool,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Awake,
    Suspending,
    Asleep,
}

struct FreeOnDrop(Memory, Stage);

impl Drop for FreeOnDrop {
    fn drop(&mut self) {
        match self.1 {
            Stage::Asleep => testkit::cu!(cuMemAddressFree(self.0.ptr, self.0.len)),
            _ => self.0.free(),
        }
    }
}

impl Actor {
    pub fn step_with_pages(&mut self) -> Option<()> {
        match (self.rng.u8(..128), self.pages.engine.take()) {
            (0, engine) | (_, engine @ None) => {
                self.pages.engine = engine;
                self.renew_engine();
            }
            (1..32, Some(mut engine)) => {
                self.change(&mut engine);
                self.pages.engine = Some(engine);
            }
            (_, engine) => {
                self.pages.engine = engine;
                self.read_pages()?;
            }
        }
        Some(())
    }

    fn state(&self) -> &'static PageState {
        &self.board.pages[self.number]
    }

    pub fn finish_pages(&mut self) {
        (self.pages.lease, self.pages.transfer) = (None, None);
        self.board.withdraw(self.slot(PAGES_SLOT));
        if let Some(Engine { mut registration, memory, stage, .. }) = self.pages.engine.take() {
            registration.keep_alive(FreeOnDrop(memory, stage));
        }
    }

    fn renew_engine(&mut self) {
        self.finish_pages();
        // Its predecessor may have been killed at any step.
        let state = self.state();
        state.reading.store(0, SeqCst);
        state.is_swapping.iter().for_each(|it| it.store(false, SeqCst));
        state.epoch.store((state.epoch.load(SeqCst) | 1) + 1, SeqCst);
        let kind = self.rng.choice([Kind::VmmFd, Kind::VmmFabric]).unwrap();
        let (memory, announces) =
            (Memory::reserve(kind, self.device, CHUNKS * CHUNK), self.rng.bool());
        (0..CHUNKS).for_each(|chunk| self.back(memory, chunk));
        let options =
            if announces { RegisterOptions::new() } else { RegisterOptions::new().checked() };
        // SAFETY: the registration gets the memory as its owner before it is dropped.
        let registration =
            self.repeat(|| unsafe { register_with(memory.ptr, memory.len, options) });
        // So that another thread's `collect` does not take the first swap for a free.
        self.repeat(|| registration.refresh(0, memory.len));
        let (keys, seed) = ([(); 2].map(|()| Key::from(registration.key())), self.rng.u64(1..));
        let (slot, life) = (self.slot(PAGES_SLOT), self.life);
        self.board.post(&Offer { keys, seed, slot, life, automatic: false });
        self.pages.engine = Some(Engine { registration, memory, announces, stage: Stage::Awake });
    }

    fn repeat<T>(&self, call: impl Fn() -> Result<T>) -> T {
        std::iter::repeat_with(call).find_map(|result| self.tolerate(result, &[])).unwrap()
    }

    fn back(&self, memory: Memory, chunk: usize) {
        memory.map_chunk(chunk * CHUNK, CHUNK);
        memory.write(chunk * CHUNK, &self.state().generations[chunk].load(SeqCst).to_le_bytes());
    }

    fn drop_chunk(&self, memory: Memory, chunk: usize) {
        self.state().generations[chunk].fetch_add(1, SeqCst);
        memory.unmap(chunk * CHUNK, CHUNK);
    }

    /// Runs `swap` unless someone is reading one of these chunks.
    fn without_readers(&self, chunks: std::ops::Range<usize>, swap: impl FnOnce()) {
        let flags = &self.state().is_swapping[chunks.clone()];
        flags.iter().for_each(|it| it.store(true, SeqCst));
        let places = place(self.number, chunks.start)..place(self.number, chunks.end);
        if !self.board.pages.iter().any(|it| places.contains(&it.reading.load(SeqCst))) {
            swap();
        }
        flags.iter().for_each(|it| it.store(false, SeqCst));
    }

    fn change(&mut self, Engine { registration, memory, announces, stage }: &mut Engine) {
        let (choice, chunk, memory) = (self.rng.u8(..4), self.rng.usize(..CHUNKS), *memory);
        let next_epoch = || _ = self.state().epoch.fetch_add(1, SeqCst);
        let resume = |stage: &mut Stage| {
            self.repeat(|| registration.resume());
            *stage = Stage::Awake;
            next_epoch();
        };
        match (*stage, *announces) {
            (Stage::Awake, _) if choice > 0 => self.without_readers(chunk..chunk + 1, || {
                next_epoch();
                self.drop_chunk(memory, chunk);
                self.back(memory, chunk);
                if *announces {
                    self.repeat(|| registration.refresh(chunk * CHUNK, CHUNK));
                }
                next_epoch();
                self.board.count(if *announces {
                    Tally::AnnouncedSwaps
                } else {
                    Tally::UnannouncedSwaps
                });
            }),
            (Stage::Suspending, _) if choice == 0 => resume(stage),
            (Stage::Awake | Stage::Suspending, true) => {
                if std::mem::replace(stage, Stage::Suspending) == Stage::Awake {
                    next_epoch();
                }
                match registration.suspend(Duration::from_millis(chunk as u64)) {
                    Err(error) if error.kind() == ErrorKind::Timeout => return,
                    suspended => suspended.unwrap(),
                }
                (0..CHUNKS).for_each(|chunk| self.drop_chunk(memory, chunk));
                *stage = Stage::Asleep;
                self.board.count(Tally::AnnouncedSleeps);
            }
            (Stage::Asleep, true) => {
                (0..CHUNKS).for_each(|chunk| self.back(memory, chunk));
                resume(stage);
            }
            (_, false) => self.without_readers(0..CHUNKS, || {
                if *stage == Stage::Awake {
                    next_epoch();
                    (0..CHUNKS).for_each(|chunk| self.drop_chunk(memory, chunk));
                    *stage = Stage::Asleep;
                    self.board.count(Tally::UnannouncedSleeps);
                } else {
                    (0..CHUNKS).for_each(|chunk| self.back(memory, chunk));
                    *stage = Stage::Awake;
                    next_epoch();
                }
            }),
        }
    }

    /// By a new map, or by a lease or a transfer that it has kept since an earlier operation.
    fn read_pages(&mut self) -> Option<()> {
        let slot = self.rng.usize(..self.plan.processes * THREADS) * SLOTS_PER_THREAD + PAGES_SLOT;
        let (chunk, keeps) = (self.rng.usize(..CHUNKS), self.rng.u8(..4) == 0);
        let (cache, device) = (self.cache(), self.device);
        if self.rng.u8(..4) > 0 {
            let (offer, mut lease) = match self.pages.lease.take() {
                Some((offer, lease)) => (offer, Some(lease)),
                None => (self.board.read(slot)?, None),
            };
            self.check_generation(&offer, chunk, || {
                let mapping = lease.take().map_or_else(|| cache.map(&offer.keys[0], device), Ok)?;
                let mut stamp = [0; 8];
                lease.insert(mapping).read(chunk * CHUNK, &mut stamp).map(|()| stamp)
            });
            self.pages.lease = lease.filter(|_| keeps).map(|lease| (offer, lease));
            return Some(());
        }
        let (offer, chunk, mut transfer) = match self.pages.transfer.take() {
            Some((offer, chunk, transfer)) => (offer, chunk, Some(transfer)),
            None => (self.board.read(slot)?, chunk, None),
        };
        let (local_ptr, remote_offset) = (self.copies.stamp_area(), (chunk * CHUNK) as u64);
        let block = Block { local_ptr, remote_offset, len: 8, key_index: 0 };
        self.check_generation(&offer, chunk, || {
            // SAFETY: the local buffer outlives the transfer.
            let prepare = || unsafe {
                Transfer::prepare(&cache, Op::Read, device, &[&*offer.keys[0]], [block])
            };
            let prepared = transfer.take().map_or_else(prepare, Ok)?;
            // A post that fails midway may have queued its copy, so the wait follows in any case.
            let posted = prepared.post(Post::now());
            posted.and(transfer.insert(prepared).wait(PATIENCE / 2))?;
            Ok(bytes_at(local_ptr, 8, device).try_into().unwrap())
        });
        self.pages.transfer = transfer.filter(|_| !keeps).map(|transfer| (offer, chunk, transfer));
        Some(())
    }

    /// A read gives the pages that were there when it began or later ones, or a good reason.
    fn check_generation(
        &self,
        offer: &Offer,
        chunk: usize,
        read: impl FnOnce() -> Result<[u8; 8]>,
    ) {
        let (board, number) = (self.board, offer.slot / SLOTS_PER_THREAD);
        let engine = &board.pages[number];
        self.state().reading.store(place(number, chunk), SeqCst);
        let is_over = || board.is_withdrawn(offer) || board.is_orphaned(offer);
        if !engine.is_swapping[chunk].load(SeqCst) {
            let (epoch, first) =
                (engine.epoch.load(SeqCst), engine.generations[chunk].load(SeqCst));
            match read().map(u64::from_le_bytes) {
                Ok(found) => {
                    let right = first..=engine.generations[chunk].load(SeqCst);
                    assert!(right.contains(&found) || is_over(), "pages {found}, not {right:?}");
                    board.count(Tally::PageReads);
                }
                Err(Error::Suspended)
                    if epoch % 2 == 1 || engine.epoch.load(SeqCst) != epoch || is_over() =>
                {
                    board.count(Tally::Suspended);
                }
                failed => _ = self.tolerate(failed, std::slice::from_ref(offer)),
            }
        }
        self.state().reading.store(0, SeqCst);
    }
}
