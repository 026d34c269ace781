//! What keeps a sender's memory alive, and when it comes back.

use std::time::Duration;

use cuda_ipc_cache::{ErrorKind, Kind, ShareOptions, Shared, cancel_unopened, processes};
use testkit::{HostStream, Key, Test, World, cache, eventually, hold, pattern, tests};

use super::steps::{Block, LEN, PATIENTLY, Steps, bytes_of};

pub fn tests() -> Vec<Test> {
    tests![
        queued_temporaries_arrive_and_their_blocks_come_back: Kind::ALL,
        a_dead_receiver_holds_nothing: Kind::ALL,
        several_ranks_open_one_message_while_the_share_lives,
        a_hold_that_crosses_the_last_release_wins_or_fails_cleanly,
        a_receiver_passes_a_share_on,
        a_copy_that_is_dropped_unopened_is_given_up,
        an_unopened_copy_shows_is_warned_of_once_and_can_be_cancelled,
        a_failed_open_loses_nothing,
        nothing_is_kept_for_an_allocation_that_nobody_has_mapped,
        keys_last_as_long_as_the_share_and_their_leases_hold_it: Kind::ALL,
        work_queued_on_a_share_keeps_it,
        pool_memory_is_unmapped_before_its_owner_is_dropped: [Kind::PoolFd, Kind::PoolFabric],
    ]
}

fn queued_temporaries_arrive_and_their_blocks_come_back(kind: Kind) {
    let world = World::new();
    let (sender, receiver) = world.pair();
    for round in 0..3 {
        let queue = Vec::from_iter((0..10).map(|at| sender.send(kind, 10 * round + at)));
        for (at, bytes) in (0..).zip(queue) {
            receiver.release(receiver.open(&bytes, 10 * round + at));
        }
    }
    sender.eventually_has_all_blocks();
    receiver.eventually_maps_nothing();
    assert_eq!(sender.shares(), (0, 0));
}

fn a_dead_receiver_holds_nothing(kind: Kind) {
    let world = World::new();
    let (sender, receiver) = world.pair();
    receiver.open(&sender.send(kind, 1), 1);
    assert_eq!(sender.blocks_in_use(), 1);
    receiver.kill();
    sender.eventually_has_all_blocks();
}

fn several_ranks_open_one_message_while_the_share_lives() {
    let world = World::new();
    let [sender, first, second] = ["sender", "first", "second"].map(|name| world.spawn(name));
    let bytes = sender.send(Kind::Legacy, 1);
    let (one, two) = (first.open(&bytes, 1), second.open(&bytes, 1));
    first.release(one);
    assert_eq!(sender.blocks_in_use(), 1);
    first.release(first.open(&bytes, 1));
    second.release(two);
    sender.eventually_has_all_blocks();

    // The block has another share now.
    let next = sender.send(Kind::Legacy, 2);
    assert_eq!(first.fails_to_open(&bytes), "Revoked");
    first.open(&next, 2);
}

/// The stopped sender finds the release first, and the other rank's hold only after it.
fn a_hold_that_crosses_the_last_release_wins_or_fails_cleanly() {
    let world = World::new();
    let [sender, first, second] = ["sender", "first", "second"].map(|name| world.spawn(name));
    let warm = sender.send(Kind::Legacy, 1);
    let _links = (first.open(&warm, 1), second.open(&warm, 1));
    let bytes = sender.send(Kind::Legacy, 2);

    sender.stop();
    first.release(first.open(&bytes, 2));
    let late = second.open(&bytes, 2);
    sender.signal(libc::SIGCONT);

    assert_eq!(sender.blocks_in_use(), 2);
    second.run(late, |late| assert!(bytes_of(&late.take(), 0) == pattern(2, LEN)));
    assert_eq!(sender.blocks_in_use(), 1);
}

fn a_receiver_passes_a_share_on() {
    let world = World::new();
    let [sender, router, receiver] = ["sender", "router", "receiver"].map(|name| world.spawn(name));
    let copies = router.run(sender.send(Kind::VmmFd, 1), |bytes| {
        let shared = Shared::from_bytes(&bytes).unwrap();
        [(); 2].map(|()| shared.to_bytes().unwrap())
    });
    router.kill();

    for copy in copies {
        assert_eq!(sender.blocks_in_use(), 1);
        receiver.release(receiver.open(&copy, 1));
    }
    sender.eventually_has_all_blocks();
}

fn a_copy_that_is_dropped_unopened_is_given_up() {
    let world = World::new();
    let (sender, receiver) = world.pair();
    let discard = |bytes: Vec<u8>| drop(Shared::from_bytes(&bytes).unwrap());
    receiver.run(sender.send(Kind::Legacy, 1), discard);
    sender.eventually_has_all_blocks();
    assert!(!receiver.run((), |()| cuda_ipc_cache::is_initialized()));

    // And over a link.
    receiver.release(receiver.open(&sender.send(Kind::Legacy, 2), 2));
    receiver.run(sender.send(Kind::Legacy, 3), discard);
    sender.eventually_has_all_blocks();
}

fn an_unopened_copy_shows_is_warned_of_once_and_can_be_cancelled() {
    let world = World::new();
    let sender = world.process("sender").set("HANG_SOFT", "100ms").spawn();
    let receiver = world.spawn("receiver");
    let warnings =
        || sender.logs().iter().filter(|line| line.contains("nobody has opened")).count();
    let [lost, late] = [1, 2].map(|seed| {
        let bytes = sender.send(Kind::Legacy, seed);
        eventually("it is warned of", || warnings() == seed as usize);
        bytes
    });
    assert!(sender.logs().iter().all(|line| !line.contains("2 shares")), "one was warned of twice");
    let all = processes(None, PATIENTLY / 30).unwrap();
    let status =
        all.iter().find(|(peer, _)| peer.pid == Some(sender.pid())).unwrap().1.as_ref().unwrap();
    assert_eq!(
        (status.shares.live, status.shares.bytes, status.shares.unopened),
        (2, 2 * LEN as u64, 2)
    );

    receiver.release(receiver.open(&late, 2));
    let cancelled =
        sender.run((), |()| [PATIENTLY, Duration::ZERO].map(|age| cancel_unopened(age).unwrap()));
    assert_eq!(cancelled, [0, 1]);
    sender.eventually_has_all_blocks();
    assert_eq!(receiver.fails_to_open(&lost), "Revoked");

    sender.run((), |()| {
        let shared = Block::filled(Kind::Legacy, 3).share(ShareOptions::new());
        shared.to_bytes().unwrap();
        shared.cancel();
    });
    sender.eventually_has_all_blocks();
}

fn nothing_is_kept_for_an_allocation_that_nobody_has_mapped() {
    World::new().spawn("sender").run((), |()| {
        let memory = testkit::Memory::new(Kind::Legacy, 0, 2 * LEN);
        // SAFETY: the memory is freed after both have ended.
        let (registration, shared) = unsafe {
            let shared = cuda_ipc_cache::share(&[(memory.ptr, LEN)], ShareOptions::new(), ());
            (cuda_ipc_cache::register(memory.ptr, LEN).unwrap(), shared.unwrap())
        };
        drop(shared);
        eventually("the share has ended", || cache().stats().unwrap().shares.live == 0);
        registration.close().unwrap();

        memory.free();
        assert_eq!(cuda_ipc_cache::collect().unwrap(), 0, "a registration was left");
    });
}

fn a_failed_open_loses_nothing() {
    let world = World::new();
    let (sender, receiver) = world.pair();
    let shared = receiver.run(sender.send(Kind::Legacy, 1), |bytes| {
        let shared = Shared::from_bytes(&bytes).unwrap();
        assert_eq!(
            shared.open(Some(99), PATIENTLY).unwrap_err().kind(),
            ErrorKind::InvalidArgument
        );
        hold(shared)
    });
    assert_eq!(sender.blocks_in_use(), 1);

    receiver.run(shared, |shared| {
        assert!(bytes_of(&shared.get().open(None, PATIENTLY).unwrap(), 0) == pattern(1, LEN));
    });
    sender.eventually_has_all_blocks();
}

fn keys_last_as_long_as_the_share_and_their_leases_hold_it(kind: Kind) {
    let world = World::new();
    let [sender, receiver, third] = ["sender", "receiver", "third"].map(|name| world.spawn(name));
    let (shared, key) = receiver.run(sender.send(kind, 1), |bytes| {
        let shared = Shared::from_bytes(&bytes).unwrap();
        let key = shared.keys(PATIENTLY).unwrap().remove(0).unwrap();
        (hold(shared), Key(key))
    });
    let lease = third.run(key.clone(), |key| hold(cache().map(&key, 0).unwrap()));

    receiver.release(shared);
    eventually("the key is revoked", || third.run(lease, |lease| lease.get().check().is_err()));
    assert_eq!(receiver.fails_to_map(&key).0, "Revoked");
    third.run(lease, |lease| {
        let mut bytes = vec![0; LEN];
        lease.take().read(0, &mut bytes).unwrap();
        assert!(bytes == pattern(1, LEN));
    });
    sender.eventually_has_all_blocks();
}

fn work_queued_on_a_share_keeps_it() {
    let world = World::new();
    let (sender, receiver) = world.pair();
    let [named, unnamed] = [1, 2].map(|seed| receiver.open(&sender.send(Kind::Legacy, seed), seed));
    receiver.controls().pause_streams();
    receiver.run((named, unnamed), |(named, unnamed)| {
        let (stream, _context) = (HostStream::new(0), testkit::InContext::of(0));
        let [from, to] = [named, unnamed].map(|it| it.get().range(0).unwrap().ptr);
        testkit::cu!(cuMemcpyDtoDAsync_v2(to, from, LEN, stream.0));
        named.take().release_after(&stream);
        unnamed.take().release_after_all_work();
    });
    assert_eq!(sender.blocks_in_use(), 2);
    receiver.controls().resume_streams();
    sender.eventually_has_all_blocks();
}

fn pool_memory_is_unmapped_before_its_owner_is_dropped(kind: Kind) {
    struct Free(testkit::Memory);
    impl Drop for Free {
        fn drop(&mut self) {
            self.0.free();
        }
    }
    let world = World::new();
    let (sender, receiver) = world.pair();
    receiver.controls().delay("cuMemFree_v2", super::steps::BRIEFLY);
    let bytes = sender.run(kind, |kind| {
        let memory = testkit::Memory::new(kind, 0, 2 * LEN).fill(1);
        let options = ShareOptions::new().assume_caching_allocator();
        // SAFETY: the owner frees it.
        unsafe { cuda_ipc_cache::share(&[(memory.ptr, LEN)], options, Free(memory)) }
            .unwrap()
            .to_bytes()
            .unwrap()
    });
    receiver.release(receiver.open(&bytes, 1));
    eventually("it is freed", || sender.controls().resources().allocations == 0);
    world.assert_no_early_free();
}
