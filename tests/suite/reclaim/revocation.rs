//! `revoke` and `revoke_all`.

use std::collections::HashSet;
use std::time::Duration;

use cuda_ipc_cache::{ErrorKind, Kind, register, revoke_all};
use testkit::{
    Key, MIB, Memory, Shared, Test, World, cache, close_call, eventually, hold, open_call,
    open_fds, tests,
};

use super::steps::{BRIEFLY, LEN, PATIENTLY, Steps, holders};

pub fn tests() -> Vec<Test> {
    tests![
        ok_follows_the_real_close: Kind::ALL,
        a_timeout_names_the_holders_and_may_be_repeated: Kind::ALL,
        revoking_one_registration_leaves_another_of_the_allocation: Kind::ALL,
        an_open_under_way_holds_the_revocation_up: Kind::ALL,
        a_dead_importer_counts_as_done: Kind::ALL,
        a_stopped_importer_never_counts_as_done_and_catches_up: Kind::ALL,
        a_stopped_importer_costs_one_timeout,
        many_registrations_are_revoked_in_one_round: Kind::ALL,
        a_stopped_importer_catches_up_with_thousands_of_revocations,
        a_lease_of_the_exporter_itself_counts: Kind::ALL,
        the_unmap_follows_the_importers_queued_work: Kind::ALL,
        memory_in_use_stays_flat_as_allocations_come_and_go: Kind::ALL,
    ]
}

fn ok_follows_the_real_close(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, LEN);
    importer.read(&shared);
    let close = close_call(kind);

    importer.controls().hang(close);
    exporter.revoke(&shared, Duration::ZERO);
    eventually("the close has begun", || importer.controls().hung_threads(close) == 1);
    assert_eq!(exporter.revoke(&shared, BRIEFLY), [importer.peer()]);

    importer.controls().release(close);
    assert_eq!(exporter.revoke(&shared, PATIENTLY), []);
    assert_eq!(importer.imports(), 0);
}

fn a_timeout_names_the_holders_and_may_be_repeated(kind: Kind) {
    let world = World::new();
    let [exporter, first, second, idle] = ["e", "first", "second", "idle"].map(|n| world.spawn(n));
    let shared = exporter.share(kind, LEN);
    let leases = [first.lease(&shared), second.lease(&shared)];
    idle.read(&shared);

    let mut both = [first.peer(), second.peer()];
    both.sort();
    eventually("only the leaseholders are named", || exporter.revoke(&shared, BRIEFLY) == both);
    let message = exporter.run(shared.registration, |registration| {
        let error = registration.get().revoke(BRIEFLY).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        error.to_string()
    });
    assert!(message.contains(&format!("pid {} ", first.pid())), "{message}");

    eventually("the leaseholder has heard", || first.status_of(leases[0]) == "Revoked");
    assert_eq!(first.fails_to_map(&shared.key).0, "Revoked");
    assert_eq!(idle.fails_to_map(&shared.key).0, "Revoked");
    first.check(&shared, leases[0]);
    first.release(leases[0]);
    eventually("one is left", || exporter.revoke(&shared, BRIEFLY) == [second.peer()]);

    second.release(leases[1]);
    assert_eq!(exporter.revoke(&shared, PATIENTLY), []);
    assert_eq!(exporter.revoke(&shared, Duration::ZERO), []);
    exporter.revoke_and_free(&shared);
    world.assert_no_early_free();
}

fn revoking_one_registration_leaves_another_of_the_allocation(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let first = exporter.share(kind, LEN);
    let second = exporter.run(first.clone(), |first| {
        // SAFETY: the memory is freed after both revocations.
        let registration = unsafe { register(first.memory.ptr, LEN) }.unwrap();
        Shared { key: Key::from(registration.key()), registration: hold(registration), ..first }
    });
    importer.read(&first);
    let lease = importer.lease(&second);

    assert_eq!(exporter.revoke(&first, PATIENTLY), []);
    assert_eq!(importer.fails_to_map(&first.key).0, "Revoked");
    assert_eq!(importer.status_of(lease), "Ok");
    importer.check(&second, lease);

    importer.release(lease);
    exporter.revoke_and_free(&second);
    world.assert_no_early_free();
}

fn an_open_under_way_holds_the_revocation_up(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, LEN);
    let open = open_call(kind);
    importer.controls().hang(open);
    let map = importer.start(shared.key.clone(), |key| {
        assert_eq!(cache().map(&key, 0).unwrap_err().kind(), ErrorKind::Revoked);
    });
    eventually("the open has begun", || importer.controls().hung_threads(open) == 1);

    assert_eq!(exporter.revoke(&shared, BRIEFLY), [importer.peer()]);
    // Answers come in order, so after this one the importer has heard of the revocation.
    let later = exporter.share(kind, LEN);
    exporter.revoke(&later, PATIENTLY);
    assert_eq!(importer.fails_to_map(&later.key).0, "Revoked");
    importer.controls().release(open);
    map.wait();

    assert_eq!(exporter.revoke(&shared, PATIENTLY), []);
    assert_eq!(importer.imports(), 0);
}

fn a_dead_importer_counts_as_done(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (awaited, later) = (exporter.share(kind, LEN), exporter.share(kind, LEN));
    let lease = importer.lease(&awaited);
    importer.lease(&later);

    let waiting = exporter.start(awaited.clone(), |shared| {
        shared.registration.get().revoke(PATIENTLY).unwrap();
        shared.memory.free();
    });
    eventually("the exporter waits", || importer.status_of(lease) == "Revoked");
    importer.kill();
    waiting.wait();

    exporter.revoke_and_free(&later);
    world.assert_no_early_free();
}

fn a_stopped_importer_never_counts_as_done_and_catches_up(kind: Kind) {
    let world = World::new();
    let exporter = world.process("exporter").set("PEER_TIMEOUT", "10ms").spawn();
    let importer = world.spawn("importer");
    let (leased, idle) = (exporter.share(kind, LEN), exporter.share(kind, LEN));
    let (lease, peer) = (importer.lease(&leased), importer.peer());
    importer.read(&idle);

    importer.stop();
    for _ in 0..5 {
        assert_eq!(exporter.revoke(&leased, BRIEFLY), [peer]);
        assert_eq!(exporter.revoke(&idle, BRIEFLY), [peer]);
    }

    importer.signal(libc::SIGCONT);
    exporter.revoke_and_free(&idle);
    assert_eq!(importer.status_of(lease), "Revoked");
    importer.check(&leased, lease);
    importer.release(lease);
    exporter.revoke_and_free(&leased);
    world.assert_no_early_free();
}

/// At a timeout each, the revocations would outlast the hang guard, and so would the drops.
fn a_stopped_importer_costs_one_timeout() {
    let world = World::new();
    let exporter = world.process("exporter").set("PEER_TIMEOUT", "1s").spawn();
    let importer = world.spawn("importer");
    let all = exporter.share_many(Kind::Legacy, 200);
    importer.read_all(&all);
    let peer = importer.peer();

    importer.stop();
    exporter.run((all, peer), |(all, peer)| {
        for shared in &all[..100] {
            assert_eq!(holders(shared.registration.get().revoke(Duration::from_secs(1))), [peer]);
        }
        all[100..].iter().for_each(|shared| drop(shared.registration.take()));
    });

    importer.signal(libc::SIGCONT);
    importer.eventually_maps_nothing();
}

fn many_registrations_are_revoked_in_one_round(kind: Kind) {
    let world = World::new();
    let [exporter, idle, holder] = ["exporter", "idle", "holder"].map(|name| world.spawn(name));
    let all = exporter.share_many(kind, 20);
    idle.read_all(&all);
    let leases = [holder.lease(&all[0]), holder.lease(&all[7])];
    let round = |timeout: Duration| {
        exporter.run((all.clone(), timeout.as_millis() as u64), |(all, millis)| {
            let all = Vec::from_iter(all.iter().map(|shared| shared.registration.get()));
            holders(revoke_all(all.iter().map(|it| &**it), Duration::from_millis(millis)))
        })
    };

    assert!(round(BRIEFLY).contains(&holder.peer()));
    idle.eventually_maps_nothing();
    eventually("the holder alone is named, once", || round(BRIEFLY) == [holder.peer()]);

    leases.into_iter().for_each(|lease| holder.release(lease));
    assert_eq!(round(PATIENTLY), []);
    exporter.run(all, |all| all.iter().for_each(|shared| shared.memory.free()));
    world.assert_no_early_free();
}

/// They are far more than a socket holds.
fn a_stopped_importer_catches_up_with_thousands_of_revocations() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (keys, registrations) = exporter.run((), |()| {
        let memory = Memory::new(Kind::Legacy, 0, LEN);
        // SAFETY: the memory is never freed.
        let all = Vec::from_iter((0..2000).map(|_| unsafe { register(memory.ptr, LEN) }.unwrap()));
        (Vec::from_iter(all.iter().map(|it| Key::from(it.key()))), hold(all))
    });
    importer.run(keys, |keys| cache().prefetch(keys.iter().map(|key| &key.0), 0).unwrap());

    importer.stop();
    exporter.run(registrations, |all| {
        all.get().iter().for_each(|it| assert_eq!(holders(it.revoke(Duration::ZERO)).len(), 1));
    });
    importer.signal(libc::SIGCONT);

    exporter.run(registrations, |all| revoke_all(&*all.get(), PATIENTLY).unwrap());
    assert_eq!(importer.figures().regions, 0);
}

fn a_lease_of_the_exporter_itself_counts(kind: Kind) {
    let world = World::new();
    let exporter = world.spawn("exporter");
    let shared = exporter.share(kind, LEN);
    let lease = exporter.lease(&shared);

    assert_eq!(exporter.revoke(&shared, BRIEFLY), [exporter.peer()]);
    exporter.release(lease);
    exporter.revoke_and_free(&shared);
}

fn the_unmap_follows_the_importers_queued_work(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, LEN);
    let queued = importer.queue_copy(&shared);

    exporter.revoke(&shared, Duration::ZERO);
    eventually("the importer has heard", || importer.figures().revocations == 1);
    assert_eq!(importer.fails_to_map(&shared.key).0, "Revoked");
    assert_eq!(exporter.revoke(&shared, BRIEFLY), [importer.peer()]);
    assert_eq!(importer.imports(), 1);

    importer.finish_copy(&shared, queued);
    exporter.revoke_and_free(&shared);
    world.assert_no_early_free();
}

fn memory_in_use_stays_flat_as_allocations_come_and_go(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let fds = || [&exporter, &importer].map(|process| process.run((), |()| open_fds()));
    let (mut addresses, mut fds_at_first) = (HashSet::new(), None);
    let mut last = exporter.share(kind, LEN);
    for round in 0..30 {
        let shared = exporter.run((kind, 2 * MIB * (1 + round)), |(kind, len)| {
            Shared::new(Memory::new(kind, 0, len), LEN)
        });
        addresses.insert(shared.memory.ptr);
        importer.read(&shared);
        exporter.revoke_and_free(&std::mem::replace(&mut last, shared));

        assert_eq!(world.machine().memory_in_use(), last.memory.len as u64);
        let most = *fds_at_first.get_or_insert_with(fds);
        eventually("no fd is kept", || fds().iter().zip(most).all(|(now, most)| *now <= most));
    }
    assert!(addresses.len() > 2);
    world.assert_no_early_free();
}
