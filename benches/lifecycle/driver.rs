//! The time of the driver's own calls in a first map and in a close, with no library around them.

use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};

use cuda_ipc_cache::Kind;
use testkit::cuda::{Access, Opaque, handle_type};
use testkit::timing::{Figure, nanos};
use testkit::{InContext, MIB, Memory, Process, RawHandles, World, cu, fds, hold};

const COUNT: usize = 50;
const LEN: usize = 2 * MIB;

/// The medians of opening, on both sides together, and of closing, in nanoseconds.
pub fn open_and_close(
    world: &World,
    (exporter, importer): (&Process, &Process),
    kind: Kind,
) -> (f64, f64) {
    let path = world.dir().join("handles").to_string_lossy().into_owned();
    let listener = exporter.run(path.clone(), |path| hold(UnixListener::bind(path).unwrap()));
    let exporting = exporter.start((listener, kind), |(listener, kind)| {
        let socket = listener.take().accept().unwrap().0;
        Figure::of((0..COUNT).map(|_| export(kind, &socket)))
    });
    let (open, close) = importer.run((path, kind), |(path, kind)| {
        let socket = UnixStream::connect(path).unwrap();
        let (opens, closes): (Vec<_>, Vec<_>) = (0..COUNT).map(|_| import(kind, &socket)).unzip();
        (Figure::of(opens), Figure::of(closes))
    });
    (exporting.wait().median + open.median, close.median)
}

/// Times only what a grant does. A legacy handle is made at registration.
fn export(kind: Kind, socket: &UnixStream) -> f64 {
    let _context = InContext::of(0);
    let (ptr, mut handles) = (Memory::new(kind, 0, LEN).ptr, None);
    let time = nanos(|| handles = Some(RawHandles::of(kind, ptr)));
    let RawHandles { pointer, fabric, fd } = handles.unwrap();
    fds::send(socket, [pointer, fabric].as_flattened(), &Vec::from_iter(fd));
    // The two sides take turns, so that neither slows the other.
    rustix::io::read(socket, &mut [0]).unwrap();
    if kind == Kind::Legacy { 0.0 } else { time }
}

fn import(kind: Kind, socket: &UnixStream) -> (f64, f64) {
    let _context = InContext::of(0);
    let mut handles = [[0u8; 64]; 2];
    let fd = fds::receive(socket, handles.as_flattened_mut()).pop();
    let shareable = fd.as_ref().map_or(handles[1].as_ptr() as usize, |fd| fd.as_raw_fd() as usize);
    let (mut ptr, mut handle) = (0u64, 0usize);
    let open = nanos(|| match kind {
        Kind::Legacy => {
            cu!(cuIpcOpenMemHandle_v2(&mut ptr, Opaque(zerocopy::transmute!(handles[0])), 1u32))
        }
        Kind::VmmFd | Kind::VmmFabric => {
            cu!(cuMemAddressReserve(&mut ptr, LEN, 0usize, 0u64, 0u64));
            cu!(cuMemImportFromShareableHandle(&mut handle, shareable, handle_type(kind)));
            cu!(cuMemMap(ptr, LEN, 0usize, handle, 0u64));
            cu!(cuMemRelease(handle));
            cu!(cuMemSetAccess(ptr, LEN, &Access::read_write(0), 1));
        }
        Kind::PoolFd | Kind::PoolFabric => {
            cu!(cuMemPoolImportFromShareableHandle(
                &mut handle,
                shareable,
                handle_type(kind),
                0u64
            ));
            cu!(cuMemPoolImportPointer(&mut ptr, handle, &handles[0]));
            cu!(cuMemPoolSetAccess(handle, &Access::read_write(0), 1));
        }
    });
    // The fd is the driver's file, so the last close of it is the driver's work too.
    let open = open + nanos(|| drop(fd));
    let close = nanos(|| match kind {
        Kind::Legacy => cu!(cuIpcCloseMemHandle(ptr)),
        Kind::VmmFd | Kind::VmmFabric => {
            cu!(cuMemUnmap(ptr, LEN));
            cu!(cuMemAddressFree(ptr, LEN));
        }
        Kind::PoolFd | Kind::PoolFabric => {
            cu!(cuMemFree_v2(ptr));
            cu!(cuMemPoolDestroy(handle));
        }
    });
    rustix::io::write(socket, &[0]).unwrap();
    (open, close)
}
