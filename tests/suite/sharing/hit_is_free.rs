//! A hit makes no driver call and no allocation.

use std::hint::black_box;

use cuda_ipc_cache::{Handle, Kind, Origin, PeerId, RegionCache, RemoteKey};
use testkit::{
    InContext, Key, Memory, Process, RawHandles, Test, World, allocations, cache, is_real, tests,
};

/// Enough for the index to grow several times, and for leases to overflow a shard.
const REGIONS: usize = 200;

pub fn tests() -> Vec<Test> {
    tests![
        a_hit_from_a_parsed_key_is_free: Kind::ALL,
        a_hit_from_bytes_is_free: Kind::ALL,
        a_hit_from_a_parsed_portable_key_is_free,
        two_exporters_with_one_buffer_id_and_address_have_their_own_hits,
        a_kept_key_never_hits_an_entry_of_another_cache_device_or_key,
    ]
}

/// `hit_all` hits each key once and gives its count of allocations. It runs on a new thread, so
/// a thread's very first hit counts too.
fn assert_free(importer: &Process, keys: Vec<Key>, hit_all: fn(Vec<Key>) -> u64) {
    let controls = (!is_real()).then(|| importer.controls());
    controls.inspect(|controls| controls.record(true));
    let missing = importer.run(keys.clone(), |keys| {
        allocations(|| cache().prefetch(keys.iter().map(|key| &key.0), 0).unwrap())
    });
    assert_ne!(missing, 0, "the misses show that allocations are counted");
    if let Some(controls) = controls {
        assert_ne!(controls.count("*"), 0, "the misses show that calls are counted");
        controls.clear_calls();
    }

    assert_eq!(importer.start(keys.clone(), hit_all).wait(), 0, "allocations");
    controls.inspect(|controls| assert_eq!(controls.calls(), []));
    assert_eq!(importer.run((), |()| cache().stats().unwrap().total.hits), keys.len() as u64);
}

fn hit_parsed_keys(keys: Vec<Key>) -> u64 {
    let mut leases = Vec::with_capacity(keys.len());
    allocations(|| {
        for key in &keys {
            let slice = key.slice(8, 8).unwrap();
            leases.push(RegionCache::global().unwrap().map(&slice, 0).unwrap());
        }
        leases.clear();
    })
}

fn a_hit_from_a_parsed_key_is_free(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    assert_free(&importer, exporter.register_many(kind, REGIONS).0, hit_parsed_keys);
}

fn a_hit_from_bytes_is_free(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    assert_free(&importer, exporter.register_many(kind, REGIONS).0, |keys| {
        let messages: Vec<_> = keys.iter().map(|key| key.to_bytes()).collect();
        allocations(|| {
            for bytes in &messages {
                let key = RemoteKey::from_bytes(bytes).unwrap();
                black_box(cache().try_map(&key, 0).unwrap().unwrap().ptr());
            }
        })
    });
}

fn a_hit_from_a_parsed_portable_key_is_free() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let keys = exporter.run(exporter.register_many(Kind::Legacy, REGIONS).1, |registrations| {
        registrations.get().iter().map(|made| Key(testkit::portable_key(made).unwrap())).collect()
    });
    assert_free(&importer, keys, hit_parsed_keys);
}

/// As the ranks of one program have. Their ids differ in the last byte only.
fn two_exporters_with_one_buffer_id_and_address_have_their_own_hits() {
    let world = World::new();
    let ranks = [0u8, 1].map(|rank| (rank, world.spawn(&format!("rank {rank}"))));
    let handles = ranks.each_ref().map(|(rank, exporter)| {
        exporter.run(*rank, |rank| {
            let memory = Memory::new(Kind::Legacy, 0, 4096);
            memory.write(0, &[rank]);
            let _context = InContext::of(0);
            (rank, RawHandles::of(Kind::Legacy, memory.ptr).pointer)
        })
    });
    world.spawn("importer").run(handles, |handles| {
        let key = |(rank, handle)| {
            let peer = PeerId::from_bytes((0x100 + u128::from(rank)).to_be_bytes());
            let origin = Origin { peer, buffer_id: 1, address: 1 << 40 };
            RemoteKey::from_handle(Handle::Legacy(handle), 4096, Some(origin)).unwrap()
        };
        let keys: [RemoteKey; 2] = handles.map(|handle: (u8, _)| key(handle));
        let first = cache().map(&keys[0], 0).unwrap();
        assert!(!cache().contains(&keys[1], 0), "a search takes one for the other");
        let second = cache().map(&keys[1], 0).unwrap();
        let mut bytes = [9; 2];
        first.read(0, &mut bytes[..1]).unwrap();
        second.read(0, &mut bytes[1..]).unwrap();
        assert_eq!(bytes, [0, 1]);
    });
}

/// The key remembers where its entry was, and that place is given to others.
fn a_kept_key_never_hits_an_entry_of_another_cache_device_or_key() {
    let world = World::new();
    world.need_gpus(2);
    let (exporter, importer) = world.pair();
    importer.run(exporter.register_many(Kind::Legacy, 2).0, |keys| {
        let caches = [(); 2].map(|()| RegionCache::with_limits(Default::default()).unwrap());
        let counts = |cache: &RegionCache| cache.stats().map(|it| [it.total.misses, it.total.hits]);
        let map_twice = |cache: &RegionCache, key: &RemoteKey, device| {
            let [first, second] = [(); 2].map(|()| cache.map(key, device).unwrap());
            assert_eq!((second.key_id().unwrap(), second.device()), (key.id(), device));
            assert_eq!(first.ptr(), second.ptr());
        };
        map_twice(&caches[0], &keys[0], 0);
        map_twice(&caches[1], &keys[0], 0);
        map_twice(&caches[0], &keys[0], 1);
        assert_eq!(caches.each_ref().map(|it| counts(it).unwrap()), [[2, 2], [1, 1]]);

        caches.iter().for_each(|cache| _ = cache.trim().unwrap());
        (0..2).for_each(|device| map_twice(&caches[0], &keys[1], device));
        map_twice(&caches[1], &keys[1], 0);
        map_twice(&caches[0], &keys[0], 0);
        assert_eq!(counts(&caches[0]).unwrap(), [5, 5]);
    });
}
