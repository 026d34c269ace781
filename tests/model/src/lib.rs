//! Compiles the library's own `cache::store`, and in [`link`] its shares and live table, against
//! shuttle, and runs them under many schedules.
//!
//! Shuttle interleaves steps but never reorders memory, so this checks the protocol, and not that
//! each atomic has a strong enough ordering. The one reordering that the store allows is modelled.

#![cfg(test)]

mod driver;
mod importer;
mod link;
mod statics;
mod stories;
mod sync;

#[allow(dead_code, unused_imports, reason = "the library uses more of it than the stories do")]
#[allow(clippy::modulo_one, reason = "a shard has one counter here")]
#[path = "../../../src/cache/store/mod.rs"]
mod store;
#[path = "../../../src/os/tables.rs"]
mod tables;

use link::library::{cleanup, export, handle, key, monitor, os, runtime, scheduler};
use link::peer;

// What those files name of the library's root, cut down to the parts that they use.

type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq)]
enum Error {
    Driver,
    PeerGone { peer: PeerId },
    Revoked,
    ShutDown,
    StaleOverlap,
    Suspended,
    Timeout { what: &'static str, after: std::time::Duration },
    PeerFailed { peer: PeerId, reason: String },
}

impl Error {
    fn blaming(self, _: PeerId) -> Self {
        self
    }

    fn check_limit(_: &str, count: usize, limit: usize) -> Result<()> {
        assert!(count <= limit);
        Ok(())
    }

    fn os(_: &str) -> fn(()) -> Self {
        |()| unreachable!("no system call is made")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct PeerId([u64; 2]);

impl PeerId {
    const NONE: Self = Self([0; 2]);
}

type KeyId = u64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Legacy,
}

impl Kind {
    const ALL: [Self; 1] = [Self::Legacy];
}

struct Limits {
    max_regions: usize,
    max_bytes: u64,
}
