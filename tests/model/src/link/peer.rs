//! The library's live table, holds and uses of keys, over sockets that are queues.

#![allow(dead_code, reason = "the library uses more of it than the stories do")]

#[path = "../../../../src/peer/hold.rs"]
mod hold;
#[path = "../../../../src/peer/key_use.rs"]
mod key_use;
#[path = "socket.rs"]
pub mod link;
#[path = "../../../../src/peer/live.rs"]
pub mod live;

pub use hold::ShareHold;
pub use key_use::{End, KeyUse, Registered};
pub use link::catch_up_with_importers;
pub use live::LiveRow;
pub use message::ShareRequest;

use crate::Result;
use crate::key::{Credential, Location};
use crate::sync::{LazyLock, Mutex, OnceLock};

pub mod message {
    #[derive(Clone)]
    pub enum Request {
        Share(ShareMessage),
        WakeForShares,
        KeysReleased(Vec<u64>),
        Held,
    }

    #[derive(Clone, Copy)]
    pub struct ShareMessage {
        pub serial: u64,
        pub proof: (),
        pub request: ShareRequest,
    }

    #[derive(Clone, Copy)]
    pub enum ShareRequest {
        Hold { copy: u64 },
        Copy { copy: u64 },
        UseKeys,
        Release,
        Discard { copy: u64 },
    }

    pub struct EndedKey {
        pub serial: u64,
        pub successor: Option<(u64, [u64; 2])>,
    }
}

pub mod secret {
    use super::*;

    pub type Proof = ();

    pub fn bearer_proof(_: [u64; 2]) {}

    pub fn tag(secret: [u64; 2]) -> u64 {
        secret[0]
    }

    pub fn new_serial() -> u64 {
        static LAST: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        LAST.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
    }

    pub fn credential(serial: u64, location: Location) -> Credential {
        Credential { issuer: crate::PeerId::NONE, serial, secret: [serial, 0], location }
    }
}

#[derive(Default)]
pub struct ShareCounts {
    pub live: u64,
    pub bytes: u64,
    pub unopened: u64,
}

pub static SHARE_COUNTS: LazyLock<Mutex<ShareCounts>> = LazyLock::new(Mutex::default);

pub trait ShareSender: Sync {
    fn request(&self, client: u64, serial: u64, request: ShareRequest);
    fn departed(&self, client: u64);
    fn settle(&self);
}

static SHARES: OnceLock<&dyn ShareSender> = OnceLock::new();

pub fn share_with(sender: &'static dyn ShareSender) {
    SHARES.get_or_init(|| sender);
}

/// The store has its own model, so here a use lasts until its story drops it.
pub trait MappingCache: Sync {
    fn uses_ended(&self, ids: &[u64], end: End) -> bool;
    fn keep_mapping(&self, id: u64, successor: &Credential);
}

static IMPORTER: OnceLock<&dyn MappingCache> = OnceLock::new();

fn listen() -> Result<Location> {
    Ok(Location)
}

fn notice_deaths() {}

pub fn connect_to_sender(_: &Credential) -> Result<()> {
    unreachable!("each story makes its links first")
}
