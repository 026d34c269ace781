//! The structures and constants of `cuda.h` that describe memory, for 64-bit Linux.
//!
//! They are not the library's own, so that a mistake there cannot hide in a test. The contract
//! report checks them against cudarc's.

#![allow(missing_docs, reason = "`cuda.h` documents the fields")]

use borsh::{BorshDeserialize, BorshSerialize};
use cuda_ipc_cache::Kind;

pub const POSIX_FD: u32 = 1;
pub const FABRIC: u32 = 8;
const PINNED: u32 = 1;
const ON_DEVICE: u32 = 1;

/// The `CUmemAllocationHandleType` of VMM or pool memory.
pub fn handle_type(kind: Kind) -> u32 {
    if matches!(kind, Kind::VmmFabric | Kind::PoolFabric) { FABRIC } else { POSIX_FD }
}

/// A legacy, event, fabric or pool-pointer handle, or room for an fd.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Opaque(pub [u32; 16]);

/// `CUmemAllocationProp`
#[repr(C)]
#[derive(Default)]
pub struct ChunkProperties {
    kind: u32,
    handle_types: u32,
    pub location: [u32; 2],
    win32: u64,
    compression: u8,
    pub rdma: u8,
    reserved: [u8; 6],
}

impl ChunkProperties {
    pub fn new(handle_types: u32, device: u32) -> Self {
        Self { kind: PINNED, handle_types, location: [ON_DEVICE, device], ..Self::default() }
    }
}

/// `CUmemPoolProps`
#[repr(C)]
pub struct PoolProperties {
    kind: u32,
    handle_types: u32,
    pub location: [u32; 2],
    rest: [u64; 9],
}

impl PoolProperties {
    pub fn new(handle_types: u32, device: u32) -> Self {
        Self { kind: PINNED, handle_types, location: [ON_DEVICE, device], rest: [0; 9] }
    }
}

/// `CUmemAccessDesc`
#[repr(C)]
pub struct Access {
    pub location: [u32; 2],
    pub flags: u32,
}

impl Access {
    pub fn read_write(device: i32) -> Self {
        Self { location: [ON_DEVICE, device as u32], flags: 3 }
    }

    pub fn read_only(device: i32) -> Self {
        Self { flags: 1, ..Self::read_write(device) }
    }
}
