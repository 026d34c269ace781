//! Dropping a registration, or a buffer that owns its memory.

use cuda_ipc_cache::{Kind, Mapping, SharedBuffer};
use testkit::{Held, Key, Process, Test, World, cache, eventually, hold, pattern, tests};

use super::steps::{LEN, Steps};

pub fn tests() -> Vec<Test> {
    tests![
        dropping_a_registration_revokes_it_and_waits: Kind::ALL,
        the_wait_of_a_drop_is_bounded_and_a_warning_names_the_holder,
        a_buffer_is_freed_once_its_idle_importers_have_closed: Kind::ALL,
        a_leased_buffer_is_freed_in_the_background: Kind::ALL,
        a_leased_buffer_is_freed_when_its_importer_dies: Kind::ALL,
    ]
}

fn dropping_a_registration_revokes_it_and_waits(kind: Kind) {
    let world = World::new();
    let exporter = world.process("exporter").set("PEER_TIMEOUT", "inf").spawn();
    let importer = world.spawn("importer");
    let shared = exporter.share(kind, LEN);
    let lease = importer.lease(&shared);

    let dropping = exporter.start(shared.clone(), |shared| {
        drop(shared.registration.take());
        shared.memory.fill(0).free();
    });
    eventually("the importer has heard", || importer.status_of(lease) == "Revoked");
    importer.check(&shared, lease);
    importer.release(lease);
    dropping.wait();

    world.assert_no_early_free();
    exporter.return_from_main(0).assert_silent(0);
}

fn the_wait_of_a_drop_is_bounded_and_a_warning_names_the_holder() {
    let world = World::new();
    let exporter = world.process("exporter").set("PEER_TIMEOUT", "50ms").spawn();
    let importer = world.spawn("importer");
    let shared = exporter.share(Kind::Legacy, LEN);
    let lease = importer.lease(&shared);

    exporter.release(shared.registration);

    let (logs, holder) = (exporter.logs(), format!("pid {} (suite", importer.pid()));
    assert!(logs.iter().any(|line| line.starts_with("WARN") && line.contains(&holder)), "{logs:?}");
    importer.release(lease);
    importer.eventually_maps_nothing();
}

fn lease_a_buffer(
    kind: Kind,
    exporter: &Process,
    importer: &Process,
) -> (Held<SharedBuffer>, Held<Mapping>) {
    let (buffer, key) = exporter.run(kind, |kind| {
        let buffer = SharedBuffer::with_kind(kind, 0, LEN).unwrap();
        buffer.write(0, &pattern(1, LEN)).unwrap();
        let key = Key::from(buffer.key());
        (hold(buffer), key)
    });
    (buffer, importer.run(key, |key| hold(cache().map(&key, 0).unwrap())))
}

fn is_allocated(exporter: &Process) -> bool {
    let has = exporter.controls().resources();
    has.allocations + has.vmm_mappings > 0
}

fn eventually_is_freed(world: &World, exporter: &Process) {
    eventually("it is freed", || !is_allocated(exporter) && world.machine().memory_in_use() == 0);
    world.assert_no_early_free();
    exporter.return_from_main(0).assert_silent(0);
}

fn a_buffer_is_freed_once_its_idle_importers_have_closed(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (buffer, lease) = lease_a_buffer(kind, &exporter, &importer);
    importer.release(lease);

    exporter.release(buffer);

    eventually_is_freed(&world, &exporter);
}

fn a_leased_buffer_is_freed_in_the_background(kind: Kind) {
    let world = World::new();
    let exporter = world.process("exporter").set("PEER_TIMEOUT", "inf").spawn();
    let importer = world.spawn("importer");
    let (buffer, lease) = lease_a_buffer(kind, &exporter, &importer);

    exporter.release(buffer);
    assert!(is_allocated(&exporter));
    importer.run(lease, |lease| {
        let mut bytes = vec![0; LEN];
        lease.take().read(0, &mut bytes).unwrap();
        assert!(bytes == pattern(1, LEN));
    });

    eventually_is_freed(&world, &exporter);
}

fn a_leased_buffer_is_freed_when_its_importer_dies(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (buffer, _lease) = lease_a_buffer(kind, &exporter, &importer);

    exporter.release(buffer);
    assert!(is_allocated(&exporter));
    importer.kill();

    eventually_is_freed(&world, &exporter);
}
