//! The shared memory that carries one notifier's messages to a mailbox, or one process's requests about
//! another's shares.
//!
//! The receiver creates it, so a message that has been written outlives its sender. Either side may
//! overwrite any byte of it: each keeps its own position, reads a word once, and bounds what it reads.

mod reader;
mod writer;

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, AtomicUsize};

pub use reader::{Reader, Times};
use rustix::thread::futex;
use rustix::time::{ClockId, clock_gettime};
pub use writer::Writer;

use crate::os::fd::Fd;
use crate::os::shared::{PeerAccess, SharedMemory};
use crate::{Error, Result};

/// The most messages that a ring holds. There are as many slots, and as many buffers.
pub const CAPACITY: usize = 1024;
/// The longest message.
pub const MAX_LEN: usize = 60 << 10;
/// A message of up to this many bytes is in its slot. A longer one is in a buffer.
const MAX_INLINE: usize = 112;
/// Buffers are aligned for any page size, so that each can be discarded alone.
const BUFFER_LEN: usize = 64 << 10;
const FIRST_BUFFER: usize = size_of::<Front>().next_multiple_of(BUFFER_LEN);
const LEN: usize = FIRST_BUFFER + CAPACITY * BUFFER_LEN;
/// Each ring is a mapping, and Linux allows a process 65,530 by default.
const MAX_MAPPED: usize = 1 << 14;

static MAPPED: AtomicUsize = AtomicUsize::new(0);

/// What comes before the buffers.
#[repr(C)]
struct Front {
    /// How many messages the receiver has taken.
    taken: Padded<AtomicU64>,
    flags: Padded<Flags>,
    slots: [Slot; CAPACITY],
}

/// Has its cache lines to itself.
#[repr(C, align(128))]
struct Padded<T>(T);

/// Each is 0 or 1. None changes while both sides poll.
#[repr(C)]
struct Flags {
    /// The receiver may be asleep. The next sender clears this, and wakes it over the link.
    wants_wake: AtomicU32,
    /// A sender sleeps on this futex until there is room.
    wants_room: AtomicU32,
    /// The mailbox has been dropped.
    closed: AtomicU32,
}

#[repr(C, align(128))]
struct Slot {
    /// The message's position plus one. It is written last.
    sequence: AtomicU32,
    len: AtomicU16,
    buffer: AtomicU16,
    /// In nanoseconds of the monotonic clock. It increases over all the rings of one process.
    sent_at: AtomicU64,
    inline: UnsafeCell<[u8; MAX_INLINE]>,
}

const _: () =
    assert!(size_of::<Slot>() == 128 && MAX_LEN < BUFFER_LEN && FIRST_BUFFER == 192 << 10);

/// One side's mapping of a ring.
pub struct Ring(SharedMemory);

impl Ring {
    /// A new ring, and the fd for its sender.
    pub fn create() -> Result<(Self, Fd)> {
        Error::check_limit("notifiers at once", MAPPED.load(SeqCst) + 1, MAX_MAPPED)?;
        let (memory, fd) = SharedMemory::create("cuda-ipc-cache-ring", LEN, PeerAccess::ReadWrite)
            .map_err(Error::os("create a mailbox's shared memory"))?;
        Ok((Self::new(memory), fd))
    }

    /// `fd` is `None` if the kernel dropped it, because it did not fit under the limit.
    pub fn open(fd: Option<&Fd>) -> Result<Self> {
        let open = |fd| SharedMemory::open(fd, LEN, PeerAccess::ReadWrite);
        let memory = fd.ok_or(rustix::io::Errno::MFILE).and_then(open);
        memory.map(Self::new).map_err(Error::os("map a mailbox's shared memory"))
    }

    fn new(memory: SharedMemory) -> Self {
        // SAFETY: mailboxes, notifiers and shares check for a fork before each use, and in their `Drop`.
        unsafe { memory.hide_from_forks() };
        MAPPED.fetch_add(1, SeqCst);
        Self(memory)
    }

    fn front(&self) -> &Front {
        // SAFETY: the mapping is long enough and aligned. Any bits make a valid `Front`, and all its
        // fields may change behind a shared reference.
        unsafe { &*self.0.as_ptr().cast() }
    }

    fn flags(&self) -> &Flags {
        &self.front().flags.0
    }

    fn slot(&self, position: u64) -> &Slot {
        &self.front().slots[position as usize % CAPACITY]
    }

    /// Where the bytes of a message are. There is room for `len` of them, up to `MAX_LEN`.
    fn bytes(&self, position: u64, len: usize, buffer: usize) -> *mut u8 {
        if len <= MAX_INLINE {
            self.slot(position).inline.get().cast()
        } else {
            self.0.as_ptr().wrapping_add(buffer_offset(buffer))
        }
    }

    /// Wakes the senders that wait for room, if any do.
    fn wake_senders(&self) {
        let wants_room = &self.flags().wants_room;
        if wants_room.load(SeqCst) != 0 {
            wants_room.store(0, SeqCst);
            // Fails only for a bad address.
            let _ = futex::wake(wants_room, futex::Flags::empty(), i32::MAX as u32);
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        MAPPED.fetch_sub(1, SeqCst);
    }
}

fn buffer_offset(buffer: usize) -> usize {
    FIRST_BUFFER + buffer % CAPACITY * BUFFER_LEN
}

fn sequence(position: u64) -> u32 {
    (position + 1) as u32
}

fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
