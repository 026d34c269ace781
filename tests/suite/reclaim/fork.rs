//! Processes that fork, as data loaders do. The simulator reports any driver call in a child.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use cuda_ipc_cache::{
    Block, Error, Events, Kind, Limits, Mailbox, Notifier, Op, Post, RegionCache, Result, Shared,
    SharedBuffer, Transfer, collect, key_for, register,
};
use testkit::{Held, HostStream, Process, Test, World, cache, hold, pattern, tests};

use super::steps::{BRIEFLY, LEN, PATIENTLY, Steps};

pub fn tests() -> Vec<Test> {
    tests![
        every_call_in_a_child_gives_a_typed_error,
        a_child_that_drops_everything_and_exits_harms_nothing: Kind::ALL,
        a_child_does_not_hide_the_death_of_an_importer: Kind::ALL,
        a_child_does_not_hide_the_death_of_an_exporter: Kind::ALL,
        a_child_leaves_its_parents_share_open,
        a_child_leaves_its_parents_socket_file,
    ]
}

/// Runs `body` in a forked child, which then exits normally, and waits for that.
fn in_child(body: impl FnOnce()) {
    let mut status = -1;
    // SAFETY: the other threads are the library's and the driver's, which answer for their locks.
    match unsafe { libc::fork() } {
        0 => std::process::exit(catch_unwind(AssertUnwindSafe(body)).is_err().into()),
        // SAFETY: the pid is that of the child.
        pid => assert_eq!(unsafe { libc::waitpid(pid, &mut status, 0) }, pid),
    }
    assert_eq!(status, 0, "the child failed");
}

/// A forked child that lives until it is dropped.
struct Survivor(libc::pid_t);

impl Survivor {
    fn of(parent: &Process) -> Self {
        Self(parent.run((), |()| {
            let (mut here, mut there) = UnixStream::pair().unwrap();
            // SAFETY: the child only writes and sleeps.
            let pid = unsafe { libc::fork() };
            if pid == 0 {
                there.write_all(b"!").unwrap();
                std::thread::sleep(10 * testkit::PATIENCE);
                std::process::abort();
            }
            assert!(pid > 0);
            here.read_exact(&mut [0]).unwrap();
            pid
        }))
    }
}

impl Drop for Survivor {
    fn drop(&mut self) {
        // SAFETY: the child sleeps for longer than any test lasts, so the pid is still its own.
        unsafe { libc::kill(self.0, libc::SIGKILL) };
    }
}

fn read_into(local: &SharedBuffer, key: &cuda_ipc_cache::RemoteKey) -> Result<Transfer> {
    let block = Block { local_ptr: local.ptr(), remote_offset: 0, len: LEN as u64, key_index: 0 };
    // SAFETY: callers keep `local` for as long as the transfer is in flight.
    unsafe { Transfer::prepare(RegionCache::global()?, Op::Read, 0, &[key], [block]) }
}

fn a_child_leaves_its_parents_share_open() {
    let world = World::new();
    let (sender, parent) = world.pair();
    let bytes = sender.send_buffer(LEN);

    let _opened = parent.run(bytes, |bytes| {
        // The second hold goes through the ring, which no child inherits.
        let open = |()| Shared::from_bytes(&bytes).unwrap().open(None, PATIENTLY).unwrap();
        let [_, opened] = [(); 2].map(open);
        let mut opened = Some(opened);
        in_child(|| assert!(opened.take().unwrap().key(0).is_some()));
        hold(opened)
    });

    sender.run((), |()| {
        cuda_ipc_cache::reclaim(PATIENTLY).unwrap();
        assert_eq!(cache().stats().unwrap().shares.live, 1);
    });
}

fn every_call_in_a_child_gives_a_typed_error() {
    let world = World::new();
    let (exporter, parent) = world.pair();
    let shared = exporter.share(Kind::Legacy, LEN);

    parent.run(shared.key, |key| {
        let (cache, events) = (cache(), Events::global().unwrap());
        let (mapping, buffer) = (cache.map(&key, 0).unwrap(), SharedBuffer::new(0, LEN).unwrap());
        let (transfer, mailbox) = (read_into(&buffer, &key).unwrap(), Mailbox::new().unwrap());
        let notifier = Notifier::connect(&mailbox.address()).unwrap();
        in_child(|| {
            let outcomes = [
                cache.map(&key, 0).err(),
                cache.try_map(&key, 0).err(),
                cache.prefetch([&*key], 0).err(),
                cache.release_peer(key.exporter()).err(),
                cache.trim().err(),
                cache.stats().err(),
                RegionCache::global().err(),
                RegionCache::with_limits(Limits::default()).err(),
                mapping.check().err(),
                mapping.read(0, &mut [0]).err(),
                mapping.write(0, &[0]).err(),
                SharedBuffer::new(0, LEN).err(),
                buffer.read(0, &mut [0]).err(),
                buffer.registration().revoke(BRIEFLY).err(),
                testkit::portable_key(buffer.registration()).err(),
                // SAFETY: the buffer outlives the result.
                unsafe { register(buffer.ptr(), LEN) }.err(),
                // SAFETY: the key goes to nobody.
                unsafe { key_for(buffer.ptr(), LEN) }.err(),
                collect().err(),
                read_into(&buffer, &key).err(),
                transfer.post(Post::now()).err(),
                transfer.wait(BRIEFLY).err(),
                events.next(Duration::ZERO).err(),
                mailbox.receive(Duration::ZERO).err(),
                notifier.send(b"", BRIEFLY).err(),
                cuda_ipc_cache::forget_device(0).err(),
                cuda_ipc_cache::shutdown().err(),
            ];
            for (i, error) in outcomes.iter().enumerate() {
                assert!(matches!(error, Some(Error::Forked)), "call {i} gave {error:?}");
            }
            assert!(!cuda_ipc_cache::is_initialized());
        });
    });
}

fn a_child_that_drops_everything_and_exits_harms_nothing(kind: Kind) {
    let world = World::new();
    let (peer, parent) = world.pair();
    let (theirs, own) = (peer.share(kind, LEN), parent.share(kind, LEN));
    let (lease, peers_lease) = (parent.lease(&theirs), peer.lease(&own));
    let things: Held<_> = parent.run((theirs.key.clone(), kind), |(key, kind)| {
        let buffer = SharedBuffer::with_kind(kind, 0, LEN).unwrap();
        let transfer = read_into(&buffer, &key).unwrap();
        transfer.post(Post::now()).unwrap();
        let second = RegionCache::with_limits(Limits::default()).unwrap();
        hold((second.map(&key, 0).unwrap(), second, transfer, buffer, Mailbox::new().unwrap()))
    });

    parent.run((things, lease, own.registration), |(things, lease, registration)| {
        let stream = HostStream::new(0);
        in_child(|| {
            drop((things.take(), registration.take()));
            lease.take().release_after(&stream);
        });
    });

    parent.check(&theirs, lease);
    parent.run((things, theirs.seed), |(things, seed)| {
        let (.., transfer, buffer, _) = things.take();
        let mut bytes = vec![0; LEN];
        transfer.wait(PATIENTLY).and_then(|()| buffer.read(0, &mut bytes)).unwrap();
        assert!(bytes == pattern(seed, LEN));
    });
    // Both links still carry grants, and neither has lost one.
    parent.read(&peer.share(kind, LEN));
    peer.read(&parent.share(kind, LEN));
    assert_eq!(peer.status_of(peers_lease), "Ok");
    assert_eq!(peer.revoke(&theirs, BRIEFLY), [parent.peer()]);
    parent.return_from_main(0).assert_silent(0);
}

fn a_child_does_not_hide_the_death_of_an_importer(kind: Kind) {
    let world = World::new();
    let exporter = world.process("exporter").set("PEER_TIMEOUT", "inf").spawn();
    let importer = world.spawn("importer");
    let shared = exporter.share(kind, LEN);
    importer.lease(&shared);
    let _child = Survivor::of(&importer);
    assert_eq!(exporter.revoke(&shared, BRIEFLY), [importer.peer()]);

    importer.kill();

    exporter.revoke_and_free(&shared);
    world.assert_no_early_free();
}

fn a_child_does_not_hide_the_death_of_an_exporter(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, LEN);
    importer.read(&shared);
    let _child = Survivor::of(&exporter);

    exporter.kill();

    importer.eventually_maps_nothing();
    assert_eq!(importer.fails_to_map(&shared.key).0, "PeerGone");
}

fn a_child_leaves_its_parents_socket_file() {
    let world = World::new();
    let sockets = world.dir().join("sockets");
    let parent = world.process("parent").set("SOCKET_DIR", &sockets).spawn();
    parent.share(Kind::Legacy, LEN);

    parent.run((), |()| in_child(|| {}));

    assert_eq!(std::fs::read_dir(sockets).unwrap().count(), 1);
}
