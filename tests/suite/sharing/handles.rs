//! A data mover that takes handles from the driver itself, and carries them on its own channel.

use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use borsh::{BorshDeserialize, BorshSerialize};
use cuda_ipc_cache::{Handle, Kind, Origin, PeerId, RemoteKey, ShareableHandle};
use testkit::{Held, InContext, Memory, Process, World, cu, cuda, fds, hold};

use super::steps::buffer_id;

pub const PEER: [u8; 16] = *b"the mover's peer";

/// The handles of one allocation, without the fd that travels beside them.
#[derive(BorshSerialize, BorshDeserialize)]
struct Handles {
    /// The legacy handle, or the pool pointer's.
    pointer: [u8; 64],
    fabric: Option<[u8; 64]>,
    buffer_id: u64,
}

/// Has the importer build a key from the handles of `memory`. VMM memory is one chunk.
pub fn carry(
    world: &World,
    (exporter, importer): (&Process, &Process),
    memory: Memory,
    with_origin: bool,
) -> Held<RemoteKey> {
    let path = world.dir().join("mover").into_os_string().into_string().unwrap();
    let inbox = importer.run(path.clone(), |path| hold(UnixDatagram::bind(path).unwrap()));
    let handles = exporter.run((memory, path.clone()), |(memory, path)| export(memory, &path));
    std::fs::remove_file(path).unwrap();

    importer.run((memory, handles, inbox, with_origin), |(memory, handles, inbox, with_origin)| {
        let (Handles { pointer, fabric, buffer_id }, inbox) = (handles, inbox.take());
        let shareable = || {
            fabric.map_or_else(
                || ShareableHandle::Fd(fds::receive_one(&inbox)),
                ShareableHandle::Fabric,
            )
        };
        let handle = match memory.kind {
            Kind::Legacy => Handle::Legacy(pointer),
            Kind::VmmFd | Kind::VmmFabric => Handle::Vmm(vec![(memory.len as u64, shareable())]),
            Kind::PoolFd | Kind::PoolFabric => Handle::Pool { pool: shareable(), pointer },
        };
        let origin = Origin { peer: PeerId::from_bytes(PEER), buffer_id, address: memory.ptr };
        hold(RemoteKey::from_handle(handle, memory.len, with_origin.then_some(origin)).unwrap())
    })
}

/// The fabric handle of the chunk at `ptr`, inside the exporter.
pub fn fabric_handle(ptr: u64) -> [u8; 64] {
    export(Memory { kind: Kind::VmmFabric, ptr, len: 0, device: 0 }, "").fabric.unwrap()
}

fn export(Memory { kind, ptr, device, .. }: Memory, to: &str) -> Handles {
    let _context = InContext::of(device);
    let by_fd = matches!(kind, Kind::VmmFd | Kind::PoolFd);
    let (mut pointer, mut shareable, mut chunk) = ([0u8; 64], [0i32; 16], 0u64);
    let handle_type = cuda::handle_type(kind);
    match kind {
        Kind::Legacy => cu!(cuIpcGetMemHandle(&mut pointer, ptr)),
        Kind::VmmFd | Kind::VmmFabric => {
            cu!(cuMemRetainAllocationHandle(&mut chunk, ptr));
            cu!(cuMemExportToShareableHandle(&mut shareable, chunk, handle_type, 0u64));
            cu!(cuMemRelease(chunk));
        }
        Kind::PoolFd | Kind::PoolFabric => {
            let pool = Memory::pool(kind, device);
            cu!(cuMemPoolExportToShareableHandle(&mut shareable, pool, handle_type, 0u64));
            cu!(cuMemPoolExportPointer(&mut pointer, ptr));
        }
    }
    if by_fd {
        let socket = UnixDatagram::unbound().unwrap();
        socket.connect(to).unwrap();
        // SAFETY: the driver has just made this fd for us.
        fds::send_one(socket, unsafe { OwnedFd::from_raw_fd(shareable[0]) });
    }
    let fabric = (!by_fd).then(|| zerocopy::transmute!(shareable));
    Handles { pointer, fabric, buffer_id: buffer_id(ptr) }
}
