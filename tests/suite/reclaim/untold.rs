//! Hosts that free without telling: `key_for`, `collect` and the sweep.

use cuda_ipc_cache::{Error, ErrorKind, Kind, RemoteKey, collect, key_for, reclaim_range};
use testkit::{
    Key, MIB, Memory, PATIENCE, Process, Shared, Test, VMM, World, cache, eventually, pattern,
    tests,
};

use super::steps::{LEN, Steps};

pub fn tests() -> Vec<Test> {
    tests![
        the_sweep_takes_freed_memory_back: Kind::ALL,
        the_sweep_sees_one_swapped_chunk: VMM,
        an_old_key_never_shows_the_pages_swapped_in: VMM,
        a_grant_finds_that_the_memory_was_replaced: Kind::ALL,
        a_free_between_grant_and_open_gives_revoked: [Kind::Legacy, Kind::PoolFd, Kind::PoolFabric],
        a_failed_open_is_explained_as_far_as_the_exporter_can: [Kind::VmmFabric],
        collect_revokes_what_was_freed_and_nothing_else: Kind::ALL,
        a_new_key_revokes_the_allocation_that_it_replaces: Kind::ALL,
        an_allocation_that_cannot_be_looked_at_hides_no_other,
        reclaiming_a_range_revokes_just_the_keys_that_overlap_it,
        twenty_thousand_tensors_cost_one_open_for_each_segment: Kind::ALL,
    ]
}

fn key_to(memory: Memory, offset: usize, len: usize) -> Key {
    // SAFETY: no test here trusts what it reads from memory that has been freed.
    Key(unsafe { key_for(memory.ptr + offset as u64, len) }.unwrap())
}

fn allocate(exporter: &Process, kind: Kind, seed: u64) -> (Memory, Key) {
    exporter.run((kind, seed), |(kind, seed)| {
        let memory = Memory::new(kind, 0, 2 * MIB);
        memory.write(0, &pattern(seed, LEN));
        (memory, key_to(memory, 0, LEN))
    })
}

fn read(key: &RemoteKey) -> Vec<u8> {
    let mut bytes = vec![0; key.len()];
    cache().map(key, 0).unwrap().read(0, &mut bytes).unwrap();
    bytes
}

#[track_caller]
fn expect(importer: &Process, key: &Key, seed: u64) {
    assert!(importer.run(key.clone(), |key| read(&key)) == pattern(seed, LEN));
}

/// What an engine's sleep and wake do.
fn swap_chunk(memory: Memory, offset: usize) {
    memory.unmap(offset, 2 * MIB);
    memory.map_chunk(offset, 2 * MIB);
    memory.write(offset, &[0xee; LEN]);
}

fn the_sweep_takes_freed_memory_back(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (registered, (memory, key)) = (exporter.share(kind, LEN), allocate(&exporter, kind, 1));
    importer.read(&registered);
    expect(&importer, &key, 1);

    // One after the other, so that the sweep must come round again.
    exporter.run(registered.memory, Memory::free);
    eventually("one is left", || importer.figures().regions == 1);
    exporter.run(memory, Memory::free);
    importer.eventually_maps_nothing();

    assert_eq!(importer.fails_to_map(&registered.key).0, "Revoked");
    assert_eq!(importer.fails_to_map(&key).0, "Revoked");
}

fn the_sweep_sees_one_swapped_chunk(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (memory, key) = exporter.run(kind, |kind| {
        let memory = Memory::of_chunks(kind, 0, &[2 * MIB; 3]);
        (memory, key_to(memory, 0, 4 * MIB + LEN))
    });
    importer.run(key.clone(), |key| drop(read(&key)));

    exporter.run(memory, |memory| swap_chunk(memory, 2 * MIB));

    importer.eventually_maps_nothing();
    assert_eq!(importer.fails_to_map(&key).0, "Revoked");
}

fn an_old_key_never_shows_the_pages_swapped_in(kind: Kind) {
    let world = World::new();
    let [exporter, importer, latecomer] = ["e", "importer", "late"].map(|name| world.spawn(name));
    let shared = exporter.share(kind, LEN);
    let lease = importer.lease(&shared);

    exporter.run(shared.memory, |memory| swap_chunk(memory, 0));
    assert_eq!(latecomer.fails_to_map(&shared.key).0, "Revoked");
    let new = exporter.run(shared.memory, |memory| Shared::new(memory, LEN));

    importer.read(&new);
    importer.check(&shared, lease);
    assert_eq!(importer.status_of(lease), "Revoked");
}

fn a_grant_finds_that_the_memory_was_replaced(kind: Kind) {
    let world = World::with(&testkit::sim::Config { identical_handles: true, ..<_>::default() });
    let (exporter, importer) = world.pair();
    let (memory, key) = allocate(&exporter, kind, 1);

    exporter.run(memory, |old| {
        old.free();
        Memory::new(old.kind, 0, old.len);
    });

    assert_eq!(importer.fails_to_map(&key).0, "Revoked");
    assert_eq!(importer.figures().opens, 0);
}

fn a_free_between_grant_and_open_gives_revoked(kind: Kind) {
    for replaced in [false, true] {
        let config = testkit::sim::Config { identical_handles: true, ..<_>::default() };
        let world = World::simulated(&config);
        let (exporter, importer) = world.pair();
        let (memory, key) = allocate(&exporter, kind, 1);
        let open =
            if kind == Kind::Legacy { "cuIpcOpenMemHandle_v2" } else { "cuMemPoolImportPointer" };
        importer.controls().hang(open);
        let map = importer.start(key, |key| {
            assert_eq!(cache().map(&key, 0).unwrap_err().kind(), ErrorKind::Revoked);
        });
        eventually("the open has begun", || importer.controls().hung_threads(open) == 1);

        exporter.run((memory, replaced), |(old, replaced)| {
            old.free();
            if replaced {
                // The host exports the new memory itself, so the library hears nothing of it.
                let (new, _context) =
                    (Memory::new(old.kind, 0, old.len), testkit::InContext::of(0));
                testkit::cu_code!(cuIpcGetMemHandle(&mut [0u64; 8], new.ptr));
            }
        });
        importer.controls().release(open);

        map.wait();
        importer.eventually_maps_nothing();
    }
}

fn a_failed_open_is_explained_as_far_as_the_exporter_can(kind: Kind) {
    const IMPORT: &str = "cuMemImportFromShareableHandle";
    const LOOK: &str = "cuPointerGetAttributes";
    for can_look in [true, false] {
        let world = World::simulated(&<_>::default());
        let (exporter, importer) = world.pair();
        let (memory, key) = allocate(&exporter, kind, 1);
        importer.controls().hang(IMPORT);
        let map = importer.start(key, |key| format!("{:?}", cache().map(&key, 0).unwrap_err()));
        eventually("the open has begun", || importer.controls().hung_threads(IMPORT) == 1);
        if !can_look {
            exporter.controls().fail_from(LOOK, 1, 999);
        }
        exporter.run(memory, Memory::free);
        importer.controls().release(IMPORT);

        let error = map.wait();
        let words: &[_] = if can_look { &["Revoked"] } else { &["PeerFailed", LOOK, IMPORT] };
        assert!(words.iter().all(|word| error.contains(word)), "{error}");
    }
}

fn collect_revokes_what_was_freed_and_nothing_else(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let [(_, kept), (first, gone), (second, _)] = [1, 2, 3].map(|n| allocate(&exporter, kind, n));
    expect(&importer, &kept, 1);

    // Nobody maps these two, so no sweep gets there first.
    let counts = exporter.run([first, second], |freed| {
        let before = collect().unwrap();
        freed.into_iter().for_each(Memory::free);
        [before, collect().unwrap(), collect().unwrap()]
    });

    assert_eq!(counts, [0, 2, 0]);
    assert_eq!(importer.fails_to_map(&gone).0, "Revoked");
    expect(&importer, &kept, 1);
    assert_eq!(importer.figures().revocations, 0);
}

fn a_new_key_revokes_the_allocation_that_it_replaces(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (old_memory, old) = allocate(&exporter, kind, 1);
    expect(&importer, &old, 1);

    exporter.run(old_memory, Memory::free);
    let (new_memory, new) = allocate(&exporter, kind, 2);
    if new_memory.ptr != old_memory.ptr {
        assert!(testkit::is_real());
        testkit::skip("the driver did not reuse the address");
    }

    assert_eq!(exporter.run((), |()| collect().unwrap()), 0, "it is revoked already");
    expect(&importer, &new, 2);
    assert_eq!(importer.fails_to_map(&old).0, "Revoked");
}

fn an_allocation_that_cannot_be_looked_at_hides_no_other() {
    let world = World::simulated(&<_>::default());
    let exporter = world.spawn("exporter");
    let freed = [1, 2, 3].map(|seed| allocate(&exporter, Kind::Legacy, seed).0);
    exporter.run(freed, |freed| freed.into_iter().for_each(Memory::free));

    exporter.controls().fail_nth("cuPointerGetAttributes", 1, 999);

    let collected = exporter.run((), |()| [collect().ok(), collect().ok()]);
    assert_eq!(collected, [None, Some(1)], "only the first is left for the second call");
}

fn reclaiming_a_range_revokes_just_the_keys_that_overlap_it() {
    const CHUNK: usize = 2 * MIB;
    World::new().spawn("exporter").run((), |()| {
        let memory = Memory::of_chunks(Kind::VmmFd, 0, &[CHUNK; 140]);
        // Runs of chunks that nest, touch and differ in length by up to 140 times.
        let runs = [0..140, 0..1, 3..10, 3..131, 5..6, 10..18, 130..131, 139..140];
        for chunk in [0, 4, 9, 10, 17, 18, 130, 131, 139] {
            let keys = runs.clone().map(|run| key_to(memory, run.start * CHUNK, run.len() * CHUNK));
            reclaim_range(memory.ptr + (chunk * CHUNK) as u64, CHUNK, PATIENCE).unwrap();
            let is_revoked = |key: Key| match cache().map(&key, 0) {
                Err(Error::Revoked) => true,
                other => other.map(|_| false).unwrap(),
            };
            assert_eq!(keys.map(is_revoked), runs.clone().map(|it| it.contains(&chunk)), "{chunk}");
        }
    });
}

fn twenty_thousand_tensors_cost_one_open_for_each_segment(kind: Kind) {
    const SEGMENTS: usize = 100;
    const TENSORS: usize = 200;
    const TENSOR: usize = 16;
    let world = World::new();
    let (exporter, importer) = world.pair();
    let segments = exporter.run(kind, |kind| {
        let segments = Vec::from_iter((0..SEGMENTS).map(|_| Memory::new(kind, 0, 2 * MIB)));
        segments.iter().zip(0..).for_each(|(it, seed)| it.write(0, &pattern(seed, LEN)));
        segments
    });

    for step in 0..2 {
        let keys = exporter.run(segments.clone(), |segments| {
            let tensors = |it| (0..TENSORS).map(move |i| key_to(it, i * TENSOR, TENSOR));
            Vec::from_iter(segments.into_iter().flat_map(tensors))
        });
        importer.run((keys, 17 + step), |(keys, sample)| {
            for (keys, seed) in keys.chunks(TENSORS).zip(0..) {
                let ptrs = Vec::from_iter(keys.iter().map(|it| cache().map(it, 0).unwrap().ptr()));
                assert!(ptrs.is_sorted_by(|a, b| a + TENSOR as u64 == *b));
                assert_eq!(read(&keys[sample]), pattern(seed, LEN)[sample * TENSOR..][..TENSOR]);
            }
        });
    }

    let figures = importer.figures();
    assert_eq!([figures.opens, figures.misses, figures.regions], [SEGMENTS as u64; 3]);
}
