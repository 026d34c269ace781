//! The unread messages of one mailbox: finds the oldest among all its senders' rings.

use std::collections::BTreeMap;

use super::Notification;
use super::ring::{CAPACITY, Reader, Times};
use crate::PeerId;

#[derive(Default)]
pub struct Unread {
    senders: Vec<Sender>,
    /// How many messages have been moved out of closed rings, and are still here.
    pub drained: usize,
    /// How many ever were.
    ever_drained: u64,
}

/// One process.
struct Sender {
    /// The token of its link.
    token: u64,
    id: PeerId,
    /// One for each of its notifiers, with that notifier's grant.
    rings: Vec<(u64, Reader)>,
    /// What was left in the rings that it has closed, by claimed time and then in order of arrival.
    drained: BTreeMap<(u64, u64), (Times, Vec<u8>)>,
}

impl Sender {
    /// The times of its oldest message, and the index of the ring unless that has been drained.
    fn oldest(&mut self) -> Option<(Times, Option<usize>)> {
        // A ring may have had an older message written since it was looked at, so look until
        // nothing is new. Each ring has news at most once.
        while self.rings.iter_mut().fold(false, |news, (_, ring)| ring.look() | news) {}
        let in_rings = self.rings.iter().enumerate();
        let in_rings = in_rings.filter_map(|(index, (_, ring))| Some((ring.seen()?, Some(index))));
        let drained = self.drained.first_key_value().map(|(_, (times, _))| (*times, None));
        in_rings.chain(drained).min_by_key(|(times, _)| times.claimed)
    }

    fn is_finished(&self) -> bool {
        self.rings.is_empty() && self.drained.is_empty()
    }
}

impl Unread {
    pub fn add_ring(&mut self, token: u64, id: PeerId, grant: u64, ring: Reader) {
        match self.senders.iter_mut().find(|sender| sender.token == token) {
            Some(sender) => sender.rings.push((grant, ring)),
            None => {
                let (rings, drained) = (vec![(grant, ring)], BTreeMap::new());
                self.senders.push(Sender { token, id, rings, drained });
            }
        }
    }

    /// Moves what is left in a ring to the heap, and frees the ring.
    pub fn close_ring(&mut self, token: u64, grant: u64) {
        let Some(index) = self.senders.iter().position(|sender| sender.token == token) else {
            return;
        };
        let sender = &mut self.senders[index];
        for (_, mut ring) in sender.rings.extract_if(.., |(number, _)| *number == grant) {
            // A sender that keeps writing must not keep this thread.
            for (times, bytes) in ring.drain().take(CAPACITY) {
                sender.drained.insert((times.claimed, self.ever_drained), (times, bytes));
                self.ever_drained += 1;
                self.drained += 1;
            }
        }
        if sender.is_finished() {
            self.senders.swap_remove(index);
        }
    }

    pub fn take_oldest(&mut self) -> Option<Notification> {
        let each = self.senders.iter_mut().enumerate();
        let each = each.filter_map(|(index, sender)| Some((index, sender.oldest()?)));
        let (index, (_, ring)) = each.min_by_key(|(_, (times, _))| times.bounded)?;
        let sender = &mut self.senders[index];
        let (from, (_, bytes)) = match ring {
            Some(ring) => (sender.id, sender.rings[ring].1.take()?),
            None => (sender.id, sender.drained.pop_first()?.1),
        };
        self.drained -= usize::from(ring.is_none());
        if sender.is_finished() {
            self.senders.swap_remove(index);
        }
        Some(Notification { from, bytes })
    }

    /// Whether a message waits. If none does, each sender will wake the receiver after its next.
    pub fn has_any_or_asks_for_wake(&mut self) -> bool {
        self.has_any() || {
            let rings = self.senders.iter().flat_map(|sender| &sender.rings);
            rings.for_each(|(_, ring)| ring.ask_for_wake());
            self.has_any()
        }
    }

    fn has_any(&mut self) -> bool {
        self.drained > 0 || self.senders.iter_mut().any(|sender| sender.oldest().is_some())
    }
}
