//! What one process's hang does to its peers.

use std::time::{Duration, Instant};

use cuda_ipc_cache::{Event, Events, Kind, shutdown, watchdog};
use testkit::{MIB, PATIENCE, Process, Test, World, cache, eventually, sim, tests};

use super::hangs::{self, HARD, assert_within, handled, patient, watched};
use super::stage::{await_log, outcome};

pub fn tests() -> Vec<Test> {
    tests![
        waits_on_a_stuck_peer_fail_at_once_and_work_again_when_it_recovers,
        one_stuck_rank_of_four_ends_them_all_with_137,
        by_default_all_four_are_told_and_none_is_killed,
        the_status_is_137_whatever_the_host_does_about_the_error,
        a_handler_may_end_the_process_itself,
    ]
}

const CLOSE: &str = "cuIpcCloseMemHandle";

fn waits_on_a_stuck_peer_fail_at_once_and_work_again_when_it_recovers() {
    const EXPORT: &str = "cuMemExportToShareableHandle";
    let world = World::simulated(&sim::Config::default());
    let (stuck, peer) = (watched(&world, "stuck").spawn(), patient(&world, "peer").spawn());
    let (theirs, ours) = (stuck.share(Kind::VmmFd, MIB), peer.share(Kind::Legacy, MIB));
    let lease = stuck.lease(&ours);
    let (address, _) = stuck.open_mailbox();
    peer.run((), |()| _ = Events::global().unwrap());
    hangs::set_handler(&peer);
    stuck.controls().hang(EXPORT);

    let waits = [
        peer.start(address, |address| {
            let notifier = testkit::connect(&address);
            outcome((0..2000).try_for_each(|_| notifier.send(b"unread", Duration::MAX)))
        }),
        peer.start(ours.registration, |held| outcome(held.get().revoke(Duration::MAX))),
        peer.start(theirs.key.clone(), |key| outcome(cache().map(&key, 0))),
    ];
    assert_eq!(waits.map(|wait| wait.wait()), ["Hung"; 3]);
    let (_, message) = peer.fails_to_map(&theirs.key);
    assert!(message.contains(EXPORT) && message.contains(&theirs.key.exporter().to_string()));
    peer.run(theirs.key.clone(), |key| {
        let event = Events::global().unwrap().next(PATIENCE).unwrap();
        assert!(matches!(event, Some(Event::PeerHung { peer }) if peer == key.exporter()));
    });

    stuck.controls().release(EXPORT);
    stuck.release(lease);
    eventually("the peer maps again", || {
        peer.run(theirs.key.clone(), |key| cache().map(&key, 0).is_ok())
    });
    eventually("the peer revokes again", || {
        peer.run(ours.registration, |held| held.get().revoke(PATIENCE / 2).is_ok())
    });
    // The two have a link in each direction, but there was one hang.
    assert_eq!(handled(&peer).len(), 1);
}

/// Four ranks, of which those that `linked` pairs map each other's memory.
fn ranks(world: &World, action: &str, linked: fn(usize, usize) -> bool) -> [Process; 4] {
    let ranks = [0, 1, 2, 3]
        .map(|rank| watched(world, &format!("rank {rank}")).set("HANG_ACTION", action).spawn());
    for (exporter, process) in ranks.iter().enumerate() {
        let shared = process.share(Kind::Legacy, MIB);
        (0..4).filter(|rank| linked(exporter, *rank)).for_each(|rank| ranks[rank].read(&shared));
    }
    ranks
}

/// Leaves `rank` stuck in a graceful shutdown.
fn hang_in_shutdown(rank: &Process) {
    rank.controls().hang(CLOSE);
    rank.start((), |()| _ = shutdown());
    eventually("the close hangs", || rank.controls().hung_threads(CLOSE) > 0);
}

fn one_stuck_rank_of_four_ends_them_all_with_137() {
    assert_within(HARD + Duration::from_secs(1), || {
        let world = World::simulated(&sim::Config { one_lock: true, ..Default::default() });
        // A chain, so that the last two hear of it only through the others.
        let ranks = ranks(&world, "exit", |exporter, importer| exporter == importer + 1);
        ranks.iter().for_each(hangs::print_unflushed);
        // Not even a handler that hangs keeps a process alive.
        ranks[1].run((), |()| watchdog::set_handler(|_| std::thread::sleep(PATIENCE)));
        let start = Instant::now();
        hang_in_shutdown(&ranks[0]);

        let endings = ranks.each_ref().map(Process::wait);
        let took = start.elapsed();
        assert!(took >= HARD && endings[0].stderr.contains("WARN possible hang"), "{endings:#?}");
        for ending in endings {
            assert_eq!((ending.status.code(), &*ending.stdout), (Some(137), "results\n"));
            let last = ending.logs.iter().find(|line| line.starts_with("ERROR")).unwrap();
            assert!(last.contains(CLOSE) && last.ends_with("exiting with status 137"), "{last}");
        }
        eventually("all GPU memory is free", || world.machine().memory_in_use() == 0);
        took
    });
}

fn by_default_all_four_are_told_and_none_is_killed() {
    let world = World::simulated(&sim::Config::default());
    // An empty setting is the default.
    let ranks = ranks(&world, "", |exporter, importer| exporter != importer);
    ranks.iter().for_each(hangs::set_handler);
    hang_in_shutdown(&ranks[0]);
    for rank in &ranks {
        assert!(handled(rank)[0].contains(CLOSE));
        await_log(rank, &["ERROR", CLOSE]);
    }
    // Longer than a process that is to be ended has.
    std::thread::sleep(Duration::from_secs(1));

    ranks[0].controls().release(CLOSE);
    assert_eq!(ranks.each_ref().map(|rank| rank.return_from_main(3).status.code()), [Some(3); 4]);
}

fn the_status_is_137_whatever_the_host_does_about_the_error() {
    let world = World::new();
    let exporter = world.spawn("exporter");
    let importer = watched(&world, "importer").set("HANG_ACTION", "exit").spawn();
    let key = exporter.share(Kind::Legacy, MIB).key;
    exporter.stop();
    importer.start::<_, ()>(key, |key| {
        watchdog::set_handler(|_| std::thread::sleep(PATIENCE));
        assert_eq!(outcome(cache().map(&key, 0)), "Hung");
        std::process::exit(0)
    });
    assert_eq!(importer.wait().status.code(), Some(137));
}

fn a_handler_may_end_the_process_itself() {
    let world = World::simulated(&sim::Config::default());
    let exporter = world.spawn("exporter");
    let importer = watched(&world, "importer").set("EXIT_TIMEOUT", "300ms").spawn();
    importer.read(&exporter.share(Kind::Legacy, MIB));
    importer.run((), |()| watchdog::set_handler(|_| std::process::exit(9)));
    importer.controls().hang(CLOSE);
    exporter.kill();
    let ending = importer.wait();
    assert_eq!(ending.status.code(), Some(9));
    assert!(ending.stderr.contains("ERROR this process is stuck"), "{ending:#?}");
}
