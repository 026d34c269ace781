//! A share, as its sender or a receiver has it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::copy::SerialisedCopy;
use super::holds::{Holds, Until};
use super::lifetime::{FORWARDED, NO_COPY};
use super::message::{self, Message};
use super::open::{Opened, Opening};
use super::table;
use crate::monitor::wait::Deadline;
use crate::peer::{self, ShareRequest};
use crate::{Error, PeerId, RemoteKey, Result, cleanup, os, runtime};

/// Ranges of GPU memory on their way to other processes: the result of [`share`](crate::share), or of
/// [`Shared::from_bytes`].
///
/// The sender's keeps the memory alive. A receiver's stands for one serialised copy, which keeps the
/// memory until it is opened or dropped. Like a key, the bytes of a share are a bearer secret.
pub struct Shared {
    pub(super) message: Arc<Message>,
    is_sender: bool,
    /// The copy that it was parsed from, until the sender has been told of that.
    copy: AtomicU64,
    /// The holds of an attempt that did not succeed. They stand in for the copy, which it has opened.
    unfinished: Mutex<Holds>,
    /// Keeps the share while its keys may be in use.
    for_keys: Mutex<Holds>,
    /// A child that is forked before the library's first use has no other sign of it.
    pid: u32,
}

#[allow(clippy::len_without_is_empty, reason = "a number of ranges, which may each be empty")]
impl Shared {
    /// The most ranges in one share.
    pub const MAX_RANGES: usize = message::MAX_RANGES;
    /// The longest serialised share, with its note, in bytes.
    pub const MAX_LEN: usize = message::MAX_LEN;

    pub(super) fn of_sender(message: Message) -> Self {
        Self {
            message: Arc::new(message),
            is_sender: true,
            copy: NO_COPY.into(),
            unfinished: Mutex::default(),
            for_keys: Mutex::default(),
            pid: 0,
        }
    }

    /// Parses what [`Shared::to_bytes`] wrote; any other bytes give an error. It contacts nobody, and
    /// needs no GPU. Dropping the result unopened gives that copy up.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (message, copy) = Message::from_bytes(bytes)?;
        let (message, pid) = (Arc::new(message), std::process::id());
        Ok(Self {
            message,
            is_sender: false,
            copy: copy.into(),
            unfinished: Mutex::default(),
            for_keys: Mutex::default(),
            pid,
        })
    }

    /// A new serialised copy, for any channel. It keeps the memory alive until its first opening, so
    /// make one for each receiver, or keep this value until all have opened the same one.
    ///
    /// A receiver may pass a share on in this way. That tells the sender, and fails if the share has
    /// ended.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.serialise().map(|(bytes, _)| bytes)
    }

    /// Like [`Shared::to_bytes`], with the means to cancel that one copy if it is lost.
    pub fn serialise(&self) -> Result<(Vec<u8>, SerialisedCopy)> {
        let copy = match self.message.holds.first() {
            None => NO_COPY,
            Some(share) if self.is_sender => {
                runtime::check().and_then(|()| table::new_copy(share.serial))?
            }
            Some(share) => {
                cleanup::enter()?;
                let copy = os::random()?[0] | FORWARDED;
                Holds::add_copy(*share, copy, runtime::config().peer_timeout)?;
                copy
            }
        };
        let share = self.message.holds.first().copied();
        Ok((self.message.to_bytes(copy), SerialisedCopy { share, copy }))
    }

    /// The length of what [`Shared::to_bytes`] gives. It makes no copy.
    pub fn encoded_len(&self) -> usize {
        self.message.encoded_len()
    }

    /// Maps the ranges, and waits until the work that the sender had queued on them is done.
    ///
    /// With no `device`, each is mapped for the GPU that holds it if this process sees that one, and
    /// otherwise for the thread's current device. Once the allocations are open, this takes no round
    /// trip. It may be repeated while the share lives; after that it gives
    /// [`Error::Revoked`](crate::Error::Revoked).
    pub fn open(&self, device: Option<usize>, timeout: Duration) -> Result<Opened> {
        let mut opening = self.start_open(device)?;
        opening.wait(timeout)?.ok_or_else(|| opening.timed_out(timeout))
    }

    /// Begins an [`open`](Shared::open), for callers that must wait in slices.
    pub fn start_open(&self, device: Option<usize>) -> Result<Opening<'_>> {
        Opening::new(self, device)
    }

    /// A key for each range, or `None` for an empty one, to copy from or to. It waits like
    /// [`open`](Shared::open), and counts as an opening.
    ///
    /// The share then lasts as long as this value does. When it ends, the keys are revoked.
    pub fn keys(&self, timeout: Duration) -> Result<Vec<Option<RemoteKey>>> {
        let mut attempt = Attempt::on(self)?;
        if !attempt.wait(Until::Ready, Deadline::after(timeout))? {
            return Err(attempt.timed_out(timeout));
        }
        attempt.holds.send(ShareRequest::UseKeys);
        *self.for_keys.lock() = std::mem::take(&mut attempt.holds);
        Ok(self.message.ranges.iter().map(|range| self.message.key(range)).collect())
    }

    /// Gives up on unopened copies: on all of them in the sender, and on its own in a receiver. They
    /// can still be opened for as long as something else keeps the share.
    pub fn cancel(&self) {
        let Some(share) = self.message.holds.first().filter(|_| !runtime::is_forked_child()) else {
            return;
        };
        *self.unfinished.lock() = Holds::default();
        match self.copy.swap(NO_COPY, Relaxed) {
            _ if self.is_sender => table::cancel(share.serial),
            copy if copy != NO_COPY && self.pid == std::process::id() => {
                peer::discard_copy(share, copy)
            }
            _ => {}
        }
    }

    /// The number of ranges.
    pub fn len(&self) -> usize {
        self.message.ranges.len()
    }

    /// The length of each range in bytes.
    pub fn range_lens(&self) -> impl ExactSizeIterator<Item = usize> {
        self.message.ranges.iter().map(|range| range.len as usize)
    }

    /// What the sender gave to [`ShareOptions::note`](crate::ShareOptions::note).
    pub fn note(&self) -> &[u8] {
        &self.message.note
    }

    /// The process that made the share, unless it has no memory.
    pub fn sender(&self) -> Option<PeerId> {
        self.message.holds.first().map(|share| share.issuer)
    }
}

/// One try at taking a share's holds. It goes on from the last, and unless its holds are taken from
/// it, it leaves them for the next: a failure loses nothing.
pub(super) struct Attempt<'a> {
    shared: &'a Shared,
    pub holds: Holds,
}

impl<'a> Attempt<'a> {
    pub fn on(shared: &'a Shared) -> Result<Self> {
        runtime::check_not_forked()?;
        Ok(Self { shared, holds: std::mem::take(&mut shared.unfinished.lock()) })
    }

    /// False at the deadline.
    pub fn wait(&mut self, until: Until, deadline: Deadline) -> Result<bool> {
        self.holds.wait(&self.shared.message.holds, &self.shared.copy, until, deadline)
    }

    pub fn timed_out(&self, timeout: Duration) -> Error {
        self.holds.timed_out(&self.shared.message.holds, timeout)
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if self.holds.end_attempt() && !runtime::is_forked_child() {
            std::mem::swap(&mut self.holds, &mut self.shared.unfinished.lock());
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        match self.message.holds.first() {
            Some(_) if !self.is_sender => self.cancel(),
            Some(share) if !runtime::is_forked_child() && !runtime::is_exiting() => {
                table::sender_is_done(share.serial);
            }
            _ => {}
        }
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shared")
            .field("sender", &self.sender())
            .field("ranges", &self.len())
            .finish_non_exhaustive()
    }
}
