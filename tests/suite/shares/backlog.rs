//! A sender that is stopped while its receivers go on, so that their requests pile up.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use cuda_ipc_cache::{ErrorKind, Kind, Shared, key_for};
use testkit::{Key, Test, World, cache, eventually, hold, pattern, skip, tests};

use super::steps::{BRIEFLY, LEN, PATIENTLY, Steps, areas, bytes_of};

pub fn tests() -> Vec<Test> {
    tests![
        hundreds_of_openings_need_no_room_in_the_socket,
        a_release_does_not_overtake_its_hold,
        a_release_in_the_socket_follows_its_hold_in_the_ring,
        a_copy_that_is_still_in_the_ring_outlives_its_router,
        a_hold_behind_thousands_of_requests_is_seen,
        a_copy_that_was_passed_on_outlives_a_router_with_a_full_socket,
        a_key_holds_its_share_though_the_sender_never_heard_of_it,
        a_first_contact_that_timed_out_does_not_fail_the_next,
    ]
}

/// Sends `count` packets that change nothing, if this copy has been opened.
fn pad(bytes: &[u8], count: usize) {
    (0..count).for_each(|_| drop(Shared::from_bytes(bytes).unwrap()));
}

/// Opens and drops a share until that has made as many requests as a ring holds.
fn fill_ring(bytes: &[u8]) {
    let shared = Shared::from_bytes(bytes).unwrap();
    (0..512).for_each(|_| drop(shared.open(None, PATIENTLY).unwrap()));
}

/// A socket holds some 280 packets.
fn hundreds_of_openings_need_no_room_in_the_socket() {
    let world = World::new();
    let (sender, receiver) = world.pair();
    let bytes = sender.send(Kind::Legacy, 1);
    let first = receiver.open(&bytes, 1);

    sender.stop();
    receiver.run(bytes, |bytes| fill_ring(&bytes));
    receiver.release(first);
    sender.signal(libc::SIGCONT);

    sender.eventually_has_all_blocks();
}

/// The hold finds the ring full, and is still on its way when the ring has room again.
fn a_release_does_not_overtake_its_hold() {
    let world = World::new();
    let (sender, receiver) = world.pair();
    let (warm, bytes) = (sender.send(Kind::Legacy, 1), sender.send(Kind::Legacy, 2));
    let first = receiver.open(&warm, 1);

    sender.stop();
    receiver.run((warm, bytes, sender.pid() as i32), |(warm, bytes, sender)| {
        fill_ring(&warm);
        pad(&warm, 20_000);
        let late = Shared::from_bytes(&bytes).unwrap();
        assert_eq!(late.open(None, Duration::ZERO).unwrap_err().kind(), ErrorKind::Timeout);
        // SAFETY: the test has yet to reap that process.
        unsafe { libc::kill(sender, libc::SIGCONT) };
        let opens = || Shared::from_bytes(&warm).unwrap().open(None, Duration::ZERO).is_ok();
        eventually("the ring has room", opens);
        drop(late);
    });
    receiver.release(first);

    sender.eventually_has_all_blocks();
}

/// Clears the ring's request for a wake, as it is between two of the sender's polls.
fn as_between_polls((): ()) {
    let ring = areas().into_iter().find(|area| area.name == "-ring").unwrap();
    // SAFETY: the flag has this offset in the mapping, and is only ever used atomically.
    unsafe { AtomicU32::from_ptr((ring.start + 128) as *mut u32) }.store(0, SeqCst);
}

fn a_release_in_the_socket_follows_its_hold_in_the_ring() {
    let world = World::new();
    let (sender, receiver) = world.pair();
    let (warm, bytes) = (sender.send(Kind::Legacy, 1), sender.send(Kind::Legacy, 2));
    let _first = receiver.open(&warm, 1);

    sender.stop();
    receiver.run((), as_between_polls);
    let opened = receiver.open(&bytes, 2);
    receiver.run(warm, |warm| fill_ring(&warm));
    receiver.release(opened);
    sender.signal(libc::SIGCONT);

    eventually("the second share has ended", || sender.shares().0 == 1);
}

fn a_copy_that_is_still_in_the_ring_outlives_its_router() {
    let world = World::new();
    let [sender, router, last] = ["sender", "router", "last"].map(|name| world.spawn(name));
    let (warm, bytes) = (sender.send(Kind::Legacy, 1), sender.send(Kind::Legacy, 2));
    let _first = router.open(&warm, 1);

    sender.stop();
    router.run((), as_between_polls);
    let _second = router.open(&bytes, 2);
    let passed_on = router.run(bytes, |bytes| {
        // Its drop would send a packet.
        ManuallyDrop::new(Shared::from_bytes(&bytes).unwrap()).to_bytes().unwrap()
    });
    router.kill();
    sender.signal(libc::SIGCONT);

    eventually("only that copy is left", || sender.shares() == (1, 1));
    last.release(last.open(&passed_on, 2));
    sender.eventually_has_all_blocks();
}

/// Gives every socket the room that `net.core.wmem_default` does on a tuned machine. Returns the most.
fn enlarge_sockets((): ()) -> i32 {
    let enlarge = |fd| {
        let (mut room, mut len) = (4i32 << 20, 4);
        // SAFETY: both calls take one `int`, and fail for an fd that is no socket.
        let failed = unsafe {
            libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_SNDBUF, (&raw const room).cast(), len);
            libc::getsockopt(
                fd,
                libc::SOL_SOCKET,
                libc::SO_SNDBUF,
                (&raw mut room).cast(),
                &mut len,
            )
        };
        if failed == 0 { room } else { 0 }
    };
    (3..64).map(enlarge).max().unwrap()
}

fn a_hold_behind_thousands_of_requests_is_seen() {
    let world = World::new();
    let [sender, first, second] = ["sender", "first", "second"].map(|name| world.spawn(name));
    let (warm, bytes) = (sender.send(Kind::Legacy, 1), sender.send(Kind::Legacy, 2));
    let (_link, early) = (second.open(&warm, 1), first.open(&bytes, 2));
    if second.run((), enlarge_sockets) < 8 << 20 {
        skip("net.core.wmem_max is below 4 MiB");
    }

    sender.stop();
    first.release(early);
    second.run(warm, |warm| {
        fill_ring(&warm);
        pad(&warm, 5000);
    });
    let late = second.open(&bytes, 2);
    sender.signal(libc::SIGCONT);

    assert_eq!(sender.blocks_in_use(), 2);
    second.run(late, |late| assert!(bytes_of(&late.take(), 0) == pattern(2, LEN)));
}

/// A copy takes three requests. They fill the ring first, and the padding chooses the one at which the socket is full.
fn a_copy_that_was_passed_on_outlives_a_router_with_a_full_socket() {
    (0..3).for_each(pass_on_until_full);
}

fn pass_on_until_full(padding: usize) {
    let world = World::new();
    let sender = world.spawn("sender");
    let router = world.process("router").set("PEER_TIMEOUT", "1s").spawn();
    let bytes = sender.send(Kind::Legacy, 1);
    router.open(&bytes, 1);
    assert_eq!(sender.blocks_in_use(), 1);

    sender.stop();
    let copies = router.run((bytes, padding), |(bytes, padding)| {
        pad(&bytes, padding);
        let shared = Shared::from_bytes(&bytes).unwrap();
        std::iter::from_fn(|| shared.to_bytes().ok()).count() as u64
    });
    router.kill();
    sender.signal(libc::SIGCONT);

    assert_eq!(sender.blocks_in_use(), 1);
    assert_eq!(sender.shares(), (1, copies));
}

fn a_key_holds_its_share_though_the_sender_never_heard_of_it() {
    let world = World::new();
    let [sender, receiver, third] = ["sender", "receiver", "third"].map(|name| world.spawn(name));
    let _link = third.open(&sender.send(Kind::Legacy, 1), 1);
    let bytes = sender.send(Kind::Legacy, 2);
    let opened = receiver.open(&bytes, 2);

    sender.stop();
    let key = receiver.run((bytes, opened), |(bytes, opened)| {
        pad(&bytes, 1000);
        // SAFETY: the key is revoked when the share ends.
        Key(unsafe { key_for(opened.get().range(0).unwrap().ptr, LEN) }.unwrap())
    });
    let lease = third.run(key, |key| hold(cache().map(&key, 0).unwrap()));
    receiver.kill();
    sender.signal(libc::SIGCONT);

    eventually("the share has ended", || sender.shares().0 == 1);
    third.run(lease, |lease| {
        eventually("the key is revoked", || lease.get().check().is_err());
        let mut bytes = vec![0; LEN];
        lease.take().read(0, &mut bytes).unwrap();
        assert!(bytes == pattern(2, LEN));
    });
}

fn a_first_contact_that_timed_out_does_not_fail_the_next() {
    let world = World::new();
    let sender = world.spawn("sender");
    let receiver = world.process("receiver").set("PEER_TIMEOUT", "1s").spawn();
    let (bytes, key) = (sender.send(Kind::Legacy, 1), sender.share(Kind::Legacy, LEN).key);

    sender.stop();
    receiver.run((bytes, key, sender.pid() as i32), |(bytes, key, sender)| {
        let shared = Shared::from_bytes(&bytes).unwrap();
        assert_eq!(shared.open(None, BRIEFLY).unwrap_err().kind(), ErrorKind::Timeout);
        // By the end of this, the request that the open has left behind has timed out too.
        assert_eq!(cache().map(&key, 0).unwrap_err().kind(), ErrorKind::Timeout);

        let mut opening = shared.start_open(None).unwrap();
        assert!(opening.wait(BRIEFLY).unwrap().is_none());
        // SAFETY: the test has yet to reap that process.
        unsafe { libc::kill(sender, libc::SIGCONT) };
        assert!(bytes_of(&opening.wait(PATIENTLY).unwrap().unwrap(), 0) == pattern(1, LEN));
    });
}
