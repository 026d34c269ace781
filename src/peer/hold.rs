//! A receiver's hold on a share. Taking one and ending it are one request each, with no answer.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use super::link::{Link, LinkStatus};
use super::live::Facts;
use super::message::{Request, ShareMessage, ShareRequest};
use super::secret::{self, Proof};
use crate::handle::encode;
use crate::key::Credential;
use crate::{Error, Result, runtime};

pub struct ShareHold {
    link: Arc<Link>,
    serial: u64,
    proof: Proof,
    tag: u64,
    /// Whether all its requests are known to have left this process.
    is_sent: AtomicBool,
    /// Once one has gone through the socket, the rest do, since the ring would overtake it.
    uses_socket: AtomicBool,
}

impl ShareHold {
    /// Asks for a hold, and counts `copy` as opened. `None` before [`super::connect_to_sender`].
    pub fn take(share: &Credential, copy: u64) -> Option<Self> {
        let link = Link::existing(share.issuer).filter(|link| link.live.get().is_some())?;
        let (proof, tag) = (secret::bearer_proof(share.secret), secret::tag(share.secret));
        let (is_sent, uses_socket) = (true.into(), false.into());
        let hold = Self { link, serial: share.serial, proof, tag, is_sent, uses_socket };
        hold.send(ShareRequest::Hold { copy });
        Some(hold)
    }

    /// The share's row as it stands after the requests have reached the sender, or `None`
    /// until they have. Fails if the share has ended or its sender has died.
    pub fn facts(&mut self) -> Result<Option<Facts>> {
        let (link, is_sent) = (&self.link, self.is_sent.get_mut());
        *is_sent = *is_sent || link.socket.backlog() == 0;
        let facts = link.live.get().and_then(|table| table.read(self.serial, self.tag));
        if link.death_flag.get().is_some_and(|flag| flag.is_set())
            || link.state.lock().status != LinkStatus::Proven
        {
            return Err(Error::PeerGone { peer: link.peer });
        }
        facts.map(|facts| is_sent.then_some(facts)).ok_or(Error::Revoked)
    }

    pub fn send(&self, request: ShareRequest) {
        // A forked child has no mapping of the ring, and no hold.
        if runtime::is_forked_child() {
            return;
        }
        let Self { link, serial, proof, .. } = self;
        let message = ShareMessage { serial: *serial, proof: *proof, request };
        let ring = link.share_ring.get().filter(|_| !self.uses_socket.load(Relaxed));
        let Some(ring) = ring.filter(|ring| ring.try_reserve()) else {
            self.uses_socket.store(true, Relaxed);
            self.is_sent.store(false, Relaxed);
            return link.socket.send(&Request::Share(message));
        };
        if ring.write(&encode(&message)) {
            link.socket.send(&Request::WakeForShares);
        }
        // The row is read only after the sender can see the request.
        fence(SeqCst);
    }
}

impl Drop for ShareHold {
    fn drop(&mut self) {
        // At exit GPU work may still use the memory, so only the end of the process tells.
        if !runtime::is_exiting() {
            self.send(ShareRequest::Release);
        }
    }
}
