//! Takes in a receiver's requests about shares, from its socket and from its ring.
//!
//! To wake a thread costs more than all the rest of a small share. So a receiver gets a ring for these
//! requests, and wakes this process only for the first in a while. After that the ring is polled, until
//! a poll finds it empty.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Client;
use crate::peer::SHARES;
use crate::peer::message::{Reply, ShareMessage, ShareRequest};
use crate::peer::ring::{CAPACITY, Reader, Ring};
use crate::scheduler::Queue;

const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// By token, the clients that the next poll visits.
static POLLED: Mutex<BTreeMap<u64, Arc<Client>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
pub(super) enum ShareRing {
    #[default]
    NotSent,
    Open(Reader),
    Closed,
}

impl Client {
    /// Serves a request that has come through the socket.
    pub(super) fn serve_share(&self, message: ShareMessage) {
        let mut ring = self.share_ring.lock();
        // A hold that has found the ring full goes on through the socket.
        self.read_ring(&mut ring);
        let is_hold = matches!(message.request, ShareRequest::Hold { .. });
        if self.pass_on(message) && is_hold && matches!(*ring, ShareRing::NotSent) {
            // Without one, the socket serves.
            if let Ok((new, fd)) = Ring::create() {
                let reader = Reader::new(new);
                if self.socket.send_with_fds(&Reply::ShareRing, &[&fd]) {
                    *ring = ShareRing::Open(reader);
                }
            }
        }
    }

    /// False if the client may not ask that.
    fn pass_on(&self, ShareMessage { serial, proof, request }: ShareMessage) -> bool {
        // Only a member's end is noticed, so only a member may hold a share.
        let may_ask = self.id.get().is_some() || matches!(request, ShareRequest::Discard { .. });
        let shares = SHARES.get().filter(|_| may_ask && self.check(serial, proof).is_ok());
        shares.inspect(|shares| shares.request(self.token(), serial, request)).is_some()
    }

    /// Serves all that is in the ring by now, and says whether there was any.
    pub(super) fn read_share_ring(&self) -> bool {
        self.read_ring(&mut self.share_ring.lock())
    }

    fn read_ring(&self, ring: &mut ShareRing) -> bool {
        let ShareRing::Open(reader) = ring else { return false };
        let mut found = false;
        // The bound keeps a client that goes on writing from keeping this thread.
        for (_, bytes) in reader.drain().take(CAPACITY) {
            found = true;
            if let Ok(message) = borsh::from_slice(&bytes) {
                self.pass_on(message);
            }
        }
        found
    }

    /// Serves what is left in the ring, and frees it.
    pub(super) fn close_share_ring(&self) {
        let mut ring = self.share_ring.lock();
        self.read_ring(&mut ring);
        *ring = ShareRing::Closed;
    }

    /// Reads the ring now, and from then on for as long as requests keep coming.
    pub(super) fn start_polling(self: &Arc<Self>) {
        self.read_share_ring();
        self.poll_later();
    }

    fn poll_later(self: &Arc<Self>) {
        let mut polled = POLLED.lock();
        if polled.is_empty() {
            Queue::ShareRings.run(poll);
        }
        polled.insert(self.token(), self.clone());
    }

    /// Whether it had any request. If not, its next one wakes this process.
    fn read_or_ask_for_wake(&self) -> bool {
        let mut ring = self.share_ring.lock();
        self.read_ring(&mut ring) || {
            if let ShareRing::Open(reader) = &*ring {
                reader.ask_for_wake();
            }
            self.read_ring(&mut ring)
        }
    }
}

fn poll() {
    // A timer of the scheduler's would wake two threads.
    std::thread::sleep(POLL_INTERVAL);
    let clients = std::mem::take(&mut *POLLED.lock());
    clients.values().filter(|client| client.read_or_ask_for_wake()).for_each(Client::poll_later);
    SHARES.get().inspect(|shares| shares.settle());
}
