//! Exit while the GPU still works. The simulator fails any test that unmaps under a copy.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use cuda_ipc_cache::{Error, Kind, Op, Post, SharedBuffer, Stream, Transfer, shutdown};
use testkit::{
    Held, HostStream, MIB, PATIENCE, Process, Test, World, cache, close_call, cu, eventually,
    pattern, sim, tests,
};

use super::late::{self, Moment};
use super::stage::{METHODS, Stage, exit_from_a_thread, outcome, prepare};

pub fn tests() -> Vec<Test> {
    tests![
        ctrl_c_lets_copies_finish_and_their_notifications_go_out,
        copies_that_never_finish_keep_their_mappings_and_delay_exit_only_so_long,
        shutdown_reports_copies_that_outlast_it_and_closes_after_them,
        the_driver_may_die_with_copies_in_flight,
        copies_that_a_fault_has_ended_do_not_delay_exit,
        an_importer_killed_with_copies_in_flight_holds_nothing_back,
        work_in_flight_may_be_dropped_at_any_moment_of_exit,
        exit_does_not_wait_for_the_hosts_stream_and_leaves_its_mapping: Kind::ALL,
        a_write_that_exit_overtakes_keeps_its_mapping_until_it_is_done,
        a_copy_fails_once_its_exporter_has_begun_to_exit,
    ]
}

fn a_copy_fails_once_its_exporter_has_begun_to_exit() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    exporter.run((), |()| {
        late::choose(Moment::AfterTheDriver);
        // SAFETY: no pointers are passed.
        late::defer(|| _ = unsafe { libc::raise(libc::SIGSTOP) });
    });
    let shared = exporter.share(Kind::VmmFd, MIB);
    let transfer = importer.run(shared.key.clone(), |key| {
        let local = Arc::new(SharedBuffer::new(0, MIB).unwrap());
        testkit::hold(prepare(Op::Read, &key, &local, METHODS[0]).unwrap())
    });
    exit_from_a_thread(&exporter, 0);
    let status = format!("/proc/{}/status", exporter.pid());
    eventually("the exporter is past the driver's exit handler, with its links open", || {
        std::fs::read_to_string(&status).unwrap().contains("T (stopped)")
    });
    importer.run(transfer, |transfer| {
        let transfer = transfer.take();
        let outcome = transfer.post(Post::now()).and_then(|()| transfer.wait(PATIENCE));
        assert!(matches!(outcome, Err(Error::PeerGone { .. })), "{outcome:?}");
    });
    exporter.signal(libc::SIGCONT);
    exporter.wait().assert_silent(0);
}

/// A process whose transfers of [`post_copies`] have been dropped.
fn with_copies_in_flight(stage: &Stage, exit_timeout: &str) -> Process {
    let subject = stage.process("subject").set("EXIT_TIMEOUT", exit_timeout).spawn();
    subject.release(post_copies(stage, &subject));
    subject
}

/// Queues a write to each kind, by each method, on a paused GPU.
fn post_copies(stage: &Stage, subject: &Process) -> Held<Vec<Transfer>> {
    let local = subject.run((), |()| {
        let local = SharedBuffer::new(0, MIB).unwrap();
        local.write(0, &pattern(1, 256)).unwrap();
        testkit::hold(local)
    });
    subject.controls().apply("pause_streams,record").unwrap();
    let targets = [stage.idle.clone(), stage.leased.clone()];
    subject.run((local, targets, stage.address.clone()), |(local, targets, address)| {
        let local = Arc::new(local.take());
        let notifier = testkit::connect(&address);
        let mut transfers = Vec::new();
        for (method, targets) in METHODS.into_iter().zip(targets) {
            for target in targets {
                let transfer = prepare(Op::Write, &target.key, &local, method).unwrap();
                transfer.post(Post::now().notify(&notifier, b"written")).unwrap();
                transfers.push(transfer);
            }
        }
        testkit::hold(transfers)
    })
}

fn closes(process: &Process) -> [u64; 3] {
    [Kind::Legacy, Kind::VmmFd, Kind::PoolFd].map(|kind| process.controls().count(close_call(kind)))
}

fn assert_copies_arrived(stage: &Stage) {
    let targets = [stage.idle.clone(), stage.leased.clone()].concat();
    stage.partner.run((targets, stage.mailbox), |(targets, mailbox)| {
        for _ in &targets {
            assert_eq!(mailbox.get().receive(PATIENCE / 2).unwrap().unwrap().bytes, b"written");
        }
        for target in targets {
            assert_eq!(target.memory.read(128, 64), pattern(1, 256)[128..192]);
        }
    });
}

fn assert_no_notification(stage: &Stage) {
    let next =
        |held: Held<cuda_ipc_cache::Mailbox>| held.get().receive(Duration::ZERO).unwrap().is_some();
    assert!(!stage.partner.run(stage.mailbox, next));
}

fn ctrl_c_lets_copies_finish_and_their_notifications_go_out() {
    extern "C" fn on_interrupt(_: i32) {
        // SAFETY: the signal finds the main thread waiting for an order, with no lock held.
        unsafe { libc::exit(130) }
    }
    let stage = Stage::simulated();
    let subject = with_copies_in_flight(&stage, "50s");
    // SAFETY: the handler has the right signature.
    subject.run((), |()| _ = unsafe { libc::signal(libc::SIGINT, on_interrupt as *const () as _) });
    // To the main thread: a simulated stream that took the signal would never run its copy.
    let pid = subject.pid() as i32;
    // SAFETY: the subject has not been reaped, so the pid is still its own.
    assert_eq!(unsafe { libc::syscall(libc::SYS_tgkill, pid, pid, libc::SIGINT) }, 0);
    super::stage::await_log(&subject, &["tearing down"]);
    assert_eq!(closes(&subject), [0; 3]);

    subject.controls().resume_streams();
    subject.wait().assert_silent(130);
    assert_eq!(closes(&subject), [2, 4, 4]);
    assert_copies_arrived(&stage);
    stage.finish();
}

fn copies_that_never_finish_keep_their_mappings_and_delay_exit_only_so_long() {
    let stage = Stage::simulated();
    let subject = with_copies_in_flight(&stage, "1s");
    subject.return_from_main(3).assert_silent(3);
    assert_eq!(closes(&subject), [0; 3]);
    assert_eq!(subject.controls().count("cuModuleUnload"), 0);
    assert_no_notification(&stage);
    stage.finish();
}

fn shutdown_reports_copies_that_outlast_it_and_closes_after_them() {
    let stage = Stage::simulated();
    let subject = with_copies_in_flight(&stage, "300ms");
    let error = subject.run((), |()| shutdown().unwrap_err().to_string());
    assert_eq!(error, "timed out after 300ms waiting for copies in flight");
    assert_eq!(closes(&subject), [0; 3]);

    subject.controls().resume_streams();
    assert_copies_arrived(&stage);
    eventually("nothing is left", || subject.controls().resources() == sim::Resources::default());
    subject.run((), |()| shutdown().unwrap());
    stage.finish();
    subject.return_from_main(0).assert_silent(0);
}

fn the_driver_may_die_with_copies_in_flight() {
    let stage = Stage::simulated();
    let subject = with_copies_in_flight(&stage, "inf");
    exit_from_a_thread(&subject, 3);
    super::stage::await_log(&subject, &["tearing down"]);
    subject.controls().shut_down();
    let ending = subject.wait();
    ending.assert_silent(3);
    assert!(ending.logs.iter().any(|line| line.contains("CUDA_ERROR_DEINITIALIZED")));
    assert_eq!(closes(&subject), [0; 3]);
    assert_no_notification(&stage);
    stage.finish();
}

fn copies_that_a_fault_has_ended_do_not_delay_exit() {
    let stage = Stage::simulated();
    let subject = with_copies_in_flight(&stage, "inf");
    // The host whose kernel faults has the context retained too.
    subject.run((), |()| drop(testkit::InContext::of(0)));
    subject.controls().sticky_error(700);
    subject.return_from_main(3).assert_silent(3);
    assert_no_notification(&stage);
    stage.finish();
}

fn an_importer_killed_with_copies_in_flight_holds_nothing_back() {
    let stage = Stage::simulated();
    with_copies_in_flight(&stage, "inf").kill();
    assert_no_notification(&stage);
    stage.finish();
}

fn work_in_flight_may_be_dropped_at_any_moment_of_exit() {
    let stage = Stage::simulated();
    for moment in Moment::ALL {
        let subject = stage.process(&format!("{moment:?}")).set("EXIT_TIMEOUT", "2s").spawn();
        subject.run(moment, late::choose);
        let transfers = post_copies(&stage, &subject);
        subject.run((transfers, stage.idle[0].key.clone()), |(transfers, key)| {
            let lease = cache().map(&key, 0).unwrap();
            late::defer(move || {
                lease.release_after(&Stream::DEFAULT);
                drop(transfers.take());
            });
        });
        let ending = subject.return_from_main(3);
        ending.assert_silent(3);
        late::assert_job_ran(&ending);
        assert_eq!(closes(&subject), [0; 3], "{moment:?}");
    }
    stage.finish();
}

fn exit_does_not_wait_for_the_hosts_stream_and_leaves_its_mapping(kind: Kind) {
    let world = World::simulated(&sim::Config::default());
    let exporter = world.spawn("exporter");
    let importer = world.process("importer").set("EXIT_TIMEOUT", "inf").spawn();
    let lease = importer.lease(&exporter.share(kind, MIB));
    importer.controls().apply("pause_streams,record").unwrap();
    importer.run(lease, |lease| {
        let (mapping, stream) = (lease.take(), HostStream::new(0));
        let buffer = SharedBuffer::with_kind(Kind::Legacy, 0, MIB).unwrap();
        let _context = testkit::InContext::of(0);
        cu!(cuMemcpyAsync(buffer.ptr(), mapping.ptr(), MIB, stream.0));
        mapping.release_after(&stream);
        buffer.release_after(&stream);
    });
    importer.return_from_main(3).assert_silent(3);
    assert_eq!(closes(&importer), [0; 3]);
}

fn a_write_that_exit_overtakes_keeps_its_mapping_until_it_is_done() {
    static RETURNED: AtomicBool = AtomicBool::new(false);
    const COPY: &str = "cuMemcpyHtoDAsync_v2";
    let world = World::simulated(&sim::Config::default());
    let exporter = world.spawn("exporter");
    let importer = world.process("importer").set("EXIT_TIMEOUT", "50s").spawn();
    importer.read(&exporter.share(Kind::Legacy, MIB));
    let driver = importer.controls();
    driver.apply(&format!("record,pause_streams,hang={COPY},hang=cuIpcCloseMemHandle")).unwrap();
    importer.start(exporter.share(Kind::VmmFd, MIB).key, |key| {
        outcome(cache().map(&key, 0).unwrap().write(0, b"last words"));
        RETURNED.store(true, SeqCst);
    });
    eventually("the write has begun", || driver.hung_threads(COPY) == 1);
    exit_from_a_thread(&importer, 3);
    eventually("exit is under way", || driver.hung_threads("cuIpcCloseMemHandle") == 1);

    driver.release(COPY);
    eventually("the writer waits for its copy", || {
        assert!(!importer.run((), |()| RETURNED.load(SeqCst)), "it gave up its lease");
        driver.count("cuStreamSynchronize") == 1
    });
    driver.release("cuIpcCloseMemHandle");
    driver.resume_streams();
    importer.wait().assert_silent(3);
}
