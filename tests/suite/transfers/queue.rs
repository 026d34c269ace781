//! Blocks that come one at a time.

use std::ops::Range;
use std::time::Duration;

use cuda_ipc_cache::{Block, CopyMethod, CopyQueue, ErrorKind, Kind, Op, RemoteKey};
use testkit::sim::Config;
use testkit::{
    Held, Key, Memory, Test, World, allocations, cache, eventually, hold, pattern, tests,
};

use super::scene::{
    LEN, LONG, MOMENT, Scene, Sides, is_readable, launches_and_batches, leased_regions, using,
};

pub fn tests() -> Vec<Test> {
    tests![
        random_blocks_act_as_if_copied_one_by_one,
        scattered_blocks_take_one_call_and_no_allocation,
        eight_blocks_of_any_length_go_to_the_kernels,
        driver_copies_until_the_kernels_have_loaded,
        driver_copies_if_the_kernels_do_not_load_or_launch,
        nothing_is_launched_on_memory_that_kernels_cannot_reach,
        revoked_key_fails_its_own_blocks_and_the_next_flush,
        stopped_exporter_holds_up_others_only_at_a_fence,
        dead_exporter_fails_the_blocks_in_flight,
        another_threads_poll_starts_a_batch_that_has_stopped_growing,
        failed_driver_call_fails_its_batch_and_no_other,
    ]
}

/// A queue, and the memory on this side.
struct Mover(CopyQueue, u64);

type Outcomes = Vec<(u64, Option<ErrorKind>)>;

impl Mover {
    fn new(sides: &Sides) -> Self {
        Self(CopyQueue::new(cache()).unwrap(), sides.local.ptr)
    }

    fn push(&mut self, op: Op, local: u64, key: &RemoteKey, remote: Range<u64>, tag: u64) {
        // SAFETY: the stories free no local memory.
        unsafe { self.0.push(op, 0, self.1 + local, key, remote, tag) }.unwrap();
    }

    /// Reads the blocks as one batch, and gives the outcome of the last.
    #[track_caller]
    fn read(&mut self, sides: &Sides, blocks: &[Block]) -> Option<ErrorKind> {
        for (tag, it) in (0..).zip(blocks) {
            let remote = it.remote_offset..it.remote_offset + it.len;
            // SAFETY: the stories free no local memory, and no copy of a bad range runs.
            unsafe { self.0.push(Op::Read, 0, it.local_ptr, &sides.shared.key, remote, tag) }
                .unwrap();
        }
        self.take(blocks.len())[blocks.len() - 1].1
    }

    /// Sleeps on the fd until `count` tags have been reported.
    #[track_caller]
    fn take(&mut self, count: usize) -> Outcomes {
        let mut outcomes = Vec::new();
        loop {
            while let Some(done) = self.0.poll().unwrap() {
                let kind = done.result.err().map(|error| error.kind());
                outcomes.extend(done.tags.iter().map(|tag| (*tag, kind)));
            }
            if outcomes.len() >= count {
                return outcomes;
            }
            assert!(!self.0.arm().unwrap() || is_readable(&self.0, LONG), "never woken");
        }
    }
}

fn good(tags: Range<u64>) -> Outcomes {
    tags.map(|tag| (tag, None)).collect()
}

fn with<R>(mover: Held<parking_lot::Mutex<Mover>>, step: impl FnOnce(&mut Mover) -> R) -> R {
    step(&mut mover.get().lock())
}

fn load_kernels(sides: Sides) {
    using(CopyMethod::Kernel, sides.whole(Op::Read));
}

fn read_eight(sides: Sides) {
    let blocks = sides.scattered(8, 48);
    sides.reset_local();
    assert_eq!(Mover::new(&sides).read(&sides, &blocks), None);
    sides.assert_read(&blocks);
}

/// The simulator runs the copies of a batch last first.
fn random_blocks_act_as_if_copied_one_by_one() {
    let scene = Scene::new();
    scene.run(load_kernels);
    let remote = scene.run(|sides| {
        let (mut mover, mut rng) = (Mover::new(&sides), fastrand::Rng::with_seed(3));
        let (mut local, mut remote) = (sides.first_local_bytes(), sides.first_remote_bytes());
        let keys = [0, 4096].map(|start| (start, sides.shared.key.slice(start, 1 << 20).unwrap()));
        let (mut op, mut unit) = (Op::Read, 1);
        for tag in 0..6000 {
            if rng.u32(..60) == 0 {
                (op, unit) = ([Op::Read, Op::Write][rng.usize(..2)], [1, 64, 512][rng.usize(..3)]);
            }
            let (start, key) = &keys[rng.usize(..2)];
            let [here, there, len] = [400, 400, 4].map(|most| unit * rng.usize(..most));
            mover.push(op, here as u64, key, there as u64..(there + len) as u64, tag);
            let (here, there) = (&mut local[here..][..len], &mut remote[start + there..][..len]);
            if op == Op::Read { here.copy_from_slice(there) } else { there.copy_from_slice(here) }
        }
        assert_eq!(mover.take(6000), good(0..6000));
        assert!(sides.local.read(0, LEN) == local, "the local side has the wrong bytes");
        assert!(!mover.0.is_busy(None) && leased_regions() == 0);
        remote
    });
    assert!(scene.remote_bytes() == remote, "the remote side has the wrong bytes");
}

fn scattered_blocks_take_one_call_and_no_allocation() {
    fn push_all((sides, mover): (Sides, Held<parking_lot::Mutex<Mover>>)) -> u64 {
        let blocks = sides.scattered(1000, 64);
        let made = with(mover, |mover| {
            let push = |(tag, block): (u64, &Block)| {
                let remote = block.remote_offset..block.remote_offset + block.len;
                mover.push(Op::Write, 64 * tag, &sides.shared.key, remote, tag);
            };
            allocations(|| (0..).zip(&blocks).for_each(push)) as u64
        });
        assert_eq!(with(mover, |mover| mover.take(1000)), good(0..1000));
        made
    }
    let scene = Scene::new();
    scene.run(load_kernels);
    let state = (scene.sides.clone(), scene.run(|sides| hold(Mover::new(&sides).into())));
    scene.importer.run(state.clone(), push_all);
    let driver = scene.count_calls();
    assert_eq!(scene.importer.run(state, push_all), 0);
    assert_eq!((launches_and_batches(driver), driver.count("cuMemcpyAsync")), ([1, 0], 0));
}

fn eight_blocks_of_any_length_go_to_the_kernels() {
    let scene = Scene::new();
    scene.run(load_kernels);
    let driver = scene.count_calls();
    scene.run(|sides| assert_eq!(Mover::new(&sides).read(&sides, &sides.scattered(7, 48)), None));
    assert_eq!(launches_and_batches(driver), [0, 1]);
    scene.run(read_eight);
    assert_eq!(launches_and_batches(driver), [1, 1]);
    scene.run(|sides| {
        let lens = [1, 15, 0, 4096, 32_768, 32_769, 5, 70_001, 200];
        let block = |(i, len): (u64, u64)| sides.block((i << 17) + 3, i * 16 + 3, len);
        let blocks = Vec::from_iter((0..).zip(lens).map(block));
        sides.reset_local();
        assert_eq!(Mover::new(&sides).read(&sides, &blocks), None);
        sides.assert_read(&blocks);
    });
    // The long blocks have a launch of their own.
    assert_eq!(launches_and_batches(driver), [3, 1]);
    scene.run(|sides| {
        let blocks = Vec::from_iter((0..16).map(|i| sides.block(8 * i, 100 * i, 16)));
        sides.reset_local();
        assert_eq!(Mover::new(&sides).read(&sides, &blocks), None);
        sides.assert_read(&blocks);
    });
    assert_eq!(driver.count("cuLaunchKernel"), 3, "blocks that overlap were launched");
}

fn driver_copies_until_the_kernels_have_loaded() {
    let scene = Scene::new();
    let driver = scene.count_calls();
    driver.hang("cuModuleLoadData");
    scene.run(read_eight);
    eventually("the load has begun", || driver.hung_threads("cuModuleLoadData") == 1);
    scene.run(read_eight);
    assert_eq!(launches_and_batches(driver), [0, 2]);
    driver.release("cuModuleLoadData");
    eventually("a batch is launched", || {
        scene.run(read_eight);
        driver.count("cuLaunchKernel") == 1
    });
    assert_eq!(driver.count("cuModuleLoadData"), 2);
}

fn driver_copies_if_the_kernels_do_not_load_or_launch() {
    let scene = Scene::new();
    let driver = scene.count_calls();
    driver.fail_from("cuModuleLoadData", 1, 222);
    scene.run(read_eight);
    let has_warned = || scene.importer.logs().iter().any(|it| it.contains("does not load"));
    eventually("the load has failed", has_warned);
    scene.run(read_eight);
    assert_eq!((launches_and_batches(driver), driver.count("cuModuleLoadData")), ([0, 2], 1));
    drop(scene);

    let scene = Scene::new();
    scene.run(load_kernels);
    let driver = scene.count_calls();
    driver.fail_from("cuLaunchKernel", 1, 701);
    scene.run(read_eight);
    assert_eq!(launches_and_batches(driver), [1, 1]);
}

fn nothing_is_launched_on_memory_that_kernels_cannot_reach() {
    let scene = Scene::on(World::simulated(&Config::default()), Kind::Legacy);
    scene.world.need_gpus(2);
    scene.run(load_kernels);
    let driver = scene.count_calls();
    // The simulator would take the driver's copies of these for misuse too.
    driver.fail_from("cuMemcpyBatchAsync_v2", 1, 1);
    scene.run(|sides| {
        let (mut mover, mut ordinary) = (Mover::new(&sides), [0u8; 48]);
        let other_gpus = Memory::new(Kind::VmmFd, 1, LEN).ptr;
        for local_ptr in
            [other_gpus, ordinary.as_mut_ptr() as u64, sides.local.ptr + LEN as u64 - 8]
        {
            let mut blocks = sides.scattered(8, 48);
            blocks[5].local_ptr = local_ptr;
            assert_eq!(mover.read(&sides, &blocks), Some(ErrorKind::Driver));
        }
    });
    assert_eq!(launches_and_batches(driver), [0, 3]);
    scene.run(read_eight);
    assert_eq!(launches_and_batches(driver), [1, 3]);
}

fn revoked_key_fails_its_own_blocks_and_the_next_flush() {
    let scene = Scene::new();
    let revoked = scene.exporter.share(Kind::Legacy, LEN);
    scene.exporter.revoke_and_free(&revoked);
    scene.importer.run((scene.sides.clone(), revoked.key), |(sides, gone): (Sides, Key)| {
        let (mut mover, key) = (Mover::new(&sides), &*sides.shared.key);
        for (tag, key) in (0..).zip([key, &gone, key]) {
            mover.push(Op::Read, 8 * tag, key, 0..8, tag);
        }
        let revoked = Some(ErrorKind::Revoked);
        assert_eq!(mover.take(3), [(0, None), (1, revoked), (2, None)]);
        sides.assert_read(&[sides.block(0, 0, 8), sides.block(16, 0, 8)]);
        // Another thread's flush hears of it once, and does not hide it from this thread's.
        std::thread::scope(|scope| {
            scope.spawn(|| {
                mover.push(Op::Read, 0, key, 0..8, 8);
                assert!(!mover.0.flush(key.exporter(), 9).unwrap());
                assert_eq!(mover.take(2), [(8, None), (9, revoked)]);
                assert!(mover.0.flush(key.exporter(), 9).unwrap());
            });
        });
        assert!(!mover.0.flush(key.exporter(), 3).unwrap());
        mover.push(Op::Read, 0, key, 0..8, 4);
        assert!(!mover.0.flush(key.exporter(), 5).unwrap());
        assert_eq!(mover.take(3), [(3, revoked), (4, None), (5, None)]);
        assert!(mover.0.flush(key.exporter(), 6).unwrap());
        // A progress thread flushes on this one's behalf.
        mover.push(Op::Read, 0, &gone, 0..8, 10);
        std::thread::scope(|scope| _ = scope.spawn(|| mover.0.flush(key.exporter(), 11).unwrap()));
        assert_eq!(mover.take(2), [(10, revoked), (11, revoked)]);
        assert!(mover.0.flush(key.exporter(), 12).unwrap());
        // SAFETY: the block is refused.
        let past_the_end = unsafe { mover.0.push(Op::Read, 0, 0, key, 1..LEN as u64 + 1, 7) };
        assert_eq!(past_the_end.unwrap_err().kind(), ErrorKind::OutOfRange);
    });
}

fn stopped_exporter_holds_up_others_only_at_a_fence() {
    let scene = Scene::new();
    let stopped = scene.world.spawn("stopped");
    let slow = stopped.share(Kind::Legacy, LEN);
    stopped.stop();
    let mover = scene.importer.run((scene.sides.clone(), slow.key), |(sides, slow)| {
        let (mut mover, key) = (Mover::new(&sides), &*sides.shared.key);
        mover.push(Op::Read, 0, &slow, 0..8, 1);
        mover.push(Op::Read, 8, key, 0..8, 0);
        assert_eq!(mover.take(1), good(0..1));
        mover.0.fence();
        mover.push(Op::Write, 0, key, 0..8, 2);
        assert_eq!(mover.take(0), []);
        std::thread::sleep(MOMENT);
        assert_eq!(mover.take(0), []);
        hold(parking_lot::Mutex::new(mover))
    });
    let rest = scene.importer.start(mover, |it| assert_eq!(with(it, |it| it.take(2)), good(1..3)));
    stopped.signal(libc::SIGCONT);
    rest.wait();
    assert_eq!(scene.remote_bytes()[..8], pattern(slow.seed, LEN)[..8]);
}

fn dead_exporter_fails_the_blocks_in_flight() {
    let scene = Scene::on(World::simulated(&Config::default()), Kind::VmmFd);
    scene.importer.read(&scene.sides.shared);
    scene.importer.controls().pause_streams();
    let mover = scene.run(|sides| {
        let mut mover = Mover::new(&sides);
        mover.push(Op::Read, 0, &sides.shared.key, 0..8, 0);
        assert!(mover.0.arm().unwrap() && !is_readable(&mover.0, MOMENT));
        assert_eq!(leased_regions(), 1);
        hold(parking_lot::Mutex::new(mover))
    });
    scene.exporter.kill();
    scene.importer.controls().resume_streams();
    scene.importer.run(mover, |mover| {
        with(mover, |mover| {
            assert!(is_readable(&mover.0, LONG));
            assert_eq!(mover.take(1), [(0, Some(ErrorKind::PeerGone))]);
            assert!(mover.0.arm().unwrap() && !is_readable(&mover.0, Duration::ZERO));
        })
    });
    scene.importer.eventually_maps_nothing();
}

fn another_threads_poll_starts_a_batch_that_has_stopped_growing() {
    Scene::new().run(|sides| {
        let mut mover = Mover::new(&sides);
        drop(cache().map(&sides.shared.key, 0).unwrap());
        mover.push(Op::Read, 0, &sides.shared.key, 0..8, 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                assert!(mover.0.poll().unwrap().is_none() && leased_regions() == 0);
                assert_eq!(mover.take(1), good(0..1));
            });
        });
        // A large block starts with no further call, and outlives the queue.
        mover.push(Op::Read, 0, &sides.shared.key, 0..LEN as u64, 1);
        drop(mover);
        eventually("it is complete", || leased_regions() == 0);
        sides.assert_all_was_read();
    });
}

fn failed_driver_call_fails_its_batch_and_no_other() {
    for symbol in ["cuEventCreate", "cuStreamCreate", "cuMemcpyBatchAsync_v2", "cuEventRecord"] {
        let scene = Scene::on(World::simulated(&Config::default()), Kind::Legacy);
        scene.run(|sides| drop(cache().map(&sides.shared.key, 0).unwrap()));
        scene.importer.controls().fail_nth(symbol, 1, 999);
        scene.run(|sides| {
            let mut mover = Mover::new(&sides);
            for (tag, op) in (0..).zip([Op::Read, Op::Read, Op::Write]) {
                mover.push(op, 16 * tag, &sides.shared.key, 8 * tag..8 * tag + 8, tag);
            }
            let failed = Some(ErrorKind::Driver);
            assert_eq!(mover.take(3), [(0, failed), (1, failed), (2, None)]);
            assert_eq!(leased_regions(), 0);
        });
    }
}
