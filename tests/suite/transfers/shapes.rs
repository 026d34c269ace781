//! The ways to say what is copied, and the memory that it can be copied to and from.

use cuda_ipc_cache::{Block, Kind, Layer, Op, Pages, Post, Strided, Transfer};
use testkit::{MIB, Memory, Test, World, cache, pattern, tests};

use super::scene::{LEN, LONG, METHODS, Scene, Sides, complete, pinned, using};

pub fn tests() -> Vec<Test> {
    tests![
        list_is_read_and_written: Kind::ALL,
        local_side_may_be_any_device_memory: Kind::ALL,
        local_side_may_be_pinned_host_memory,
        blocks_cross_chunks_and_step_over_holes,
        gpu_that_copies_may_differ_from_the_exporters,
        strides_describe_eighty_layers_in_a_few_words,
        pages_are_copied_in_every_layer,
        one_shot_read_and_write_move_a_keys_range,
        empty_transfers_and_blocks_copy_nothing,
        sources_may_overlap,
        transfer_is_posted_any_number_of_times,
    ]
}

fn list_is_read_and_written(kind: Kind) {
    let scene = Scene::on(World::new(), kind);
    scene.run(|sides| {
        let blocks = [sides.block(5, 70_001, 999), sides.block(LEN as u64 - 1, 0, 1)];
        complete(&sides.prepare(Op::Read, blocks));
        sides.assert_read(&blocks);
        let last = sides.block(4096, LEN as u64 - 3, 3);
        complete(&sides.prepare(Op::Write, [sides.block(2000, 17, 300), last]));
    });
    let (mut expected, local) = (scene.sides.first_remote_bytes(), scene.sides.first_local_bytes());
    expected[17..317].copy_from_slice(&local[2000..2300]);
    expected[LEN - 3..].copy_from_slice(&local[4096..4099]);
    assert!(scene.remote_bytes() == expected);
}

fn read_under_each_method(sides: &Sides) {
    for method in METHODS {
        sides.reset_local();
        let blocks = sides.scattered(50, 1000);
        complete(&using(method, sides.prepare(Op::Read, blocks.clone())));
        sides.assert_read(&blocks);
    }
}

fn local_side_may_be_any_device_memory(kind: Kind) {
    let scene = Scene::new();
    scene.importer.run((scene.sides.clone(), kind), |(sides, kind)| {
        read_under_each_method(&Sides { local: Memory::new(kind, 0, LEN), ..sides });
    });
}

fn local_side_may_be_pinned_host_memory() {
    let scene = Scene::new();
    scene.run(|sides| {
        let sides = Sides { local: pinned(LEN), ..sides };
        read_under_each_method(&sides);
        sides.reset_local();
        complete(&sides.whole(Op::Write));
    });
    assert!(scene.remote_bytes() == scene.sides.first_local_bytes());
}

fn blocks_cross_chunks_and_step_over_holes() {
    Scene::new().run(|sides| {
        let local = Memory::reserve(Kind::VmmFd, 0, 10 * MIB);
        for chunk in [0, 1, 2, 4] {
            local.map_chunk(chunk * 2 * MIB, 2 * MIB);
        }
        let (sides, remote) = (Sides { local, ..sides.clone() }, sides.first_remote_bytes());
        let places = [8 * MIB, 4 * MIB - 10, 6 * MIB - 100, 2 * MIB - 99];
        for (method, from) in METHODS.into_iter().zip([0, 1000]) {
            let blocks = places.map(|to| sides.block(to as u64, from as u64, 100));
            complete(&using(method, sides.prepare(Op::Read, blocks)));
            for to in places {
                assert_eq!(local.read(to, 100), remote[from..][..100], "at {to}");
            }
        }
    });
}

fn gpu_that_copies_may_differ_from_the_exporters() {
    let scene = Scene::new();
    scene.world.need_gpus(2);
    scene.run(|sides| {
        let sides = Sides { local: Memory::new(Kind::Legacy, 1, LEN), ..sides };
        for method in METHODS {
            sides.reset_local();
            let (key, blocks) = (&*sides.shared.key, sides.scattered(9, 512));
            // SAFETY: the memory is never freed.
            let transfer = unsafe { Transfer::prepare(cache(), Op::Read, 1, &[key], &blocks) };
            complete(&using(method, transfer.unwrap()));
            sides.assert_read(&blocks);
        }
    });
}

fn strides_describe_eighty_layers_in_a_few_words() {
    const LAYER: u64 = 16 << 10;
    Scene::new().run(|sides| {
        let run = |first| Strided { first, count: 80, local_stride: 512, remote_stride: LAYER };
        let runs = [run(sides.block(0, 1024, 200)), run(sides.block(256, 8192, 256))];
        complete(&sides.prepare(Op::Read, Strided::blocks(&runs).unwrap()));

        let of_layer = |i: u64| {
            let (local, remote) = (i * 512, i * LAYER);
            [sides.block(local, remote + 1024, 200), sides.block(local + 256, remote + 8192, 256)]
        };
        sides.assert_read(&(0..80).flat_map(of_layer).collect::<Vec<_>>());
    });
}

fn pages_are_copied_in_every_layer() {
    const PAGE: usize = 300;
    let scene = Scene::new();
    let remote: Vec<_> = (0..3).map(|_| scene.exporter.share(Kind::Legacy, 16 * PAGE)).collect();
    scene.importer.run(remote, |remote| {
        let local = [1, 2, 3].map(|seed| Memory::new(Kind::Legacy, 0, 8 * PAGE).fill(seed));
        let layers = local.map(|memory| Layer { ptr: memory.ptr, len: memory.len as u64 });
        let (to, from) = ([7i64, 0, 1, 4], [2, 14, 15, 0]);
        let pages = Pages { page_len: PAGE as u64, layers: &layers, local: &to, remote: &from };
        let keys: Vec<_> = remote.iter().map(|layer| &*layer.key).collect();
        let blocks = pages.blocks().unwrap();
        // SAFETY: the memory is never freed.
        complete(&unsafe { Transfer::prepare(cache(), Op::Read, 0, &keys, blocks) }.unwrap());

        for ((local, remote), seed) in local.iter().zip(&remote).zip(1..) {
            let (mut expected, source) = (pattern(seed, 8 * PAGE), pattern(remote.seed, 16 * PAGE));
            for (to, from) in to.into_iter().zip(from) {
                let page = &source[from as usize * PAGE..][..PAGE];
                expected[to as usize * PAGE..][..PAGE].copy_from_slice(page);
            }
            assert!(local.read(0, 8 * PAGE) == expected);
        }
    });
}

fn one_shot_read_and_write_move_a_keys_range() {
    let scene = Scene::new();
    scene.run(|sides| {
        let (part, ptr) = (|at, len| sides.shared.key.slice(at, len).unwrap(), sides.local.ptr);
        // SAFETY: the memory is never freed.
        unsafe {
            cache().read(&part(77, 5000), 0, ptr + 3, Post::now(), LONG).unwrap();
            cache().write(&part(9000, 10), 0, ptr + 6000, Post::now(), LONG).unwrap();
            cache().read(&part(1, 0), 0, 0, Post::now(), LONG).unwrap();
        }
        sides.assert_read(&[sides.block(3, 77, 5000)]);
    });
    let mut expected = scene.sides.first_remote_bytes();
    expected[9000..9010].copy_from_slice(&scene.sides.first_local_bytes()[6000..6010]);
    assert!(scene.remote_bytes() == expected);
}

fn empty_transfers_and_blocks_copy_nothing() {
    Scene::new().run(|sides| {
        let empty = [Block::default(), sides.block(0, LEN as u64, 0)];
        let (first, second) = (sides.block(0, 0, 10), sides.block(10, 10, 10));
        for method in METHODS {
            sides.reset_local();
            complete(&using(method, sides.prepare(Op::Read, [])));
            complete(&using(method, sides.prepare(Op::Read, empty)));
            sides.assert_read(&[]);
            complete(&using(method, sides.prepare(Op::Read, [first, empty[0], second, empty[1]])));
            sides.assert_read(&[first, second]);
        }
    });
}

fn sources_may_overlap() {
    Scene::new().run(|sides| {
        let blocks: Vec<_> = (0..20).map(|i| sides.block(i * 1000, i, 1000)).collect();
        for method in METHODS {
            sides.reset_local();
            complete(&using(method, sides.prepare(Op::Read, blocks.clone())));
            sides.assert_read(&blocks);
        }
    });
}

fn transfer_is_posted_any_number_of_times() {
    let scene = Scene::new();
    let transfer = scene.run(|sides| testkit::hold(sides.whole(Op::Read)));
    for seed in 100..104 {
        scene.exporter.run((scene.sides.shared.memory, seed), |(memory, seed)| memory.fill(seed));
        scene.importer.run((transfer, scene.sides.local, seed), |(transfer, local, seed)| {
            complete(&transfer.get());
            assert!(local.read(0, LEN) == pattern(seed, LEN));
        });
    }
}
