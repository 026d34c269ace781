//! Importers that all map a whole model at once, beside a program that makes only the driver's calls.

use std::os::unix::net::{UnixListener, UnixStream};

use cuda_ipc_cache::{Kind, register};
use testkit::cuda::{Access, Opaque};
use testkit::fds::{receive, send};
use testkit::timing::{Figure, attempt, nanos, row, table};
use testkit::{
    InContext, Key, MIB, Memory, Process, RawHandles, World, cache, cu, hold, is_real, sim,
};

const CHUNK: usize = 2 * MIB;
/// As many fds as the library sends in one message.
pub const BATCH: usize = 32;

/// The importers, the allocations and the chunks. A real context takes half a gigabyte and a second.
fn sizes() -> (usize, usize, usize) {
    if is_real() { (2, 50, 500) } else { (8, 3000, 40_000) }
}

pub fn one_range() {
    let (importers, _, chunks) = sizes();
    rows(&format!("{chunks} chunks of one range"), &[1, importers], (Kind::VmmFd, 1, chunks));
}

pub fn vmm_allocations() {
    let (importers, count, _) = sizes();
    rows(&format!("{count} VMM allocations"), &[1, importers], (Kind::VmmFd, count, 1));
}

pub fn legacy_allocations() {
    let (importers, count, _) = sizes();
    rows(&format!("{count} legacy allocations"), &[importers], (Kind::Legacy, count, 1));
}

fn rows(what: &str, importers: &[usize], shape: (Kind, usize, usize)) {
    table(&["attaching, with the reported costs", "library", "bare driver", "ratio"]);
    for &importers in importers {
        let name = format!("{importers} x {what}");
        attempt(&name, || compare(&name, importers, shape));
    }
}

fn compare(name: &str, importers: usize, shape: (Kind, usize, usize)) {
    let world = World::with(&sim::Config { reported_costs: true, ..Default::default() });
    let exporter = world.spawn("exporter");
    let (memory, keys, _registrations) = exporter.run(shape, |(kind, allocations, chunks)| {
        let allocate = |_| match kind {
            Kind::Legacy => Memory::new(kind, 0, CHUNK),
            _ => Memory::of_chunks(kind, 0, &vec![CHUNK; chunks]),
        };
        let memory = Vec::from_iter((0..allocations).map(allocate));
        // SAFETY: the memory is never freed.
        let made = memory.iter().map(|it| unsafe { register(it.ptr, it.len) }.unwrap());
        let made = Vec::from_iter(made);
        (memory, Vec::from_iter(made.iter().map(|it| Key::from(it.key()))), hold(made))
    });
    // The importers are killed when they are dropped, which spares the closes.
    let group = |side: &str, round: usize| {
        let spawn = |i| world.process(&format!("{side} {round} {i}")).spawn();
        let group = Vec::from_iter((0..importers).map(spawn));
        group.iter().for_each(|it| it.run((), |()| drop((InContext::of(0), cache()))));
        group
    };
    let rounds = if shape.0 == Kind::Legacy || is_real() { 1 } else { 3 };
    let (ours, bare): (Vec<_>, Vec<_>) = (0..rounds)
        .map(|round| {
            let path = world.dir().join(format!("handles {round}")).to_string_lossy().into_owned();
            let ours = by_library(&group("library", round), &keys);
            (ours, by_driver(&exporter, &group("bare", round), path, &memory))
        })
        .unzip();
    let (ours, bare) = (Figure::of(ours), Figure::of(bare));
    row(name, &[&ours, &bare, &format!("{:.2}", ours.median / bare.median)]);
}

/// The time until the last importer is done.
fn by_library(importers: &[Process], keys: &[Key]) -> f64 {
    let attach = |keys: Vec<Key>| cache().prefetch(keys.iter().map(|key| &key.0), 0).unwrap();
    nanos(|| {
        let started = Vec::from_iter(importers.iter().map(|it| it.start(keys.to_vec(), attach)));
        started.into_iter().for_each(|pending| pending.wait_unguarded());
    })
}

/// The exporter has a thread for each importer, and sends handles with no request for them.
fn by_driver(exporter: &Process, importers: &[Process], path: String, memory: &[Memory]) -> f64 {
    let listener = exporter.run(path.clone(), |path| hold(UnixListener::bind(path).unwrap()));
    let argument = (listener, importers.len(), memory.to_vec());
    let exporting = exporter.start(argument, |(listener, importers, memory)| {
        let (listener, memory) = (listener.take(), &memory);
        std::thread::scope(|scope| {
            for socket in listener.incoming().take(importers) {
                scope.spawn(move || export_all(&socket.unwrap(), memory));
            }
        });
    });
    let time = nanos(|| {
        let started = Vec::from_iter(
            importers.iter().map(|it| it.start((path.clone(), memory.to_vec()), import_all)),
        );
        started.into_iter().for_each(|pending| pending.wait_unguarded());
    });
    exporting.wait();
    time
}

fn export_all(socket: &UnixStream, memory: &[Memory]) {
    let _context = InContext::of(0);
    let chunks = memory.iter().flat_map(|it| (it.ptr..it.ptr + it.len as u64).step_by(CHUNK));
    for (number, batch) in Vec::from_iter(chunks).chunks(BATCH).enumerate() {
        let (mut handles, mut fds) = ([[0u8; 64]; BATCH], Vec::new());
        for (&ptr, handle) in batch.iter().zip(&mut handles) {
            let exported = RawHandles::of(memory[0].kind, ptr);
            *handle = exported.pointer;
            fds.extend(exported.fd);
        }
        // Two batches ahead at most, or the fds in flight would pass the kernel's limit.
        if number >= 2 {
            rustix::io::read(socket, &mut [0]).unwrap();
        }
        send(socket, handles.as_flattened(), &fds);
    }
    while rustix::io::read(socket, &mut [0]).unwrap() != 0 {}
}

fn import_all((path, memory): (String, Vec<Memory>)) {
    let (_context, socket) = (InContext::of(0), UnixStream::connect(path).unwrap());
    let mut handles = std::iter::repeat_with(|| {
        let mut handles = [[0u8; 64]; BATCH];
        let mut fds = receive(&socket, handles.as_flattened_mut()).into_iter();
        rustix::io::write(&socket, &[0]).unwrap();
        handles.map(|handle| (handle, fds.next()))
    })
    .flatten();
    for Memory { len, kind, .. } in memory {
        let mut ptr = 0u64;
        if kind == Kind::Legacy {
            cu!(cuIpcOpenMemHandle_v2(
                &mut ptr,
                Opaque(zerocopy::transmute!(handles.next().unwrap().0)),
                1u32
            ));
            continue;
        }
        cu!(cuMemAddressReserve(&mut ptr, len, 0usize, 0u64, 0u64));
        for (at, (_, fd)) in (ptr..ptr + len as u64).step_by(CHUNK).zip(&mut handles) {
            let (fd, mut chunk) = (fd.unwrap(), 0u64);
            let number = std::os::fd::AsRawFd::as_raw_fd(&fd) as usize;
            cu!(cuMemImportFromShareableHandle(&mut chunk, number, 1u32));
            cu!(cuMemMap(at, CHUNK, 0usize, chunk, 0u64));
            cu!(cuMemRelease(chunk));
        }
        cu!(cuMemSetAccess(ptr, len, &Access::read_write(0), 1));
    }
}
