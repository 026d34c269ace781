//! Exports memory as a host does that carries its own handles.

use std::os::fd::{FromRawFd, OwnedFd};

use cuda_ipc_cache::Kind;

use crate::cuda::handle_type;
use crate::{Memory, cu};

/// The driver's handles to one allocation, or to one chunk of VMM memory.
pub struct RawHandles {
    /// The legacy handle, or the pool pointer's.
    pub pointer: [u8; 64],
    /// The chunk's or the pool's, if its kind is a fabric one.
    pub fabric: [u8; 64],
    /// The same, if its kind travels as an fd.
    pub fd: Option<OwnedFd>,
}

impl RawHandles {
    /// Exports what lies at `ptr`, which [`Memory`] has made on device 0. Needs a context.
    pub fn of(kind: Kind, ptr: u64) -> Self {
        let (mut pointer, mut shareable, mut chunk) = ([0u8; 64], [0u8; 64], 0u64);
        match kind {
            Kind::Legacy => cu!(cuIpcGetMemHandle(&mut pointer, ptr)),
            Kind::VmmFd | Kind::VmmFabric => {
                cu!(cuMemRetainAllocationHandle(&mut chunk, ptr));
                cu!(cuMemExportToShareableHandle(&mut shareable, chunk, handle_type(kind), 0u64));
                cu!(cuMemRelease(chunk));
            }
            Kind::PoolFd | Kind::PoolFabric => {
                let (pool, handle_type) = (Memory::pool(kind, 0), handle_type(kind));
                cu!(cuMemPoolExportToShareableHandle(&mut shareable, pool, handle_type, 0u64));
                cu!(cuMemPoolExportPointer(&mut pointer, ptr));
            }
        }
        let number = i32::from_ne_bytes(*shareable.first_chunk().unwrap());
        let has_fd = matches!(kind, Kind::VmmFd | Kind::PoolFd);
        // SAFETY: the driver has just made this fd for us.
        let fd = has_fd.then(|| unsafe { OwnedFd::from_raw_fd(number) });
        Self { pointer, fabric: shareable, fd }
    }
}
