//! The receiver's end of a ring. Nothing that the sender writes can make it wait or leave the mapping.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{BUFFER_LEN, CAPACITY, MAX_LEN, Ring, buffer_offset, now, sequence};

/// Senders use the lowest free buffer, so the rest see use only in a backlog. Those are discarded
/// after a message longer than a page, and a ring at rest keeps at most 5 MiB.
const KEPT_BUFFERS: usize = 12;
const PAGE: usize = 4096;

/// When a message was sent.
#[derive(Clone, Copy)]
pub struct Times {
    /// What its sender says, which orders the messages of that process.
    pub claimed: u64,
    /// The nearest time that is possible, which orders those of different processes. A sender whose
    /// clock is wrong can neither stay ahead of the others nor fall behind them for ever.
    pub bounded: u64,
}

/// A private copy of a slot's fields.
#[derive(Clone, Copy)]
struct Head {
    times: Times,
    len: usize,
    buffer: usize,
}

pub struct Reader {
    ring: Ring,
    position: u64,
    head: Option<Head>,
    /// When the last two laps of the ring began to be read, the earlier first. No message of this
    /// lap had room before the earlier.
    laps: [u64; 2],
}

impl Reader {
    /// The sender's first message wakes the receiver.
    pub fn new(ring: Ring) -> Self {
        let reader = Self { ring, position: 0, head: None, laps: [now(); 2] };
        reader.ask_for_wake();
        reader
    }

    /// Looks for the next message, and says whether this call is the first to see it.
    #[inline]
    pub fn look(&mut self) -> bool {
        let slot = self.ring.slot(self.position);
        if self.head.is_some() || slot.sequence.load(SeqCst) != sequence(self.position) {
            return false;
        }
        let claimed = slot.sent_at.load(Relaxed);
        self.head = Some(Head {
            times: Times { claimed, bounded: claimed.max(self.laps[0]).min(now()) },
            len: usize::from(slot.len.load(Relaxed)).min(MAX_LEN),
            buffer: usize::from(slot.buffer.load(Relaxed)) % CAPACITY,
        });
        true
    }

    /// The times of the message that [`Reader::look`] has seen.
    pub fn seen(&self) -> Option<Times> {
        self.head.map(|head| head.times)
    }

    /// Copies out the message that [`Reader::look`] has seen, and gives its room back.
    pub fn take(&mut self) -> Option<(Times, Vec<u8>)> {
        let Head { times, len, buffer } = self.head.take()?;
        let mut bytes = Vec::<u8>::with_capacity(len);
        // SAFETY: both ranges hold `len` bytes. If the sender writes meanwhile, only the values that
        // are copied change, and no reference to the source is made.
        unsafe {
            self.ring.bytes(self.position, len, buffer).copy_to(bytes.as_mut_ptr(), len);
            bytes.set_len(len);
        }
        if len > PAGE && buffer >= KEPT_BUFFERS {
            self.ring.0.discard(buffer_offset(buffer), BUFFER_LEN);
        }
        self.position += 1;
        if self.position.is_multiple_of(CAPACITY as u64) {
            self.laps = [self.laps[1], now()];
        }
        self.ring.front().taken.0.store(self.position, SeqCst);
        self.ring.wake_senders();
        Some((times, bytes))
    }

    /// Takes the messages, for as long as there are any.
    pub fn drain(&mut self) -> impl Iterator<Item = (Times, Vec<u8>)> {
        std::iter::from_fn(|| {
            self.look();
            self.take()
        })
    }

    /// Has the sender wake the receiver after its next message. The caller then looks once more:
    /// either that look sees the message, or the sender sees this request.
    pub fn ask_for_wake(&self) {
        self.ring.flags().wants_wake.store(1, SeqCst);
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if !crate::runtime::is_forked_child() {
            self.ring.flags().closed.store(1, SeqCst);
            self.ring.wake_senders();
        }
    }
}
