//! The gather-scatter kernel, and when the batch call stands in for it.

use cuda_ipc_cache::{CopyMethod, Kind, Op, Post};
use testkit::{Memory, Test, tests};

use super::scene::{Gate, LEN, Scene, Sides, complete, launches_and_batches, using};

pub fn tests() -> Vec<Test> {
    tests![
        the_default_takes_the_kernel_from_eight_blocks,
        one_launch_moves_a_list_of_any_length,
        every_alignment_is_copied_exactly,
        long_blocks_are_shared_among_thread_blocks,
        transfers_in_flight_have_a_table_each,
        batch_call_is_used_if_the_module_does_not_load,
        batch_call_is_used_for_memory_that_kernels_cannot_reach,
    ]
}

fn the_default_takes_the_kernel_from_eight_blocks() {
    let scene = Scene::new();
    let driver = scene.count_calls();
    scene.run(|sides| {
        for (count, method) in
            [(7, CopyMethod::Batch), (8, CopyMethod::Kernel), (2000, CopyMethod::Kernel)]
        {
            sides.reset_local();
            let blocks = sides.scattered(count, 256);
            let transfer = sides.prepare(Op::Read, blocks.clone());
            assert_eq!(transfer.method(), method, "{count} blocks");
            complete(&transfer);
            sides.assert_read(&blocks);
        }
    });
    assert_eq!(launches_and_batches(driver), [2, 1]);
}

fn one_launch_moves_a_list_of_any_length() {
    let scene = Scene::new();
    let driver = scene.count_calls();
    scene.run(|sides| {
        // Around one block for each warp, and one for each lane.
        for count in [1, 255, 257, 8193, 2] {
            sides.reset_local();
            let blocks = sides.scattered(count, 16);
            complete(&using(CopyMethod::Kernel, sides.prepare(Op::Read, blocks.clone())));
            sides.assert_read(&blocks);
        }
    });
    assert_eq!(launches_and_batches(driver), [5, 0]);
    assert_eq!(driver.count("cuModuleLoadData"), 2);
}

fn every_alignment_is_copied_exactly() {
    Scene::new().run(|sides| {
        let mut blocks = Vec::new();
        for len in [1, 15, 16, 33, 200] {
            for skews in 0..256 {
                let at = 256 * blocks.len() as u64;
                blocks.push(sides.block(at + skews / 16, at + skews % 16, len));
            }
        }
        complete(&using(CopyMethod::Kernel, sides.prepare(Op::Read, blocks.clone())));
        sides.assert_read(&blocks);
    });
}

fn long_blocks_are_shared_among_thread_blocks() {
    Scene::new().run(|sides| {
        let lens = [32_767, 32_768, 32_769, 5, 200_001];
        let blocks: Vec<_> =
            (0..).zip(lens).map(|(i, len)| sides.block((i << 18) + 3, i * 16 + 3, len)).collect();
        complete(&using(CopyMethod::Kernel, sides.prepare(Op::Read, blocks.clone())));
        sides.assert_read(&blocks);
    });
}

fn transfers_in_flight_have_a_table_each() {
    Scene::new().run(|sides| {
        let blocks = sides.scattered(90, 48);
        let prepare =
            |some: &[_]| using(CopyMethod::Kernel, sides.prepare(Op::Read, some.to_vec()));
        let (transfers, gate) = (Vec::from_iter(blocks.chunks(30).map(prepare)), Gate::new());
        for transfer in transfers {
            transfer.post(Post::after(&gate.stream)).unwrap();
        }
        gate.open();
        testkit::eventually("all are complete", || super::scene::leased_regions() == 0);
        sides.assert_read(&blocks);
    });
}

fn assert_batch_stands_in(sides: Sides) {
    let mut transfer = sides.whole(Op::Read);
    assert_eq!(transfer.set_method(CopyMethod::Kernel).unwrap(), CopyMethod::Batch);
    complete(&transfer);
    sides.assert_all_was_read();
}

fn batch_call_is_used_if_the_module_does_not_load() {
    for (symbol, code) in [("cuModuleLoadData", 222), ("cuModuleGetFunction", 500)] {
        let scene = Scene::new();
        let driver = scene.count_calls();
        driver.fail_from(symbol, 1, code);
        scene.run(assert_batch_stands_in);
        scene.run(assert_batch_stands_in);
        assert_eq!(launches_and_batches(driver), [0, 2]);
        assert_eq!(driver.resources().modules, 0);
        let logs = scene.importer.logs();
        let warnings: Vec<_> = logs.iter().filter(|line| line.starts_with("WARN")).collect();
        assert!(matches!(warnings[..], [only] if only.contains(symbol)), "{warnings:?}");
    }
}

fn batch_call_is_used_for_memory_that_kernels_cannot_reach() {
    let scene = Scene::new();
    scene.world.need_gpus(2);
    scene.run(|sides| {
        // GPU 0 may only read it, and a kernel's fault would end the whole process.
        let local = Memory::new(Kind::VmmFd, 1, LEN);
        testkit::cu!(cuMemSetAccess(local.ptr, LEN, &testkit::cuda::Access::read_only(0), 1));
        let sides = Sides { local, ..sides };
        assert_eq!(
            sides.whole(Op::Read).set_method(CopyMethod::Kernel).unwrap(),
            CopyMethod::Batch
        );
        // The same holds for a later chunk of a range.
        let local = Memory::of_chunks(Kind::VmmFd, 0, &[LEN; 2]);
        testkit::cu!(cuMemSetAccess(
            local.ptr + LEN as u64,
            LEN,
            &testkit::cuda::Access::read_only(0),
            1
        ));
        let sides = Sides { local, ..sides };
        let mut across = sides.prepare(Op::Read, [sides.block(LEN as u64 - 8, 0, 16)]);
        assert_eq!(across.set_method(CopyMethod::Kernel).unwrap(), CopyMethod::Batch);
    });
    scene.importer.controls().fail_from("cuPointerGetAttribute", 1, 1);
    scene.run(assert_batch_stands_in);
}
