//! What `prepare` refuses, and how it says so.

use cuda_ipc_cache::{
    Block, Error, Kind, Layer, MAX_BLOCKS, Op, Pages, Post, Result, Strided, Transfer,
};
use testkit::{MIB, Memory, Test, cache, tests};

use super::scene::{LEN, LONG, Scene, Sides, pinned};

const END: u64 = LEN as u64;

pub fn tests() -> Vec<Test> {
    tests![
        bad_block_is_named_and_nothing_is_copied,
        block_may_not_leave_its_local_allocation: Kind::ALL,
        block_may_not_leave_pinned_memory,
        block_may_not_touch_a_hole,
        post_finds_any_local_chunk_that_is_gone,
        slice_confines_the_blocks_that_name_it,
        strides_that_overflow_are_refused,
        pages_outside_their_layer_are_refused,
        one_shot_calls_check_the_local_side,
        too_many_blocks_are_refused_before_any_is_read,
        endless_list_is_refused,
        missing_device_is_refused,
    ]
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, block: usize, words: &str) {
    let Err(error) = outcome else { panic!("block {block} was accepted") };
    let (text, start) = (error.to_string(), format!("block {block} "));
    assert!(matches!(error, Error::InvalidBlock { index, .. } if index == block), "{text}");
    assert!(text.starts_with(&start) && text.contains(words), "{text}");
}

fn bad_block_is_named_and_nothing_is_copied() {
    let scene = Scene::new();
    scene.run(|sides| {
        let (good, unpinned) = (sides.block(0, 0, 16), vec![0u8; 16]);
        let freed = Memory::new(Kind::Legacy, 0, 4 * MIB);
        cache().map(&sides.shared.key, 0).unwrap();
        freed.free();
        let cases = [
            (Block { key_index: 1, ..good }, "names key 1, of 1"),
            (Block { key_index: u32::MAX, ..good }, "names key"),
            (sides.block(0, END - 15, 16), "in key 0"),
            (sides.block(0, END, 1), "in key 0"),
            (sides.block(0, END + 1, 0), "in key 0"),
            (sides.block(0, u64::MAX - 7, 16), "in key 0"),
            (sides.block(8, 8, u64::MAX - 7), "in key 0"),
            (sides.block(8, 8, u64::MAX), "in key 0"),
            (sides.block(END - 15, 0, 16), "past the end of the local allocation"),
            (Block { local_ptr: 0, ..good }, "neither device memory"),
            (Block { local_ptr: u64::MAX - 7, ..good }, "neither device memory"),
            (Block { local_ptr: freed.ptr, ..good }, "may have been freed"),
            (Block { local_ptr: unpinned.as_ptr() as u64, ..good }, "must be pinned"),
        ];
        for (bad, words) in cases {
            for op in [Op::Read, Op::Write] {
                assert_refused(sides.try_prepare(op, [bad, good]), 0, words);
                // Merged and empty blocks keep their numbers.
                let before = [good, sides.block(16, 16, 16), Block::default()];
                assert_refused(sides.try_prepare(op, before.into_iter().chain([bad])), 3, words);
            }
        }
        sides.assert_read(&[]);
    });
    assert!(scene.remote_bytes() == scene.sides.first_remote_bytes());
}

fn assert_last_byte_is_the_limit(sides: Sides) {
    let blocks = [sides.block(END - 8, 0, 8), sides.block(END - 8, 0, 9)];
    assert_refused(sides.try_prepare(Op::Read, blocks), 1, "past the end");
}

fn block_may_not_leave_its_local_allocation(kind: Kind) {
    let scene = Scene::new();
    scene.importer.run((scene.sides.clone(), kind), |(sides, kind)| {
        let [_, local, _] = [(); 3].map(|()| Memory::new(kind, 0, LEN));
        assert_last_byte_is_the_limit(Sides { local, ..sides });
    });
}

fn block_may_not_leave_pinned_memory() {
    Scene::new().run(|sides| assert_last_byte_is_the_limit(Sides { local: pinned(LEN), ..sides }));
}

fn block_may_not_touch_a_hole() {
    Scene::new().run(|sides| {
        let local = Memory::reserve(Kind::VmmFd, 0, 3 * LEN);
        local.map_chunk(0, LEN);
        local.map_chunk(2 * LEN, LEN);
        let sides = Sides { local, ..sides };
        let after_both = |bad| {
            sides.try_prepare(Op::Read, [sides.block(0, 0, 8), sides.block(2 * END, 0, 8), bad])
        };
        assert_refused(after_both(sides.block(END - 4, 0, 8)), 2, "past the end");
        assert_refused(after_both(sides.block(END, 0, 8)), 2, "neither device memory");
        assert_refused(after_both(sides.block(2 * END - 4, 0, 8)), 2, "neither device memory");
    });
}

fn post_finds_any_local_chunk_that_is_gone() {
    Scene::new().run(|sides| {
        let sides = Sides { local: Memory::of_chunks(Kind::VmmFd, 0, &[LEN; 2]), ..sides };
        let transfer = sides.prepare(Op::Read, [sides.block(END - 4, 0, 8)]);
        sides.local.unmap(LEN, LEN);
        let error = transfer.post(Post::now()).unwrap_err();
        assert!(matches!(error, Error::LocalUnmapped { ptr } if ptr == sides.local.ptr + END));
    });
}

fn slice_confines_the_blocks_that_name_it() {
    Scene::new().run(|sides| {
        let keys = [sides.shared.key.0.clone(), sides.shared.key.slice(4096, 100).unwrap()];
        let blocks = [0, 1].map(|key_index| Block { key_index, ..sides.block(0, 1, 100) });
        // SAFETY: it is never posted.
        let outcome = unsafe { Transfer::prepare(cache(), Op::Read, 0, &keys, blocks) };
        assert_refused(outcome, 1, "in key 1, 100 bytes at offset 1");
    });
}

fn strides_that_overflow_are_refused() {
    Scene::new().run(|sides| {
        let strided = |local_stride, remote_stride| {
            let runs =
                [Strided { first: sides.block(64, 64, 8), count: 3, local_stride, remote_stride }];
            sides.try_prepare(Op::Read, Strided::blocks(&runs).unwrap())
        };
        // With wrapping arithmetic, these would step backwards through good memory.
        assert_refused(strided(8, 8u64.wrapping_neg()), 1, "in key 0");
        assert_refused(strided(8u64.wrapping_neg(), 8), 1, "neither device memory");
        assert_refused(strided(8, END / 2), 2, "in key 0");
    });
}

fn pages_outside_their_layer_are_refused() {
    Scene::new().run(|sides| {
        let layer =
            |i: u64, pages: u64| Layer { ptr: sides.local.ptr + i * 8192, len: pages * 1024 };
        let paged = |layers: &[Layer], local: &[i64], remote: &[i64]| {
            let blocks = Pages { page_len: 1024, layers, local, remote }.blocks()?;
            // SAFETY: it is never posted.
            unsafe { Transfer::prepare(cache(), Op::Read, 0, &[&*sides.shared.key; 2], blocks) }
        };
        let layers = [layer(0, 8), layer(1, 4)];
        paged(&layers, &[0, 3], &[0, 2047]).unwrap();
        assert_refused(paged(&layers, &[0, 4], &[0, 1]), 3, "page 4 is not among the 4 of layer 1");
        assert_refused(paged(&layers[..1], &[-1], &[0]), 0, "local page -1");
        assert_refused(paged(&layers, &[0, 1], &[0, 2048]), 1, "in key 0");
        assert_refused(paged(&layers, &[0], &[-1]), 0, "in key 0");
        assert_refused(paged(&layers, &[0], &[1 << 54]), 0, "in key 0");
        assert_refused(paged(&[layers[0]; 3], &[0], &[0]), 2, "names key 2");

        let wraps = Layer { ptr: 1024u64.wrapping_neg(), len: u64::MAX };
        let onto_good_memory = sides.local.ptr as i64 / 1024 + 1;
        assert_refused(paged(&[wraps], &[onto_good_memory], &[0]), 0, "neither device memory");

        let uneven = paged(&layers, &[0, 1], &[0]).unwrap_err().to_string();
        assert_eq!(uneven, "there are 2 local pages but 1 remote ones");
    });
}

fn one_shot_calls_check_the_local_side() {
    Scene::new().run(|sides| {
        let (key, ptr) = (&sides.shared.key, sides.local.ptr);
        // SAFETY: neither is accepted.
        unsafe {
            assert_refused(cache().read(key, 0, ptr + 1, Post::now(), LONG), 0, "past the end");
            assert_refused(cache().write(key, 0, 64, Post::now(), LONG), 0, "neither device");
        }
        sides.assert_read(&[]);
    });
}

#[track_caller]
fn assert_over_limit<T>(outcome: Result<T>) {
    let error = outcome.err();
    assert!(
        matches!(error, Some(Error::Limit { limit, .. }) if limit == MAX_BLOCKS as u64),
        "{error:?}"
    );
}

fn too_many_blocks_are_refused_before_any_is_read() {
    Scene::new().run(|sides| {
        let unread = (0..=MAX_BLOCKS).map(|_| panic!("a block was read"));
        assert_over_limit(sides.try_prepare(Op::Read, unread));

        let first = sides.block(0, 0, 1);
        let run = |count| Strided { first, count, local_stride: 0, remote_stride: 0 };
        assert!(Strided::blocks(&[run(MAX_BLOCKS as u64)]).is_ok());
        assert_over_limit(Strided::blocks(&[run(MAX_BLOCKS as u64), run(1)]));
        assert_over_limit(Strided::blocks(&[run(u64::MAX), run(2)]));

        let (layers, pages) = (&[Layer { ptr: first.local_ptr, len: END }; 4097], &[0u32; 4096]);
        assert_over_limit(Pages { page_len: 1, layers, local: pages, remote: pages }.blocks());
    });
}

fn endless_list_is_refused() {
    Scene::new().run(|sides| {
        let endless = std::iter::from_fn(|| Some(Block::default()));
        assert_over_limit(sides.try_prepare(Op::Read, endless));
    });
}

fn missing_device_is_refused() {
    Scene::new().run(|sides| {
        for blocks in [vec![sides.block(0, 0, 8)], Vec::new()] {
            let keys = [&*sides.shared.key];
            // SAFETY: the memory is never freed.
            let outcome = unsafe { Transfer::prepare(cache(), Op::Read, 99, &keys, blocks) };
            let error = outcome.and_then(|transfer| transfer.post(Post::now())).unwrap_err();
            assert!(matches!(error, Error::InvalidDevice { device: 99, .. }), "{error}");
        }
    });
}
