//! Memory that is dropped with work on unknown streams, and the graph captures that must survive it.

use cuda_ipc_cache::{Kind, Shared, SharedBuffer, protect_capture};
use testkit::{
    HostStream, InContext, PATIENCE, Process, Test, World, cache, cu, eventually, hold, tests,
};

use super::steps::*;
use super::streams::{assert_still_leased, open_gate, queue_gate};

const LEN: usize = 4096;
/// Global, thread-local and relaxed.
const MODES: [u32; 3] = [0, 1, 2];
const PER_THREAD_STREAM: usize = 2;
const OLD_DRIVER: &str = "driver_version=12040";

pub fn tests() -> Vec<Test> {
    tests![
        no_revocation_or_death_fails_a_capture_after_a_drop,
        a_drop_during_a_capture_keeps_both_the_capture_and_the_bytes,
        a_capture_that_cuda_reveals_needs_no_protecting,
        the_next_drop_makes_a_mark_that_was_put_off,
        memory_waits_for_a_mark_that_the_driver_refuses,
        a_capturing_thread_is_not_made_to_wait_for_its_own_capture,
        an_old_driver_waits_for_the_whole_context_after_the_capture,
        drops_in_a_row_share_their_events,
        a_reset_ends_the_work_that_was_marked,
    ]
}

fn begin_capture(process: &Process, mode: u32) -> HostStream {
    process.run(mode, |mode| {
        let stream = HostStream::new(0);
        cu!(cuStreamBeginCapture_v2(stream.0, mode));
        stream
    })
}

fn begin_protected_capture(process: &Process, mode: u32) -> HostStream {
    let stream = begin_capture(process, mode);
    process.run(stream, |stream| protect_capture(&stream, 0).unwrap());
    stream
}

/// Checks that the capture has survived.
#[track_caller]
fn end_capture(process: &Process, stream: HostStream) {
    process.run(stream, |stream| cu!(cuStreamEndCapture(stream.0, &mut 0usize)));
}

fn live_shares(sender: &Process) -> u64 {
    sender.run((), |()| cache().stats().unwrap().shares.live)
}

fn use_mapping(importer: &Process, shared: &testkit::Shared) {
    importer.run(shared.key.clone(), |key| cache().map(&key, 0).unwrap().release_after_all_work());
}

/// A mapping, a share and a buffer.
fn use_each(importer: &Process, exporter: &Process, shared: &testkit::Shared) {
    use_mapping(importer, shared);
    importer.run(exporter.send_buffer(LEN), |bytes| {
        Shared::from_bytes(&bytes).unwrap().open(None, PATIENCE).unwrap().release_after_all_work();
        SharedBuffer::new(0, LEN).unwrap().release_after_all_work();
    });
}

fn make_busy(process: &Process) {
    process.run((), |()| queue_gate(HostStream::new(0).0));
}

/// Until the library has polled `symbol` that often.
fn await_calls(process: &Process, symbol: &str, count: u64) {
    let controls = process.controls();
    controls.record(true);
    let before = controls.count(symbol);
    eventually("the library has looked", || controls.count(symbol) >= before + count);
}

fn no_revocation_or_death_fails_a_capture_after_a_drop() {
    MODES.into_iter().for_each(capture_after_a_drop);
}

fn capture_after_a_drop(mode: u32) {
    let world = simulated("");
    let ((exporter, importer), mortal) = (world.pair(), world.spawn("mortal"));
    let [revoked, orphaned] = [&exporter, &mortal].map(|it| it.share(Kind::Legacy, LEN));
    make_busy(&importer);
    use_each(&importer, &exporter, &revoked);
    use_each(&importer, &mortal, &orphaned);

    let capture = begin_capture(&importer, mode);
    mortal.kill();
    assert_still_leased(&exporter, &revoked);
    assert_eq!(live_shares(&exporter), 1);
    open_gate(&importer);
    exporter.revoke_and_free(&revoked);
    eventually("all the memory is back", || world.machine().memory_in_use() == 0);
    end_capture(&importer, capture);
}

fn a_drop_during_a_capture_keeps_both_the_capture_and_the_bytes() {
    MODES.into_iter().for_each(drop_during_a_capture);
}

fn drop_during_a_capture(mode: u32) {
    let world = simulated("");
    let (exporter, importer) = world.pair();
    let shared = exporter.share(Kind::Legacy, LEN);
    make_busy(&importer);
    let capture = begin_protected_capture(&importer, mode);
    use_each(&importer, &exporter, &shared);
    assert_still_leased(&exporter, &shared);
    // Longer than the library waits after a capture.
    await_calls(&importer, "cuStreamIsCapturing", 30);
    end_capture(&importer, capture);
    importer.run(capture, |stream| cu!(cuStreamDestroy_v2(stream.0)));

    await_calls(&importer, "cuEventQuery", 3);
    assert_still_leased(&exporter, &shared);
    assert_eq!(live_shares(&exporter), 1);
    open_gate(&importer);
    exporter.revoke_and_free(&shared);
    eventually("all the memory is back", || world.machine().memory_in_use() == 0);
    world.assert_no_early_free();
}

fn a_capture_that_cuda_reveals_needs_no_protecting() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(Kind::Legacy, LEN);
    importer.run(importer.lease(&shared), |lease| {
        let _context = InContext::of(0);
        cu!(cuStreamBeginCapture_v2(PER_THREAD_STREAM, 0u32));
        lease.take().release_after_all_work();
        cu!(cuStreamEndCapture(PER_THREAD_STREAM, &mut 0usize));
    });
    exporter.revoke_and_free(&shared);
}

fn the_next_drop_makes_a_mark_that_was_put_off() {
    let world = simulated("");
    let (sender, receiver) = world.pair();
    receiver.run([sender.send_buffer(LEN), sender.send_buffer(LEN)], |messages| {
        let open = |bytes: Vec<u8>| Shared::from_bytes(&bytes).unwrap().open(None, PATIENCE);
        let [first, second] = messages.map(|bytes| open(bytes).unwrap());
        let stream = HostStream::new(0);
        cu!(cuStreamBeginCapture_v2(stream.0, 0u32));
        protect_capture(&stream, 0).unwrap();
        first.release_after_all_work();
        cu!(cuStreamEndCapture(stream.0, &mut 0usize));
        second.release_after_all_work();
        // This capture never ends, so no later mark is possible.
        cu!(cuStreamBeginCapture_v2(stream.0, 2u32));
        protect_capture(&stream, 0).unwrap();
    });
    eventually("both shares have ended", || live_shares(&sender) == 0);
}

fn memory_waits_for_a_mark_that_the_driver_refuses() {
    const CAPTURE_UNSUPPORTED: i32 = 900;
    let world = simulated("");
    let (exporter, importer) = world.pair();
    let shared = exporter.share(Kind::Legacy, LEN);
    importer.controls().fail_from("cuCtxRecordEvent", 1, CAPTURE_UNSUPPORTED);
    use_each(&importer, &exporter, &shared);
    await_calls(&importer, "cuCtxRecordEvent", 2);
    assert_still_leased(&exporter, &shared);
    assert_eq!(live_shares(&exporter), 1);

    importer.controls().clear_failures();
    exporter.revoke_and_free(&shared);
    eventually("all the memory is back", || world.machine().memory_in_use() == 0);
    let warnings = importer.logs().into_iter().filter(|line| line.starts_with("WARN"));
    assert!(matches!(&Vec::from_iter(warnings)[..], [one] if one.contains("protect_capture")));
}

fn a_capturing_thread_is_not_made_to_wait_for_its_own_capture() {
    ["", OLD_DRIVER].into_iter().for_each(close_during_a_capture);
}

fn close_during_a_capture(driver: &str) {
    let world = simulated(driver);
    let (exporter, importer) = world.pair();
    let shared = exporter.share(Kind::Legacy, LEN);
    let capture = begin_protected_capture(&importer, 0);
    use_mapping(&importer, &shared);
    importer.run(shared.key.id().exporter, |peer| _ = cache().release_peer(peer).unwrap());
    assert_still_leased(&exporter, &shared);
    end_capture(&importer, capture);
    exporter.revoke_and_free(&shared);
}

fn an_old_driver_waits_for_the_whole_context_after_the_capture() {
    let world = simulated(OLD_DRIVER);
    let (exporter, importer) = world.pair();
    let shared = exporter.share(Kind::Legacy, LEN);
    make_busy(&importer);
    let capture = begin_protected_capture(&importer, 1);
    use_each(&importer, &exporter, &shared);
    assert_still_leased(&exporter, &shared);
    end_capture(&importer, capture);

    await_calls(&importer, "cuCtxSynchronize", 1);
    assert_still_leased(&exporter, &shared);
    assert_eq!(live_shares(&exporter), 1);
    open_gate(&importer);
    exporter.revoke_and_free(&shared);
    eventually("all the memory is back", || world.machine().memory_in_use() == 0);
}

fn drops_in_a_row_share_their_events() {
    let world = simulated("");
    let (exporter, importer) = world.pair();
    let (shared, bytes) = (exporter.share(Kind::Legacy, LEN), exporter.send_buffer(LEN));
    let opened = importer.run(bytes, |bytes| {
        let shared = Shared::from_bytes(&bytes).unwrap();
        hold(Vec::from_iter((0..100).map(|_| shared.open(None, PATIENCE).unwrap())))
    });
    importer.read(&shared);
    make_busy(&importer);
    importer.controls().record(true);
    importer.run((shared.key, opened), |(key, opened)| {
        for opened in opened.take() {
            opened.release_after_all_work();
            cache().map(&key, 0).unwrap().release_after_all_work();
        }
    });
    assert_eq!(importer.controls().count("cuCtxRecordEvent"), 200);
    // One that a library thread waits for, and one that is recorded again and again.
    assert!(importer.controls().count("cuEventCreate") <= 2);
    open_gate(&importer);
    eventually("the share has ended", || live_shares(&exporter) == 0);
}

fn a_reset_ends_the_work_that_was_marked() {
    let world = simulated("");
    let (exporter, importer) = world.pair();
    let [before, after] = [(); 2].map(|()| exporter.share(Kind::VmmFd, LEN));
    use_mapping(&importer, &before);
    importer.run((), |()| cu!(cuDevicePrimaryCtxReset_v2(0)));
    exporter.revoke_and_free(&before);

    importer.run((), |()| cuda_ipc_cache::forget_device(0).unwrap());
    make_busy(&importer);
    use_mapping(&importer, &after);
    assert_still_leased(&exporter, &after);
    open_gate(&importer);
    exporter.revoke_and_free(&after);
}
