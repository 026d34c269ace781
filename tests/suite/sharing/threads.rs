//! Many threads, slow opens, and threads with no context.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cuda_ipc_cache::{Error, Kind, SharedBuffer};
use testkit::{
    InContext, Memory, Shared, Test, World, cache, close_call, cu, eventually, hold, is_real,
    open_call, tests,
};

use super::steps::*;

const LEN: usize = 4096;

pub fn tests() -> Vec<Test> {
    tests![
        threads_that_map_and_release_in_a_loop_have_one_import_at_a_time: Kind::ALL,
        a_thread_with_no_context_does_everything_and_still_has_none: Kind::ALL,
        a_context_of_the_hosts_own_stays_current: Kind::ALL,
        a_slow_open_holds_up_neither_hits_nor_other_misses: Kind::ALL,
        hits_carry_on_while_the_driver_holds_its_one_lock: Kind::ALL,
        sixteen_threads_that_miss_on_one_key_cause_one_open: Kind::ALL,
        try_map_never_waits_for_the_open: Kind::ALL,
    ]
}

fn read(shared: Shared) {
    shared.check(&cache().map(&shared.key, 0).unwrap());
}

fn threads_that_map_and_release_in_a_loop_have_one_import_at_a_time(kind: Kind) {
    on_each_side(&["one_close_unmaps_all", "one_lock"], |world| {
        let (exporter, importer) = recorded_pair(world);
        importer.run(exporter.share(kind, LEN), |shared| {
            let caches = [cache_of(0), cache_of(0)];
            std::thread::scope(|scope| {
                for cache in caches.iter().chain(&caches) {
                    let read = |_| shared.check(&cache.map(&shared.key, 0).unwrap());
                    scope.spawn(move || (0..50).for_each(read));
                }
            });
        });
        importer.eventually_maps_nothing();
        if !is_real() {
            let (open, close) = (open_call(kind), close_call(kind));
            let calls = importer.controls().calls().into_iter().map(|call| call.symbol);
            let calls: Vec<_> = calls.filter(|symbol| [open, close].contains(symbol)).collect();
            assert!(!calls.is_empty() && calls.chunks(2).all(|pair| pair == [open, close]));
        }
    });
}

/// Takes each step of both sides, and checks after each that `context` is the current one.
fn take_every_step(ours: Memory, theirs: Shared, context: usize) {
    let check = |step| assert_eq!(current_context(), context, "after {step}");
    let registration = register(ours.ptr, ours.len).unwrap();
    check("register");
    drop(registration);
    check("revoke");
    let buffer = SharedBuffer::with_kind(ours.kind, 0, LEN).unwrap();
    check("allocate");
    drop(buffer);
    check("free");
    let mapping = cache_of(0).map(&theirs.key, 0).unwrap();
    check("map");
    theirs.check(&mapping);
    check("read");
    drop(mapping);
    check("release");
    read(theirs);
    cache().trim().unwrap();
    check("close");
}

fn a_thread_with_no_context_does_everything_and_still_has_none(kind: Kind) {
    on_each_side(&["legacy_capable_reads_false"], |world| {
        let (peer, host) = world.pair();
        let memory = (host.run(kind, |kind| Memory::new(kind, 0, LEN)), peer.share(kind, LEN));
        host.start(memory, |(ours, theirs)| take_every_step(ours, theirs, 0)).wait();
    });
}

fn a_context_of_the_hosts_own_stays_current(kind: Kind) {
    let world = World::new();
    let (peer, host) = world.pair();
    host.run(peer.share(kind, LEN), |theirs| {
        let (ours, _primary) = (Memory::new(theirs.memory.kind, 0, LEN), InContext::of(0));
        let (below, mut own) = (current_context(), 0usize);
        cu!(cuCtxCreate_v2(&mut own, 0u32, 0i32));
        take_every_step(ours, theirs, own);
        cu!(cuCtxPopCurrent_v2(&mut own));
        assert_eq!(current_context(), below);
    });
}

fn a_slow_open_holds_up_neither_hits_nor_other_misses(kind: Kind) {
    let world = simulated("");
    let (exporter, importer) = world.pair();
    let (controls, open) = (importer.controls(), open_call(kind));
    let [cached, slow, also_slow] = [(); 3].map(|()| exporter.share(kind, LEN));
    importer.read(&cached);

    controls.hang(open);
    let maps = [slow, also_slow].map(|shared| importer.start(shared, read));
    // Pool calls take turns.
    let in_pool = matches!(kind, Kind::PoolFd | Kind::PoolFabric);
    let at_once = if in_pool { 1 } else { 2 };
    eventually("the opens are in the driver", || controls.hung_threads(open) == at_once);
    importer.read(&cached);
    let other_kind = if kind == Kind::Legacy { Kind::VmmFd } else { Kind::Legacy };
    importer.read(&exporter.share(other_kind, LEN));
    exporter.revoke_and_free(&cached);

    controls.release(open);
    maps.into_iter().for_each(|map| map.wait());
}

fn hits_carry_on_while_the_driver_holds_its_one_lock(kind: Kind) {
    let world = simulated("one_lock");
    let (exporter, importer) = world.pair();
    let (controls, open) = (importer.controls(), open_call(kind));
    let [cached, slow] = [(); 2].map(|()| exporter.share(kind, LEN));
    importer.read(&cached);

    controls.hang(open);
    let map = importer.start(slow, read);
    eventually("the open is in the driver", || controls.hung_threads(open) == 1);
    importer.read(&cached);
    assert_eq!(importer.run((), |()| totals(cache()).hits), 1);
    controls.release(open);
    map.wait();
}

fn sixteen_threads_that_miss_on_one_key_cause_one_open(kind: Kind) {
    static STARTED: AtomicUsize = AtomicUsize::new(0);
    let world = World::new();
    let (exporter, importer) = recorded_pair(&world);
    let (shared, open) = (exporter.share(kind, LEN), open_call(kind));
    let controls = (!is_real()).then(|| importer.controls());

    controls.inspect(|controls| controls.hang(open));
    let maps = [(); 16].map(|()| {
        importer.start(shared.clone(), |shared| {
            STARTED.fetch_add(1, SeqCst);
            read(shared);
        })
    });
    if let Some(controls) = controls {
        eventually("all have started", || importer.run((), |()| STARTED.load(SeqCst)) == 16);
        eventually("the open is in the driver", || controls.hung_threads(open) == 1);
        controls.release(open);
    }
    maps.into_iter().for_each(|map| map.wait());
    assert_opens(&importer, kind, 1);
    assert_eq!(importer.run((), |()| (totals(cache()).misses, totals(cache()).hits)), (1, 15));
}

fn try_map_never_waits_for_the_open(kind: Kind) {
    let world = simulated("");
    let (exporter, importer) = recorded_pair(&world);
    let (controls, open) = (importer.controls(), open_call(kind));
    let [shared, revoked] = [(); 2].map(|()| exporter.share(kind, LEN));
    exporter.revoke_and_free(&revoked);
    let poll =
        || importer.run(shared.key.clone(), |key| cache().try_map(&key, 0).unwrap().map(hold));

    controls.hang(open);
    eventually("the open is in the driver", || {
        assert!(poll().is_none());
        controls.hung_threads(open) == 1
    });
    controls.release(open);
    eventually("the mapping is ready", || poll().is_some());
    importer.read(&shared);
    assert_opens(&importer, kind, 1);
    importer.run(revoked.key, |key| {
        eventually("the error is in", || matches!(cache().try_map(&key, 0), Err(Error::Revoked)));
    });
}
