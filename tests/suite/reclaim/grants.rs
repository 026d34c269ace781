//! An importer has one grant for an allocation, whatever registrations come and go in it.

use std::time::Duration;

use cuda_ipc_cache::{Event, Events, Kind, key_for, reclaim, register};
use testkit::{Held, Key, MIB, Memory, Process, Shared, Test, World, cache, hold, tests};

use super::steps::{BRIEFLY, LEN, PATIENTLY, Steps, holders};
use crate::forged::{SECRET, forge};

const MAY_STAY: [Kind; 3] = [Kind::Legacy, Kind::VmmFd, Kind::VmmFabric];

pub fn tests() -> Vec<Test> {
    tests![
        a_new_key_to_an_open_allocation_needs_no_answer: Kind::ALL,
        a_revoked_or_forged_key_to_an_open_allocation_is_refused: Kind::ALL,
        a_revocation_asks_only_those_who_have_the_allocation_open,
        a_stream_of_closed_registrations_costs_one_open: MAY_STAY,
        a_mapping_that_could_outlive_its_memory_closes_with_its_registration: [Kind::Legacy, Kind::PoolFd, Kind::PoolFabric],
        revoking_the_last_registration_closes_what_was_kept: MAY_STAY,
        reclaim_closes_all_that_nothing_needs: MAY_STAY,
        reclaim_waits_for_a_lease,
        freed_memory_that_peers_pin_is_bounded_in_bytes,
        an_exporter_hears_of_its_importers_death,
        a_key_names_its_gpu_in_any_numbering,
    ]
}

fn segment(exporter: &Process, kind: Kind) -> Memory {
    exporter.run(kind, |kind| Memory::new(kind, 0, 2 * MIB))
}

/// Fills and registers the `index`th page.
fn page(exporter: &Process, segment: Memory, index: u64) -> Shared {
    exporter.run((segment, index), |(segment, index)| {
        Shared::new(Memory { ptr: segment.ptr + index * LEN as u64, ..segment }, LEN)
    })
}

fn close(exporter: &Process, shared: &Shared) {
    exporter.run(shared.registration, |registration| registration.take().close().unwrap());
}

fn a_new_key_to_an_open_allocation_needs_no_answer(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let segment = segment(&exporter, kind);
    let [first, second, third] = [0, 1, 2].map(|index| page(&exporter, segment, index));
    importer.read(&first);

    exporter.stop();
    importer.read(&second);
    importer.run(third, |third| third.check(&cache().try_map(&third.key, 0).unwrap().unwrap()));
    assert_eq!(importer.figures().opens, 1);
}

fn a_revoked_or_forged_key_to_an_open_allocation_is_refused(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let segment = segment(&exporter, kind);
    let [open, revoked] = [0, 1].map(|index| page(&exporter, segment, index));
    importer.read(&open);

    assert_eq!(exporter.revoke(&revoked, PATIENTLY), []);
    // This one takes the row of the revoked one in the live table.
    let next = page(&exporter, segment, 1);
    assert_eq!(importer.fails_to_map(&revoked.key).0, "Revoked");

    let forged = forge(&next.key, |bytes| bytes[SECRET.start] ^= 1);
    assert_eq!(importer.fails_to_map(&forged).0, "Denied");
    importer.read(&next);
}

fn a_revocation_asks_only_those_who_have_the_allocation_open() {
    let world = World::new();
    let [exporter, near, far] = ["exporter", "near", "far"].map(|name| world.spawn(name));
    let segment = segment(&exporter, Kind::Legacy);
    let [open, unused] = [0, 1].map(|index| page(&exporter, segment, index));
    near.read(&open);
    far.read(&exporter.share(Kind::Legacy, LEN));
    let asked = near.peer();

    near.stop();
    far.stop();
    // It could map the key at any moment unannounced.
    assert_eq!(exporter.revoke(&unused, BRIEFLY), [asked]);
    near.signal(libc::SIGCONT);
    assert_eq!(exporter.revoke(&unused, PATIENTLY), []);
}

fn a_stream_of_closed_registrations_costs_one_open(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let segment = segment(&exporter, kind);

    for index in 0..50 {
        let shared = page(&exporter, segment, index);
        importer.read(&shared);
        close(&exporter, &shared);
        assert_eq!(importer.fails_to_map(&shared.key).0, "Revoked");
    }

    assert_eq!(importer.figures().opens, 1);
    // With no next use, it closes by itself.
    importer.eventually_maps_nothing();
}

fn a_mapping_that_could_outlive_its_memory_closes_with_its_registration(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let segment = segment(&exporter, kind);
    let len = if kind == Kind::Legacy { segment.len } else { LEN };
    let shared = exporter.run((segment, len), |(segment, len)| Shared::new(segment, len));
    importer.read(&shared);

    close(&exporter, &shared);
    exporter.run(segment, Memory::free);

    assert_eq!(importer.figures().regions, 0);
    world.assert_no_early_free();
}

fn revoking_the_last_registration_closes_what_was_kept(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let segment = segment(&exporter, kind);
    let [last, closed] = [0, 1].map(|index| page(&exporter, segment, index));
    importer.read(&closed);
    close(&exporter, &closed);
    assert_eq!(importer.figures().regions, 1);
    slow_down_closes(&importer);

    assert_eq!(exporter.revoke(&last, PATIENTLY), []);

    assert_nothing_is_open(&importer);
}

fn slow_down_closes(importer: &Process) {
    for call in ["cuIpcCloseMemHandle", "cuMemUnmap"].into_iter().filter(|_| !testkit::is_real()) {
        importer.controls().delay(call, BRIEFLY);
    }
}

#[track_caller]
fn assert_nothing_is_open(importer: &Process) {
    assert!(testkit::is_real() || importer.imports() == 0);
    assert_eq!(importer.figures().regions, 0);
}

fn automatic_key(exporter: &Process, memory: Memory) -> Key {
    // SAFETY: each test decides when the memory is freed.
    exporter.run(memory, |memory| Key(unsafe { key_for(memory.ptr, LEN) }.unwrap()))
}

fn touch(importer: &Process, key: &Key) {
    importer.run(key.clone(), |key| drop(cache().map(&key, 0).unwrap()));
}

fn reclaim_closes_all_that_nothing_needs(kind: Kind) {
    let world = World::new();
    let [exporter, importer, other] =
        ["exporter", "importer", "other"].map(|name| world.spawn(name));
    let (closed, live) = (page(&exporter, segment(&exporter, kind), 0), exporter.share(kind, LEN));
    let key = automatic_key(&exporter, segment(&exporter, kind));
    importer.read(&closed);
    touch(&importer, &key);
    other.read(&live);
    close(&exporter, &closed);
    slow_down_closes(&importer);

    exporter.run((), |()| reclaim(PATIENTLY).unwrap());

    assert_nothing_is_open(&importer);
    assert_eq!(importer.fails_to_map(&key).0, "Revoked");
    assert_eq!(other.figures().regions, 1);
}

fn reclaim_waits_for_a_lease() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let key = automatic_key(&exporter, segment(&exporter, Kind::Legacy));
    let lease = importer.run(key, |key| hold(cache().map(&key, 0).unwrap()));

    assert_eq!(exporter.run((), |()| holders(reclaim(BRIEFLY))), [importer.peer()]);
    importer.release(lease);
    exporter.run((), |()| reclaim(PATIENTLY).unwrap());
}

fn freed_memory_that_peers_pin_is_bounded_in_bytes() {
    let world = World::new();
    world.machine();
    let host = world.spawn("host");
    host.run((), |()| {
        let allocate = || Memory::new(Kind::VmmFd, 0, 64 * MIB);
        let (old, new) = (allocate(), allocate());
        // SAFETY: nothing reads the memory.
        let [first, second] =
            [old, new].map(|memory| move || unsafe { register(memory.ptr, memory.len) }.unwrap());
        // Only the slow sweep looks at registered memory, so it is the export that finds the free.
        let registration = first();
        let mapping = cache().map(registration.key(), 0).unwrap();
        old.free();
        let _next = second();
        assert_eq!(cuda_ipc_cache::collect().unwrap(), 0, "the export left it to be found");
        drop(mapping);
    });
}

fn an_exporter_hears_of_its_importers_death() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    exporter.run((), |()| _ = Events::global().unwrap());
    let _lease: Held<_> = importer.lease(&exporter.share(Kind::VmmFd, LEN));
    let id = importer.peer().id;

    importer.kill();

    exporter.run(id, |id| {
        let event = Events::global().unwrap().next(PATIENTLY).unwrap();
        assert!(matches!(event, Some(Event::ImporterGone { peer }) if peer == id), "{event:?}");
        assert!(Events::global().unwrap().next(Duration::ZERO).unwrap().is_none());
    });
}

fn a_key_names_its_gpu_in_any_numbering() {
    let world = World::new();
    world.need_gpus(4);
    let exporter = world.spawn("exporter");
    let key = exporter.run((), |()| Shared::new(Memory::new(Kind::Legacy, 1, LEN), LEN)).key;

    for (visible, ordinal) in
        [("0,1", Some(1)), ("1,2", Some(0)), ("3,2,1", Some(2)), ("0,2", None)]
    {
        let importer = world.process(visible).env("CUDA_VISIBLE_DEVICES", visible).spawn();
        assert_eq!(importer.run(key.clone(), |key| key.device().unwrap()), ordinal);
        assert!(testkit::is_real() || importer.controls().resources().active_contexts == [0; 8]);
    }
}
