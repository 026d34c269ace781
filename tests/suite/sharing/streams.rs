//! `release_after`, and graph capture.

use std::ffi::CString;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use cuda_ipc_cache::{Error, Kind, Mapping, SharedBuffer, Stream};
use testkit::{
    HostStream, InContext, Memory, Process, Shared, Test, World, cache, cu, eventually, pattern,
    tests,
};

use super::steps::*;

const LEN: usize = 4096;
pub const ADD_ONE: &str = include_str!("../../../kernel/add_one.ptx");

pub fn tests() -> Vec<Test> {
    tests![
        an_eviction_follows_the_queued_kernel: Kind::ALL,
        a_revocation_follows_the_queued_kernel: Kind::ALL,
        the_default_stream_holds_the_lease_too: Kind::ALL,
        a_stream_of_another_context_holds_the_lease_too: Kind::ALL,
        a_buffer_is_freed_after_the_queued_kernel: Kind::ALL,
        a_capturing_stream_hands_the_lease_back_or_keeps_it_for_good,
        another_threads_graph_capture_is_never_broken: Kind::ALL,
    ]
}

static GATE: (Mutex<bool>, Condvar) = (Mutex::new(false), Condvar::new());

/// Holds up all later work on `stream` until [`open_gate`].
pub fn queue_gate(stream: usize) {
    extern "C" fn wait(_: usize) {
        drop(GATE.1.wait_while(GATE.0.lock().unwrap(), |open| !*open));
    }
    cu!(cuLaunchHostFunc(stream, wait as extern "C" fn(usize), 0usize));
}

pub fn open_gate(process: &Process) {
    process.run((), |()| {
        *GATE.0.lock().unwrap() = true;
        GATE.1.notify_all();
    });
}

/// Queues the gate, and behind it a kernel that adds one to each byte.
fn queue_kernel(stream: HostStream, ptr: u64) {
    let (_context, ptx) = (InContext::of(0), CString::new(ADD_ONE).unwrap());
    let (mut module, mut kernel, len) = (0usize, 0usize, LEN as u64);
    cu!(cuModuleLoadData(&mut module, ptx.as_ptr()));
    cu!(cuModuleGetFunction(&mut kernel, module, c"add_one".as_ptr()));
    queue_gate(stream.0);
    let arguments = [&ptr, &len];
    cu!(cuLaunchKernel(
        kernel, 1u32, 1u32, 1u32, 64u32, 1u32, 1u32, 0u32, stream.0, &arguments, 0usize
    ));
}

fn release_after_kernel(mapping: Mapping) {
    let stream = HostStream::new(0);
    queue_kernel(stream, mapping.ptr());
    mapping.release_after(&stream);
}

#[track_caller]
pub fn assert_still_leased(exporter: &Process, shared: &Shared) {
    exporter.run(shared.registration, |registration| {
        let outcome = registration.get().revoke(Duration::from_millis(100));
        assert!(matches!(outcome, Err(Error::StillLeased { .. })), "{outcome:?}");
    });
}

/// Waits for the importer to let go, and checks that its kernel had run by then.
#[track_caller]
pub fn assert_one_was_added(exporter: &Process, shared: &Shared) {
    exporter.run(shared.clone(), |Shared { registration, memory, seed, key }| {
        registration.get().revoke(testkit::PATIENCE / 2).unwrap();
        assert!(memory.read(0, key.len()) == plus_one(pattern(seed, key.len())));
    });
}

fn an_eviction_follows_the_queued_kernel(kind: Kind) {
    let world = World::new();
    let exporter = world.spawn("exporter");
    let importer = world.process("importer").set("MAX_REGIONS", "0").spawn();
    let shared = exporter.share(kind, LEN);
    importer.run(shared.key.clone(), |key| {
        release_after_kernel(cache().map(&key, 0).unwrap());
        let left = cache().trim().unwrap();
        assert_eq!((left.closed, left.leased_regions), (0, 1));
    });

    open_gate(&importer);
    importer.eventually_maps_nothing();
    assert_one_was_added(&exporter, &shared);
}

fn a_revocation_follows_the_queued_kernel(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, LEN);
    importer.run(shared.key.clone(), |key| release_after_kernel(cache().map(&key, 0).unwrap()));

    assert_still_leased(&exporter, &shared);
    open_gate(&importer);
    assert_one_was_added(&exporter, &shared);
    importer.eventually_maps_nothing();
}

fn the_default_stream_holds_the_lease_too(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, LEN);
    importer.run(shared.key.clone(), |key| {
        let mapping = cache().map(&key, 0).unwrap();
        queue_kernel(HostStream(0), mapping.ptr());
        mapping.release_after(&Stream::DEFAULT);
        assert_eq!(current_context(), 0);
    });

    assert_still_leased(&exporter, &shared);
    open_gate(&importer);
    assert_one_was_added(&exporter, &shared);
}

fn a_stream_of_another_context_holds_the_lease_too(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, LEN);
    importer.run(shared.key.clone(), |key| {
        let (mapping, mut own, mut stream) = (cache().map(&key, 0).unwrap(), 0usize, 0usize);
        cu!(cuCtxCreate_v2(&mut own, 0u32, 0i32));
        cu!(cuStreamCreate(&mut stream, 1u32));
        queue_gate(stream);
        mapping.release_after(&HostStream(stream));
        assert_eq!(current_context(), own);
    });

    assert_still_leased(&exporter, &shared);
    open_gate(&importer);
    exporter.revoke_and_free(&shared);
    importer.return_from_main(0).assert_silent(0);
}

fn a_buffer_is_freed_after_the_queued_kernel(kind: Kind) {
    let world = simulated("");
    let host = world.spawn("host");
    host.run(kind, |kind| {
        let (buffer, stream) = (SharedBuffer::with_kind(kind, 0, LEN).unwrap(), HostStream::new(0));
        queue_kernel(stream, buffer.ptr());
        buffer.release_after(&stream);
    });
    assert_ne!(world.machine().memory_in_use(), 0);
    open_gate(&host);
    eventually("the buffer is freed", || world.machine().memory_in_use() == 0);
}

/// Runs `work` while a new stream captures in global mode, and checks that the capture survives.
fn during_capture(work: impl FnOnce(HostStream)) {
    let (stream, mut graph, _context) = (HostStream::new(0), 0usize, InContext::of(0));
    cu!(cuStreamBeginCapture_v2(stream.0, 0u32));
    work(stream);
    cu!(cuStreamEndCapture(stream.0, &mut graph));
}

fn a_capturing_stream_hands_the_lease_back_or_keeps_it_for_good() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(Kind::Legacy, LEN);
    importer.run(shared.clone(), |shared| {
        during_capture(|stream| {
            let mapping = cache().map(&shared.key, 0).unwrap();
            let (mapping, error) = mapping.try_release_after(&stream).unwrap_err();
            assert!(matches!(error, Error::Capturing), "{error}");
            shared.check(&mapping);
            mapping.release_after(&stream);
        });
    });
    assert_still_leased(&exporter, &shared);
    let warnings = importer.logs().into_iter().filter(|line| line.starts_with("WARN"));
    assert!(matches!(&Vec::from_iter(warnings)[..], [one] if one.contains("capturing a graph")));
}

fn another_threads_graph_capture_is_never_broken(kind: Kind) {
    static CAPTURING: std::sync::Barrier = std::sync::Barrier::new(2);
    on_each_side(&["legacy_capable_reads_false"], |world| {
        let (peer, host) = world.pair();
        let (theirs, ours) = (peer.share(kind, LEN), host.run(kind, |k| Memory::new(k, 0, LEN)));
        let stream = host.run((), |()| HostStream::new(0));
        let capture =
            host.start((), |()| during_capture(|_| (0..2).for_each(|_| _ = CAPTURING.wait())));
        host.run((), |()| _ = CAPTURING.wait());

        // The host exports, allocates, imports and closes, on its own threads and the library's.
        let key = host.run(ours, |ours| key_to(ours, 0, LEN));
        peer.run(key.clone(), |key| drop(bytes_behind(&key)));
        host.run((theirs.key.clone(), key, stream), |(theirs, own, stream)| {
            SharedBuffer::with_kind(own.kind(), 0, LEN).unwrap().release_after(&stream);
            drop((bytes_behind(&own), bytes_behind(&theirs)));
            cache().trim().unwrap();
            cache().map(&theirs, 0).unwrap().release_after(&stream);
            cuda_ipc_cache::collect().unwrap();
        });
        peer.revoke_and_free(&theirs);

        host.run((), |()| _ = CAPTURING.wait());
        capture.wait();
        host.return_from_main(0).assert_silent(0);
    });
}
