//! What a cache keeps, and what it evicts.

use cuda_ipc_cache::{Counts, Kind, Limits, RegionCache, revoke_all};
use testkit::{
    MIB, PATIENCE, Process, Shared, Test, World, cache, close_call, eventually, heap_growth, hold,
    is_real, open_call, tests,
};

use super::steps::*;

const LEN: usize = 2 * MIB;

pub fn tests() -> Vec<Test> {
    tests![
        the_region_limit_evicts_what_was_not_used_lately: Kind::ALL,
        the_byte_limit_counts_each_allocation_once: Kind::ALL,
        a_limit_of_zero_keeps_nothing_idle: Kind::ALL,
        leases_may_pass_the_limit_and_idle_entries_may_not: Kind::ALL,
        out_of_memory_evicts_and_tries_again: Kind::ALL,
        out_of_memory_is_reported_once_nothing_is_idle: Kind::ALL,
        separate_caches_share_one_import: Kind::ALL,
        host_memory_returns_when_entries_and_registrations_go,
    ]
}

fn share<const N: usize>(exporter: &Process, kind: Kind) -> [Shared; N] {
    [(); N].map(|()| exporter.share(kind, LEN))
}

fn touch(cache: &RegionCache, shared: &Shared) {
    drop(cache.map(&shared.key, 0).unwrap());
}

fn the_region_limit_evicts_what_was_not_used_lately(kind: Kind) {
    let world = World::new();
    let exporter = world.spawn("exporter");
    let importer = world.process("importer").set("MAX_REGIONS", "3").spawn();
    let (hot, cold) = (exporter.share(kind, 8), exporter.register_many(kind, 20).0);
    importer.read(&hot);
    importer.run((hot, cold), |(hot, cold)| {
        for key in &cold {
            touch(cache(), &hot);
            drop(cache().map(key, 0).unwrap());
            assert!(totals(cache()).regions <= 3);
        }
        let Counts { regions, hits, opens, evictions, .. } = totals(cache());
        assert_eq!((regions, hits, opens, evictions), (3, 20, 21, 18));
    });
    if !is_real() {
        let has = importer.controls().resources();
        assert_eq!(has.legacy_mappings + has.vmm_mappings + has.imported_pool_pointers, 3);
    }
}

fn the_byte_limit_counts_each_allocation_once(kind: Kind) {
    let world = World::new();
    let exporter = world.spawn("exporter");
    let importer = world.process("importer").set("MAX_BYTES", "4 MiB").spawn();
    let [a, b, c] = share(&exporter, kind);
    let part_of_a = exporter.run(a.memory, |memory| key_to(memory, 8, 8));
    let too_large = exporter.share(kind, 3 * LEN);
    let held = || importer.run((), |()| (totals(cache()).regions, totals(cache()).bytes as usize));

    importer.read(&a);
    importer.run(part_of_a, |key| drop(bytes_behind(&key)));
    importer.read(&b);
    assert_eq!(held(), (3, 2 * LEN));
    importer.read(&c);
    assert_eq!(held().1, 2 * LEN);
    importer.read(&too_large);
    assert!(held().1 <= 2 * LEN);
}

fn a_limit_of_zero_keeps_nothing_idle(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = recorded_pair(&world);
    importer.run(exporter.share(kind, 8), |shared| {
        let all = Limits::default();
        for limits in [Limits { max_regions: 0, ..all }, Limits { max_bytes: 0, ..all }] {
            let cache = RegionCache::with_limits(limits).unwrap();
            for round in 1..=2 {
                let [first, second] = [(); 2].map(|()| cache.map(&shared.key, 0).unwrap());
                drop(first);
                shared.check(&second);
                drop(second);
                assert_eq!((totals(&cache).regions, totals(&cache).opens), (0, round));
            }
        }
    });
    if !is_real() {
        assert_eq!(importer.controls().count(close_call(kind)), 4);
    }
}

fn leases_may_pass_the_limit_and_idle_entries_may_not(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    importer.run(share::<4>(&exporter, kind), |all| {
        let cache = cache_of(2);
        let leases = all.each_ref().map(|shared| cache.map(&shared.key, 0).unwrap());
        assert_eq!(totals(&cache).leased_regions, 4);
        for ((shared, lease), left) in all.iter().zip(leases).zip([3, 2, 2, 2]) {
            shared.check(&lease);
            drop(lease);
            assert_eq!(totals(&cache).regions, left);
        }
    });
}

fn out_of_memory_evicts_and_tries_again(kind: Kind) {
    let calls: &[&str] = match kind {
        Kind::Legacy => &[],
        Kind::VmmFd | Kind::VmmFabric => {
            &["cuMemAddressReserve", "cuMemImportFromShareableHandle", "cuMemSetAccess"]
        }
        _ => &["cuMemPoolImportFromShareableHandle", "cuMemPoolSetAccess"],
    };
    for call in calls.iter().chain([&open_call(kind)]) {
        let world = simulated("");
        let (exporter, importer) = world.pair();
        let [a, b] = share(&exporter, kind);
        importer.read(&a);
        importer.read(&b);
        // A pool that is open already would not be imported again.
        let another = world.spawn("another exporter");
        let [new] = share(&another, kind);

        importer.controls().fail_nth(call, 1, OUT_OF_MEMORY);
        importer.read(&new);
        let after = importer.run((), |()| (totals(cache()).regions, totals(cache()).evictions));
        assert_eq!(after, (2, 1), "{call}");
    }
}

fn out_of_memory_is_reported_once_nothing_is_idle(kind: Kind) {
    let world = simulated("");
    let (exporter, importer) = world.pair();
    let [leased, idle, elsewhere, new] = share(&exporter, kind);
    let lease = importer.lease(&leased);
    importer.read(&idle);
    let other_cache = importer.run(elsewhere, |shared| {
        let cache = cache_of(8);
        touch(&cache, &shared);
        hold(cache)
    });

    importer.controls().fail_from(open_call(kind), 1, OUT_OF_MEMORY);
    assert_eq!(importer.fails_to_map(&new.key).0, "OutOfMemory");
    importer.run((leased, lease, other_cache), |(leased, lease, other_cache)| {
        assert_eq!((totals(cache()).regions, totals(&other_cache.get()).regions), (1, 0));
        leased.check(&lease.get());
    });
    importer.controls().clear_failures();
    importer.read(&new);
}

fn separate_caches_share_one_import(kind: Kind) {
    on_each_side(&["one_close_unmaps_all"], |world| {
        let (exporter, importer) = recorded_pair(world);
        importer.run(exporter.share(kind, 4096), |shared| {
            let (first, second) = (cache_of(8), cache_of(8));
            let ptr = first.map(&shared.key, 0).unwrap().ptr();
            let mapping = second.clone().map(&shared.key, 0).unwrap();
            assert_eq!(mapping.ptr(), ptr);
            let Counts { regions, misses, opens, .. } = totals(&second);
            assert_eq!((regions, misses, opens), (1, 1, 0));

            drop((first, second));
            shared.check(&mapping);
        });
        importer.eventually_maps_nothing();
        if !is_real() {
            let (open, close) = (open_call(kind), close_call(kind));
            assert_eq!([open, close].map(|call| importer.controls().count(call)), [1, 1]);
        }
    });
}

fn host_memory_returns_when_entries_and_registrations_go() {
    const COUNT: usize = 4000;
    let world = simulated("");
    let (exporter, importer) = world.pair();
    // Keeps the link, and makes all that is made once.
    importer.read(&exporter.share(Kind::Legacy, LEN));
    let growth = |process: &Process| process.run((), |()| heap_growth() as usize / COUNT);
    assert_eq!([&exporter, &importer].map(growth), [0, 0]);

    let (keys, registrations) = exporter.register_many(Kind::Legacy, COUNT);
    importer.run(keys, |keys| cache().prefetch(keys.iter().map(|key| &key.0), 0).unwrap());
    assert!([&exporter, &importer].map(growth).iter().all(|bytes| *bytes > 200));
    exporter.run(registrations, |all| revoke_all(&all.take(), PATIENCE).unwrap());
    // The 64 bytes that stay of each entry are not on the heap.
    for process in [&exporter, &importer] {
        eventually("only small tables are left", || growth(process) < 64);
    }
}
