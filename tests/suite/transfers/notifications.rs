//! Small messages to a peer, alone or after a transfer.

use std::time::Duration;

use cuda_ipc_cache::{Error, Mailbox, Notifier, Op, PeerAddress, Post, Result, own_id};
use testkit::{Process, Test, World, connect, eventually, hold, tests};

use super::scene::{Gate, LONG, Line, MOMENT, Scene, complete, is_readable, leased_regions};

pub const WINDOW: u32 = 1024;

pub fn tests() -> Vec<Test> {
    tests![
        each_senders_notifications_arrive_in_order,
        fd_is_readable_while_one_waits,
        length_goes_from_zero_to_the_limit,
        full_mailbox_pushes_back_and_loses_nothing,
        full_mailbox_refuses_a_post_but_not_a_revocation,
        mailboxes_of_one_process_are_separate,
        closed_mailbox_and_dead_receiver_are_errors,
        damaged_address_reaches_no_mailbox,
        notification_is_sent_although_nobody_polls_the_transfer,
        no_notification_follows_a_failed_transfer,
        refused_posts_give_their_room_back,
        transfer_in_flight_at_exit_still_notifies,
    ]
}

pub fn connected(world: &World) -> (Process, Process, Line) {
    let (sender, receiver) = (world.spawn("sender"), world.spawn("receiver"));
    let line = Line::new(&sender, &receiver);
    (sender, receiver, line)
}

/// A message that shows its number.
fn numbered(number: u32) -> Vec<u8> {
    number.to_le_bytes().repeat(256)
}

pub fn fill_window(line: Line) {
    (0..WINDOW).for_each(|i| line.notifier.get().send(&numbered(i), Duration::ZERO).unwrap());
}

pub fn receive_window(line: Line) {
    (0..WINDOW).for_each(|i| assert!(line.receive() == numbered(i), "number {i}"));
}

fn each_senders_notifications_arrive_in_order() {
    const EACH: u32 = 3 * WINDOW;
    let world = World::new();
    let (receiver, senders) = (world.spawn("receiver"), ["a", "b"].map(|name| world.spawn(name)));
    let (address, mailbox) = receiver.open_mailbox();
    let sending = senders.each_ref().map(|sender| {
        sender.start(address.clone(), |address| {
            let notifiers = [(); 2].map(|()| connect(&address));
            (0..EACH).for_each(|i| notifiers[i as usize % 2].send(&i.to_le_bytes(), LONG).unwrap());
            own_id().unwrap().to_bytes()
        })
    });
    let received: Vec<([u8; 16], Vec<u8>)> = receiver.run(mailbox, |mailbox| {
        let next = |_| mailbox.get().receive(LONG).unwrap().unwrap();
        (0..2 * EACH).map(next).map(|note| (note.from.to_bytes(), note.bytes)).collect()
    });
    for id in sending.map(|sender| sender.wait()) {
        let theirs = received.iter().filter(|(from, _)| *from == id).map(|(_, bytes)| &bytes[..]);
        assert!(theirs.eq((0..EACH).map(u32::to_le_bytes)));
    }
}

fn fd_is_readable_while_one_waits() {
    let world = World::new();
    let (sender, receiver, line) = connected(&world);
    receiver.run(line, |line| {
        assert!(!is_readable(&line.mailbox.get(), Duration::ZERO));
        assert_eq!(line.mailbox.get().receive(Duration::ZERO).unwrap(), None);
    });
    let waiting = receiver.start(line.mailbox, |mailbox| {
        for expected in [b"one", b"two"] {
            assert!(is_readable(&mailbox.get(), LONG));
            assert_eq!(mailbox.get().receive(Duration::ZERO).unwrap().unwrap().bytes, expected);
        }
        assert!(!is_readable(&mailbox.get(), Duration::ZERO));
    });
    sender.run(line, |line| [b"one", b"two"].into_iter().for_each(|bytes| line.send(bytes)));
    waiting.wait();
}

fn length_goes_from_zero_to_the_limit() {
    let world = World::new();
    let (sender, receiver, line) = connected(&world);
    sender.run(line, |line| {
        line.send(b"");
        line.send(&testkit::pattern(1, Notifier::MAX_LEN));
        let too_long = line.notifier.get().send(&[0; Notifier::MAX_LEN + 1], LONG);
        assert!(matches!(too_long, Err(Error::Limit { .. })), "{too_long:?}");
    });
    assert!(line.drain(&sender, &receiver) == [vec![], testkit::pattern(1, Notifier::MAX_LEN)]);
}

#[track_caller]
fn assert_full(outcome: Result<()>) {
    assert!(matches!(outcome, Err(Error::QueueFull { .. })), "{outcome:?}");
}

fn full_mailbox_pushes_back_and_loses_nothing() {
    let world = World::new();
    let (sender, receiver, line) = connected(&world);
    sender.run(line, fill_window);
    sender.run(line.notifier, |notifier| {
        assert_full(notifier.get().send(b"refused", Duration::ZERO));
        assert_full(notifier.get().send(b"refused", MOMENT));
    });
    let patient = sender.start(line, |line| line.send(b"patient"));
    receiver.run(line, receive_window);
    patient.wait();
    assert_eq!(line.drain(&sender, &receiver), [b"patient"]);
}

fn full_mailbox_refuses_a_post_but_not_a_revocation() {
    let scene = Scene::new();
    let line = Line::new(&scene.importer, &scene.exporter);
    scene.importer.run((scene.sides.clone(), line), |(sides, line)| {
        fill_window(line);
        assert_full(sides.whole(Op::Read).post(Post::now().notify(&line.notifier.get(), b"no")));
        assert_eq!(leased_regions(), 0);
        sides.assert_read(&[]);
    });
    scene.exporter.revoke_and_free(&scene.sides.shared);
    scene.exporter.run(line, receive_window);
}

fn mailboxes_of_one_process_are_separate() {
    let world = World::new();
    let (sender, receiver, full) = connected(&world);
    let (other, own) = (Line::new(&sender, &receiver), Line::new(&receiver, &receiver));
    sender.run(full, fill_window);
    sender.run(other, |line| line.send(b"other"));
    receiver.run(own, |line| line.send(b"own"));
    receiver.release(full.mailbox);
    assert_eq!(other.drain(&sender, &receiver), [b"other"]);
    assert_eq!(own.drain(&receiver, &receiver), [b"own"]);
}

fn closed_mailbox_and_dead_receiver_are_errors() {
    let world = World::new();
    let (sender, receiver, closed) = connected(&world);
    let dead = Line::new(&sender, &receiver);
    let addresses =
        receiver.run([closed, dead], |lines| lines.map(|l| l.mailbox.get().address().to_bytes()));
    let errors = |line: Line, address: [u8; PeerAddress::LEN], end: &dyn Fn()| {
        sender.run(line, fill_window);
        let blocked = sender.start((line, address), |(line, address)| {
            let sent = line.notifier.get().send(b"late", LONG);
            let connected = Notifier::connect(&PeerAddress::from_bytes(&address).unwrap());
            [sent, connected.map(drop)].map(|outcome| outcome.unwrap_err().to_string())
        });
        end();
        blocked.wait()
    };
    for error in errors(closed, addresses[0], &|| receiver.release(closed.mailbox)) {
        assert_eq!(error, "the peer has closed this mailbox");
    }
    for error in errors(dead, addresses[1], &|| _ = receiver.kill()) {
        assert!(error.contains("has exited"), "{error}");
    }
}

fn damaged_address_reaches_no_mailbox() {
    Scene::new().run(|sides| {
        let address = Mailbox::new().unwrap().address().to_bytes();
        for at in 0..address.len() {
            let mut damaged = address;
            damaged[at] ^= 1;
            assert!(PeerAddress::from_bytes(&damaged).is_err(), "byte {at}");
            assert!(PeerAddress::from_bytes(&address[..at]).is_err(), "{at} bytes");
        }
        assert!(PeerAddress::from_bytes(&sides.shared.key.to_bytes()).is_err());
    });
}

fn notification_is_sent_although_nobody_polls_the_transfer() {
    let scene = Scene::new();
    let line = Line::new(&scene.importer, &scene.exporter);
    scene.importer.run((scene.sides.clone(), line), |(sides, line)| {
        let (transfer, gate) = (sides.whole(Op::Write), Gate::new());
        transfer.post(Post::after(&gate.stream).notify(&line.notifier.take(), b"done")).unwrap();
        drop(transfer);
        gate.open();
    });
    assert_eq!(scene.exporter.run(line, Line::receive), b"done");
    assert!(scene.remote_bytes() == scene.sides.first_local_bytes());
}

fn no_notification_follows_a_failed_transfer() {
    let scene = Scene::new();
    let third = scene.world.spawn("third");
    let line = Line::new(&scene.importer, &third);
    let stuck = scene.importer.run((scene.sides.clone(), line), |(sides, line)| {
        let (transfer, notifier) = (sides.whole(Op::Read), line.notifier.get());
        transfer.post(Post::now().notify(&notifier, b"once")).unwrap();
        transfer.wait(LONG).unwrap();
        complete(&transfer);
        let gate = Gate::new();
        transfer.post(Post::after(&gate.stream).notify(&notifier, b"never")).unwrap();
        (hold(transfer), gate)
    });
    scene.exporter.kill();
    scene.importer.run(stuck, |(transfer, gate)| {
        gate.open();
        transfer.get().wait(LONG).unwrap_err();
    });
    assert_eq!(line.drain(&scene.importer, &third), [b"once"]);
}

fn refused_posts_give_their_room_back() {
    let scene = Scene::new();
    let line = Line::new(&scene.importer, &scene.exporter);
    let transfer = scene.run(|sides| hold(sides.whole(Op::Read)));
    scene.importer.controls().fail_from("cuStreamCreate", 1, 2);
    scene.importer.run((transfer, line), |(transfer, line)| {
        transfer.get().post(Post::now().notify(&line.notifier.get(), b"never")).unwrap_err();
        fill_window(line);
    });
    scene.exporter.run(line, receive_window);
}

/// Has `process` exit, which it must do silently, and runs `meanwhile` once that has begun.
fn exit_during(process: &Process, meanwhile: impl FnOnce()) {
    let _never = process.start_on_main::<(), ()>((), |()| std::process::exit(0));
    eventually("exit has begun", || {
        process.logs().iter().any(|line| line.contains("tearing down"))
    });
    meanwhile();
    process.wait().assert_silent(0);
}

fn transfer_in_flight_at_exit_still_notifies() {
    let scene = Scene::new();
    let (line, driver) = (Line::new(&scene.importer, &scene.exporter), scene.importer.controls());
    driver.pause_streams();
    scene.importer.run((scene.sides.clone(), line), |(sides, line)| {
        sides.whole(Op::Write).post(Post::now().notify(&line.notifier.get(), b"last")).unwrap();
    });
    exit_during(&scene.importer, || driver.resume_streams());
    assert_eq!(scene.exporter.run(line, Line::receive), b"last");
    assert!(scene.remote_bytes() == scene.sides.first_local_bytes());
}
