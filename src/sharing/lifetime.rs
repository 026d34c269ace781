//! What keeps a share alive, and how it ends without a round trip.
//!
//! A receiver sends `Hold`, and then reads the share's phase in the live table. When nothing keeps a
//! share, its sender writes [`ENDING`], then reads all that has reached its sockets and rings, and then either
//! ends the share or writes [`LIVE`] again. So either the sender sees the hold, or the receiver sees
//! that it came too late. A receiver that reads `ENDING` waits for the decision.

use std::time::Instant;

use hashbrown::{HashMap, HashSet};
use smallvec::SmallVec;

pub const LIVE: u64 = 0;
pub const ENDING: u64 = 1;

/// Stands for no copy: a hold that opens nothing new.
pub const NO_COPY: u64 = 0;
/// Set in the numbers that receivers give to the copies that they make.
pub const FORWARDED: u64 = 1 << 63;
/// The most unopened copies of one share.
pub const MAX_COPIES: usize = 1 << 20;

#[derive(Default)]
pub struct Lifetime {
    /// Whether the sender's own `Shared` has gone.
    sender_is_done: bool,
    /// The sender's streams whose work on the memory is not over.
    pub busy_streams: u64,
    /// When each unopened copy was made. Most shares have one, which needs no table.
    first: Option<(u64, Instant)>,
    others: HashMap<u64, Instant>,
    /// Forwarded copies whose opening was heard before their making, on another link.
    opened_early: HashSet<u64>,
    /// The number of holds of each client token.
    holds: SmallVec<[(u64, u64); 2]>,
    is_ending: bool,
}

impl Lifetime {
    pub fn unopened(&self) -> usize {
        usize::from(self.first.is_some()) + self.others.len()
    }

    /// When each unopened copy was made.
    pub fn copy_times(&self) -> impl Iterator<Item = Instant> {
        self.first.iter().map(|(_, made)| made).chain(self.others.values()).copied()
    }

    pub fn has_copy(&self, copy: u64) -> bool {
        self.first.is_some_and(|(first, _)| first == copy) || self.others.contains_key(&copy)
    }

    pub fn add_copy(&mut self, copy: u64, now: Instant) {
        if self.opened_early.remove(&copy) || self.unopened() >= MAX_COPIES {
            return;
        }
        match self.first {
            None if !self.others.contains_key(&copy) => self.first = Some((copy, now)),
            Some((first, _)) if first == copy => {}
            _ => _ = self.others.insert(copy, now),
        }
    }

    /// A copy has been opened or discarded, perhaps not for the first time.
    pub fn remove_copy(&mut self, copy: u64) {
        let was_known = self.first.take_if(|(first, _)| *first == copy).is_some()
            || self.others.remove(&copy).is_some();
        if !was_known && copy & FORWARDED != 0 && self.opened_early.len() < MAX_COPIES {
            self.opened_early.insert(copy);
        }
    }

    /// Forgets the unopened copies for whose time of making `chosen` is true.
    pub fn cancel(&mut self, chosen: impl Fn(Instant) -> bool) {
        self.first.take_if(|(_, made)| chosen(*made));
        self.others.retain(|_, made| !chosen(*made));
    }

    pub fn hold(&mut self, client: u64, copy: u64) {
        match self.holds.iter_mut().find(|(holder, _)| *holder == client) {
            Some((_, count)) => *count += 1,
            None => self.holds.push((client, 1)),
        }
        self.remove_copy(copy);
    }

    pub fn is_held_by(&self, client: u64) -> bool {
        self.holds.iter().any(|(holder, _)| *holder == client)
    }

    /// Ends up to `count` of a client's own holds.
    pub fn release(&mut self, client: u64, count: u64) {
        self.holds.retain(|(holder, held)| {
            *held = held.saturating_sub(if *holder == client { count } else { 0 });
            *held > 0
        });
    }

    pub fn sender_is_done(&mut self) {
        self.sender_is_done = true;
    }

    fn is_needed(&self) -> bool {
        !self.sender_is_done
            || self.busy_streams > 0
            || self.unopened() > 0
            || !self.holds.is_empty()
    }

    /// Whether the caller must now write [`ENDING`], read all requests, and call [`Lifetime::decide`].
    pub fn begin_ending(&mut self) -> bool {
        !self.is_needed() && !std::mem::replace(&mut self.is_ending, true)
    }

    /// True if the share ends. Otherwise the caller writes [`LIVE`].
    pub fn decide(&mut self) -> bool {
        self.is_ending = !self.is_needed();
        self.is_ending
    }
}
