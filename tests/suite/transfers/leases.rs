//! What a transfer holds in flight and when idle, and what becomes of it when its exporter goes.

use std::sync::Arc;

use cuda_ipc_cache::{
    Block, Error, Event, Events, Kind, Limits, Op, Post, RegionCache, SharedBuffer, Transfer,
};
use testkit::{Test, World, cache, eventually, hold, is_real, tests};

use super::completion::block_on;
use super::scene::{
    Gate, LEN, LONG, MOMENT, Scene, assert_stays_in_flight, complete, leased_regions,
};

pub fn tests() -> Vec<Test> {
    tests![
        revocation_waits_for_a_transfer_that_timed_out_and_was_dropped: Kind::ALL,
        one_shot_call_that_timed_out_keeps_its_lease,
        guard_outlives_a_transfer_that_is_dropped_in_flight,
        guard_lasts_from_post_to_post,
        transfer_outlives_a_cache_that_keeps_nothing,
        dropped_transfers_keep_their_leases_under_contention,
        idle_transfer_holds_no_lease_and_then_finds_its_key_revoked: Kind::ALL,
        post_follows_a_mapping_that_has_moved: Kind::ALL,
        exporters_death_in_flight_fails_every_kind_of_wait: Kind::ALL,
        death_is_seen_before_the_link_has_closed,
        transfer_posted_straight_after_the_kill_fails,
    ]
}

fn assert_revocation_waits_for(gate: Gate, scene: &Scene) {
    let shared = &scene.sides.shared;
    scene.exporter.run(shared.registration, |registration| {
        let outcome = registration.get().revoke(5 * MOMENT);
        assert!(matches!(outcome, Err(Error::StillLeased { .. })), "{outcome:?}");
    });
    scene.importer.run(gate, Gate::open);
    scene.exporter.revoke_and_free(shared);
    scene.run(|sides| sides.assert_all_was_read());
    scene.world.assert_no_early_free();
}

fn revocation_waits_for_a_transfer_that_timed_out_and_was_dropped(kind: Kind) {
    let scene = Scene::on(World::new(), kind);
    let (transfer, gate) = scene.start_stuck_read();
    scene.importer.run(transfer, |transfer| assert_stays_in_flight(&transfer.take()));
    assert_revocation_waits_for(gate, &scene);
}

fn one_shot_call_that_timed_out_keeps_its_lease() {
    let scene = Scene::new();
    scene.importer.read(&scene.sides.shared);
    let gate = scene.run(|sides| {
        let (gate, key) = (Gate::new(), &sides.shared.key);
        // SAFETY: the memory is never freed.
        let read =
            unsafe { cache().read(key, 0, sides.local.ptr, Post::after(&gate.stream), MOMENT) };
        assert!(matches!(read, Err(Error::Timeout { .. })), "{read:?}");
        gate
    });
    assert_revocation_waits_for(gate, &scene);
}

fn guard_outlives_a_transfer_that_is_dropped_in_flight() {
    Scene::new().run(|sides| {
        let buffer = Arc::new(SharedBuffer::new(0, LEN).unwrap());
        let (early, late) = (Arc::downgrade(&buffer), Arc::new(()));
        let block = Block { local_ptr: buffer.ptr(), ..sides.block(0, 0, LEN as u64) };
        let (mut transfer, gate) = (sides.prepare(Op::Read, [block]), Gate::new());
        transfer.keep_alive(buffer);
        transfer.post(Post::after(&gate.stream)).unwrap();
        transfer.keep_alive(late.clone());
        assert_stays_in_flight(&transfer);
        drop(transfer);

        let holders = || (early.strong_count(), Arc::strong_count(&late) - 1);
        assert_eq!(holders(), (1, 1));
        gate.open();
        eventually("both guards are dropped", || holders() == (0, 0));
    });
}

fn guard_lasts_from_post_to_post() {
    Scene::new().run(|sides| {
        let (mut transfer, guard) = (sides.whole(Op::Read), Arc::new(()));
        transfer.keep_alive(guard.clone());
        complete(&transfer);
        let gate = Gate::new();
        transfer.post(Post::after(&gate.stream)).unwrap();
        drop(transfer);
        assert_eq!(Arc::strong_count(&guard), 2);
        gate.open();
        eventually("the guard is dropped", || Arc::strong_count(&guard) == 1);
    });
}

fn cache_that_keeps_nothing() -> RegionCache {
    RegionCache::with_limits(Limits { max_regions: 0, ..Limits::default() }).unwrap()
}

fn transfer_outlives_a_cache_that_keeps_nothing() {
    let scene = Scene::new();
    let driver = scene.importer.controls();
    driver.pause_streams();
    scene.run(|sides| {
        let (keys, all) = ([&*sides.shared.key], [sides.block(0, 0, LEN as u64)]);
        // SAFETY: the memory is never freed.
        let transfer =
            unsafe { Transfer::prepare(&cache_that_keeps_nothing(), Op::Read, 0, &keys, all) };
        transfer.unwrap().post(Post::now()).unwrap();
    });
    assert_eq!(driver.resources().legacy_mappings, 1);
    driver.resume_streams();
    scene.importer.eventually_maps_nothing();
    scene.run(|sides| sides.assert_all_was_read());
}

fn dropped_transfers_keep_their_leases_under_contention() {
    let scene = Scene::new();
    scene.run(|sides| {
        let (cache, keys, guard) = (cache_that_keeps_nothing(), [&*sides.shared.key], Arc::new(()));
        let blocks = sides.scattered(1000, 2048);
        let post_all = |blocks: &[Block]| {
            for (i, block) in blocks.iter().enumerate() {
                // SAFETY: the memory is never freed.
                let prepared = unsafe { Transfer::prepare(&cache, Op::Read, 0, &keys, [block]) };
                let mut transfer = prepared.unwrap();
                transfer.keep_alive(guard.clone());
                transfer.post(Post::now()).unwrap();
                if i % 3 == 0 {
                    transfer.wait(LONG).unwrap();
                }
            }
        };
        std::thread::scope(|scope| {
            blocks.chunks(250).for_each(|share| _ = scope.spawn(|| post_all(share)));
        });
        eventually("every guard is dropped", || Arc::strong_count(&guard) == 1);
        sides.assert_read(&blocks);
        assert_eq!(cache.stats().unwrap().total.leased_regions, 0);
    });
    scene.importer.eventually_maps_nothing();
}

fn idle_transfer_holds_no_lease_and_then_finds_its_key_revoked(kind: Kind) {
    let scene = Scene::on(World::new(), kind);
    let transfers = scene.run(|sides| {
        let [fresh, used] = [(); 2].map(|()| sides.whole(Op::Read));
        complete(&used);
        assert_eq!(leased_regions(), 0);
        sides.reset_local();
        hold([fresh, used])
    });
    scene.exporter.revoke_and_free(&scene.sides.shared);
    scene.importer.run(transfers, |transfers| {
        for transfer in transfers.get().iter() {
            assert!(matches!(transfer.post(Post::now()), Err(Error::Revoked)));
            assert!(matches!(transfer.wait(LONG), Err(Error::Revoked)));
        }
    });
    scene.run(|sides| sides.assert_read(&[]));
}

fn post_follows_a_mapping_that_has_moved(kind: Kind) {
    let scene = Scene::on(World::new(), kind);
    let [steady, intruder] = [(); 2].map(|()| scene.exporter.share(kind, LEN));
    scene.importer.run((scene.sides.clone(), steady, intruder), |(sides, steady, intruder)| {
        let (moving, address) = (&sides.shared.key, |key| cache().map(key, 0).unwrap().ptr());
        let _steady = cache().map(&steady.key, 0).unwrap();
        let blocks = [(0, 1), (1, 0), (2, 1)]
            .map(|(i, key_index)| Block { key_index, ..sides.block(100 * i, 1000 * i, 100) });
        let keys = [&*steady.key, moving];
        // SAFETY: the memory is never freed.
        let transfer = unsafe { Transfer::prepare(cache(), Op::Read, 0, &keys, blocks) }.unwrap();

        let old = address(moving);
        assert_eq!(cache().trim().unwrap().closed, 1);
        let intruder = cache().map(&intruder.key, 0).unwrap();
        assert!(is_real() || intruder.ptr() == old, "the simulator reuses addresses");

        let (moved, stayed) = (sides.first_remote_bytes(), testkit::pattern(steady.seed, LEN));
        let expected = [&moved[..100], &stayed[1000..1100], &moved[2000..2100]].concat();
        for _ in 0..2 {
            sides.reset_local();
            complete(&transfer);
            assert_eq!(sides.local.read(0, 300), expected);
        }
    });
}

#[track_caller]
fn assert_peer_gone<T: std::fmt::Debug>(outcome: Result<T, Error>) {
    assert!(matches!(outcome, Err(Error::PeerGone { .. })), "{outcome:?}");
}

fn exporters_death_in_flight_fails_every_kind_of_wait(kind: Kind) {
    let scene = Scene::on(World::new(), kind);
    let stuck = scene.run(|sides| {
        let (transfer, gate) = (sides.whole(Op::Write), Gate::new());
        transfer.post(Post::after(&gate.stream).event(5)).unwrap();
        (hold(transfer), gate)
    });
    scene.exporter.kill();
    scene.importer.run(stuck, |(transfer, gate)| {
        let transfer = transfer.get();
        assert_peer_gone(block_on(transfer.into_future(), || gate.open()));
        assert_peer_gone(transfer.poll());
        assert_peer_gone(transfer.wait(LONG));
        let mut events = std::iter::from_fn(|| Events::global().unwrap().next(LONG).unwrap());
        let end = events.find(|event| matches!(event, Event::TransferDone { .. }));
        let told = matches!(
            end,
            Some(Event::TransferDone { tag: 5, error: Some(Error::PeerGone { .. }) })
        );
        assert!(told, "{end:?}");
    });
    scene.importer.eventually_maps_nothing();
}

fn death_is_seen_before_the_link_has_closed() {
    let scene = Scene::new();
    let stuck = scene.start_stuck_read();
    // A child that no fork handler hears of keeps the link open, until the test hangs up on it.
    // SAFETY: the child makes only system calls, on memory of its own stack.
    scene.exporter.run((), |()| unsafe {
        if libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0usize, 0usize, 0usize, 0usize) == 0 {
            libc::poll(&mut libc::pollfd { fd: 0, events: libc::POLLRDHUP, revents: 0 }, 1, -1);
            libc::_exit(0);
        }
    });
    scene.exporter.kill();
    scene.importer.run(stuck, |(transfer, gate)| {
        gate.open();
        assert_peer_gone(transfer.get().wait(LONG));
    });
}

fn transfer_posted_straight_after_the_kill_fails() {
    use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
    let scene = Scene::new();
    scene.importer.run((scene.sides.clone(), scene.exporter.pid()), |(sides, pid)| {
        let transfer = sides.prepare(Op::Read, [sides.block(0, 0, 8)]);
        complete(&transfer);
        let exporter = pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty()).unwrap();
        pidfd_send_signal(&exporter, Signal::KILL).unwrap();
        assert!(super::scene::is_readable(&exporter, LONG));

        assert_peer_gone(transfer.post(Post::now()).and_then(|()| transfer.wait(LONG)));
        // SAFETY: the memory is never freed.
        assert_peer_gone(unsafe {
            cache().read(&sides.shared.key, 0, sides.local.ptr, Post::now(), LONG)
        });
    });
}
