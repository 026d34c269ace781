//! Link messages: no packet panics or asks for much memory, and whatever parses is written back byte
//! for byte.
//!
//! The messages are private to the library, so their source is compiled here a second time.

#![no_main]
#![allow(dead_code, unused_imports, reason = "only the parsers of these modules are used")]

#[path = "../../src/error/mod.rs"]
mod error;
#[path = "../../src/handle.rs"]
mod handle;
#[path = "../../src/id.rs"]
mod id;
#[path = "../../src/peer/message.rs"]
mod message;

use borsh::{BorshDeserialize, BorshSerialize};
use cuda_ipc_cache::ProcessStatus;
use error::Error;
use handle::Handle;
use id::{Kind, Peer, PeerId};
use message::{Answer, Packet, Reply};

mod secret {
    pub type Proof = [u64; 2];
}

mod driver {
    pub type HandleBytes = [u8; 64];

    pub enum OsHandle {
        Fd(crate::os::fd::Fd),
        Fabric(HandleBytes),
    }
}

mod os {
    pub mod fd {
        /// Nothing here looks behind an fd.
        pub struct Fd;

        impl Fd {
            pub fn adopt(_: std::os::fd::OwnedFd) -> Self {
                Self
            }
        }
    }
}

libfuzzer_sys::fuzz_target!(|packet: &[u8]| {
    Packet::parse(packet, 27).inspect(|requests| assert_eq!(handle::encode(requests), packet));
    parse::<ProcessStatus>(packet);
    let Some(Reply::Answer { answer, handle, .. }) = parse(packet) else { return };
    if let Answer::Granted(info, _) = answer
        && info.layout.contains(info.address, info.len)
    {
        let end = |start, len| u128::from(start) + u128::from(len);
        assert!(end(info.address, info.len) <= end(info.layout.base, info.layout.len));
    }
    let sent = handle::encode(&handle);
    let fds = (0..packet.len() % 4).map(|_| os::fd::Fd).collect();
    if let Some(joined) = handle.and_then(|wire| Handle::from_wire(wire, fds)) {
        assert_eq!(handle::encode(&Some(joined.to_wire().0)), sent);
    }
});

fn parse<T: BorshSerialize + BorshDeserialize>(packet: &[u8]) -> Option<T> {
    let message = borsh::from_slice(packet).ok()?;
    assert_eq!(handle::encode(&message), packet);
    Some(message)
}
