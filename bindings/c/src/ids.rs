//! Names for processes, registrations and the kinds of memory.

use std::ffi::c_int;

use cuda_ipc_cache::{KeyId, Kind, PeerId, Result};

use crate::args;

/// For `cic_buffer_new`: the most widely shareable memory that the GPU has.
pub const CIC_KIND_ANY: c_int = -1;
/// From `cudaMalloc` or `cuMemAlloc`.
pub const CIC_KIND_LEGACY: c_int = 0;
/// From `cuMemCreate`, shared by POSIX fd.
pub const CIC_KIND_VMM_FD: c_int = 1;
/// From `cuMemCreate`, shared by fabric handle.
pub const CIC_KIND_VMM_FABRIC: c_int = 2;
/// From a memory pool, shared by POSIX fd.
pub const CIC_KIND_POOL_FD: c_int = 3;
/// From a memory pool, shared by fabric handle.
pub const CIC_KIND_POOL_FABRIC: c_int = 4;

/// A process, named by 128 random bits. Logs show the bytes in order, in hex.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct cic_peer_id {
    pub bytes: [u8; 16],
}

/// Names a registration in events. Every slice of a key has the same id. It is no secret.
#[derive(Default)]
#[repr(C)]
pub struct cic_key_id {
    /// The process that owns the memory.
    pub exporter: cic_peer_id,
    /// Tells that process's registrations apart.
    pub serial: u64,
}

impl From<PeerId> for cic_peer_id {
    fn from(id: PeerId) -> Self {
        Self { bytes: id.to_bytes() }
    }
}

impl From<cic_peer_id> for PeerId {
    fn from(id: cic_peer_id) -> Self {
        Self::from_bytes(id.bytes)
    }
}

impl From<KeyId> for cic_key_id {
    fn from(id: KeyId) -> Self {
        Self { exporter: id.exporter.into(), serial: id.serial }
    }
}

pub fn kind_to_c(kind: Kind) -> c_int {
    match kind {
        Kind::Legacy => CIC_KIND_LEGACY,
        Kind::VmmFd => CIC_KIND_VMM_FD,
        Kind::VmmFabric => CIC_KIND_VMM_FABRIC,
        Kind::PoolFd => CIC_KIND_POOL_FD,
        Kind::PoolFabric => CIC_KIND_POOL_FABRIC,
    }
}

pub fn kind_from_c(number: c_int) -> Result<Kind> {
    let kind = Kind::ALL.into_iter().find(|kind| kind_to_c(*kind) == number);
    kind.ok_or_else(|| args::invalid("kind", number, "a CIC_KIND_ constant"))
}
