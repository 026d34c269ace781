//! The shared memory on which processes post their keys. It has no lock, so any of them may be
//! killed at any moment.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use borsh::{BorshDeserialize, BorshSerialize};
use testkit::Key;

use super::THREADS;

/// A seat is the place of one process, and of its successors.
pub const SEATS: usize = 16;
pub const SLOTS_PER_THREAD: usize = 2;
/// The bytes behind each key.
pub const LEN: usize = 512;
const WORDS: usize = 40;

/// What the run counts. It must have done each at least once.
#[derive(Clone, Copy, Debug)]
pub enum Tally {
    Checks,
    Offers,
    Revocations,
    Transfers,
    KernelTransfers,
    DeferredReleases,
    Forks,
    Revoked,
    PeerGone,
    Faults,
}

impl Tally {
    pub const ALL: [Self; 10] = [
        Self::Checks,
        Self::Offers,
        Self::Revocations,
        Self::Transfers,
        Self::KernelTransfers,
        Self::DeferredReleases,
        Self::Forks,
        Self::Revoked,
        Self::PeerGone,
        Self::Faults,
    ];
}

#[repr(C)]
pub struct Board {
    pub stop: AtomicBool,
    /// Goes up just before a seat's process is killed.
    pub lives: [AtomicU64; SEATS],
    pub operations: [AtomicU64; SEATS * THREADS],
    tallies: [AtomicU64; Tally::ALL.len()],
    slots: [Slot; SEATS * THREADS * SLOTS_PER_THREAD],
}

#[repr(C)]
struct Slot {
    /// Odd during a write.
    version: AtomicU64,
    words: [AtomicU64; WORDS],
    /// The seed of the offer, until its exporter begins to take it back.
    standing: AtomicU64,
}

/// Two keys to the same bytes. They may be of two registrations.
#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub struct Offer {
    pub keys: [Key; 2],
    pub seed: u64,
    pub slot: usize,
    pub life: u64,
    /// From `key_for`: it will be freed with no revocation.
    pub automatic: bool,
}

impl Offer {
    pub fn seat(&self) -> usize {
        self.slot / (THREADS * SLOTS_PER_THREAD)
    }
}

impl Board {
    pub fn open(path: &Path) -> &'static Self {
        let file = File::options().read(true).append(true).create(true).open(path).unwrap();
        let (len, access) = (size_of::<Self>(), libc::PROT_READ | libc::PROT_WRITE);
        file.set_len(len as u64).unwrap();
        // SAFETY: the mapping is new, long enough and never unmapped, and all zeros is a board.
        unsafe {
            let at = libc::mmap(
                std::ptr::null_mut(),
                len,
                access,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                0,
            );
            assert_ne!(at, libc::MAP_FAILED);
            &*at.cast()
        }
    }

    pub fn post(&self, offer: &Offer) {
        let mut bytes = [0; 8 * WORDS];
        offer.serialize(&mut &mut bytes[..]).unwrap();
        let slot = &self.slots[offer.slot];
        let writing = slot.version.fetch_or(1, SeqCst) | 1;
        for (word, bytes) in slot.words.iter().zip(bytes.as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), SeqCst);
        }
        slot.standing.store(offer.seed, SeqCst);
        slot.version.store(writing + 1, SeqCst);
    }

    /// The slot's latest offer, even if that has been withdrawn.
    pub fn read(&self, slot: usize) -> Option<Offer> {
        let slot = &self.slots[slot];
        let version = slot.version.load(SeqCst);
        let words = slot.words.each_ref().map(|word| word.load(SeqCst).to_ne_bytes());
        let is_whole = version != 0 && version & 1 == 0 && slot.version.load(SeqCst) == version;
        is_whole.then(|| Offer::deserialize(&mut words.as_flattened()).unwrap())
    }

    pub fn withdraw(&self, slot: usize) {
        self.slots[slot].standing.store(0, SeqCst);
    }

    pub fn is_withdrawn(&self, offer: &Offer) -> bool {
        self.slots[offer.slot].standing.load(SeqCst) != offer.seed
    }

    pub fn is_orphaned(&self, offer: &Offer) -> bool {
        self.lives[offer.seat()].load(SeqCst) != offer.life
    }

    pub fn count(&self, tally: Tally) {
        self.tallies[tally as usize].fetch_add(1, Relaxed);
    }

    pub fn total(&self, tally: Tally) -> u64 {
        self.tallies[tally as usize].load(Relaxed)
    }
}
