//! Idle mappings: limits, expiry, `release_peer` and `trim`, and the quiet in between.

use std::time::Duration;

use cuda_ipc_cache::{Error, Kind, Released};
use testkit::{
    Key, MIB, Memory, Process, Shared, Test, World, cache, eventually, hold, sim, tests,
};

use super::steps::{LEN, PATIENTLY, Steps};

const PORTABLE: [Kind; 3] = [Kind::Legacy, Kind::VmmFabric, Kind::PoolFabric];

pub fn tests() -> Vec<Test> {
    tests![
        release_peer_closes_that_peers_idle_mappings_and_reports_the_rest: Kind::ALL,
        trim_closes_every_idle_mapping_and_reports_the_rest: Kind::ALL,
        a_tiny_cache_closes_a_shared_allocation_once_and_last: Kind::ALL,
        an_unwatched_mapping_expires_when_idle_and_not_when_leased: PORTABLE,
        an_unwatched_mapping_stays_for_its_idle_time_or_until_released: PORTABLE,
        a_watched_mapping_does_not_expire,
        an_idle_importer_has_no_wake_ups,
        a_sender_stops_polling_an_idle_receiver,
    ]
}

fn summary(released: Released) -> [u64; 3] {
    [released.closed, released.leased_regions, released.leased_bytes]
}

fn share_a_page(exporter: &Process, kind: Kind) -> Shared {
    exporter.run(kind, |kind| Shared::new(Memory::new(kind, 0, 2 * MIB), LEN))
}

fn release_peer_closes_that_peers_idle_mappings_and_reports_the_rest(kind: Kind) {
    let world = World::new();
    let [dropped, kept, importer] = ["dropped", "kept", "importer"].map(|name| world.spawn(name));
    let [first, second, leased] = [(); 3].map(|()| share_a_page(&dropped, kind));
    let (others_idle, others_leased) = (share_a_page(&kept, kind), share_a_page(&kept, kind));
    importer.read_all(&[first.clone(), second, others_idle]);
    let (lease, _) = (importer.lease(&leased), importer.lease(&others_leased));

    let released =
        importer.run(leased.key.exporter(), |peer| summary(cache().release_peer(peer).unwrap()));
    assert_eq!(released, [2, 1, 2 * MIB as u64]);
    assert_eq!(importer.figures().regions, 3);
    assert!(testkit::is_real() || importer.imports() == 3);

    importer.check(&leased, lease);
    importer.release(lease);
    eventually("the leased one has followed", || importer.figures().regions == 2);
    importer.read(&first);
}

fn trim_closes_every_idle_mapping_and_reports_the_rest(kind: Kind) {
    let world = World::new();
    let [first, second, importer] = ["first", "second", "importer"].map(|name| world.spawn(name));
    let [idle, other, leased] = [&first, &second, &second].map(|it| share_a_page(it, kind));
    importer.read_all(&[idle, other]);
    let lease = importer.lease(&leased);
    let trim = || importer.run((), |()| summary(cache().trim().unwrap()));

    assert_eq!(trim(), [2, 1, 2 * MIB as u64]);
    assert!(testkit::is_real() || importer.imports() == 1);
    importer.check(&leased, lease);

    importer.release(lease);
    assert_eq!(trim(), [1, 0, 0]);
    importer.eventually_maps_nothing();
}

fn a_tiny_cache_closes_a_shared_allocation_once_and_last(kind: Kind) {
    for limit in [0, 1] {
        let world = World::with(&sim::Config { one_close_unmaps_all: true, ..<_>::default() });
        let exporter = world.spawn("exporter");
        let importer = world.process("importer").set("MAX_REGIONS", limit.to_string()).spawn();
        let (whole, other) = (exporter.share(kind, LEN), exporter.share(kind, LEN));
        let copies = exporter.run(whole, |whole| {
            [(); 3].map(|()| {
                // SAFETY: the memory is never freed.
                let again = unsafe { cuda_ipc_cache::register(whole.memory.ptr, LEN) }.unwrap();
                Shared { key: again.key().into(), registration: hold(again), ..whole.clone() }
            })
        });
        let leases = copies.each_ref().map(|copy| importer.lease(copy));
        assert_eq!(importer.figures().opens, 1);

        for (copy, lease) in copies.iter().zip(leases) {
            importer.read(&other);
            importer.check(copy, lease);
            importer.release(lease);
        }

        assert_eq!(importer.figures().regions, limit);
        assert!(testkit::is_real() || importer.imports() == limit);
        importer.return_from_main(0).assert_silent(0);
    }
}

fn share_portably(exporter: &Process, kind: Kind) -> Shared {
    exporter.run(exporter.share(kind, LEN), |shared| Shared {
        key: Key(testkit::portable_key(&shared.registration.get()).unwrap()),
        ..shared
    })
}

fn an_unwatched_mapping_expires_when_idle_and_not_when_leased(kind: Kind) {
    let world = World::new();
    let exporter = world.spawn("exporter");
    let importer = world.process("importer").set("UNWATCHED_IDLE", "50ms").spawn();
    let (leased, idle) = (share_portably(&exporter, kind), share_portably(&exporter, kind));
    let lease = importer.lease(&leased);
    importer.read(&idle);

    eventually("the idle one has expired", || importer.figures().evictions == 1);
    assert_eq!(importer.figures().regions, 1);
    importer.check(&leased, lease);

    importer.release(lease);
    importer.eventually_maps_nothing();
    importer.read(&idle);
}

fn an_unwatched_mapping_stays_for_its_idle_time_or_until_released(kind: Kind) {
    let world = World::new();
    let exporter = world.spawn("exporter");
    let importer = world.process("importer").set("UNWATCHED_IDLE", "1h").spawn();
    let shared = share_portably(&exporter, kind);
    importer.read(&shared);

    exporter.run(shared.registration, |registration| {
        assert!(matches!(registration.get().revoke(PATIENTLY), Err(Error::Unverified)));
    });
    importer.read(&shared);
    assert_eq!(importer.figures().opens, 1);

    importer.run(shared.key.exporter(), |peer| {
        assert_eq!(summary(cache().release_peer(peer).unwrap()), [1, 0, 0]);
    });
    importer.eventually_maps_nothing();
}

fn a_watched_mapping_does_not_expire() {
    let world = World::new();
    let exporter = world.spawn("exporter");
    let importer = world.process("importer").set("UNWATCHED_IDLE", "20ms").spawn();
    let watched = exporter.share(Kind::Legacy, LEN);
    importer.read(&watched);

    importer.read(&share_portably(&exporter, Kind::Legacy));
    eventually("the unwatched one has expired", || importer.figures().evictions > 0);

    importer.read(&watched);
    assert_eq!(importer.figures().misses, 2);
}

/// The context switches of the library's threads so far.
fn switches(process: &Process) -> u64 {
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.pid())).unwrap().flatten();
    let statuses = threads.flat_map(|thread| std::fs::read_to_string(thread.path().join("status")));
    let ours = Vec::from_iter(statuses.filter(|status| status.starts_with("Name:\tcic-")));
    assert!(!ours.is_empty());
    let counts = ours.iter().flat_map(|status| status.lines());
    let counts = counts.filter_map(|line| line.split_once("ctxt_switches:"));
    counts.map(|(_, count)| count.trim().parse::<u64>().unwrap()).sum()
}

/// Two periods of the sweep, which is the slowest timer.
fn eventually_sleeps(process: &Process) {
    eventually("no thread of the library wakes", || {
        let before = switches(process);
        (0..22).all(|_| {
            std::thread::sleep(Duration::from_millis(100));
            switches(process) == before
        })
    });
}

fn an_idle_importer_has_no_wake_ups() {
    let world = World::new();
    let exporter = world.spawn("exporter");
    let importer = world.process("importer").set("UNWATCHED_IDLE", "50ms").spawn();
    let all = Vec::from_iter(world.kinds().into_iter().map(|kind| exporter.share(kind, LEN)));
    importer.read_all(&all);
    importer.lease(&share_portably(&exporter, Kind::Legacy));
    importer.run(importer.lease(&all[0]), |lease| {
        lease.take().release_after(&testkit::HostStream::new(0));
    });
    importer.run([0, 1].map(|at| importer.lease(&all[at])), |[revoked, kept]| {
        let stream = testkit::HostStream::new(0);
        revoked.take().release_after_all_work();
        testkit::cu!(cuStreamBeginCapture_v2(stream.0, 0u32));
        cuda_ipc_cache::protect_capture(&stream, 0).unwrap();
        kept.take().release_after_all_work();
        testkit::cu!(cuStreamEndCapture(stream.0, &mut 0usize));
    });
    exporter.revoke_and_free(&all[0]);

    eventually_sleeps(&importer);
    assert_eq!(importer.figures().regions, all.len() as u64);

    // Nor has an exporter, once nobody maps its memory.
    importer.kill();
    eventually_sleeps(&exporter);
}

fn a_sender_stops_polling_an_idle_receiver() {
    let world = World::new();
    let (sender, receiver) = world.pair();
    let hand_over = || {
        let bytes = sender.send_buffer(LEN);
        receiver.run(bytes, |bytes| {
            cuda_ipc_cache::Shared::from_bytes(&bytes).unwrap().open(None, PATIENTLY).unwrap();
        });
        receiver.eventually_maps_nothing();
    };
    (0..2).for_each(|_| hand_over());

    eventually_sleeps(&sender);
    hand_over();
}
