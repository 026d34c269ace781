//! The socket between two processes: messages, fds and liveness.
//!
//! An importer holds a [`Link`] to each exporter, which sees it as a [`Client`]. A closed socket
//! means death, so neither side closes one while a grant is out.

mod address;
mod call;
mod client;
mod death_flag;
mod directory;
mod grant;
mod health;
mod hold;
mod key_use;
mod link;
mod listener;
mod live;
mod mailbox;
mod message;
mod notifier;
mod reactor;
mod ring;
mod secret;
mod sender;
mod sleep;
mod socket;
mod socket_file;
mod status;
mod survey;
mod unread;
mod window;

use std::sync::{Arc, OnceLock};

pub use address::{is_on_another_node, location};
pub use client::{Client, GrantRequest};
pub use grant::{Asked, Chunks, Grant, Granted, PageFollower};
pub use hold::ShareHold;
pub use key_use::{End, KeyUse, Registered};
pub use link::notice_deaths;
pub use listener::listen;
pub use live::LiveRow;
pub use mailbox::{Mailbox, Notification};
pub use message::{
    Answer, EndedKey, GrantInfo, MAX_FDS, MAX_PARTS, MAX_REVOKED, PageNews, Part, Places, Refusal,
    Reply, ShareRequest, SuspendedKey,
};
pub use notifier::{Notifier, Permit};
pub use secret::{credential, new_serial};
pub use sender::{connect_to_sender, discard_copy};
pub use status::{
    Importer, Mapped, ProcessStatus, SHARE_COUNTS, ShareCounts, processes, report_with,
};
pub use window::MAX_REQUESTS;

use crate::cleanup::Teardown;
use crate::key::Credential;
use crate::{Event, PeerId, events};

/// What serves this process's registrations. Its methods run on the thread that reads the sockets,
/// so they make no driver call and never block.
pub trait Exporter: Sync {
    /// An importer wants something done about its grant of this number.
    fn request(&self, client: &Arc<Client>, grant: u64, request: GrantRequest);
    /// An importer wants these pages looked at before it uses them.
    fn check(&self, client: &Arc<Client>, call: u64, parts: Vec<Part>);
    /// An importer could not put the new pages of a grant under its leases.
    fn remap_failed(&self, client: &Client, grant: u64, reason: &str);
    /// An importer has let go of these ended registrations.
    fn keys_released(&self, client: &Client, serials: &[u64]);
    /// An importer has died, and has let go of the GPU.
    fn departed(&self, client: &Client);
    /// An importer has reported a hang, or a lease that holds up a revocation.
    fn client_is_stuck(&self);
}

/// What keeps this process's mappings. `uses_ended` may run on that thread too.
pub trait MappingCache: Sync {
    /// These [`KeyUse`]s have ended. Returns whether any is still leased or being opened.
    fn uses_ended(&self, ids: &[u64], end: End) -> bool;
    /// This use is about to end, and its mapping may stay under another registration.
    fn keep_mapping(&self, id: u64, successor: &Credential);
    /// This key is about to be suspended, and its allocation must come back at the same address.
    fn keep_address(&self, peer: PeerId, key: &SuspendedKey);
    /// These keys have ended, or with `None` all of that exporter's.
    fn forget_addresses(&self, peer: PeerId, keys: Option<&[EndedKey]>);
}

/// What serves this process's shares, under the same rules as an [`Exporter`].
pub trait ShareSender: Sync {
    /// The client with this token has shown the share's secret.
    fn request(&self, client: u64, serial: u64, request: ShareRequest);
    fn departed(&self, client: u64);
    /// Follows each run of requests, once no socket is being read on this thread.
    fn settle(&self);
}

static SHARES: OnceLock<&dyn ShareSender> = OnceLock::new();
/// Empty until the first registration.
static EXPORTER: OnceLock<&dyn Exporter> = OnceLock::new();
static IMPORTER: OnceLock<&dyn MappingCache> = OnceLock::new();

pub fn serve_with(exporter: &'static dyn Exporter) {
    let _ = EXPORTER.set(exporter);
}

pub fn share_with(sender: &'static dyn ShareSender) {
    let _ = SHARES.set(sender);
}

/// Serves, before it returns, all that had reached the sockets and rings of the clients with the live table.
pub fn catch_up_with_importers() {
    // To clear a new one would cost a seventh of a small share.
    static SPARE_BUFFER: parking_lot::Mutex<Vec<u8>> = parking_lot::Mutex::new(Vec::new());
    let mut buffer = std::mem::take(&mut *SPARE_BUFFER.lock());
    buffer.resize(message::MAX_REQUEST, 0);
    for client in listener::members() {
        if client.has_imported.load(std::sync::atomic::Ordering::Relaxed) {
            client.catch_up(&mut buffer);
        }
    }
    *SPARE_BUFFER.lock() = buffer;
}

pub fn import_with(cache: &'static dyn MappingCache) {
    let _ = IMPORTER.set(cache);
}

fn announce_hang(peer: PeerId) {
    events::emit(Event::PeerHung { peer });
}

struct Sockets;

impl Teardown for Sockets {
    fn stop(&self) {
        socket_file::remove();
    }
}

fn report_hang(report: Option<&str>) {
    let report = report.map(message::shorten);
    for link in link::all() {
        link.socket.send(&message::Request::Hang(report.clone()));
    }
    for client in listener::members() {
        client.socket.send(&message::Reply::Hang(report.clone()));
    }
}
