//! One initialisation, and `shutdown`.

use std::sync::Barrier;
use std::time::Duration;

use cuda_ipc_cache::{
    Config, Error, Events, IpcEvent, Kind, Mailbox, Post, RegionCache, SharedBuffer, Stream,
    is_initialized, own_id, shutdown,
};
use testkit::sim::{self, Resources};
use testkit::{MIB, PATIENCE, Test, World, cache, eventually, tests};

use super::stage::{Stage, assert_only_idle_mappings_closed, on_simulator, outcome};

pub fn tests() -> Vec<Test> {
    tests![
        sixteen_threads_initialise_once,
        asking_initialises_nothing,
        a_process_with_no_gpu_exits_silently_and_may_try_again,
        threads_that_wait_for_a_hung_initialisation_are_failed,
        shutdown_before_any_use_loads_no_driver,
        shutdown_with_nothing_held_leaves_no_driver_resource,
        racing_shutdowns_and_exit_close_each_mapping_once,
        after_shutdown_calls_fail_and_drops_give_everything_back,
        shutdown_during_an_open_leaves_nothing_open: Kind::ALL,
        a_lease_outlives_shutdown: Kind::ALL,
    ]
}

fn at_once<T: Send>(threads: usize, call: impl Fn() -> T + Sync) -> Vec<T> {
    let barrier = Barrier::new(threads);
    std::thread::scope(|scope| {
        let run = || (barrier.wait(), call()).1;
        let threads = Vec::from_iter((0..threads).map(|_| scope.spawn(run)));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn threads_and_driver() -> (usize, bool) {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    (std::fs::read_dir("/proc/self/task").unwrap().count(), maps.contains("libcuda.so"))
}

fn sixteen_threads_initialise_once() {
    let world = World::new();
    let host = world.spawn("host");
    on_simulator(&host, |driver| driver.apply("record,delay=cuInit:50000").unwrap());
    host.run((), |()| {
        let ids = at_once(16, || own_id().unwrap());
        assert!(ids.iter().all(|id| *id == ids[0]) && is_initialized());
        let again = cuda_ipc_cache::init(Config::default());
        assert!(matches!(again, Err(Error::AlreadyInitialized)), "{again:?}");
    });
    host.return_from_main(0).assert_silent(0);
    on_simulator(&host, |driver| assert_eq!(driver.count("cuInit"), 1));
}

fn asking_initialises_nothing() {
    let world = World::new();
    let host = world.spawn("host");
    host.run((), |()| {
        let fds = testkit::open_fds();
        assert!(!is_initialized());
        assert_eq!((threads_and_driver(), testkit::open_fds()), ((1, false), fds));
    });
    let ending = host.return_from_main(7);
    ending.assert_silent(7);
    assert_eq!(ending.logs, [""; 0]);
}

fn a_process_with_no_gpu_exits_silently_and_may_try_again() {
    let world = World::simulated(&sim::Config::default());
    let (quitter, trier) = (world.spawn("quitter"), world.spawn("trier"));
    for host in [&quitter, &trier] {
        host.controls().apply("record,no_device").unwrap();
        assert_eq!(host.run((), |()| outcome(RegionCache::global())), "NoDevice");
        assert!(!host.run((), |()| is_initialized()));
    }
    quitter.return_from_main(7).assert_silent(7);
    assert_eq!(quitter.controls().count("*"), 1);

    trier.controls().no_device(false);
    assert_eq!(trier.run((), |()| outcome(SharedBuffer::new(0, MIB))), "Ok");
    trier.return_from_main(0).assert_silent(0);
}

fn threads_that_wait_for_a_hung_initialisation_are_failed() {
    let world = World::simulated(&sim::Config::default());
    let host = world.process("host").set("HANG_HARD", "500ms").spawn();
    host.controls().hang("cuInit");
    let first = host.start((), |()| outcome(own_id()));
    eventually("cuInit hangs", || host.controls().hung_threads("cuInit") == 1);
    let error = host.run((), |()| own_id().unwrap_err().to_string());
    assert!(error.contains("cuInit has run for"), "{error}");
    host.controls().release("cuInit");
    assert_eq!(first.wait(), "Ok");
}

fn shutdown_before_any_use_loads_no_driver() {
    let world = World::new();
    let host = world.spawn("host");
    host.run((), |()| {
        shutdown().unwrap();
        assert_eq!(outcome(RegionCache::global()), "ShutDown");
        assert_eq!(threads_and_driver(), (1, false));
    });
    host.return_from_main(0).assert_silent(0);
}

fn shutdown_with_nothing_held_leaves_no_driver_resource() {
    let stage = Stage::simulated();
    let (subject, handles) = stage.subject("subject");
    subject.run(handles, |handles| {
        // So that no buffer is left waiting for the partner.
        let buffers = handles.get().buffers.clone();
        cuda_ipc_cache::revoke_all(buffers.iter().map(|b| b.registration()), PATIENCE).unwrap();
        drop((handles.take(), buffers));
        shutdown().unwrap();
    });
    eventually("nothing is left", || subject.controls().resources() == Resources::default());

    subject.controls().clear_calls();
    subject.return_from_main(0).assert_silent(0);
    assert_eq!(subject.controls().calls(), []);
    stage.finish();
}

fn racing_shutdowns_and_exit_close_each_mapping_once() {
    let stage = Stage::new();
    let (subject, _) = stage.subject("subject");
    on_simulator(&subject, |driver| driver.delay("cuMemUnmap", Duration::from_millis(20)));
    subject.run((), |()| assert_eq!(at_once(8, || outcome(shutdown())), ["Ok"; 8]));
    on_simulator(&subject, assert_only_idle_mappings_closed);
    // Its registrations are revoked, though it lives on.
    stage.await_partner_lets_go();

    subject.run((), |()| shutdown().unwrap());
    subject.return_from_main(0).assert_silent(0);
    on_simulator(&subject, assert_only_idle_mappings_closed);
    stage.finish();
}

fn after_shutdown_calls_fail_and_drops_give_everything_back() {
    let stage = Stage::new();
    let (subject, handles) = stage.subject("subject");
    subject.run((handles, stage.leased[0].key.clone()), |(handles, key)| {
        let (global, handles) = (cache(), handles.take());
        shutdown().unwrap();
        assert!(!is_initialized());
        let ptr = handles.buffers[0].ptr();
        let outcomes = [
            outcome(cuda_ipc_cache::init(Config::default())),
            outcome(RegionCache::global()),
            outcome(global.map(&key, 0)),
            outcome(handles.cache.try_map(&key, 0)),
            outcome(handles.cache.prefetch([&*key], 0)),
            // SAFETY: the buffer outlives the result.
            outcome(unsafe { cuda_ipc_cache::register(ptr, 1) }),
            // SAFETY: the key goes nowhere.
            outcome(unsafe { cuda_ipc_cache::key_for(ptr, 1) }),
            outcome(testkit::portable_key(&handles.registrations[0])),
            outcome(SharedBuffer::new(0, 1)),
            outcome(handles.leases[0].read(0, &mut [0])),
            outcome(handles.transfers[0].post(Post::now())),
            outcome(handles.notifier.send(b"late", Duration::ZERO)),
            outcome(handles.event.record(&Stream::DEFAULT)),
            outcome(IpcEvent::new(0)),
            outcome(Mailbox::new()),
            outcome(Events::global()),
            outcome(cuda_ipc_cache::collect()),
            outcome(cuda_ipc_cache::forget_device(0)),
        ];
        assert_eq!(outcomes, ["ShutDown"; 18]);
        handles.buffers[0].registration().revoke(PATIENCE).unwrap();
    });
    on_simulator(&subject, |driver| {
        eventually("nothing is left", || driver.resources() == Resources::default());
    });
    stage.world.assert_no_early_free();
    stage.finish();
    subject.return_from_main(0).assert_silent(0);
}

fn shutdown_during_an_open_leaves_nothing_open(kind: Kind) {
    let world = World::simulated(&sim::Config::default());
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, MIB);
    let (driver, open) = (importer.controls(), testkit::open_call(kind));
    driver.hang(open);
    let map = importer.start(shared.key.clone(), |key| outcome(cache().map(&key, 0)));
    eventually("the open has begun", || driver.hung_threads(open) == 1);

    importer.run((), |()| shutdown().unwrap());
    driver.release(open);
    assert_eq!(map.wait(), "ShutDown");
    assert_eq!(driver.resources(), Resources::default());
    exporter.revoke_and_free(&shared);
    importer.return_from_main(0).assert_silent(0);
}

fn a_lease_outlives_shutdown(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, MIB);
    let lease = importer.lease(&shared);
    importer.run((lease, shared.clone()), |(lease, shared)| {
        shutdown().unwrap();
        let mapped = testkit::Memory { ptr: lease.get().ptr(), ..shared.memory };
        assert!(mapped.read(0, MIB) == testkit::pattern(shared.seed, MIB));
    });
    let revoke = |held: testkit::Held<cuda_ipc_cache::Registration>| {
        outcome(held.get().revoke(Duration::from_millis(50)))
    };
    assert_eq!(exporter.run(shared.registration, revoke), "Timeout");

    importer.release(lease);
    exporter.revoke_and_free(&shared);
    world.assert_no_early_free();
    importer.return_from_main(0).assert_silent(0);
}
