//! The steps that these stories have in common.

use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use cuda_ipc_cache::{Counts, Error, Kind, Mapping, Peer, Result, own_id};
pub use testkit::{BRIEFLY, PATIENTLY};
use testkit::{Held, HostStream, InContext, Memory, Process, Shared, cache, cu, pattern};

/// The length of most shared ranges.
pub const LEN: usize = 4096;

/// The [`Counts`] of a cache, in a form that crosses processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Figures {
    pub regions: u64,
    pub bytes: u64,
    pub leased_regions: u64,
    pub leased_bytes: u64,
    pub hits: u64,
    pub misses: u64,
    pub opens: u64,
    pub evictions: u64,
    pub revocations: u64,
}

impl From<Counts> for Figures {
    fn from(counts: Counts) -> Self {
        let Counts { regions, bytes, leased_regions, leased_bytes, .. } = counts;
        let Counts { hits, misses, opens, evictions, revocations, .. } = counts;
        Self {
            regions,
            bytes,
            leased_regions,
            leased_bytes,
            hits,
            misses,
            opens,
            evictions,
            revocations,
        }
    }
}

/// Who has kept a revocation from finishing. Nobody, if it has.
pub fn holders(revoked: Result<()>) -> Vec<Peer> {
    match revoked {
        Ok(()) => Vec::new(),
        Err(Error::StillLeased { holders }) if !holders.is_empty() => holders.to_vec(),
        Err(error) => panic!("{error:?}"),
    }
}

/// A copy that the host has queued from a mapping.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct Queued(HostStream, Memory);

pub trait Steps {
    /// How its siblings in one pid namespace name it.
    fn peer(&self) -> Peer;
    fn share_many(&self, kind: Kind, count: usize) -> Vec<Shared>;
    fn read_all(&self, all: &[Shared]);
    /// Gives the [`holders`].
    fn revoke(&self, shared: &Shared, timeout: Duration) -> Vec<Peer>;
    /// Checks the bytes behind a lease that it holds.
    fn check(&self, shared: &Shared, lease: Held<Mapping>);
    /// The kind of error that `Mapping::check` gives, or "Ok".
    fn status_of(&self, lease: Held<Mapping>) -> String;
    fn figures(&self) -> Figures;
    /// The allocations of others that the simulator has open for it.
    fn imports(&self) -> u64;
    /// Stops its streams, queues a copy from the memory, and calls `release_after`.
    fn queue_copy(&self, shared: &Shared) -> Queued;
    /// Lets the copy run, and checks what it has copied.
    fn finish_copy(&self, shared: &Shared, queued: Queued);
}

impl Steps for Process {
    fn peer(&self) -> Peer {
        Peer { id: self.run((), |()| own_id().unwrap()), pid: Some(self.pid()) }
    }

    fn share_many(&self, kind: Kind, count: usize) -> Vec<Shared> {
        self.run((kind, count), |(kind, count)| {
            (0..count).map(|_| Shared::new(Memory::new(kind, 0, LEN), LEN)).collect()
        })
    }

    fn read_all(&self, all: &[Shared]) {
        self.run(all.to_vec(), |all| {
            all.iter().for_each(|shared| shared.check(&cache().map(&shared.key, 0).unwrap()));
        });
    }

    fn revoke(&self, shared: &Shared, timeout: Duration) -> Vec<Peer> {
        self.run((shared.registration, timeout.as_millis() as u64), |(registration, millis)| {
            holders(registration.get().revoke(Duration::from_millis(millis)))
        })
    }

    fn check(&self, shared: &Shared, lease: Held<Mapping>) {
        self.run((shared.clone(), lease), |(shared, lease)| shared.check(&lease.get()));
    }

    fn status_of(&self, lease: Held<Mapping>) -> String {
        self.run(lease, |lease| {
            lease.get().check().map_or_else(|error| format!("{:?}", error.kind()), |()| "Ok".into())
        })
    }

    fn figures(&self) -> Figures {
        self.run((), |()| cache().stats().unwrap().total.into())
    }

    fn imports(&self) -> u64 {
        let has = self.controls().resources();
        has.legacy_mappings + has.reservations + has.imported_pool_pointers
    }

    fn queue_copy(&self, shared: &Shared) -> Queued {
        let lease = self.lease(shared);
        self.controls().pause_streams();
        self.run(lease, |lease| {
            let (mapping, _context) = (lease.take(), InContext::of(0));
            let (stream, local) = (HostStream::new(0), Memory::new(Kind::Legacy, 0, mapping.len()));
            cu!(cuMemcpyDtoDAsync_v2(local.ptr, mapping.ptr(), mapping.len(), stream.0));
            mapping.release_after(&stream);
            Queued(stream, local)
        })
    }

    fn finish_copy(&self, shared: &Shared, queued: Queued) {
        self.controls().resume_streams();
        self.run((shared.seed, queued), |(seed, Queued(stream, local))| {
            stream.synchronize();
            assert!(local.read(0, local.len) == pattern(seed, local.len));
        });
    }
}
