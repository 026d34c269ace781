//! New memory at the address of old memory.

use std::process::Command;

use cuda_ipc_cache::Kind;
use testkit::{
    MIB, Process, Shared, Test, World, close_call, eventually, is_real, open_call, skip, tests,
};

use super::steps::*;

/// The ways in which a driver can take new memory for old.
pub const CONFUSIONS: &[&str] = &[
    "identical_handles",
    "stale_open_gives_old_memory",
    "identical_handles,stale_open_gives_old_memory,one_close_unmaps_all",
];

pub fn tests() -> Vec<Test> {
    tests![
        memory_allocated_across_two_freed_ones_shows_its_own_bytes: Kind::ALL,
        the_new_open_waits_until_the_stale_import_has_closed: BY_ADDRESS,
        a_lease_on_freed_memory_holds_up_its_successor: BY_ADDRESS,
        old_and_new_chunks_are_mapped_side_by_side: VMM,
        a_restart_with_the_same_pid_address_and_buffer_id_is_another_peer: Kind::ALL,
    ]
}

/// Frees `old` without revoking it, and shares as much new memory.
fn replace(exporter: &Process, old: &[&Shared]) -> Shared {
    let memory: Vec<_> = old.iter().map(|old| old.memory).collect();
    let (first, len) = (memory[0], memory.iter().map(|memory| memory.len).sum());
    exporter.run(memory, |memory| memory.into_iter().for_each(|memory| memory.free()));
    let new = exporter.share(first.kind, len);
    if new.memory.ptr != first.ptr {
        assert!(is_real(), "the simulator reuses addresses");
        skip("the driver did not reuse the address");
    }
    new
}

fn memory_allocated_across_two_freed_ones_shows_its_own_bytes(kind: Kind) {
    on_each_side(CONFUSIONS, |world| {
        let (exporter, importer) = world.pair();
        let (a, b) = (exporter.share(kind, 2 * MIB), exporter.share(kind, 2 * MIB));
        importer.read(&a);
        importer.read(&b);

        importer.read(&replace(&exporter, &[&a, &b]));
        assert_eq!(importer.fails_to_map(&a.key).0, "Revoked");
        assert_eq!(importer.fails_to_map(&b.key).0, "Revoked");
    });
}

fn the_new_open_waits_until_the_stale_import_has_closed(kind: Kind) {
    on_each_side(CONFUSIONS, |world| {
        let (exporter, importer) = recorded_pair(world);
        let (controls, open, close) = (importer.controls(), open_call(kind), close_call(kind));
        let old = exporter.share(kind, 2 * MIB);
        importer.read(&old);

        controls.hang(close);
        let new = replace(&exporter, &[&old]);
        let map = importer.start(new, |new| new.check(&testkit::cache().map(&new.key, 0).unwrap()));
        eventually("the close has begun", || controls.hung_threads(close) == 1);
        importer.read(&exporter.share(Kind::VmmFd, 1));
        assert_eq!(controls.count(open), 1);
        controls.release(close);
        map.wait();
        assert_eq!(controls.count(open), 2);
    });
}

fn a_lease_on_freed_memory_holds_up_its_successor(kind: Kind) {
    on_each_side(CONFUSIONS, |world| {
        let (exporter, importer) = world.pair();
        let old = exporter.share(kind, 2 * MIB);
        let lease = importer.lease(&old);
        let new = replace(&exporter, &[&old]);

        let (error, message) = importer.fails_to_map(&new.key);
        assert_eq!(error, "StaleOverlap");
        assert!(message.contains("drop the old mappings"), "{message}");
        importer.release(lease);
        importer.read(&new);
    });
}

fn old_and_new_chunks_are_mapped_side_by_side(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let old = exporter.share(kind, 2 * MIB);
    let lease = importer.lease(&old);
    importer.read(&replace(&exporter, &[&old]));
    importer.run((old, lease), |(old, lease)| old.check(&lease.take()));
}

fn a_restart_with_the_same_pid_address_and_buffer_id_is_another_peer(kind: Kind) {
    const AS_PID_1: [&str; 5] =
        ["unshare", "--map-current-user", "--pid", "--fork", "--kill-child"];
    let tried = Command::new(AS_PID_1[0]).args(&AS_PID_1[1..]).arg("true").output();
    if !tried.is_ok_and(|output| output.status.success()) {
        skip("it needs to make a pid namespace");
    }
    let start = |world: &World, name| {
        let exporter = world.process(name).under(&AS_PID_1).spawn();
        let shared = exporter.share(kind, 2 * MIB);
        let names =
            exporter.run(shared.memory.ptr, |ptr| (std::process::id(), ptr, buffer_id(ptr)));
        (exporter, shared, names)
    };
    on_each_side(CONFUSIONS, |world| {
        let importer = world.spawn("importer");
        let (first_run, old, old_names) = start(world, "first run");
        importer.read(&old);

        // It sleeps through the restart, so it wakes with the old mapping open.
        importer.stop();
        // SAFETY: `_exit` has no preconditions.
        first_run.start_on_main::<(), ()>((), |()| unsafe { libc::_exit(0) });
        first_run.wait();
        let (_second_run, new, new_names) = start(world, "second run");
        assert!(is_real() || new_names == old_names, "{new_names:x?} after {old_names:x?}");
        importer.signal(libc::SIGCONT);

        importer.read(&new);
        eventually("the old mapping has gone", || {
            importer.run((), |()| totals(testkit::cache()).regions) == 1
        });
        assert_eq!(importer.fails_to_map(&old.key).0, "PeerGone");
    });
}
