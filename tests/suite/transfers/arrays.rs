//! Copies of arrays and their pages. The Python tests compare random layouts with NumPy.

use borsh::{BorshDeserialize, BorshSerialize};
use cuda_ipc_cache::{
    ArrayKey, Block, CopyMethod, DType, Error, Kind, LocalArray, LocalPages, Op, PageAxes, Result,
    Transfer,
};
use testkit::{MIB, Memory, Shared, Test, World, allocations, cache, hold, tests};

use super::scene::{METHODS, Scene, Sides, bytes, complete, using};

pub fn tests() -> Vec<Test> {
    tests![
        column_shard_is_one_driver_call,
        column_shard_crosses_vmm_chunks,
        head_slice_of_pages_goes_to_a_cache_of_another_order_and_block_size,
        arrays_are_paired_by_name_or_refused_by_name,
        request_allocates_nothing_for_its_layers_and_pages,
        misses_of_one_transfer_overlap,
    ]
}

fn views(sides: &Sides, remote: &[i64], local: &[i64]) -> (ArrayKey, LocalArray) {
    let key = ArrayKey::new(&sides.shared.key, bytes(remote)).unwrap();
    (key, LocalArray::new(sides.local.ptr, bytes(local)).unwrap())
}

fn read(key: &ArrayKey, local: &LocalArray) -> Result<Transfer> {
    // SAFETY: the stories free no local memory.
    unsafe { Transfer::prepare_arrays(cache(), Op::Read, 0, [(key, local)]) }
}

fn column_shard_is_one_driver_call() {
    let scene = Scene::new();
    let driver = scene.count_calls();
    scene.run(|sides| {
        let (key, local) = views(&sides, &[8192, 64], &[8192, 16]);
        let shard = key.index(&[(..).into(), (32..48).into()]).unwrap();
        for method in METHODS {
            sides.reset_local();
            complete(&using(method, read(&shard, &local).unwrap()));
            sides.assert_read(&Vec::from_iter(
                (0..8192).map(|i| sides.block(16 * i, 64 * i + 32, 16)),
            ));
        }
    });
    let calls = ["cuMemcpy2DAsync_v2", "cuLaunchKernel", "cuMemcpyBatchAsync_v2", "cuMemcpyAsync"];
    assert_eq!(calls.map(|symbol| driver.count(symbol)), [1, 1, 0, 0]);
}

fn column_shard_crosses_vmm_chunks() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter
        .run((), |()| Shared::new(Memory::of_chunks(Kind::VmmFd, 0, &[2 * MIB; 3]), 6 * MIB));
    importer.run(shared, |shared| {
        let memory = Memory::of_chunks(Kind::VmmFd, 0, &[2 * MIB; 3]);
        let (layout, columns) = (bytes(&[600, 10_000]), [(..).into(), (7000..7400).into()]);
        let key = ArrayKey::new(&shared.key, layout.clone()).unwrap().index(&columns).unwrap();
        let local = LocalArray::new(memory.ptr, layout).unwrap().index(&columns).unwrap();
        let (mut expected, source) =
            (testkit::pattern(1, 6 * MIB), testkit::pattern(shared.seed, 6 * MIB));
        for row in (0..600).map(|row| row * 10_000 + 7000).map(|start| start..start + 400) {
            expected[row.clone()].copy_from_slice(&source[row]);
        }
        for method in METHODS {
            memory.fill(1);
            complete(&using(method, read(&key, &local).unwrap()));
            assert!(memory.read(0, 6 * MIB) == expected, "{method:?} gave the wrong bytes");
        }
    });
}

fn head_slice_of_pages_goes_to_a_cache_of_another_order_and_block_size() {
    Scene::new().run(|sides| {
        // Theirs is [K/V, page, head, token, dim], and ours [K/V, page, token, head, dim].
        let (key, local) = views(&sides, &[2, 10, 4, 4, 32], &[2, 5, 8, 2, 32]);
        let key = key.permute(&[0, 1, 3, 2, 4]).unwrap();
        let key = key.index(&[(..).into(), (..).into(), (..).into(), (2..).into()]).unwrap();
        let local =
            LocalPages::new(0, vec![local], PageAxes { pages: 1, tokens: Some(2) }).unwrap();
        let (ours, theirs) = ([4u64, 1], [7u64, 0, 3]);
        let mut blocks = Vec::new();
        for (half, token, head) in (0..2 * 12 * 2).map(|i| (i / 24, i / 2 % 12, i % 2)) {
            let to = ((half * 5 + ours[token as usize / 8]) * 8 + token % 8) * 2 + head;
            let from = ((half * 10 + theirs[token as usize / 4]) * 4 + 2 + head) * 4 + token % 4;
            blocks.push(sides.block(32 * to, 32 * from, 32));
        }
        for method in METHODS {
            sides.reset_local();
            // SAFETY: the memory is never freed.
            let transfer = unsafe {
                Transfer::prepare_pages(cache(), Op::Read, &[&key], &local, &ours, &theirs)
            };
            complete(&using(method, transfer.unwrap()));
            sides.assert_read(&blocks);
        }
    });
}

fn arrays_are_paired_by_name_or_refused_by_name() {
    Scene::new().run(|sides| {
        let (key, local) = views(&sides, &[2, 6], &[2, 6]);
        let [a, b] = [0, 1].map(|row| key.index(&[row.into()]).unwrap());
        let [first, second] = [0, 1].map(|row| local.index(&[row.into()]).unwrap());
        let named = |locals: &[(&str, &LocalArray)]| {
            let (keys, locals) = ([("a", &a), ("b", &b)], locals.iter().copied());
            // SAFETY: the memory is never freed.
            unsafe { Transfer::prepare_named(cache(), Op::Read, 0, keys, locals) }
        };
        let floats =
            LocalArray::new(first.start(), first.layout().with_dtype(DType::Float8E5M2).unwrap());
        for (locals, wrong) in [
            (&[("a", &first)][..], "b"),
            (&[("a", &first), ("b", &second), ("c", &first)], "c"),
            (&[("b", &second), ("a", &floats.unwrap())], "a"),
            (&[("a", &first), ("b", &local)], "b"),
        ] {
            let error = named(locals).unwrap_err();
            assert!(
                matches!(&error, Error::InvalidArray { name, .. } if **name == *wrong),
                "{error}"
            );
        }
        complete(&named(&[("b", &first), ("a", &second)]).unwrap());
        sides.assert_read(&[sides.block(0, 6, 6), sides.block(6, 0, 6)]);
    });
}

fn request_allocates_nothing_for_its_layers_and_pages() {
    Scene::new().run(|sides| {
        let (key, local) = views(&sides, &[64, 2, 8, 4], &[64, 2, 4, 4]);
        let keys = vec![key.index(&[(..).into(), (..).into(), (4..).into()]).unwrap(); 32];
        let local = LocalPages::new(0, vec![local; 32], PageAxes::default()).unwrap();
        let pages = Vec::from_iter(0..64);
        let request = || {
            // SAFETY: the memory is never freed.
            let transfer = unsafe {
                Transfer::prepare_pages(cache(), Op::Read, &keys, &local, &pages, &pages)
            };
            complete(&using(CopyMethod::Kernel, transfer.unwrap()));
        };
        request();
        assert_eq!(allocations(request), 0);
    });
}

/// How the keys are missed: by one of the three ways to prepare, or by a post that maps them again.
#[derive(Clone, Copy, PartialEq, BorshSerialize, BorshDeserialize)]
enum Way {
    Blocks,
    Arrays,
    Pages,
    Post,
}

fn misses_of_one_transfer_overlap() {
    [Way::Blocks, Way::Arrays, Way::Pages, Way::Post].into_iter().for_each(assert_misses_overlap);
}

fn assert_misses_overlap(way: Way) {
    fn prepare(way: Way, sides: &Sides, first: &Shared) -> Transfer {
        let (second, local) = views(sides, &[8], &[8]);
        let keys = [ArrayKey::new(&first.key, bytes(&[8])).unwrap(), second];
        let blocks = [0, 1].map(|key_index| Block { key_index, ..sides.block(0, 0, 8) });
        let layers = LocalPages::new(0, vec![local.clone(); 2], PageAxes::default()).unwrap();
        // SAFETY: the memory is never freed.
        let prepared = unsafe {
            match way {
                Way::Arrays => {
                    Transfer::prepare_arrays(cache(), Op::Write, 0, keys.iter().zip([&local; 2]))
                }
                Way::Pages => {
                    Transfer::prepare_pages(cache(), Op::Write, &keys, &layers, &[0], &[0])
                }
                Way::Blocks | Way::Post => Transfer::prepare(
                    cache(),
                    Op::Write,
                    0,
                    &[&*first.key, &sides.shared.key],
                    blocks,
                ),
            }
        };
        prepared.unwrap()
    }
    let scene = Scene::new();
    let stopped = scene.world.spawn("stopped");
    let story = (way, scene.sides.clone(), stopped.share(Kind::Legacy, MIB));
    let prepared = scene.importer.run(story.clone(), |(way, sides, first)| {
        let prepared = (way == Way::Post).then(|| hold(prepare(way, &sides, &first)));
        cache().trim().unwrap();
        prepared
    });
    stopped.stop();
    let writing = scene.importer.start((story, prepared), |((way, sides, first), prepared)| {
        complete(&prepared.map_or_else(|| prepare(way, &sides, &first), |it| it.take()));
    });
    testkit::eventually("the second key is mapped while the first is not", || {
        scene.importer.controls().resources().legacy_mappings == 1
    });
    stopped.signal(libc::SIGCONT);
    writing.wait();
}
