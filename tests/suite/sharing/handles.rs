//! A data mover that takes handles from the driver itself, and carries them on its own channel.

use std::os::unix::net::UnixDatagram;

use borsh::{BorshDeserialize, BorshSerialize};
use cuda_ipc_cache::{Handle, Kind, Origin, PeerId, RemoteKey, ShareableHandle};
use testkit::{Held, InContext, Memory, Process, RawHandles, World, fds, hold};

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
    let _context = InContext::of(0);
    RawHandles::of(Kind::VmmFabric, ptr).fabric
}

fn export(Memory { kind, ptr, .. }: Memory, to: &str) -> Handles {
    let _context = InContext::of(0);
    let RawHandles { pointer, fabric, fd } = RawHandles::of(kind, ptr);
    let fabric = fd.is_none().then_some(fabric);
    if let Some(fd) = fd {
        let socket = UnixDatagram::unbound().unwrap();
        socket.connect(to).unwrap();
        fds::send_one(socket, fd);
    }
    Handles { pointer, fabric, buffer_id: buffer_id(ptr) }
}
