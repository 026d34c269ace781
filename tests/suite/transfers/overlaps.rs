//! Destinations that overlap each other, or a source.

use cuda_ipc_cache::{
    ArrayKey, Block, CopyMethod, CopyQueue, Error, Kind, Layer, LocalArray, LocalPages, Op,
    PageAxes, Pages, Post, RemoteKey, Result, Subscript, Transfer,
};
use testkit::{Key, Memory, Shared, Test, World, cache, tests};

use super::scene::{LEN, LONG, METHODS, Scene, Sides, bytes, complete, using};

pub fn tests() -> Vec<Test> {
    tests![
        last_block_wins_a_scratch_page,
        last_block_wins_across_two_keys_to_the_same_bytes: [Kind::Legacy, Kind::VmmFd],
        last_of_a_repeated_page_wins,
        last_of_random_arrays_wins,
        shards_that_interleave_share_one_launch,
        block_that_overwrites_a_source_is_refused,
        array_that_overwrites_a_source_is_refused,
        pages_move_within_one_cache_unless_they_meet,
    ]
}

fn arrays(op: Op, pairs: &[(ArrayKey, LocalArray)]) -> Result<Transfer> {
    // SAFETY: the stories free no local memory.
    unsafe { Transfer::prepare_arrays(cache(), op, 0, pairs.iter().map(|(a, b)| (a, b))) }
}

fn last_block_wins_a_scratch_page() {
    let scene = Scene::new();
    let driver = scene.count_calls();
    scene.run(|sides| {
        let layers = &[Layer { ptr: sides.local.ptr, len: LEN as u64 }];
        let (local, remote) = (&[0u32, 5, 0, 0, 9, 0], &[10, 3, 20, 7, 1, 30]);
        let blocks =
            Vec::from_iter(Pages { page_len: 512, layers, local, remote }.blocks().unwrap());
        complete(&sides.prepare(Op::Read, blocks.clone()));
        sides.assert_read(&blocks);
    });
    assert_eq!(driver.count("cuMemcpyBatchAsync_v2"), 1);
}

/// The long block goes to the strided kernel, which runs before the kernel that takes the short one.
fn last_block_wins_across_two_keys_to_the_same_bytes(kind: Kind) {
    const SECOND_KEY: usize = 4096;
    let scene = Scene::on(World::new(), kind);
    let second = scene.exporter.run(scene.sides.shared.memory, |memory| {
        // SAFETY: the memory is never freed.
        Key(unsafe { cuda_ipc_cache::key_for(memory.ptr + SECOND_KEY as u64, 100_000) }.unwrap())
    });
    scene.importer.run((scene.sides.clone(), second), |(sides, second)| {
        let short = sides.block(500_000, 5000, 100);
        let long = Block { key_index: 1, ..sides.block(8, 0, 100_000) };
        let keys = [&*sides.shared.key, &*second];
        // SAFETY: as above.
        let transfer = unsafe { Transfer::prepare(cache(), Op::Write, 0, &keys, [short, long]) };
        complete(&using(CopyMethod::Kernel, transfer.unwrap()));
    });
    let written = &scene.remote_bytes()[SECOND_KEY..][..100_000];
    assert!(written == &scene.sides.first_local_bytes()[8..][..100_000]);
}

fn last_of_a_repeated_page_wins() {
    Scene::new().run(|sides| {
        // Their pages have half the tokens of ours, so our page 3 is rewritten only in its first half.
        let key = ArrayKey::new(&sides.shared.key, bytes(&[2, 16, 4, 32])).unwrap();
        let layer = LocalArray::new(sides.local.ptr, bytes(&[2, 8, 8, 32])).unwrap();
        let local =
            LocalPages::new(0, vec![layer], PageAxes { pages: 1, tokens: Some(2) }).unwrap();
        let (ours, theirs) = ([3u64, 0, 0, 3], [9u64, 1, 4, 15, 2, 8, 6]);
        let block = |(half, at): (u64, usize)| {
            let to = ((half * 8 + ours[at / 2]) * 2 + at as u64 % 2) * 128;
            sides.block(to, (half * 16 + theirs[at]) * 128, 128)
        };
        let blocks = Vec::from_iter((0..14).map(|i| block((i as u64 / 7, i % 7))));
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

fn last_of_random_arrays_wins() {
    const SHAPE: [i64; 3] = [6, 5, 8];
    const SIZE: usize = 240;
    Scene::new().run(|sides| {
        let (mut rng, mapping) = (fastrand::Rng::with_seed(5), cache().map(&sides.shared.key, 0));
        let remote = Memory { ptr: mapping.as_ref().unwrap().ptr(), ..sides.local };
        for round in 0..400 {
            let op = [Op::Read, Op::Write][round / 2 % 2];
            let (dst, src) =
                if op == Op::Read { (sides.local, remote) } else { (remote, sides.local) };
            src.write(0, &testkit::pattern(round as u64, 8 * SIZE));
            let (mut expected, source) = (dst.read(0, SIZE), src.read(0, 8 * SIZE));
            let mut pairs = Vec::new();
            for number in 0..rng.usize(2..6) {
                let ranges = SHAPE.map(|size| match (rng.bool(), rng.i64(0..size)) {
                    (true, _) if number % 2 == 0 => 0..size,
                    (_, start) => start..rng.i64(start + 1..=size),
                });
                let within = |at: &usize| {
                    let place = [at / 40, at / 8 % 5, at % 8];
                    ranges.iter().zip(place).all(|(range, it)| range.contains(&(it as i64)))
                };
                (0..SIZE).filter(within).for_each(|at| expected[at] = source[number * SIZE + at]);
                let (part, from) = (ranges.map(Subscript::from), number * SIZE);
                let (ours, theirs) = if op == Op::Read { (0, from) } else { (from, 0) };
                let key =
                    ArrayKey::new(&sides.shared.key.slice(theirs, SIZE).unwrap(), bytes(&SHAPE));
                let local = LocalArray::new(sides.local.ptr + ours as u64, bytes(&SHAPE));
                pairs.push((
                    key.unwrap().index(&part).unwrap(),
                    local.unwrap().index(&part).unwrap(),
                ));
            }
            complete(&using(METHODS[round % 2], arrays(op, &pairs).unwrap()));
            assert!(dst.read(0, SIZE) == expected, "round {round}: {pairs:?}");
        }
    });
}

fn shards_that_interleave_share_one_launch() {
    let scene = Scene::new();
    let driver = scene.count_calls();
    scene.run(|sides| {
        let key = ArrayKey::new(&sides.shared.key, bytes(&[4, 6, 8])).unwrap();
        let local = LocalArray::new(sides.local.ptr, bytes(&[4, 6, 8])).unwrap();
        let tiles = Vec::from_iter([(3, 4), (0, 4), (3, 0), (0, 0)].map(|(row, column)| {
            let part = [(..).into(), (row..row + 3).into(), (column..column + 4).into()];
            (key.index(&part).unwrap(), local.index(&part).unwrap())
        }));
        complete(&using(CopyMethod::Kernel, arrays(Op::Read, &tiles).unwrap()));
        sides.assert_read(&[sides.block(0, 0, 4 * 6 * 8)]);
    });
    assert_eq!(driver.count("cuLaunchKernel"), 1);
}

/// Runs `story` with a key and the local pointer to its bytes: a mapping, and then own memory.
fn with_key_to_local_memory(sides: Sides, story: fn(&RemoteKey, Memory)) {
    let mapping = cache().map(&sides.shared.key, 0).unwrap();
    story(&sides.shared.key, Memory { ptr: mapping.ptr(), ..sides.local });
    let own = Shared::new(Memory::new(Kind::Legacy, 0, LEN), LEN);
    story(&own.key, own.memory);
}

fn block_that_overwrites_a_source_is_refused() {
    fn story(key: &RemoteKey, memory: Memory) {
        let prepare = |op, blocks: &[(u64, u64)]| {
            let blocks = blocks.iter().map(|&(local, remote_offset)| Block {
                local_ptr: memory.ptr + local,
                remote_offset,
                len: 8,
                key_index: 0,
            });
            // SAFETY: the memory is never freed.
            unsafe { Transfer::prepare(cache(), op, 0, &[key], blocks) }
        };
        let blocks = [(100, 200), (108, 208), (300, 400), (215, 500)];
        for (op, writer, words) in [
            (Op::Read, 3, "the destination of block 3 overlaps the source of blocks 0 to 1"),
            (Op::Write, 0, "the destination of blocks 0 to 1 overlaps the source of block 3"),
        ] {
            let error = prepare(op, &blocks).unwrap_err();
            assert!(
                matches!(error, Error::InvalidBlock { index, .. } if index == writer),
                "{error}"
            );
            assert!(error.to_string().contains(words), "{error}");
        }
        let first = key.slice(0, 8).unwrap();
        // SAFETY: as above.
        let once = |at| unsafe { cache().read(&first, 0, memory.ptr + at, Post::now(), LONG) };
        assert!(matches!(once(7), Err(Error::InvalidBlock { .. })));

        let before = memory.read(0, 8);
        once(0).and_then(|()| once(8)).unwrap();
        complete(&prepare(Op::Read, &[(0, 0), (16, 0)]).unwrap());
        assert_eq!(memory.read(0, 24), before.repeat(3));
    }
    Scene::new().run(|sides| {
        with_key_to_local_memory(sides, story);
        let own = Shared::new(Memory::new(Kind::Legacy, 0, LEN), LEN);
        let mut queue = CopyQueue::new(cache()).unwrap();
        // SAFETY: the memory is never freed.
        let pushed = unsafe { queue.push(Op::Read, 0, own.memory.ptr + 7, &own.key, 0..8, 0) };
        assert!(matches!(pushed, Err(Error::InvalidBlock { .. })));
    });
}

fn array_that_overwrites_a_source_is_refused() {
    fn story(key: &RemoteKey, memory: Memory) {
        let key = ArrayKey::new(key, bytes(&[4, 6])).unwrap();
        let local = LocalArray::new(memory.ptr, bytes(&[4, 6])).unwrap();
        let columns = |first: i64| [(..).into(), (first..first + 2).into()];
        let named = |moves: [(i64, i64); 2]| {
            let keys = moves.map(|(_, from)| key.index(&columns(from)).unwrap());
            let locals = moves.map(|(to, _)| local.index(&columns(to)).unwrap());
            let (keys, locals) = (["q", "k"].iter().zip(keys), ["q", "k"].iter().zip(locals));
            // SAFETY: the memory is never freed.
            unsafe { Transfer::prepare_named(cache(), Op::Read, 0, keys, locals) }
        };
        let error = named([(0, 4), (2, 0)]).unwrap_err();
        assert!(matches!(error, Error::OverlappingArrays { indices: [0, 1], .. }), "{error}");
        assert!(error.to_string().contains("array q overlaps the source of array k"), "{error}");

        let before = memory.read(0, 24);
        complete(&named([(0, 4), (2, 4)]).unwrap());
        let expected = Vec::from_iter(before.chunks(6).flat_map(|row| row[4..].repeat(3)));
        assert_eq!(memory.read(0, 24), expected);
    }
    Scene::new().run(|sides| with_key_to_local_memory(sides, story));
}

fn pages_move_within_one_cache_unless_they_meet() {
    fn story(key: &RemoteKey, memory: Memory) {
        let key = ArrayKey::new(key, bytes(&[4, 8])).unwrap();
        let layer = LocalArray::new(memory.ptr, bytes(&[4, 8])).unwrap();
        let local = LocalPages::new(0, vec![layer], PageAxes::default()).unwrap();
        // SAFETY: the memory is never freed.
        let read = |to: &[u32], from: &[u32]| unsafe {
            Transfer::prepare_pages(cache(), Op::Read, &[&key], &local, to, from)
        };
        assert!(matches!(read(&[0, 1], &[1, 2]), Err(Error::OverlappingArrays { .. })));
        let before = memory.read(0, 32);
        complete(&read(&[0, 2], &[3, 1]).unwrap());
        let expected = [3, 1, 1, 3].map(|page| &before[8 * page..][..8]).concat();
        assert_eq!(memory.read(0, 32), expected);
    }
    Scene::new().run(|sides| with_key_to_local_memory(sides, story));
}
