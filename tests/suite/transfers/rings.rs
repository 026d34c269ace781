//! The shared memory behind notifications: senders that die or damage it, and what it costs.

use std::time::Duration;

use cuda_ipc_cache::{Notifier, own_id};
use testkit::{Test, World, allocations, connect, eventually, hold, pattern, tests};

use super::notifications::{WINDOW, connected, fill_window, receive_window};
use super::scene::{LONG, Line, is_readable};

pub fn tests() -> Vec<Test> {
    tests![
        all_arrive_from_senders_that_end_with_no_cleanup,
        a_sender_exits_at_once_while_its_receiver_is_stopped,
        the_oldest_comes_first_across_processes_and_closed_notifiers,
        every_length_arrives_whole_from_many_threads,
        the_fd_shows_what_came_before_it_was_asked_for,
        a_sleeping_receiver_misses_no_wake_up,
        a_sender_that_damages_its_ring_harms_only_itself,
        a_sender_with_a_false_clock_keeps_nobody_waiting,
        memory_is_touched_lazily_and_given_back,
        a_send_allocates_nothing,
    ]
}

/// The address of each ring that this process maps, and the KiB of it that are in memory.
fn rings() -> Vec<(usize, usize)> {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let (mut lines, mut found) = (maps.lines(), Vec::new());
    while let Some(line) = lines.find(|line| line.contains("cuda-ipc-cache-ring")) {
        let start = usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
        let resident = lines.find_map(|line| line.strip_prefix("Rss:")).unwrap();
        found.push((start, resident.trim_end_matches("kB").trim().parse().unwrap()));
    }
    found
}

fn all_arrive_from_senders_that_end_with_no_cleanup() {
    let world = World::new();
    let receiver = world.spawn("receiver");
    let (address, mailbox) = receiver.open_mailbox();
    let senders = Vec::from_iter((0..6).map(|i| world.spawn(&format!("sender {i}"))));
    let notifiers =
        Vec::from_iter(senders.iter().map(|s| s.run(address.clone(), |to| hold(connect(&to)))));
    receiver.stop();
    for (sender, notifier) in senders.iter().zip(notifiers) {
        let _never = sender.start_on_main::<_, ()>(notifier, |notifier| {
            (0..1000u32).for_each(|i| notifier.get().send(&i.to_le_bytes(), LONG).unwrap());
            // SAFETY: the call has no preconditions.
            unsafe { libc::_exit(0) }
        });
        sender.wait().assert_silent(0);
    }
    receiver.signal(libc::SIGCONT);

    receiver.run(mailbox, |mailbox| {
        eventually("the rings are freed", || rings().is_empty());
        for number in (0..6).flat_map(|_| 0..1000u32) {
            assert_eq!(mailbox.get().receive(LONG).unwrap().unwrap().bytes, number.to_le_bytes());
        }
        assert!(!is_readable(&mailbox.get(), Duration::ZERO));
    });
}

fn a_sender_exits_at_once_while_its_receiver_is_stopped() {
    let world = World::new();
    let receiver = world.spawn("receiver");
    let sender = world.process("sender").set("EXIT_TIMEOUT", "inf").spawn();
    let line = Line::new(&sender, &receiver);
    receiver.stop();
    sender.run(line, fill_window);
    sender.return_from_main(3).assert_silent(3);
    receiver.signal(libc::SIGCONT);
    receiver.run(line, receive_window);
}

fn the_oldest_comes_first_across_processes_and_closed_notifiers() {
    let world = World::new();
    let (receiver, senders) = (world.spawn("receiver"), ["a", "b"].map(|name| world.spawn(name)));
    let (address, mailbox) = receiver.open_mailbox();
    let kept =
        senders.each_ref().map(|sender| sender.run(address.clone(), |to| hold(connect(&to))));
    for number in 0..60u8 {
        let side = usize::from(number % 5 < 2);
        senders[side].run((kept[side], address.clone(), number), |(kept, address, number)| {
            let notifier =
                if number % 3 == 0 { connect(&address) } else { Notifier::clone(&kept.get()) };
            notifier.send(&[number], LONG).unwrap();
        });
    }
    receiver.run(mailbox, |mailbox| {
        let next = || mailbox.get().receive(Duration::ZERO).unwrap().map(|note| note.bytes[0]);
        assert_eq!(Vec::from_iter(std::iter::from_fn(next)), Vec::from_iter(0..60));
    });
}

fn every_length_arrives_whole_from_many_threads() {
    const EACH: usize = 1500;
    fn message(thread: u8, number: usize) -> Vec<u8> {
        let len = [1, 112, 113, 700, 4097, 40][number % 6];
        let len = if number % 100 == 7 { Notifier::MAX_LEN } else { len };
        [vec![thread], vec![number as u8; len - 1]].concat()
    }
    let world = World::new();
    let (sender, receiver, line) = connected(&world);
    let sending = [0, 1, 2].map(|thread| {
        sender.start((line, thread), |(line, thread)| {
            (0..EACH).for_each(|number| line.send(&message(thread, number)));
        })
    });
    receiver.run(line, |line| {
        let mut next = [0; 3];
        for bytes in (0..3 * EACH).map(|_| line.receive()) {
            let number = &mut next[usize::from(bytes[0])];
            assert!(bytes == message(bytes[0], *number), "number {number} of thread {}", bytes[0]);
            *number += 1;
        }
    });
    sending.into_iter().for_each(|thread| thread.wait());
}

fn the_fd_shows_what_came_before_it_was_asked_for() {
    let world = World::new();
    let (sender, receiver, line) = connected(&world);
    sender.run(line, |line| [b"one", b"two"].into_iter().for_each(|bytes| line.send(bytes)));
    receiver.run(line, |line| {
        assert_eq!(line.receive(), b"one");
        assert!(is_readable(&line.mailbox.get(), Duration::ZERO));
        assert_eq!(line.receive(), b"two");
        assert!(!is_readable(&line.mailbox.get(), Duration::ZERO));
    });
}

/// One side waits on its fd, and the other in `receive`, for messages that come as it falls asleep.
fn a_sleeping_receiver_misses_no_wake_up() {
    use std::os::fd::AsFd;
    const ROUNDS: u64 = 1000;
    let world = World::new();
    let (asker, echo, there) = connected(&world);
    let back = Line::new(&echo, &asker);
    let echoing = echo.start((there, back), |(there, back)| {
        (0..ROUNDS).for_each(|_| back.send(&there.receive()));
    });
    asker.run((there, back), |(there, back)| {
        let mailbox = back.mailbox.get();
        let fd = mailbox.as_fd();
        for round in 0..ROUNDS {
            let start = std::time::Instant::now();
            while start.elapsed() < Duration::from_micros(round % 80) {}
            there.send(&round.to_le_bytes());
            assert!(is_readable(&fd, LONG));
            assert_eq!(
                mailbox.receive(Duration::ZERO).unwrap().unwrap().bytes,
                round.to_le_bytes()
            );
            assert!(!is_readable(&fd, Duration::ZERO));
        }
    });
    echoing.wait();
}

/// Writes a slot's first 16 bytes, as docs/wire-format.md gives them.
fn write_slot(ring: usize, position: u32, len: u16, buffer: u16, sent_at: u64) {
    let fields = borsh::to_vec(&(position + 1, len, buffer, sent_at)).unwrap();
    let slot = ring + 256 + 128 * (position % WINDOW) as usize;
    // SAFETY: the ring is mapped, and no other thread of this process uses it.
    unsafe { (slot as *mut u8).copy_from(fields.as_ptr(), fields.len()) };
}

fn a_sender_that_damages_its_ring_harms_only_itself() {
    let world = World::new();
    let [receiver, faulty, sound] = ["receiver", "faulty", "sound"].map(|name| world.spawn(name));
    let (address, mailbox) = receiver.open_mailbox();
    let [broken, notifier] =
        [&faulty, &sound].map(|s| s.run(address.clone(), |to| hold(connect(&to))));
    let sound_id = sound.run((), |()| own_id().unwrap().to_bytes());
    for round in 0..4u8 {
        faulty.run((broken, round), |(broken, round)| {
            let ([(ring, _)], mut random) = (&rings()[..], fastrand::Rng::with_seed(round.into()))
            else {
                panic!("it has one ring")
            };
            // SAFETY: as in `write_slot`; the slots end after 128 KiB.
            random.fill(unsafe { std::slice::from_raw_parts_mut(*ring as *mut u8, 129 << 10) });
            for position in (0..200).map(|i| 200 * u32::from(round) + i) {
                let len = if position % 9 == 0 { u16::MAX } else { random.u16(..) };
                write_slot(*ring, position, len, random.u16(..), random.u64(..));
            }
            broken.get().send(b"closed, as its flags say", Duration::ZERO).unwrap_err();
        });
        let waiting = receiver.start((mailbox, sound_id, round), |(mailbox, sound, round)| {
            let (mut damaged, mut arrived) = (0, false);
            while damaged < 200 || !arrived {
                assert!(is_readable(&mailbox.get(), LONG));
                let note = mailbox.get().receive(Duration::ZERO).unwrap().unwrap();
                assert!(note.bytes.len() <= Notifier::MAX_LEN);
                match note.from.to_bytes() == sound {
                    true => arrived = note.bytes == [round],
                    false => damaged += 1,
                }
            }
        });
        sound.run((notifier, round), |(to, round)| to.get().send(&[round], LONG).unwrap());
        waiting.wait();
    }
    faulty.kill();
    receiver.run((), |()| eventually("its ring is freed", || rings().len() == 1));
}

fn a_sender_with_a_false_clock_keeps_nobody_waiting() {
    let world = World::new();
    let [receiver, early, sound] = ["receiver", "early", "sound"].map(|name| world.spawn(name));
    let (address, mailbox) = receiver.open_mailbox();
    early.run(address.clone(), |to| hold(connect(&to)));
    sound.run(address.clone(), |to| connect(&to).send(b"sound", LONG).unwrap());
    let has_come = |lap: u32| {
        early.run(lap, |lap| {
            let ring = rings()[0].0;
            (lap * WINDOW..(lap + 1) * WINDOW).for_each(|at| write_slot(ring, at, 0, 0, 0));
        });
        receiver.run(mailbox, |mailbox| {
            (0..WINDOW).any(|_| mailbox.get().receive(LONG).unwrap().unwrap().bytes == b"sound")
        })
    };
    assert!((0..3).any(has_come));
}

fn memory_is_touched_lazily_and_given_back() {
    let world = World::new();
    let (sender, receiver, line) = connected(&world);
    let resident = || sender.run((), |()| rings()[0].1);
    let send = |count: u32| {
        sender.run((line, count), |(line, count)| {
            let longest = pattern(1, Notifier::MAX_LEN);
            (0..count).for_each(|_| line.send(&longest));
        });
    };
    let receive = |count: u32| {
        receiver.run((line, count), |(line, count)| {
            let longest = pattern(1, Notifier::MAX_LEN);
            (0..count).for_each(|_| assert!(line.receive() == longest));
        });
    };
    for _ in 0..50 {
        send(2);
        receive(2);
    }
    assert!(resident() <= 256, "{} KiB", resident());
    send(WINDOW);
    assert!(resident() >= 60 << 10);
    receive(WINDOW);
    assert!(resident() <= 1024, "{} KiB", resident());

    sender.release(line.notifier);
    assert_eq!(sender.run((), |()| rings()), []);
    receiver.run((), |()| eventually("the ring is freed", || rings().is_empty()));
}

fn a_send_allocates_nothing() {
    let world = World::new();
    let (sender, _receiver, line) = connected(&world);
    sender.run(line.notifier, |notifier| {
        let notifier = notifier.get();
        // The first of them also wakes the receiver.
        let send = |len| notifier.send(&[7; 5000][..len], LONG).unwrap();
        assert_eq!(allocations(|| [0, 100, 5000].into_iter().for_each(send)), 0);
    });
}
