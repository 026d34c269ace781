//! The ways to leave a process, and the moments at which its handles can be dropped.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cuda_ipc_cache::{ErrorKind, Kind, RegionCache, SharedBuffer};
use testkit::{MIB, Test, World, cache, eventually, tests};

use super::late::{self, Moment};
use super::stage::{
    Stage, assert_no_import_left, assert_only_idle_mappings_closed, calls_that_gave,
    exit_from_a_thread, on_simulator, outcome,
};

pub fn tests() -> Vec<Test> {
    tests![
        a_host_that_leaks_its_handles_is_torn_down_once_and_the_next_run_starts_clean,
        exit_from_another_thread_tears_down_as_well,
        exit_overtakes_threads_that_are_mapping,
        a_panic_gives_back_what_it_unwinds_through,
        handles_may_be_dropped_by_a_thread_local_of_a_thread_that_ends,
        handles_may_be_dropped_by_a_thread_local_of_the_main_thread,
        handles_may_be_dropped_by_a_handler_that_runs_before_our_hook,
        handles_may_be_dropped_by_a_handler_between_our_hook_and_the_drivers,
        handles_may_be_dropped_by_a_handler_registered_before_cu_init,
        handles_may_be_dropped_by_an_elf_destructor,
        the_first_use_may_be_in_an_exit_handler,
        an_exiting_exporter_waits_for_no_importer: Kind::ALL,
    ]
}

fn a_host_that_leaks_its_handles_is_torn_down_once_and_the_next_run_starts_clean() {
    let stage = Stage::new();
    let sockets = stage.world.dir().join("sockets");
    std::fs::create_dir(&sockets).unwrap();
    let files = || std::fs::read_dir(&sockets).unwrap().count();
    for name in ["first run", "second run"] {
        let subject = stage.process(name).set("SOCKET_DIR", &sockets).spawn();
        stage.equip(&subject);
        assert_eq!(files(), 1);
        let ending = subject.return_from_main(3);
        ending.assert_silent(3);
        assert_eq!(ending.logs.iter().filter(|line| line.contains("tearing down")).count(), 1);
        assert_eq!(files(), 0);
        on_simulator(&subject, |driver| {
            assert_eq!(calls_that_gave(driver, 0)[0], "cuDeviceGetCount");
            assert_only_idle_mappings_closed(driver);
        });
    }
    stage.finish();
}

fn exit_from_another_thread_tears_down_as_well() {
    let stage = Stage::new();
    let (subject, _) = stage.subject("subject");
    exit_from_a_thread(&subject, 42);
    subject.wait().assert_silent(42);
    on_simulator(&subject, assert_only_idle_mappings_closed);
    stage.finish();
}

fn exit_overtakes_threads_that_are_mapping() {
    static MAPS: AtomicUsize = AtomicUsize::new(0);
    static STOPPED: AtomicUsize = AtomicUsize::new(0);
    let stage = Stage::new();
    let subject = stage.process("subject").set("MAX_REGIONS", "0").spawn();
    subject.run((), |()| {
        late::choose(Moment::ElfDestructor);
        // Keeps the process alive until each thread has met the exit.
        late::defer(|| eventually("every thread has stopped", || STOPPED.load(Relaxed) == 5));
    });
    for shared in stage.idle.iter().cycle().take(5) {
        subject.start(shared.key.clone(), |key| {
            let error = loop {
                match RegionCache::global().and_then(|cache| cache.map(&key, 0)) {
                    Ok(_) => MAPS.fetch_add(1, Relaxed),
                    Err(error) => break error,
                };
            };
            assert_eq!(error.kind(), ErrorKind::ShutDown, "{error}");
            STOPPED.fetch_add(1, Relaxed);
        });
    }
    subject.run((), |()| eventually("they are busy", || MAPS.load(Relaxed) > 50));
    exit_from_a_thread(&subject, 42);
    let ending = subject.wait();
    ending.assert_silent(42);
    late::assert_job_ran(&ending);
    stage.finish();
}

fn a_panic_gives_back_what_it_unwinds_through() {
    let stage = Stage::new();
    let subject = stage.process("subject").env("RUST_BACKTRACE", "0").spawn();
    let handles = stage.equip(&subject);
    subject.start_on_main::<_, ()>(handles, |handles| {
        let _on_the_stack = handles.take();
        panic!("the host's own bug");
    });
    let ending = subject.return_from_main(101);
    assert_eq!(ending.status.code(), Some(101));
    assert_eq!(ending.stderr.matches("panicked").count(), 1, "{ending:#?}");
    assert!(ending.stderr.contains("the host's own bug"));
    assert!(ending.logs.iter().all(|line| line.starts_with("DEBUG")), "{ending:#?}");
    on_simulator(&subject, assert_no_import_left);
    stage.finish();
}

fn handles_may_be_dropped_by_a_thread_local_of_a_thread_that_ends() {
    let stage = Stage::new();
    let (subject, handles) = stage.subject("subject");
    subject.run((handles, stage.idle[0].key.clone()), |(handles, key)| {
        let thread = std::thread::spawn(move || {
            // First, so that it is destroyed after whatever the library keeps for this thread.
            late::choose(Moment::ThreadLocalDestructor);
            let lease = cache().map(&key, 0).unwrap();
            late::defer(move || drop((handles.take(), lease, cache().trim().unwrap())));
        });
        thread.join().unwrap();
    });
    let ending = subject.return_from_main(0);
    ending.assert_silent(0);
    late::assert_job_ran(&ending);
    on_simulator(&subject, assert_no_import_left);
    stage.finish();
}

fn drop_handles_at(moment: Moment) {
    let stage = Stage::new();
    let subject = stage.process("subject").spawn();
    subject.run(moment, late::choose);
    subject.run(stage.equip(&subject), |handles| late::defer(move || drop(handles.take())));
    let ending = subject.return_from_main(3);
    ending.assert_silent(3);
    late::assert_job_ran(&ending);

    let driver_is_gone = matches!(moment, Moment::AfterTheDriver | Moment::ElfDestructor);
    let notices = ending.logs.iter().filter(|line| line.contains("CUDA_ERROR_DEINITIALIZED"));
    assert_eq!(notices.count(), usize::from(driver_is_gone), "{ending:#?}");
    on_simulator(&subject, |driver| {
        if driver_is_gone {
            assert_eq!(calls_that_gave(driver, 4), ["cuDeviceGetCount"]);
            assert_only_idle_mappings_closed(driver);
        } else {
            assert_no_import_left(driver);
        }
    });
    stage.world.assert_no_early_free();
    stage.finish();
}

fn handles_may_be_dropped_by_a_thread_local_of_the_main_thread() {
    drop_handles_at(Moment::ThreadLocalDestructor);
}

fn handles_may_be_dropped_by_a_handler_that_runs_before_our_hook() {
    drop_handles_at(Moment::BeforeOurHook);
}

fn handles_may_be_dropped_by_a_handler_between_our_hook_and_the_drivers() {
    drop_handles_at(Moment::BetweenOurHookAndTheDrivers);
}

fn handles_may_be_dropped_by_a_handler_registered_before_cu_init() {
    drop_handles_at(Moment::AfterTheDriver);
}

fn handles_may_be_dropped_by_an_elf_destructor() {
    drop_handles_at(Moment::ElfDestructor);
}

fn the_first_use_may_be_in_an_exit_handler() {
    let world = World::new();
    let (in_time, too_late) = (world.spawn("in time"), world.spawn("too late"));
    in_time.run((), |()| {
        late::choose(Moment::BetweenOurHookAndTheDrivers);
        late::defer(|| std::mem::forget(SharedBuffer::new(0, MIB).unwrap()));
    });
    too_late.run((), |()| {
        late::choose(Moment::AfterTheDriver);
        testkit::symbol("cuInit");
        late::defer(|| assert_eq!(outcome(SharedBuffer::new(0, MIB)), "ShutDown"));
    });
    for host in [in_time, too_late] {
        let ending = host.return_from_main(3);
        ending.assert_silent(3);
        late::assert_job_ran(&ending);
    }
}

fn an_exiting_exporter_waits_for_no_importer(kind: Kind) {
    let world = World::new();
    let patient = world.process("exporter").set("EXIT_TIMEOUT", "inf").set("PEER_TIMEOUT", "inf");
    let (exporter, importer) = (patient.spawn(), world.spawn("importer"));
    exporter.run(Moment::BetweenOurHookAndTheDrivers, late::choose);
    let shared = exporter.share(kind, MIB);
    exporter.run(shared.registration, |held| late::defer(move || drop(held.take())));
    let lease = importer.lease(&shared);
    importer.stop();

    exporter.return_from_main(3).assert_silent(3);
    importer.signal(libc::SIGCONT);
    assert_eq!(importer.run(lease, |lease| outcome(lease.take().check())), "PeerGone");
    importer.eventually_maps_nothing();
    importer.return_from_main(0).assert_silent(0);
}
