//! What the watchdog does within one process.

use std::future::IntoFuture;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use cuda_ipc_cache::watchdog::Progress;
use cuda_ipc_cache::{Event, Events, Kind, Mailbox, Op, Post, SharedBuffer, Transfer};
use testkit::{MIB, PATIENCE, Test, World, cache, eventually, hold, sim, tests};

use super::hangs::{self, HARD, handled, watched};
use super::stage::{METHODS, await_log, outcome, prepare};

pub fn tests() -> Vec<Test> {
    tests![
        a_stuck_call_is_warned_of_once_with_its_thread_peer_and_age,
        the_hard_tier_fails_waiters_and_calls_the_handler_until_the_call_returns,
        a_close_that_never_returns_leaves_hits_and_messages_flowing,
        waits_for_a_peer_are_watched,
        transfers_are_watched_and_keep_their_leases,
        a_task_hears_of_a_hang_in_the_thread_that_would_wake_it,
        work_goes_on_once_the_system_allows_threads_again,
        only_a_loop_with_no_checkpoint_and_no_pause_is_stuck,
        the_handler_runs_even_if_the_logger_is_stuck_too,
        time_spent_stopped_is_no_hang,
        hits_do_not_wake_the_watchdog,
    ]
}

const OPEN: &str = "cuIpcOpenMemHandle_v2";

fn a_stuck_call_is_warned_of_once_with_its_thread_peer_and_age() {
    let world = World::simulated(&sim::Config::default());
    let (exporter, importer) = (world.spawn("exporter"), watched(&world, "importer").spawn());
    let key = exporter.share(Kind::Legacy, MIB).key;
    importer.controls().hang(OPEN);
    let map = importer.start(key.clone(), |key| {
        let thread = std::thread::Builder::new().name("prefill".into());
        thread.spawn(move || outcome(cache().map(&key, 0))).unwrap().join().unwrap()
    });

    let peer = format!("peer {})", key.exporter());
    let warning = await_log(&importer, &["WARN possible hang", OPEN, "(\"prefill\")", &peer]);
    let age = warning.split_once("has run for ").unwrap().1.split_once(' ').unwrap().0;
    let in_ms = age.strip_suffix("ms").map(|ms| ms.parse::<f64>().unwrap());
    assert!(in_ms.is_none_or(|ms| ms >= 500.0), "{warning}");
    await_log(&importer, &["ERROR this process is stuck", OPEN]);

    importer.controls().release(OPEN);
    assert_eq!(map.wait(), "Ok");
    let ending = importer.return_from_main(0);
    let reports = ending.stderr.lines().filter(|line| line.contains(OPEN));
    assert_eq!(Vec::from_iter(reports.map(|line| &line[..4])), ["WARN", "ERRO"]);
    assert_eq!(ending.status.code(), Some(0));
}

fn the_hard_tier_fails_waiters_and_calls_the_handler_until_the_call_returns() {
    let world = World::simulated(&sim::Config::default());
    let (exporter, importer) = (world.spawn("exporter"), watched(&world, "importer").spawn());
    let (stuck, other) = (exporter.share(Kind::Legacy, MIB), exporter.share(Kind::VmmFd, MIB));
    hangs::set_handler(&importer);
    importer.controls().hang(OPEN);
    let opener = importer.start(stuck.key.clone(), |key| outcome(cache().map(&key, 0)));
    eventually("the open hangs", || importer.controls().hung_threads(OPEN) == 1);

    let (kind, message) = importer.fails_to_map(&stuck.key);
    assert!(kind == "Hung" && message.contains(OPEN), "{message}");
    assert!(handled(&importer)[0].contains(OPEN));

    importer.controls().release(OPEN);
    assert_eq!(opener.wait(), "Ok");
    eventually("misses work again", || {
        importer.run(other.key.clone(), |key| cache().map(&key, 0).is_ok())
    });
}

fn a_close_that_never_returns_leaves_hits_and_messages_flowing() {
    const CLOSE: &str = "cuIpcCloseMemHandle";
    let world = World::simulated(&sim::Config { one_lock: true, ..Default::default() });
    let (victim, healthy) = (world.spawn("victim"), world.spawn("healthy"));
    let importer = world.process("importer").set("HANG_SOFT", "500ms").spawn();
    let (lost, kept) = (victim.share(Kind::Legacy, MIB), healthy.share(Kind::Legacy, MIB));
    importer.read(&lost);
    importer.read(&kept);
    let (address, mailbox) = importer.run((), |()| {
        let mailbox = Events::global().and_then(|_| Mailbox::new()).unwrap();
        (mailbox.address().to_bytes().to_vec(), hold(mailbox))
    });
    importer.controls().hang(CLOSE);
    victim.kill();
    await_log(&importer, &["WARN possible hang", CLOSE, &lost.key.exporter().to_string()]);

    importer.run(kept.key.clone(), |key| (0..1000).for_each(|_| _ = cache().map(&key, 0).unwrap()));
    healthy.run((address, kept.registration), |(address, registration)| {
        let notifier = testkit::connect(&address);
        notifier.send(b"still here", PATIENCE).unwrap();
        // The importer cannot close it, so this must not succeed.
        assert_eq!(outcome(registration.get().revoke(Duration::from_millis(100))), "Timeout");
    });
    importer.run((mailbox, kept.key.clone()), |(mailbox, key)| {
        assert_eq!(mailbox.get().receive(PATIENCE).unwrap().unwrap().bytes, b"still here");
        let next = || Events::global().unwrap().next(PATIENCE).unwrap().unwrap();
        while !matches!(next(), Event::Revoked { key: revoked } if revoked == key.id()) {}
    });

    importer.controls().release(CLOSE);
    healthy.revoke_and_free(&kept);
    importer.eventually_maps_nothing();
}

fn waits_for_a_peer_are_watched() {
    let world = World::new();
    let [mapper, revoker] = ["mapper", "revoker"].map(|name| watched(&world, name).spawn());
    let sleeper = world.spawn("sleeper");
    let (theirs, ours) = (sleeper.share(Kind::Legacy, MIB), revoker.share(Kind::Legacy, MIB));
    sleeper.read(&ours);
    sleeper.stop();

    let revoke = revoker.start(ours.registration, |registration| {
        registration.get().revoke(Duration::MAX).unwrap_err().to_string()
    });
    let peer = format!("peer {})", theirs.key.exporter());
    let (kind, message) = mapper.fails_to_map(&theirs.key);
    assert!(kind == "Hung" && message.contains(&peer), "{message}");
    assert!(revoke.wait().contains(&peer));
    await_log(&mapper, &["WARN", "waiting for an answer from the peer", &peer]);
    await_log(&revoker, &["WARN", "waiting for importers to let go", &peer]);
}

fn block_on(transfer: &Transfer) -> cuda_ipc_cache::Result<()> {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    let mut future = std::pin::pin!(transfer.into_future());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => std::thread::park(),
        }
    }
}

fn transfers_are_watched_and_keep_their_leases() {
    let world = World::simulated(&sim::Config::default());
    let (exporter, importer) = (world.spawn("exporter"), watched(&world, "importer").spawn());
    let key = exporter.share(Kind::VmmFd, MIB).key;
    importer.controls().pause_streams();
    let transfers = importer.run(key.clone(), |key| {
        let local = Arc::new(SharedBuffer::new(0, MIB).unwrap());
        let transfers = METHODS.map(|method| prepare(Op::Read, &key, &local, method).unwrap());
        transfers.iter().for_each(|transfer| transfer.post(Post::now()).unwrap());
        hold(transfers)
    });
    let waited = importer.start(transfers, |held| outcome(held.get()[0].wait(Duration::MAX)));
    let awaited = importer.start(transfers, |held| outcome(block_on(&held.get()[1])));
    assert_eq!([waited.wait(), awaited.wait()], ["Hung"; 2]);
    await_log(&importer, &["WARN possible hang: a transfer", &key.exporter().to_string()]);
    assert_eq!(importer.run((), |()| cache().stats().unwrap().total.leased_regions), 1);

    importer.controls().resume_streams();
    importer.run(transfers, |held| {
        eventually("both are done", || held.get().iter().all(|one| one.poll().unwrap()));
    });
}

fn a_task_hears_of_a_hang_in_the_thread_that_would_wake_it() {
    let world = World::simulated(&sim::Config::default());
    let (exporter, importer) = (world.spawn("exporter"), watched(&world, "importer").spawn());
    let key = exporter.share(Kind::VmmFd, MIB).key;
    importer.controls().pause_streams();
    let transfer = importer.run(key, |key| {
        let local = Arc::new(SharedBuffer::new(0, MIB).unwrap());
        let transfer = prepare(Op::Read, &key, &local, METHODS[0]).unwrap();
        transfer.post(Post::now()).unwrap();
        hold(transfer)
    });
    // Only the poller makes this call.
    importer.controls().hang("cuCtxGetId");
    eventually("the poller is stuck", || importer.controls().hung_threads("cuCtxGetId") == 1);
    assert_eq!(importer.start(transfer, |held| outcome(block_on(&held.get()))).wait(), "Hung");
    importer.controls().release("cuCtxGetId");
    importer.controls().resume_streams();
}

fn work_goes_on_once_the_system_allows_threads_again() {
    use rustix::process::{Resource, getrlimit, setrlimit};
    let world = World::simulated(&sim::Config::default());
    let (exporter, importer) = world.pair();
    let lease = importer.lease(&exporter.share(Kind::Legacy, MIB));
    importer.run(lease, |lease| {
        let (stream, before) = (testkit::HostStream::new(0), getrlimit(Resource::As));
        drop(cuda_ipc_cache::Milestone::after(&stream, 0).unwrap());
        // Unlike a limit on threads, one that leaves no room for their stacks binds root too.
        let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
        let pages: usize = sizes.split(' ').next().unwrap().parse().unwrap();
        // SAFETY: `sysconf` has no preconditions.
        let room = pages * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize + MIB;
        setrlimit(Resource::As, rustix::process::Rlimit { current: Some(room as u64), ..before })
            .unwrap();
        lease.take().release_after(&stream);
        setrlimit(Resource::As, before).unwrap();
        eventually("the lease ends", || cache().stats().unwrap().total.leased_regions == 0);
    });
    let ending = importer.return_from_main(0);
    assert!(ending.stderr.contains("WARN cannot start a thread"), "{ending:#?}");
}

fn only_a_loop_with_no_checkpoint_and_no_pause_is_stuck() {
    let world = World::new();
    let host = watched(&world, "host").spawn();
    hangs::set_handler(&host);
    host.run((), |()| {
        let [busy, resting, stuck] =
            ["busy", "resting", "stuck"].map(|n| Progress::new(n).unwrap());
        drop(Progress::new("finished").unwrap());
        resting.pause();
        stuck.pause();
        let thread = std::thread::Builder::new().name("decode".into());
        let body = move || {
            let _resting = resting;
            stuck.checkpoint();
            loop {
                busy.checkpoint();
                std::thread::sleep(Duration::from_millis(10));
            }
        };
        thread.spawn(body).unwrap();
    });
    let report = &handled(&host)[0];
    assert_eq!(report.matches("progress loop").count(), 1, "{report}");
    assert!(report.contains("loop \"stuck\"") && report.contains("(\"decode\")"), "{report}");
    assert_eq!(host.return_from_main(3).status.code(), Some(3));
}

fn the_handler_runs_even_if_the_logger_is_stuck_too() {
    let world = World::new();
    let host = watched(&world, "host").spawn();
    hangs::set_handler(&host);
    host.run((), |()| std::mem::forget(std::io::stderr().lock()));
    hangs::stall(&host);
    assert!(handled(&host)[0].contains("progress loop \"steps\""));
}

fn time_spent_stopped_is_no_hang() {
    let world = World::new();
    let host = watched(&world, "host").set("HANG_ACTION", "exit").spawn();
    hangs::stall(&host);
    await_log(&host, &["WARN possible hang"]);
    host.stop();
    std::thread::sleep(HARD);

    let resumed = Instant::now();
    host.signal(libc::SIGCONT);
    // The loop is still stuck, and has the rest of its time.
    assert_eq!(host.wait().status.code(), Some(137));
    assert!(resumed.elapsed() > HARD / 5, "killed after {:?}", resumed.elapsed());
}

fn hits_do_not_wake_the_watchdog() {
    fn wake_ups() -> Option<String> {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let mut all = tasks.flat_map(|task| std::fs::read_to_string(task.path().join("status")));
        let status = all.find(|status| status.contains("cic-watchdog"))?;
        Some(status.lines().filter(|line| line.contains("ctxt_switches")).collect())
    }
    let world = World::new();
    let (exporter, importer) = (world.spawn("exporter"), watched(&world, "importer").spawn());
    importer.run(exporter.share(Kind::Legacy, MIB).key, |key| {
        eventually("the watchdog sleeps through many ticks' worth of hits", || {
            let (before, start) = (wake_ups(), Instant::now());
            while start.elapsed() < Duration::from_millis(300) {
                drop(cache().map(&key, 0).unwrap());
                std::thread::sleep(Duration::from_millis(1));
            }
            before.is_some() && wake_ups() == before
        });
    });
}
