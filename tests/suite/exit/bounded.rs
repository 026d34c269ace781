//! Exit with a driver call that never returns.

use std::time::{Duration, Instant};

use cuda_ipc_cache::{Kind, SharedBuffer};
use testkit::{
    Ending, MIB, Process, Test, World, cache, close_call, eventually, open_call, sim, tests,
};

use super::hangs::{assert_within, print_unflushed};
use super::late::{self, Moment};
use super::stage::{Stage, exit_from_a_thread};

pub fn tests() -> Vec<Test> {
    tests![
        a_hung_close_delays_exit_by_the_timeout_at_most: Kind::ALL,
        any_call_of_teardown_may_hang,
        another_threads_hung_call_does_not_hold_up_exit,
        a_library_threads_hung_call_does_not_hold_up_exit,
        a_call_that_hangs_in_a_later_exit_handler_is_bounded_too,
        a_reader_of_c_input_does_not_block_the_flush,
        a_slow_exit_handler_of_the_hosts_is_not_cut_short,
    ]
}

const TIMEOUT: Duration = Duration::from_millis(500);
/// For the kernel to end the process, and the test to notice.
const SLACK: Duration = Duration::from_millis(400);

fn impatient(world: &World, name: &str) -> Process {
    world.process(name).set("EXIT_TIMEOUT", format!("{TIMEOUT:?}")).spawn()
}

#[track_caller]
fn assert_ended_as_it_meant_to(ending: Ending) {
    assert_eq!(ending.stdout, "results\n", "{ending:#?}");
    Ending { stdout: String::new(), ..ending }.assert_silent(3);
}

fn a_hung_close_delays_exit_by_the_timeout_at_most(kind: Kind) {
    assert_within(TIMEOUT + SLACK, || {
        let world = World::simulated(&sim::Config::default());
        let (exporter, importer) = (world.spawn("exporter"), impatient(&world, "importer"));
        let shared = exporter.share(kind, MIB);
        importer.read(&shared);
        print_unflushed(&importer);
        importer.controls().hang(close_call(kind));

        let start = Instant::now();
        assert_ended_as_it_meant_to(importer.return_from_main(3));
        let took = start.elapsed();
        assert_eq!(importer.controls().hung_threads(close_call(kind)), 1);
        exporter.revoke_and_free(&shared);
        took
    });
}

fn any_call_of_teardown_may_hang() {
    let stage = Stage::simulated();
    let (healthy, _) = stage.subject("healthy");
    healthy.return_from_main(0).assert_silent(0);
    let calls = super::stage::calls_that_gave(healthy.controls(), 0);
    let calls = std::collections::BTreeSet::from_iter(calls);
    assert!(calls.len() >= 10, "{calls:?}");

    let subjects = Vec::from_iter(calls.into_iter().map(|call| {
        let subject = stage.process(call).set("EXIT_TIMEOUT", "2s").spawn();
        stage.equip(&subject);
        print_unflushed(&subject);
        subject.controls().hang(call);
        exit_from_a_thread(&subject, 3);
        (subject, call)
    }));
    for (subject, call) in subjects {
        assert_ended_as_it_meant_to(subject.wait());
        assert!(subject.controls().hung_threads(call) > 0, "{call} never hung");
    }
    stage.finish();
}

fn another_threads_hung_call_does_not_hold_up_exit() {
    for one_lock in [false, true] {
        let world = World::simulated(&sim::Config { one_lock, ..Default::default() });
        let (exporter, importer) = (world.spawn("exporter"), impatient(&world, "importer"));
        importer.read(&exporter.share(Kind::VmmFd, MIB));
        print_unflushed(&importer);
        let open = open_call(Kind::Legacy);
        importer.controls().hang(open);
        importer.start(exporter.share(Kind::Legacy, MIB).key, |key| drop(cache().map(&key, 0)));
        eventually("the open hangs", || importer.controls().hung_threads(open) == 1);
        assert_ended_as_it_meant_to(importer.return_from_main(3));
    }
}

fn a_library_threads_hung_call_does_not_hold_up_exit() {
    const EXPORT: &str = "cuMemExportToShareableHandle";
    let world = World::simulated(&sim::Config::default());
    let (exporter, importer) = (impatient(&world, "exporter"), world.spawn("importer"));
    let key = exporter.share(Kind::VmmFd, MIB).key;
    print_unflushed(&exporter);
    exporter.controls().hang(EXPORT);
    let map = importer.start(key, |key| super::stage::outcome(cache().map(&key, 0)));
    eventually("the export hangs", || exporter.controls().hung_threads(EXPORT) == 1);
    assert_ended_as_it_meant_to(exporter.return_from_main(3));
    assert_eq!(map.wait(), "PeerGone");
}

/// A host that frees a buffer `delay_ms` after our hook has run.
fn host_that_frees_late(world: &World, exit_timeout: &str, delay_ms: u64) -> Process {
    let host = world.process("host").set("EXIT_TIMEOUT", exit_timeout).spawn();
    host.run(delay_ms, |delay_ms| {
        late::choose(Moment::BetweenOurHookAndTheDrivers);
        let buffer = SharedBuffer::with_kind(Kind::Legacy, 0, MIB).unwrap();
        late::defer(move || {
            std::thread::sleep(Duration::from_millis(delay_ms));
            drop(buffer);
        });
    });
    print_unflushed(&host);
    host
}

fn a_call_that_hangs_in_a_later_exit_handler_is_bounded_too() {
    let world = World::simulated(&sim::Config::default());
    let host = host_that_frees_late(&world, "1s", 0);
    host.controls().hang("cuMemFree_v2");
    assert_ended_as_it_meant_to(host.return_from_main(3));
    assert_eq!(host.controls().hung_threads("cuMemFree_v2"), 1);
}

fn a_slow_exit_handler_of_the_hosts_is_not_cut_short() {
    let world = World::simulated(&sim::Config::default());
    let host = host_that_frees_late(&world, "3s", 3100);
    host.controls().delay("cuMemFree_v2", Duration::from_millis(120));
    let ending = host.return_from_main(3);
    late::assert_job_ran(&ending);
    assert_ended_as_it_meant_to(ending);
}

fn a_reader_of_c_input_does_not_block_the_flush() {
    let world = World::simulated(&sim::Config::default());
    let host = host_that_frees_late(&world, "500ms", 0);
    host.run((), |()| {
        unsafe extern "C" {
            fn ftrylockfile(stream: *mut libc::FILE) -> i32;
            fn funlockfile(stream: *mut libc::FILE);
        }
        let (reader, writer) = std::io::pipe().unwrap();
        std::mem::forget(writer);
        let fd = std::os::fd::IntoRawFd::into_raw_fd(reader);
        // SAFETY: the stream takes over the fd and is never closed, and C's streams are thread-safe.
        unsafe {
            let stream = libc::fdopen(fd, c"r".as_ptr()) as usize;
            std::thread::spawn(move || libc::fgetc(stream as _));
            eventually("the reader holds the stream", || {
                ftrylockfile(stream as _) != 0 || (funlockfile(stream as _), false).1
            });
        }
    });
    host.controls().hang("cuMemFree_v2");
    assert_ended_as_it_meant_to(host.return_from_main(3));
}
