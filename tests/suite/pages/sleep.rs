//! An engine suspends its keys, gives up its pages, and resumes with new ones.

use cuda_ipc_cache::{
    Error, Event, Kind, Op, RegisterOptions, Unshareable, register, resume_all, suspend_all,
};
use testkit::{Memory, Process, Test, World, cache, eventually, hold, tests};

use super::steps::*;

pub fn tests() -> Vec<Test> {
    tests![
        one_key_and_one_address_serve_many_wakes: VMM,
        unmapping_after_a_suspension_frees_the_memory,
        a_suspension_waits_for_a_lease_whose_holder_is_told,
        an_importer_that_was_refused_hears_of_the_wake_or_the_end,
        a_map_after_the_wake_does_not_inherit_an_earlier_refusal,
        a_poll_after_the_wake_does_not_find_an_earlier_refusal,
        a_late_answer_to_one_suspension_does_not_count_for_the_next,
        a_prepared_transfer_follows_the_pages_and_names_local_sleep,
        a_range_that_is_not_as_registered_stays_suspended,
        many_registrations_sleep_under_one_timeout,
        other_kinds_pause_and_go_on: [Kind::Legacy, Kind::PoolFd],
        a_death_during_sleep_leaves_nothing,
    ]
}

fn range(exporter: &Process, kind: Kind) -> Range {
    exporter.run(kind, |kind| Range::new(kind, 3, RegisterOptions::new()))
}

fn suspend_briefly(exporter: &Process, range: &Range) -> Result<(), String> {
    exporter.run(range.clone(), |range| kind_of(range.registration.get().suspend(BRIEFLY)))
}

fn one_key_and_one_address_serve_many_wakes(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = range(&exporter, kind);
    let address = importer.address(&range);

    for (way, stamp) in WAYS.into_iter().zip(2..) {
        exporter.run(range.clone(), |range| range.sleep());
        assert_eq!(importer.stamp(way, &range, 1), failure("Suspended"), "{way:?}");
        // It would take the address, were that free.
        importer.run(range.memory, |it| _ = Memory::reserve(it.kind, 0, it.len));
        exporter.run((range.clone(), stamp), |(range, stamp)| range.wake(stamp));

        assert_eq!(importer.stamp(way, &range, 2), Ok(stamp), "{way:?}");
        assert_eq!(importer.set_stamp(way, &range, 0, 99), Ok(99));
        assert_eq!(exporter.run(range.clone(), |range| range.own_stamp(0)), 99);
        assert_eq!(importer.address(&range), address);
    }
}

fn unmapping_after_a_suspension_frees_the_memory() {
    let world = World::new();
    let [exporter, first, second] = ["exporter", "first", "second"].map(|name| world.spawn(name));
    let (machine, range) = (world.machine(), range(&exporter, Kind::VmmFd));
    first.address(&range);
    // A closed registration of other bounds, whose mapping is kept for a next use.
    let part = exporter
        .run(range.memory, |it| Range::of(Memory { len: CHUNK, ..it }, RegisterOptions::new()));
    second.address(&part);
    exporter.run(part, |part| part.registration.take().close().unwrap());
    let before = machine.memory_in_use();

    exporter.run(range.clone(), |range| range.sleep());

    assert_eq!(before - machine.memory_in_use(), 3 * CHUNK as u64);
    exporter.release(range.registration);
    first.eventually_maps_nothing();
}

fn a_suspension_waits_for_a_lease_whose_holder_is_told() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = range(&exporter, Kind::VmmFd);
    importer.listen();
    let (lease, ptr) = importer.map_all(&range);

    assert_eq!(suspend_briefly(&exporter, &range), failure("Timeout"));
    importer.run((range.clone(), lease, ptr), |(range, lease, ptr)| {
        assert!(matches!(next_event(), Event::Suspended { key } if key == range.key.id()));
        assert!(matches!(lease.get().check(), Err(Error::Suspended)));
        assert_eq!(stamp_at(ptr, 1), 1);
        drop(lease.take());
    });
    exporter.run(range.clone(), |range| (range.sleep(), range.wake(2)).1);

    importer.run((range, ptr), |(range, ptr)| {
        assert!(matches!(next_event(), Event::Resumed { key } if key == range.key.id()));
        let _lease = cache().map(&range.key, 0).unwrap();
        assert_eq!(stamp_at(ptr, 1), 2);
    });
}

fn an_importer_that_was_refused_hears_of_the_wake_or_the_end() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = range(&exporter, Kind::VmmFd);
    importer.listen();

    exporter.run(range.clone(), |range| range.sleep());
    assert_eq!(importer.fails_to_map(&range.key).0, "Suspended");
    exporter.run(range.clone(), |range| range.wake(2));
    importer.run((), |()| assert!(matches!(next_event(), Event::Resumed { .. })));

    exporter.run(range.clone(), |range| range.sleep());
    assert_eq!(importer.fails_to_map(&range.key).0, "Suspended");
    exporter.run(range.clone(), |range| range.registration.get().revoke(PATIENTLY).unwrap());
    importer.run((), |()| assert!(matches!(next_event(), Event::Revoked { .. })));
    let resumed = exporter.run(range, |range| kind_of(range.registration.get().resume()));
    assert_eq!(resumed, failure("Revoked"));
}

fn a_map_after_the_wake_does_not_inherit_an_earlier_refusal() {
    // The first map makes this call between its request and its look at the answer.
    const BETWEEN: &str = "cuDevicePrimaryCtxRetain";
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = range(&exporter, Kind::VmmFd);
    exporter.run(range.clone(), |range| range.sleep());
    let map_briefly = |key: testkit::Key| kind_of(cache().map_within(&key, 0, BRIEFLY).map(drop));
    importer.controls().hang(BETWEEN);
    assert_eq!(importer.run(range.key.clone(), map_briefly), failure("Timeout"));
    eventually("it has asked", || importer.controls().hung_threads(BETWEEN) == 1);

    exporter.run(range.clone(), |range| range.wake(2));
    let late = [
        importer.start(range.key.clone(), |key| drop(cache().map(&key, 0).unwrap())),
        importer
            .start(range.key.clone(), |key| drop(cache().map_within(&key, 0, PATIENTLY).unwrap())),
    ];
    let prefetch =
        importer.run(range.key.clone(), |key| testkit::hold(cache().start_prefetch([&key.0], 0)));
    assert_eq!(importer.run(range.key.clone(), map_briefly), failure("Timeout"));
    importer.controls().release(BETWEEN);
    late.into_iter().for_each(|map| map.wait());
    assert_eq!(importer.run(prefetch, |it| kind_of(it.take().wait(PATIENTLY))), Ok(true));
}

fn a_poll_after_the_wake_does_not_find_an_earlier_refusal() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = range(&exporter, Kind::VmmFd);
    importer.listen();
    exporter.run(range.clone(), |range| range.sleep());
    importer.run(range.key.clone(), |key| {
        assert!(cache().try_map(&key, 0).unwrap().is_none());
        assert!(matches!(next_event(), Event::MapDone { .. }));
    });

    exporter.run(range.clone(), |range| range.wake(2));

    assert_eq!(importer.stamp(Way::TryMap, &range, 1), Ok(2));
}

fn a_late_answer_to_one_suspension_does_not_count_for_the_next() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = range(&exporter, Kind::VmmFd);
    let (old, _) = importer.map_all(&range);

    assert_eq!(suspend_briefly(&exporter, &range), failure("Timeout"));
    exporter.run(range.clone(), |range| range.registration.get().resume().unwrap());
    let (new, _) = importer.map_all(&range);
    importer.release(old);

    assert_eq!(suspend_briefly(&exporter, &range), failure("Timeout"));
    importer.release(new);
    exporter.run(range, |range| range.sleep());
}

fn a_prepared_transfer_follows_the_pages_and_names_local_sleep() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (remote, local) = (range(&exporter, Kind::VmmFd), range(&importer, Kind::VmmFd));
    let transfer = importer.run((remote.clone(), local.memory), |(remote, local)| {
        hold(prepare(Op::Read, &remote.key, local, 1).unwrap())
    });
    let posted = || importer.run(transfer, |it| post(&it.get()).map_err(|error| error.to_string()));

    exporter.run(remote.clone(), |range| range.sleep());
    assert!(posted().unwrap_err().contains("suspended the key"));
    exporter.run(remote, |range| range.wake(2));
    importer.run(local.clone(), |range| range.sleep());
    assert!(posted().unwrap_err().contains("own memory"));
    importer.run(local.clone(), |range| range.wake(7));

    assert_eq!(posted(), Ok(()));
    assert_eq!(importer.run(local, |local| local.own_stamp(0)), 2);
}

fn a_range_that_is_not_as_registered_stays_suspended() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = exporter.run((), |()| {
        let memory = Memory::reserve(Kind::VmmFd, 0, 4 * CHUNK);
        (0..3).for_each(|chunk| back(memory, chunk, 1));
        Range::of(Memory { len: 3 * CHUNK, ..memory }, RegisterOptions::new())
    });
    let address = importer.address(&range);

    exporter.run(range.clone(), |range| {
        let cause = || match range.registration.get().resume() {
            Err(Error::NotShareable { cause, .. }) => cause,
            other => panic!("{other:?}"),
        };
        range.sleep();
        range.memory.map_chunk(0, 2 * CHUNK);
        assert_eq!(cause(), Unshareable::Hole);
        range.memory.map_chunk(2 * CHUNK, 2 * CHUNK);
        assert_eq!(cause(), Unshareable::ChunkCrossesBounds);
    });
    assert_eq!(importer.fails_to_map(&range.key).0, "Suspended");

    // Within the old bounds, the chunks may have any sizes.
    exporter.run(range.clone(), |range| {
        range.memory.unmap(2 * CHUNK, 2 * CHUNK);
        back(range.memory, 2, 5);
        range.registration.get().resume().unwrap();
    });
    assert_eq!((importer.stamp(Way::Map, &range, 2), importer.address(&range)), (Ok(5), address));
}

fn many_registrations_sleep_under_one_timeout() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (memory, keys, all) = exporter.run((), |()| {
        let memory = Memory::of_chunks(Kind::VmmFd, 0, &[CHUNK; 4]);
        // SAFETY: the pages go only while all of these are suspended.
        let part = |at: u64| unsafe { register(memory.ptr + at * 20_000, 20_000) }.unwrap();
        let all = Vec::from_iter((0..400).map(part));
        (memory, Vec::from_iter(all.iter().map(|it| testkit::Key::from(it.key()))), hold(all))
    });
    let map_all = |keys: Vec<testkit::Key>| {
        Vec::from_iter(keys.iter().map(|key| cache().map(key, 0).unwrap().ptr()))
    };
    let addresses = importer.run(keys.clone(), map_all);
    let lease = importer.run(keys[123].clone(), |key| hold(cache().map(&key, 0).unwrap()));

    exporter.run(all, |all| {
        let held = || match suspend_all(all.get().iter(), BRIEFLY) {
            Err(Error::StillLeased { holders }) => holders.positions().to_vec(),
            other => panic!("{other:?}"),
        };
        eventually("only the leased one is held", || held() == [123]);
    });
    importer.release(lease);
    exporter.run((all, memory), |(all, memory)| {
        suspend_all(all.get().iter(), PATIENTLY).unwrap();
        memory.unmap(0, memory.len);
        (0..4).for_each(|chunk| back(memory, chunk, 3));
        resume_all(all.get().iter(), PATIENTLY).unwrap();
    });

    assert_eq!(importer.run(keys, map_all), addresses);
    assert_eq!(importer.run(addresses[0], |ptr| stamp_at(ptr, 0)), 3);
}

fn other_kinds_pause_and_go_on(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, 4096);
    importer.read(&shared);

    exporter.run(shared.registration, |it| it.get().suspend(PATIENTLY).unwrap());
    assert_eq!(importer.fails_to_map(&shared.key).0, "Suspended");
    exporter.run(shared.registration, |it| it.get().resume().unwrap());

    importer.read(&shared);
}

fn a_death_during_sleep_leaves_nothing() {
    let world = World::new();
    let [exporter, holder, sleeper] =
        ["exporter", "holder", "sleeper"].map(|name| world.spawn(name));
    let range = range(&exporter, Kind::VmmFd);
    holder.map_all(&range);
    sleeper.address(&range);

    assert_eq!(suspend_briefly(&exporter, &range), failure("Timeout"));
    let sleep = exporter.start(range.clone(), |range| range.sleep());
    holder.kill();
    sleep.wait();
    exporter.kill();

    sleeper.eventually_maps_nothing();
    assert_eq!(sleeper.fails_to_map(&range.key).0, "PeerGone");
}
