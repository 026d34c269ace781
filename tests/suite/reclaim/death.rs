//! Exporters that die.

use cuda_ipc_cache::{ErrorKind, Kind};
use testkit::{Test, World, cache, eventually, open_fds, tests};

use super::steps::{LEN, Steps};

pub fn tests() -> Vec<Test> {
    tests![
        idle_mappings_close_by_themselves_when_their_exporter_is_killed: Kind::ALL,
        a_leased_mapping_closes_with_its_last_lease: Kind::ALL,
        the_unmap_waits_for_the_importers_queued_work: Kind::ALL,
        a_key_first_seen_after_the_death_gives_peer_gone: Kind::ALL,
        a_map_that_waits_for_an_answer_ends_with_the_exporter,
        a_death_between_grant_and_open_gives_peer_gone: Kind::ALL,
        other_exporters_keep_their_mappings,
        dead_peers_leave_no_fd_behind,
    ]
}

fn idle_mappings_close_by_themselves_when_their_exporter_is_killed(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let all = exporter.share_many(kind, 3);
    importer.read_all(&all);
    assert_eq!(importer.figures().regions, 3);

    exporter.kill();

    importer.eventually_maps_nothing();
    assert_eq!(importer.fails_to_map(&all[0].key).0, "PeerGone");
    if !testkit::is_real() {
        assert_eq!(world.machine().memory_in_use(), 0);
    }
    importer.return_from_main(0).assert_silent(0);
}

fn a_leased_mapping_closes_with_its_last_lease(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, LEN);
    let (first, last) = (importer.lease(&shared), importer.lease(&shared));

    exporter.kill();
    assert_eq!(importer.status_of(first), "PeerGone");
    eventually("the entry is retired", || importer.figures().revocations == 1);
    assert_eq!(importer.fails_to_map(&shared.key).0, "PeerGone");
    importer.release(first);
    assert_eq!(importer.imports(), 1);
    importer.check(&shared, last);

    importer.release(last);
    importer.eventually_maps_nothing();
}

fn the_unmap_waits_for_the_importers_queued_work(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, LEN);
    let queued = importer.queue_copy(&shared);

    exporter.kill();
    eventually("the entry is retired", || importer.figures().revocations == 1);
    assert_eq!(importer.fails_to_map(&shared.key).0, "PeerGone");
    assert_eq!(importer.imports(), 1);

    importer.finish_copy(&shared, queued);
    importer.eventually_maps_nothing();
}

fn a_key_first_seen_after_the_death_gives_peer_gone(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, LEN);

    exporter.kill();

    let (error, message) = importer.fails_to_map(&shared.key);
    assert_eq!(error, "PeerGone");
    assert!(message.contains(&shared.key.exporter().to_string()), "{message}");
}

fn a_map_that_waits_for_an_answer_ends_with_the_exporter() {
    for has_link in [false, true] {
        let world = World::new();
        let exporter = world.spawn("exporter");
        let importer = world.process("importer").set("PEER_TIMEOUT", "inf").spawn();
        let all = exporter.share_many(Kind::Legacy, 2);
        importer.read_all(&all[..usize::from(has_link)]);

        exporter.stop();
        let map = importer.start(all[1].key.clone(), |key| {
            assert_eq!(cache().map(&key, 0).unwrap_err().kind(), ErrorKind::PeerGone);
        });
        eventually("it has asked", || importer.figures().misses == 1 + u64::from(has_link));
        exporter.kill();

        map.wait();
    }
}

fn a_death_between_grant_and_open_gives_peer_gone(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, LEN);
    let open = match kind {
        Kind::Legacy => "cuIpcOpenMemHandle_v2",
        Kind::VmmFd | Kind::VmmFabric => "cuMemImportFromShareableHandle",
        Kind::PoolFd | Kind::PoolFabric => "cuMemPoolImportFromShareableHandle",
    };
    importer.controls().hang(open);
    let map = importer.start(shared.key, |key| {
        // An fd outlives its exporter, so the open may succeed before the death is heard of.
        let error = cache().map(&key, 0).and_then(|mapping| mapping.check()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerGone);
    });
    eventually("the open has begun", || importer.controls().hung_threads(open) == 1);

    exporter.kill();
    importer.controls().release(open);

    map.wait();
    eventually("nothing pins the memory", || world.machine().memory_in_use() == 0);
}

fn other_exporters_keep_their_mappings() {
    let world = World::new();
    let [dying, living, importer] = ["dying", "living", "importer"].map(|name| world.spawn(name));
    let (lost, kept) = (dying.share(Kind::Legacy, LEN), living.share(Kind::Legacy, LEN));
    importer.read_all(&[lost, kept.clone()]);

    dying.kill();
    eventually("one is left", || importer.figures().regions == 1);

    importer.read(&kept);
    assert_eq!(importer.figures().misses, 2);
}

fn dead_peers_leave_no_fd_behind() {
    let world = World::new();
    let survivor = world.spawn("survivor");
    let own = survivor.share(Kind::VmmFd, LEN);
    survivor.read(&own);
    let fds = || survivor.run((), |()| open_fds());
    let before = fds();

    for _ in 0..5 {
        let peer = world.spawn("peer");
        peer.lease(&own);
        survivor.read(&peer.share(Kind::VmmFd, LEN));
        assert!(fds() > before);
        peer.kill();
    }

    eventually("the fds are closed", || fds() == before);
}
