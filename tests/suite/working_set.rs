//! Keys that are mapped ahead of use, and released when no set has them.

use cuda_ipc_cache::{Error, Kind, WorkingSet};
use testkit::{Held, Key, MIB, Process, World, cache, eventually, hold, sim, tests};

const OPEN: &str = testkit::open_call(Kind::Legacy);

pub fn tests() -> Vec<testkit::Test> {
    tests![
        added_key_is_mapped_and_a_removed_one_is_closed: Kind::ALL,
        keys_are_mapped_only_for_the_devices_that_were_added,
        mapping_stays_until_the_last_set_lets_go,
        lease_outlives_the_removal_of_its_key,
        stopped_exporter_holds_up_neither_the_caller_nor_other_exporters,
        key_removed_during_its_load_does_not_stay_mapped,
        key_added_again_during_its_load_stays_mapped,
        mapping_made_after_a_removal_stays,
    ]
}

fn set_with(importer: &Process, keys: &[Key]) -> Held<WorkingSet> {
    importer.run(keys.to_vec(), |keys| {
        let set = WorkingSet::new(cache());
        set.add_device(0).unwrap();
        keys.iter().for_each(|key| set.add(key).unwrap());
        hold(set)
    })
}

fn add(importer: &Process, set: Held<WorkingSet>, key: &Key) {
    importer.run((set, key.clone()), |(set, key)| set.get().add(&key).unwrap());
}

fn remove(importer: &Process, set: Held<WorkingSet>, key: &Key) {
    importer.run((set, key.clone()), |(set, key)| set.get().remove(&key));
}

fn is_mapped(importer: &Process, key: &Key, device: usize) -> bool {
    importer.run((key.clone(), device), |(key, device)| cache().contains(&key, device))
}

fn added_key_is_mapped_and_a_removed_one_is_closed(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, MIB);
    let set = set_with(&importer, std::slice::from_ref(&shared.key));
    eventually("the key is mapped", || is_mapped(&importer, &shared.key, 0));
    importer.read(&shared);
    assert_eq!(importer.run((), |()| cache().stats().unwrap().total.misses), 1);

    remove(&importer, set, &shared.key);
    importer.eventually_maps_nothing();
}

fn keys_are_mapped_only_for_the_devices_that_were_added() {
    let world = World::simulated(&sim::Config::default());
    let (exporter, importer) = world.pair();
    let key = exporter.share(Kind::VmmFd, MIB).key;
    let set = importer.run(key.clone(), |key| {
        let set = WorkingSet::new(cache());
        set.add(&key).unwrap();
        assert!(matches!(set.add_device(99), Err(Error::InvalidDevice { .. })));
        [2, 3].map(|device| set.add_device(device)).into_iter().for_each(Result::unwrap);
        hold(set)
    });
    eventually("both are mapped", || [2, 3].iter().all(|d| is_mapped(&importer, &key, *d)));
    assert_eq!(importer.controls().resources().active_contexts[..4], [0, 0, 1, 1]);

    importer.release(set);
    importer.eventually_maps_nothing();
}

fn mapping_stays_until_the_last_set_lets_go() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let [common, own] = [(); 2].map(|()| exporter.share(Kind::Legacy, MIB).key);
    let first = set_with(&importer, &[common.clone(), own.clone()]);
    let second = set_with(&importer, &[common.clone(), common.clone()]);
    eventually("both are mapped", || [&common, &own].iter().all(|k| is_mapped(&importer, k, 0)));

    remove(&importer, second, &own);
    assert!(is_mapped(&importer, &own, 0), "a set removed a key that it never had");
    importer.release(first);
    assert!(!is_mapped(&importer, &own, 0));
    remove(&importer, second, &common);
    assert!(is_mapped(&importer, &common, 0));
    remove(&importer, second, &common);
    importer.eventually_maps_nothing();
}

fn lease_outlives_the_removal_of_its_key() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(Kind::Legacy, MIB);
    let set = set_with(&importer, std::slice::from_ref(&shared.key));
    let lease = importer.lease(&shared);
    importer.release(set);
    importer.run((shared, lease), |(shared, lease)| shared.check(&lease.take()));
    importer.eventually_maps_nothing();
}

fn stopped_exporter_holds_up_neither_the_caller_nor_other_exporters() {
    let world = World::new();
    let (stopped, healthy) = (world.spawn("stopped"), world.spawn("healthy"));
    let importer = world.process("importer").set("PEER_TIMEOUT", "inf").spawn();
    let (mut keys, _registrations) = stopped.register_many(Kind::Legacy, 100);
    keys.push(healthy.share(Kind::Legacy, MIB).key);
    stopped.stop();

    set_with(&importer, &keys);
    eventually("the healthy exporter's key is mapped", || is_mapped(&importer, &keys[100], 0));
    assert!(!is_mapped(&importer, &keys[0], 0));
}

fn key_removed_during_its_load_does_not_stay_mapped() {
    let world = World::simulated(&sim::Config::default());
    let (exporter, importer) = world.pair();
    let [key, later] = [(); 2].map(|()| exporter.share(Kind::Legacy, MIB).key);
    let controls = importer.controls();
    controls.record(true);
    controls.hang(OPEN);
    let set = set_with(&importer, std::slice::from_ref(&key));
    eventually("the open has begun", || controls.hung_threads(OPEN) == 1);

    remove(&importer, set, &key);
    add(&importer, set, &later);
    controls.release(OPEN);
    eventually("the set has caught up", || is_mapped(&importer, &later, 0));
    assert!(!is_mapped(&importer, &key, 0));
    eventually("it is closed again", || controls.count("cuIpcCloseMemHandle") == 1);
    importer.release(set);
    importer.eventually_maps_nothing();
}

fn key_added_again_during_its_load_stays_mapped() {
    let world = World::simulated(&sim::Config::default());
    let (exporter, importer) = world.pair();
    let shared = exporter.share(Kind::Legacy, MIB);
    let controls = importer.controls();
    controls.hang(OPEN);
    let set = set_with(&importer, std::slice::from_ref(&shared.key));
    eventually("the open has begun", || controls.hung_threads(OPEN) == 1);

    remove(&importer, set, &shared.key);
    add(&importer, set, &shared.key);
    controls.release(OPEN);
    eventually("the key is mapped", || is_mapped(&importer, &shared.key, 0));
    importer.read(&shared);
    assert!(is_mapped(&importer, &shared.key, 0));
    assert_eq!(importer.run((), |()| cache().stats().unwrap().total.misses), 1);
}

fn mapping_made_after_a_removal_stays() {
    let world = World::simulated(&sim::Config::default());
    let (exporter, importer) = world.pair();
    let removed = exporter.share(Kind::VmmFd, MIB);
    let [slow, later] = [(); 2].map(|()| exporter.share(Kind::Legacy, MIB).key);
    importer.read(&removed);
    let controls = importer.controls();
    controls.hang(OPEN);
    let set = importer.run([removed.key.clone(), slow], |keys| {
        let set = WorkingSet::new(cache());
        keys.iter().for_each(|key| set.add(key).unwrap());
        set.add_device(0).unwrap();
        hold(set)
    });
    eventually("the slow open has begun", || controls.hung_threads(OPEN) == 1);

    remove(&importer, set, &removed.key);
    importer.read(&removed);
    add(&importer, set, &later);
    controls.release(OPEN);
    eventually("the set has caught up", || is_mapped(&importer, &later, 0));
    assert!(is_mapped(&importer, &removed.key, 0));
}
