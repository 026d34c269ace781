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
use super::pages::PageState;

/// A seat is the place of one process, and of its successors.
pub const SEATS: usize = 16;
/// A thread's slots are those of its plain offers, and then one for a range whose pages change.
pub const OFFERS: usize = 2;
pub const PAGES_SLOT: usize = OFFERS;
pub const SLOTS_PER_THREAD: usize = OFFERS + 1;
/// The bytes behind each key.
pub const LEN: usize = 512;

macro_rules! tallies {
    ($($name:ident)*) => {
        /// What the run counts. It must have done each at least once.
        #[derive(Clone, Copy, Debug)]
        pub enum Tally { $($name),* }

        impl Tally {
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

tallies!(
    Checks Offers Revocations Transfers KernelTransfers DeferredReleases Forks Revoked PeerGone Faults
    Sends Opens Forwards SharedOnward ShareKeys DroppedUnopened Abandoned LateOpens LateRefusals
    PageReads Suspended AnnouncedSwaps UnannouncedSwaps AnnouncedSleeps UnannouncedSleeps
);

#[repr(C)]
pub struct Board {
    pub stop: AtomicBool,
    /// The *life* of each seat: how many of its processes have been killed. It goes up just before a kill.
    pub lives: [AtomicU64; SEATS],
    pub operations: [AtomicU64; SEATS * THREADS],
    tallies: [AtomicU64; Tally::ALL.len()],
    /// The threads that may have copies of shares in hand. Those that were killed stay counted.
    pub with_copies: AtomicU64,
    pub pages: [PageState; SEATS * THREADS],
    slots: [Slot<40>; SEATS * THREADS * SLOTS_PER_THREAD],
    letters: [Slot<160>; SEATS * THREADS],
}

#[repr(C)]
struct Slot<const WORDS: usize> {
    /// Odd during a write.
    version: AtomicU64,
    words: [AtomicU64; WORDS],
    /// The seed of an offer, until its exporter begins to take it back. The id of a letter until it is
    /// taken, and that id inverted once anyone may try it.
    standing: AtomicU64,
}

impl<const WORDS: usize> Slot<WORDS> {
    fn write(&self, value: &impl BorshSerialize, standing: u64) {
        let mut words = [[0; 8]; WORDS];
        value.serialize(&mut words.as_flattened_mut()).unwrap();
        let writing = self.version.fetch_or(1, SeqCst) | 1;
        for (word, bytes) in self.words.iter().zip(words) {
            word.store(u64::from_ne_bytes(bytes), SeqCst);
        }
        self.standing.store(standing, SeqCst);
        self.version.store(writing + 1, SeqCst);
    }

    fn read<T: BorshDeserialize>(&self) -> Option<T> {
        let version = self.version.load(SeqCst);
        let words = self.words.each_ref().map(|word| word.load(SeqCst).to_ne_bytes());
        let is_whole = version != 0 && version & 1 == 0 && self.version.load(SeqCst) == version;
        is_whole.then(|| T::deserialize(&mut words.as_flattened()).unwrap())
    }
}

/// A serialised copy of a share.
#[derive(Clone, Default, BorshSerialize, BorshDeserialize)]
pub struct Letter {
    pub id: u64,
    pub bytes: Vec<u8>,
    /// One for each range.
    pub seeds: Vec<u64>,
    /// The seat and life of its sender, and of those that have passed it on.
    pub through: Vec<(usize, u64)>,
    /// Whether the copy keeps its share until it is taken.
    pub is_promised: bool,
    /// Whether receivers wait for a stream of the sender's.
    pub was_queued: bool,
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
        self.slots[offer.slot].write(offer, offer.seed);
    }

    /// The slot's latest offer, even if that has been withdrawn.
    pub fn read(&self, slot: usize) -> Option<Offer> {
        self.slots[slot].read()
    }

    pub fn post_letter(&self, slot: usize, letter: &Letter) {
        self.letters[slot].write(letter, if letter.is_promised { letter.id } else { !letter.id });
    }

    /// Only one thread gets it.
    pub fn take_letter(&self, slot: usize) -> Option<Letter> {
        let slot = &self.letters[slot];
        let take = |it: &Letter| slot.standing.compare_exchange(it.id, 0, SeqCst, SeqCst).is_ok();
        slot.read().filter(take)
    }

    pub fn release_letter(&self, slot: usize, letter: &Letter) {
        let _ = self.letters[slot].standing.compare_exchange(0, !letter.id, SeqCst, SeqCst);
    }

    pub fn released_letter(&self, slot: usize) -> Option<Letter> {
        let slot = &self.letters[slot];
        slot.read().filter(|it: &Letter| slot.standing.load(SeqCst) == !it.id)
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
