//! Reaches the sender of a share with which this process may have no link yet.

use rustix::net::SendFlags;

use super::directory::Directory;
use super::link::Link;
use super::message::{Request, ShareMessage, ShareRequest};
use super::{Grant, address, secret};
use crate::handle::encode;
use crate::key::Credential;
use crate::{Config, Error, Result, runtime};

/// Waits for what a [`ShareHold`](super::ShareHold) needs: a link that has the sender's live table.
pub fn connect_to_sender(share: &Credential) -> Result<()> {
    if Link::existing(share.issuer).is_some_and(|link| link.live.get().is_some()) {
        return Ok(());
    }
    match Grant::fetch_table(share) {
        // A link whose first asker gave up is proven only by this answer, which follows the table.
        Err(Error::Os { .. }) => Grant::fetch_table(share),
        outcome => outcome,
    }
}

/// Tells the sender that a copy will never be opened. It never blocks, and initialises nothing.
pub fn discard_copy(share: &Credential, copy: u64) {
    let (proof, request) = (secret::bearer_proof(share.secret), ShareRequest::Discard { copy });
    let request = Request::Share(ShareMessage { serial: share.serial, proof, request });
    if let Some(link) = Link::existing(share.issuer) {
        return link.socket.send(&request);
    }
    let by_file = |_| {
        let config = if runtime::has_started() {
            runtime::config().clone()
        } else {
            Config::from_env().ok()?
        };
        address::dial(share.issuer, Some(&Directory::open(&config.socket_dir?).ok()?)).ok()
    };
    // A sender that cannot be reached has exited, or will warn of the copy.
    if let Some(socket) = address::dial(share.issuer, None).map_or_else(by_file, Some) {
        let _ = rustix::net::send(&socket, &encode(&request), SendFlags::NOSIGNAL);
    }
}
