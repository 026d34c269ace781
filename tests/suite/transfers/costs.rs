//! The lookups, driver calls and allocations that a transfer makes.

use cuda_ipc_cache::{Block, CopyMethod, Kind, Op, Post, SharedBuffer, Transfer};
use testkit::sim::{Config, Controls};
use testkit::{HostStream, MIB, Memory, Test, World, allocations, cache, hold, tests};

use super::scene::{
    Gate, LEN, LONG, Line, METHODS, MOMENT, Scene, Sides, assert_stays_in_flight, complete, using,
};

const SINGLE: &str = "cuMemcpyAsync";
const OLD_BATCH: &str = "cuMemcpyBatchAsync";
const BATCH: &str = "cuMemcpyBatchAsync_v2";

pub fn tests() -> Vec<Test> {
    tests![
        each_key_is_leased_once,
        each_local_allocation_is_queried_once,
        each_local_chunk_is_queried_once,
        a_post_queries_only_local_memory_that_can_sleep,
        only_neighbours_on_both_sides_are_merged,
        neighbours_in_two_local_allocations_are_not_merged,
        neighbours_in_two_keys_are_not_merged,
        long_list_goes_in_safe_batches_of_the_drivers_signature,
        hundred_thousand_blocks_take_under_a_hundred_calls,
        read_and_write_make_the_same_calls,
        repeated_posts_allocate_nothing,
        repeated_posts_make_no_stream_event_or_buffer,
    ]
}

fn copy_calls(driver: &Controls) -> [u64; 3] {
    [SINGLE, OLD_BATCH, BATCH].map(|symbol| driver.count(symbol))
}

fn each_key_is_leased_once() {
    let scene = Scene::new();
    let (keys, _) = scene.exporter.register_many(Kind::Legacy, 4);
    scene.importer.run((scene.sides.clone(), keys), |(sides, keys)| {
        let lookups =
            || cache().stats().map(|stats| stats.total.hits + stats.total.misses).unwrap();
        cache().prefetch(keys.iter().map(|key| &**key), 0).unwrap();
        let before = lookups();
        // No block names the fourth key.
        let blocks =
            (0..300).map(|i| Block { key_index: i as u32 % 3, ..sides.block(8 * i, 8 * i, 8) });
        // SAFETY: the memory is never freed.
        let transfer = unsafe { Transfer::prepare(cache(), Op::Read, 0, &keys, blocks) }.unwrap();
        assert_eq!(lookups() - before, 0);
        complete(&transfer);
        assert_eq!(lookups() - before, 3);
    });
}

/// The pointer queries that `prepare` makes for blocks that go round and round these addresses.
fn queries_for(scene: &Scene, addresses: Vec<u64>) -> [u64; 2] {
    scene.importer.read(&scene.sides.shared);
    let driver = scene.count_calls();
    scene.importer.run((scene.sides.clone(), addresses), |(sides, addresses)| {
        let at = |(ptr, i): (&u64, u64)| Block { local_ptr: ptr + 8 * i, ..sides.block(0, 0, 8) };
        sides.prepare(Op::Write, addresses.iter().cycle().zip(0..1000).map(at));
    });
    ["cuPointerGetAttributes", "cuMemGetAddressRange_v2"].map(|symbol| driver.count(symbol))
}

fn each_local_allocation_is_queried_once() {
    let scene = Scene::new();
    let addresses = scene.run(|_| {
        let device =
            [Kind::Legacy, Kind::PoolFd, Kind::Legacy].map(|kind| Memory::new(kind, 0, LEN));
        device.iter().chain([&super::scene::pinned(LEN)]).map(|memory| memory.ptr).collect()
    });
    assert_eq!(queries_for(&scene, addresses), [4, 0]);
}

fn a_post_queries_only_local_memory_that_can_sleep() {
    let scene = Scene::new();
    let driver = scene.count_calls();
    let queries_of_a_post = |ptr: u64| {
        let transfer = scene.importer.run((scene.sides.clone(), ptr), |(sides, local_ptr)| {
            hold(sides.prepare(Op::Write, [Block { local_ptr, ..sides.block(0, 0, 8) }]))
        });
        driver.clear_calls();
        scene.importer.run(transfer, |transfer| complete(&transfer.take()));
        driver.count("cuPointerGetAttribute") + driver.count("cuPointerGetAttributes")
    };
    let (ptr, buffer) = scene.run(|_| {
        let buffer = SharedBuffer::with_kind(Kind::VmmFd, 0, 2 * MIB).unwrap();
        (buffer.ptr(), hold(buffer))
    });
    assert_eq!(queries_of_a_post(ptr), 0);

    scene.importer.release(buffer);
    assert_eq!(queries_of_a_post(scene.run(|_| Memory::new(Kind::VmmFd, 0, 2 * MIB).ptr)), 1);
}

fn each_local_chunk_is_queried_once() {
    let scene = Scene::new();
    let ptr = scene.run(|_| Memory::of_chunks(Kind::VmmFd, 0, &[LEN; 5]).ptr);
    let addresses = [4, 0, 2, 1, 3].map(|chunk| ptr + chunk * LEN as u64);
    assert_eq!(queries_for(&scene, addresses.into()), [1, 5]);
}

/// A driver with no batch call shows each copy.
fn scene_with_single_copies() -> Scene {
    Scene::on(
        World::simulated(&Config { driver_version: 12020, ..Config::default() }),
        Kind::Legacy,
    )
}

fn only_neighbours_on_both_sides_are_merged() {
    let scene = scene_with_single_copies();
    let driver = scene.count_calls();
    scene.run(|sides| {
        let run = (0..1000).map(|i| sides.block(7 * i, 100 + 7 * i, 7));
        let only_local = sides.block(7000, 9000, 10);
        let only_remote = sides.block(8000, 9010, 10);
        let blocks: Vec<_> =
            run.chain([only_local, only_remote, sides.block(8010, 9020, 5)]).collect();
        complete(&sides.prepare(Op::Read, blocks.clone()));
        sides.assert_read(&blocks);
    });
    assert_eq!(copy_calls(driver), [3, 0, 0]);
}

/// Two of `items` that lie side by side.
fn neighbours<T>(items: &[T], ptr: impl Fn(&T) -> u64) -> (&T, &T) {
    let next_to = |low| Some((low, items.iter().find(|high| ptr(high) == ptr(low) + LEN as u64)?));
    items.iter().find_map(next_to).expect("the simulator packs its addresses")
}

fn neighbours_in_two_local_allocations_are_not_merged() {
    let scene = scene_with_single_copies();
    let driver = scene.count_calls();
    scene.run(|sides| {
        let memories = [(); 4].map(|()| Memory::new(Kind::Legacy, 0, LEN));
        let (low, high) = neighbours(&memories, |memory| memory.ptr);
        let block = |local_ptr, from| Block { local_ptr, ..sides.block(0, from, 8) };
        // The first block makes the second allocation a known one.
        let blocks = [block(high.ptr + 64, 64), block(high.ptr - 8, 0), block(high.ptr, 8)];
        complete(&sides.prepare(Op::Read, blocks));
        assert_eq!(
            [low.read(LEN - 8, 8), high.read(0, 8)].concat(),
            sides.first_remote_bytes()[..16]
        );
    });
    assert_eq!(copy_calls(driver), [3, 0, 0]);
}

fn neighbours_in_two_keys_are_not_merged() {
    let scene = scene_with_single_copies();
    let keys = [(); 4].map(|()| scene.exporter.share(Kind::Legacy, LEN).key);
    let driver = scene.count_calls();
    scene.importer.run((scene.sides.clone(), keys), |(sides, keys)| {
        let (low, high) = neighbours(&keys, |key| cache().map(key, 0).unwrap().ptr());
        let blocks = [(1, 64, 64), (0, 0, LEN as u64 - 8), (1, 8, 0)]
            .map(|(key_index, to, from)| Block { key_index, ..sides.block(to, from, 8) });
        // SAFETY: the memory is never freed.
        complete(
            &unsafe { Transfer::prepare(cache(), Op::Read, 0, &[&**low, high], blocks) }.unwrap(),
        );
    });
    assert_eq!(copy_calls(driver), [3, 0, 0]);
}

fn long_list_goes_in_safe_batches_of_the_drivers_signature() {
    let drivers = [(13000, [0, 0, 15]), (12080, [0, 15, 0]), (12020, [60_000, 0, 0])];
    for (driver_version, expected) in drivers {
        let world = World::simulated(&Config { driver_version, ..Config::default() });
        let scene = Scene::on(world, Kind::Legacy);
        let driver = scene.count_calls();
        scene.run(|sides| {
            let blocks = sides.scattered(60_000, 32);
            complete(&using(CopyMethod::Batch, sides.prepare(Op::Read, blocks.clone())));
            sides.assert_read(&blocks);
        });
        assert_eq!(copy_calls(driver), expected, "on driver {driver_version}");
    }
}

fn hundred_thousand_blocks_take_under_a_hundred_calls() {
    const BLOCK: u64 = 45_000;
    const ALL: usize = 4300 * MIB;
    let world = World::simulated(&Config::default());
    let (exporter, importer) = world.pair();
    let key = exporter.run((), |()| {
        // SAFETY: the memory is never freed.
        let key = unsafe { cuda_ipc_cache::key_for(Memory::new(Kind::Legacy, 0, ALL).ptr, ALL) };
        testkit::Key(key.unwrap())
    });
    let local = importer.run(key.clone(), |key| {
        cache().map(&key, 0).unwrap();
        Memory::new(Kind::Legacy, 0, ALL).ptr
    });
    let driver = importer.controls();
    driver.no_bytes(true);
    driver.record(true);
    importer.run((key, local), |(key, local)| {
        let blocks = (0..100_000).map(|i| Block {
            local_ptr: local + i * BLOCK,
            remote_offset: i * 7919 % 100_000 * BLOCK,
            len: BLOCK,
            key_index: 0,
        });
        // SAFETY: the memory is never freed.
        complete(&unsafe { Transfer::prepare(cache(), Op::Read, 0, &[key], blocks) }.unwrap());
    });
    assert_eq!((copy_calls(driver), driver.count("cuLaunchKernel")), ([0, 0, 0], 2));
    assert!(driver.count("*") < 100, "{:?}", driver.calls());
}

fn read_and_write_make_the_same_calls() {
    let scene = Scene::new();
    let stories: [fn(Sides); 2] = [
        |sides| {
            complete(&using(CopyMethod::Batch, sides.prepare(Op::Read, sides.scattered(5000, 8))))
        },
        |sides| {
            complete(&using(CopyMethod::Batch, sides.prepare(Op::Write, sides.scattered(5000, 8))))
        },
    ];
    for story in stories {
        let driver = scene.count_calls();
        scene.run(story);
        assert_eq!(copy_calls(driver), [0, 0, 2]);
    }
}

fn repeated_posts_allocate_nothing() {
    let scene = Scene::new();
    let line = Line::new(&scene.importer, &scene.exporter);
    let transfers = scene.run(|sides| {
        let one = |i: usize| {
            let blocks = (0..1 + i as u64).map(|j| sides.block(1024 * i as u64 + 16 * j, 0, 16));
            let mut transfer = using(METHODS[i % 2], sides.prepare(Op::Read, blocks));
            transfer.keep_alive(i);
            transfer
        };
        hold((0..40).map(one).collect::<Vec<_>>())
    });
    scene.importer.run((transfers, line), |(transfers, line)| {
        let (transfers, notifier) = (transfers.get(), line.notifier.get());
        let round = |stream: HostStream, all_posted: &dyn Fn()| {
            let post = Post::after(&stream).notify(&notifier, b"a few bytes");
            transfers.iter().for_each(|transfer| transfer.post(post).unwrap());
            all_posted();
            transfers.iter().rev().for_each(|transfer| transfer.wait(LONG).unwrap());
        };
        // The first round makes all that is reused, as long as it too has to wait.
        let gate = Gate::new();
        round(gate.stream, &|| {
            assert_stays_in_flight(&transfers[0]);
            gate.open();
        });
        for _ in 0..4 {
            // Long enough for the library's thread to go to sleep, and have to be woken.
            std::thread::sleep(MOMENT);
            let gate = Gate::new();
            assert_eq!(allocations(|| round(gate.stream, &|| gate.open())), 0);
        }
    });
}

fn repeated_posts_make_no_stream_event_or_buffer() {
    let scene = Scene::new();
    let reused = scene.run(|sides| {
        let transfers =
            METHODS.map(|method| using(method, sides.prepare(Op::Read, sides.scattered(9, 9))));
        transfers.iter().for_each(complete);
        (hold(transfers), HostStream::new(0))
    });
    let driver = scene.count_calls();
    scene.importer.run(reused, |(transfers, stream)| {
        for transfer in transfers.get().iter().cycle().take(20) {
            transfer.post(Post::after(&stream)).unwrap();
            transfer.wait(LONG).unwrap();
        }
    });
    for symbol in [
        "cuStreamCreate",
        "cuEventCreate",
        "cuMemHostAlloc",
        "cuMemAllocHost_v2",
        "cuModuleLoadData",
    ] {
        assert_eq!(driver.count(symbol), 0, "{symbol}");
    }
}
