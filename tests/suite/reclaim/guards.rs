//! What the socket lets in, and what a bad client or an impostor can cost. Each test speaks only to
//! the processes that it has started.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use cuda_ipc_cache::{ErrorKind, Kind};
use rustix::event::PollFlags;
use testkit::{MIB, Process, Test, World, cache, eventually, open_fds, tests};

use super::raw_socket::{self as raw, Meaning, RawSocket};
use super::steps::{BRIEFLY, LEN, Steps};
use crate::forged::{SECRET, SERIAL, forge};

pub fn tests() -> Vec<Test> {
    tests![
        a_key_with_a_wrong_secret_is_denied: Kind::ALL,
        a_stranger_gets_no_handle_and_ends_no_grant,
        garbage_closes_the_connection_and_leaves_no_fd,
        silent_connections_cost_few_fds_and_keep_nobody_out,
        a_client_that_does_not_read_is_held_back,
        reading_every_socket_lifts_no_limit_on_a_client_that_does_not_read,
        a_flood_keeps_no_importer_waiting,
        one_key_buys_a_bounded_number_of_grants,
        an_impostor_cannot_pass_for_a_dead_exporter,
        a_silent_impostor_costs_a_timeout,
    ]
}

fn fds(process: &Process) -> usize {
    process.run((), |()| open_fds())
}

fn heap_bytes(process: &Process) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    1024 * line.trim().trim_end_matches(" kB").parse::<usize>().unwrap()
}

fn a_key_with_a_wrong_secret_is_denied(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (given, withheld) = (exporter.share(kind, LEN), exporter.share(kind, LEN));
    let forged = [
        forge(&given.key, |bytes| bytes[SECRET.start] ^= 1),
        forge(&given.key, |bytes| bytes[SECRET.end - 1] ^= 1),
        forge(&withheld.key, |bytes| bytes[SECRET].fill(0)),
        forge(&given.key, |bytes| {
            bytes[SERIAL].copy_from_slice(&withheld.key.to_bytes()[SERIAL]);
        }),
    ];
    forged.iter().for_each(|key| assert_eq!(importer.fails_to_map(key).0, "Denied"));

    // Neither a link that has shown one secret, nor the entry of the true key, admits the others.
    importer.read(&given);
    forged[..3].iter().for_each(|key| assert_eq!(importer.fails_to_map(key).0, "Denied"));
    assert_eq!(importer.figures().opens, 1);
}

fn a_stranger_gets_no_handle_and_ends_no_grant() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(Kind::VmmFd, LEN);
    importer.lease(&shared);

    let stranger = RawSocket::connect(&shared.key);
    for grant in 0..50 {
        stranger.send(&raw::fetch(grant));
        stranger.send(&raw::release(grant));
        let reply = stranger.call(&raw::ask_without_secret(&shared.key, grant));
        assert_eq!((reply.meaning(), reply.fds), (Meaning::WrongSecret, 0));
        assert_eq!(reply.bytes[raw::REPLY_PROOF], [0; 16], "it learns no proof");
    }

    // The secret is all that it lacked.
    assert_eq!(stranger.call(&raw::ask(&shared.key, 1)).meaning(), Meaning::Welcome);
    let reply = stranger.receive().unwrap();
    assert_eq!((reply.meaning(), reply.fds), (Meaning::Granted, 1));
    stranger.send(&raw::release(1));
    // Packets are served in order, so this answer follows the release.
    stranger.call(&raw::ask_without_secret(&shared.key, 2));
    assert_eq!(exporter.revoke(&shared, BRIEFLY), [importer.peer()]);
}

fn garbage_closes_the_connection_and_leaves_no_fd() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (first, second) = (exporter.share(Kind::Legacy, LEN), exporter.share(Kind::Legacy, LEN));
    importer.read(&first);
    let (before, file) = (fds(&exporter), std::fs::File::open(world.dir()).unwrap());

    let mut rng = fastrand::Rng::with_seed(3);
    for round in 0..200 {
        let len = rng.choice([0, 2, 48, 51, 1000, 100_000]).unwrap();
        let mut garbage = Vec::from_iter((0..len).map(|_| rng.u8(..)));
        // Each kind of message, with lengths inside that claim gigabytes.
        garbage.iter_mut().take(1).for_each(|tag| *tag = round % 10);
        garbage.iter_mut().skip(1).take(12).for_each(|byte| *byte |= 0x80);
        let client = RawSocket::connect(&first.key);
        assert!(client.try_send(&garbage, &[file.as_fd(); 8]));
        assert!(client.receive().is_none(), "round {round}");
    }

    eventually("the fds are closed", || fds(&exporter) == before);
    importer.read(&second);
    exporter.return_from_main(0).assert_silent(0);
}

fn silent_connections_cost_few_fds_and_keep_nobody_out() {
    let world = World::new();
    let [exporter, early, late] = ["exporter", "early", "late"].map(|name| world.spawn(name));
    let shared = exporter.share(Kind::Legacy, LEN);
    let lease = early.lease(&shared);
    let before = fds(&exporter);

    let crowd = Vec::from_iter((0..300).map(|_| RawSocket::connect(&shared.key)));
    late.read(&shared);

    assert!(fds(&exporter) <= before + 65);
    assert_eq!(early.status_of(lease), "Ok");
    drop(crowd);
    eventually("the fds are closed", || fds(&exporter) == before + 1);
}

fn a_client_that_does_not_read_is_held_back() {
    for ask in [raw::ask, raw::ask_without_secret] {
        let world = World::new();
        let (exporter, importer) = world.pair();
        let [offered, first, second] = [(); 3].map(|()| exporter.share(Kind::VmmFd, LEN));
        importer.read(&first);
        let (fds_before, heap_before) = (fds(&exporter), heap_bytes(&exporter));

        let (client, mut sent) = (RawSocket::connect(&offered.key), 0);
        while client.is_ready(PollFlags::OUT, Duration::from_millis(500)) {
            sent += u64::from(client.try_send(&ask(&offered.key, sent), &[]));
            assert!(sent < 50_000, "the exporter goes on reading");
        }

        importer.read(&second);
        exporter.revoke_and_free(&first);
        assert!(heap_bytes(&exporter) < heap_before + 16 * MIB);
        eventually("only its socket is open", || fds(&exporter) <= fds_before + 1);
        // A socket holds no more packets than it took from this side, and each fd in it pins memory.
        let waiting = (0..200).take_while(|_| client.is_ready(PollFlags::IN, Duration::ZERO));
        assert!(waiting.map(|_| client.receive().unwrap().fds).sum::<usize>() <= 64);
    }
}

/// The exporter reads every socket at the end of a share, and in a reclaim.
fn reading_every_socket_lifts_no_limit_on_a_client_that_does_not_read() {
    let world = World::new();
    let exporter = world.spawn("exporter");
    let offered = exporter.share(Kind::Legacy, LEN);
    let client = RawSocket::connect(&offered.key);
    assert_eq!(client.call(&raw::ask(&offered.key, 0)).meaning(), Meaning::Welcome);
    let (heap_before, packet) = (heap_bytes(&exporter), raw::ask_without_secret(&offered.key, 1));

    for _ in 0..100 {
        while client.try_send(&packet, &[]) {}
        exporter.run((), |()| cuda_ipc_cache::reclaim(testkit::PATIENCE / 2).unwrap());
    }
    assert!(heap_bytes(&exporter) < heap_before + MIB / 4);
}

fn a_flood_keeps_no_importer_waiting() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (offered, all) = (exporter.share(Kind::VmmFd, LEN), exporter.share_many(Kind::VmmFd, 10));
    let (clients, stop) =
        ([(); 2].map(|()| RawSocket::connect(&offered.key)), AtomicBool::new(false));
    // The stranger's packets get no answer, so nothing ever holds them back.
    let packets = [raw::release(1), raw::ask(&offered.key, 1)];
    let flood = |(client, packet): (&RawSocket, &Vec<u8>)| {
        while client.try_send(packet, &[]) && !stop.load(Relaxed) {}
        while client.is_ready(PollFlags::IN, Duration::ZERO) && !stop.load(Relaxed) {
            client.receive().unwrap();
        }
    };

    std::thread::scope(|scope| {
        let story = scope.spawn(|| {
            importer.read_all(&all);
            all.iter().for_each(|shared| exporter.revoke_and_free(shared));
        });
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                clients.iter().zip(&packets).for_each(flood);
            }
        });
        let outcome = story.join();
        stop.store(true, Relaxed);
        outcome.unwrap();
    });
}

fn one_key_buys_a_bounded_number_of_grants() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(Kind::Legacy, LEN);
    let client = RawSocket::connect(&shared.key);
    assert_eq!(client.call(&raw::ask(&shared.key, 0)).meaning(), Meaning::Welcome);
    client.receive().unwrap();

    let is_refused = (1..10_000).step_by(25).any(|first| {
        (first..first + 25).for_each(|grant| client.send(&raw::ask(&shared.key, grant)));
        (0..25).any(|_| client.receive().unwrap().meaning() == Meaning::Full)
    });

    assert!(is_refused);
    importer.read(&shared);
}

fn an_impostor_cannot_pass_for_a_dead_exporter() {
    let world = World::new();
    let [exporter, decoy, importer] = ["exporter", "decoy", "importer"].map(|it| world.spawn(it));
    let (key, offered) =
        (exporter.share(Kind::Legacy, LEN).key, decoy.share(Kind::Legacy, LEN).key);
    // True replies of a living process, with a handle that would open.
    let accomplice = RawSocket::connect(&offered);
    let replies = [accomplice.call(&raw::ask(&offered, 1)), accomplice.receive().unwrap()];
    assert_eq!(replies[1].meaning(), Meaning::Granted);
    exporter.kill();
    let impostor = RawSocket::take_the_name_of(&key);

    for (echoes_the_proof, first_reply) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
        let map = importer.start(key.clone(), |key| {
            assert_eq!(cache().map(&key, 0).unwrap_err().kind(), ErrorKind::PeerGone);
        });
        let link = impostor.accept();
        let request = link.receive().unwrap().bytes;
        let secret = &key.to_bytes()[SECRET];
        assert!(request.windows(8).all(|part| part != &secret[..8] && part != &secret[8..]));
        for reply in &replies[first_reply..] {
            let mut bytes = reply.bytes.clone();
            bytes[raw::GRANT].copy_from_slice(&request[raw::GRANT]);
            if echoes_the_proof {
                bytes[raw::REPLY_PROOF].copy_from_slice(&request[raw::ASK_PROOF]);
            }
            link.try_send(&bytes, &[]);
        }
        map.wait();
    }
    assert_eq!(importer.figures().opens, 0);
}

fn a_silent_impostor_costs_a_timeout() {
    let world = World::new();
    let exporter = world.spawn("exporter");
    let importer = world.process("importer").set("PEER_TIMEOUT", "100ms").spawn();
    let key = exporter.share(Kind::Legacy, LEN).key;
    exporter.kill();

    let impostor = RawSocket::take_the_name_of(&key);
    assert_eq!(importer.fails_to_map(&key).0, "Timeout");

    drop(impostor);
    eventually("the name is free", || importer.fails_to_map(&key).0 == "PeerGone");
}
