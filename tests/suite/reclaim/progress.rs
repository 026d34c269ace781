//! Events, and the calls that a progress loop can make without blocking.

use std::time::Duration;

use cuda_ipc_cache::{ErrorKind, Event, Events, Kind};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use testkit::{Process, Test, World, cache, eventually, tests};

use super::steps::{LEN, PATIENTLY, Steps};

pub fn tests() -> Vec<Test> {
    tests![
        a_leaseholder_hears_of_a_revocation_and_lets_go: Kind::ALL,
        a_leaseholder_hears_of_a_death: Kind::ALL,
        the_fd_reports_the_end_of_a_zero_timeout_revoke: Kind::ALL,
        try_map_returns_while_the_exporter_is_stopped: Kind::ALL,
        try_map_gives_the_error_of_the_work_that_it_began,
        try_map_delivers_to_a_cache_that_keeps_nothing_idle,
        prefetch_makes_later_maps_hits: Kind::ALL,
        prefetch_overlaps_its_round_trips: Kind::ALL,
        prefetch_maps_the_rest_when_one_key_is_revoked,
        a_silent_exporter_costs_prefetch_one_timeout,
    ]
}

fn listening(world: &World, name: &str) -> Process {
    let process = world.process(name).set("PEER_TIMEOUT", "inf").spawn();
    process.run((), |()| assert_no_event());
    process
}

fn is_readable(timeout: Duration) -> bool {
    let (events, timeout) = (Events::global().unwrap(), Timespec::try_from(timeout).unwrap());
    poll(&mut [PollFd::new(events, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

/// Waits as a progress loop does: on the fd.
fn next_event() -> Event {
    assert!(is_readable(PATIENTLY), "no event came");
    Events::global().unwrap().next(Duration::ZERO).unwrap().expect("a readable fd has an event")
}

fn assert_no_event() {
    assert!(!is_readable(Duration::ZERO));
    assert!(Events::global().unwrap().next(Duration::ZERO).unwrap().is_none());
}

fn a_leaseholder_hears_of_a_revocation_and_lets_go(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = (world.spawn("exporter"), listening(&world, "importer"));
    let shared = exporter.share(kind, LEN);
    let lease = importer.lease(&shared);

    let progress = importer.start((shared.key.clone(), lease), |(sent, lease)| {
        let Event::Revoked { key } = next_event() else { panic!("another event") };
        assert_eq!([key, lease.take().key_id().unwrap()], [sent.id(); 2]);
        assert_no_event();
    });
    exporter.revoke_and_free(&shared);

    progress.wait();
    world.assert_no_early_free();
}

fn a_leaseholder_hears_of_a_death(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = (world.spawn("exporter"), listening(&world, "importer"));
    let all = exporter.share_many(kind, 2);
    let leases = [importer.lease(&all[0]), importer.lease(&all[1])];

    exporter.kill();
    importer.run((all[0].key.exporter(), leases), |(dead, leases)| {
        assert!(matches!(next_event(), Event::PeerGone { peer } if peer == dead));
        assert_no_event();
        drop(leases.map(|lease| lease.take()));
    });

    importer.eventually_maps_nothing();
}

fn the_fd_reports_the_end_of_a_zero_timeout_revoke(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = (listening(&world, "exporter"), world.spawn("importer"));
    let (shared, unmapped) = (exporter.share(kind, LEN), exporter.share(kind, LEN));
    importer.read(&shared);
    let peer = importer.peer();

    importer.stop();
    assert_eq!(exporter.revoke(&unmapped, Duration::ZERO), []);
    assert_eq!(exporter.revoke(&shared, Duration::ZERO), [peer]);
    exporter.run((), |()| assert_no_event());

    importer.signal(libc::SIGCONT);
    exporter.run(shared, |shared| {
        assert!(matches!(next_event(), Event::RevokeDone { key } if key == shared.key.id()));
        shared.registration.get().revoke(Duration::ZERO).unwrap();
        shared.memory.free();
        assert_no_event();
    });
    world.assert_no_early_free();
}

fn try_map_returns_while_the_exporter_is_stopped(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = (world.spawn("exporter"), listening(&world, "importer"));
    let shared = exporter.share(kind, LEN);

    exporter.stop();
    importer.run(shared.key.clone(), |key| {
        (0..3).for_each(|_| assert!(cache().try_map(&key, 0).unwrap().is_none()));
        assert_no_event();
    });

    exporter.signal(libc::SIGCONT);
    importer.run(shared, |shared| {
        assert!(
            matches!(next_event(), Event::MapDone { key, device: 0 } if key == shared.key.id())
        );
        shared.check(&cache().try_map(&shared.key, 0).unwrap().expect("it is mapped"));
        assert_no_event();
    });
    assert_eq!(importer.figures().misses, 1);
}

fn try_map_gives_the_error_of_the_work_that_it_began() {
    let world = World::new();
    let (exporter, importer) = (world.spawn("exporter"), listening(&world, "importer"));
    let shared = exporter.share(Kind::Legacy, LEN);
    exporter.revoke_and_free(&shared);

    importer.run(shared.key, |key| {
        assert!(cache().try_map(&key, 0).unwrap().is_none());
        assert!(matches!(next_event(), Event::MapDone { .. }));
        assert_eq!(cache().try_map(&key, 0).unwrap_err().kind(), ErrorKind::Revoked);
    });
}

fn try_map_delivers_to_a_cache_that_keeps_nothing_idle() {
    let world = World::new();
    let exporter = world.spawn("exporter");
    let importer = world.process("importer").set("MAX_REGIONS", "0").spawn();
    let all = exporter.share_many(Kind::Legacy, 2);

    importer.run(all, |all| {
        assert_no_event();
        eventually("the mapping is picked up", || match cache().try_map(&all[0].key, 0).unwrap() {
            Some(mapping) => (all[0].check(&mapping), true).1,
            None => !matches!(next_event(), Event::MapDone { .. }),
        });
        // Nobody comes back for this one.
        assert!(cache().try_map(&all[1].key, 0).unwrap().is_none());
        assert!(matches!(next_event(), Event::MapDone { .. }));
    });

    importer.eventually_maps_nothing();
}

fn prefetch_makes_later_maps_hits(kind: Kind) {
    let world = World::new();
    let [first, second, importer] = ["first", "second", "importer"].map(|name| world.spawn(name));
    let all = [first.share_many(kind, 40), second.share_many(kind, 10)].concat();

    importer.run(all.clone(), |all| {
        let twice = all.iter().flat_map(|shared| [&*shared.key; 2]);
        cache().prefetch(twice, 0).unwrap();
    });
    let fetched = importer.figures();
    assert_eq!([fetched.regions, fetched.misses, fetched.leased_regions], [50, 50, 0]);

    importer.read_all(&all);
    assert_eq!(importer.figures().misses, 50);
}

fn prefetch_overlaps_its_round_trips(kind: Kind) {
    const IDENTIFY: &str = "cuPointerGetAttributes";
    let world = World::new();
    let (exporter, importer) = (world.spawn("exporter"), listening(&world, "importer"));
    let all = exporter.share_many(kind, 8);

    exporter.controls().hang(IDENTIFY);
    let prefetch = importer.start(all, |all| {
        cache().prefetch(all.iter().map(|shared| &*shared.key), 0).unwrap();
    });
    let asked_for = || {
        let mut all = cuda_ipc_cache::processes(None, Duration::from_secs(1)).unwrap().into_iter();
        let (_, status) = all.find(|(peer, _)| peer.pid == Some(exporter.pid()))?;
        Some(status?.importers.first()?.registrations)
    };
    eventually("all the grants are under way", || asked_for() == Some(8));
    exporter.controls().release(IDENTIFY);

    prefetch.wait();
    assert_eq!(importer.figures().regions, 8);
}

fn prefetch_maps_the_rest_when_one_key_is_revoked() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let all = exporter.share_many(Kind::Legacy, 40);
    exporter.revoke_and_free(&all[3]);

    importer.run(all, |all| {
        let error = cache().prefetch(all.iter().map(|shared| &*shared.key), 0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Revoked);
    });

    assert_eq!(importer.figures().regions, 39);
}

fn a_silent_exporter_costs_prefetch_one_timeout() {
    let world = World::new();
    let exporter = world.spawn("exporter");
    let importer = world.process("importer").set("PEER_TIMEOUT", "100ms").spawn();
    let shared = exporter.share(Kind::Legacy, LEN);
    let (keys, _registrations) = exporter.register_many(Kind::Legacy, 10_000);

    exporter.stop();
    // A timeout for each dozen keys would outlast the test's patience.
    importer.run((shared.key.clone(), keys), |(first, keys)| {
        let error =
            cache().prefetch([&first].into_iter().chain(&keys).map(|key| &**key), 0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
    });

    // The requests that it finds on waking have been given up, and pin nothing.
    exporter.signal(libc::SIGCONT);
    exporter.revoke_and_free(&shared);
}
