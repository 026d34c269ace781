//! The ways to learn that a transfer is over.

use std::pin::pin;
use std::sync::{Arc, Barrier, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use cuda_ipc_cache::{Error, Event, Events, Op, Post};
use testkit::{HostStream, Test, cu, eventually, hold, tests};

use super::scene::{
    Gate, LONG, MOMENT, Scene, assert_stays_in_flight, is_readable, leased_regions,
};

pub fn tests() -> Vec<Test> {
    tests![
        poll_tells_whether_the_gpu_is_done,
        wait_that_timed_out_can_be_repeated,
        transfer_that_was_never_posted_says_so,
        second_post_is_refused_in_flight_and_harms_nothing,
        task_is_woken_when_the_gpu_is_done,
        woken_task_that_drops_its_transfer_has_its_memory_back_at_once,
        event_fd_reports_the_end,
        end_is_kept_for_a_queue_that_is_opened_later,
        transfer_is_over_by_the_time_that_its_end_is_heard_of,
        post_accepts_an_end_that_only_a_stream_has_shown,
        one_thread_posts_another_polls_and_a_third_drops,
        hundreds_of_transfers_are_in_flight_at_once,
    ]
}

fn poll_tells_whether_the_gpu_is_done() {
    Scene::new().run(|sides| {
        let (transfer, gate) = (sides.whole(Op::Read), Gate::new());
        transfer.post(Post::after(&gate.stream)).unwrap();
        assert!(!transfer.poll().unwrap());
        gate.open();
        eventually("the poll says so", || transfer.poll().unwrap());
        sides.assert_all_was_read();
        assert!(transfer.poll().unwrap());
    });
}

fn wait_that_timed_out_can_be_repeated() {
    Scene::new().run(|sides| {
        let (transfer, gate) = (sides.whole(Op::Read), Gate::new());
        transfer.post(Post::after(&gate.stream)).unwrap();
        for timeout in [Duration::ZERO, MOMENT] {
            let error = transfer.wait(timeout).unwrap_err();
            assert!(matches!(error, Error::Timeout { after, .. } if after == timeout), "{error}");
        }
        gate.open();
        transfer.wait(Duration::MAX).unwrap();
        sides.assert_all_was_read();
    });
}

fn transfer_that_was_never_posted_says_so() {
    Scene::new().run(|sides| {
        let transfer = sides.whole(Op::Read);
        let Poll::Ready(awaited) =
            pin!(transfer.into_future()).poll(&mut Context::from_waker(Waker::noop()))
        else {
            panic!("the task would wait for ever")
        };
        let held_back = transfer.hold_back(&HostStream::new(0));
        for outcome in [transfer.poll().map(drop), transfer.wait(LONG), awaited, held_back] {
            assert_eq!(outcome.unwrap_err().to_string(), "the transfer has not been posted");
        }
    });
}

fn second_post_is_refused_in_flight_and_harms_nothing() {
    Scene::new().run(|sides| {
        let (transfer, gate) = (sides.whole(Op::Read), Gate::new());
        transfer.post(Post::after(&gate.stream)).unwrap();
        assert!(matches!(transfer.post(Post::now()), Err(Error::InFlight)));
        assert_stays_in_flight(&transfer);
        gate.open();
        transfer.wait(LONG).unwrap();
        sides.assert_all_was_read();
    });
}

/// An executor that polls only when it is woken. `meanwhile` runs when the task first sleeps.
pub fn block_on<T>(task: impl Future<Output = T>, meanwhile: impl FnOnce()) -> T {
    struct Notify(mpsc::Sender<()>);
    impl Wake for Notify {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let (notify, woken) = mpsc::channel();
    let (waker, mut task) = (Waker::from(Arc::new(Notify(notify))), pin!(task));
    let mut poll = || task.as_mut().poll(&mut Context::from_waker(&waker));
    assert!(poll().is_pending(), "the task did not have to wait");
    meanwhile();
    loop {
        woken.recv_timeout(LONG).expect("the task is woken");
        if let Poll::Ready(output) = poll() {
            return output;
        }
    }
}

fn task_is_woken_when_the_gpu_is_done() {
    Scene::new().run(|sides| {
        let transfer = sides.whole(Op::Read);
        for _ in 0..3 {
            sides.reset_local();
            let gate = Gate::new();
            let task = async {
                transfer.post(Post::after(&gate.stream))?;
                (&transfer).await
            };
            block_on(task, || gate.open()).unwrap();
            sides.assert_all_was_read();
        }
    });
}

fn woken_task_that_drops_its_transfer_has_its_memory_back_at_once() {
    /// Keeps the thread that wakes the task waiting until the task has run.
    struct SlowWaker(Barrier);
    impl Wake for SlowWaker {
        fn wake(self: Arc<Self>) {
            self.0.wait();
            self.0.wait();
        }
    }
    Scene::new().run(|sides| {
        let (mut transfer, gate, memory) = (sides.whole(Op::Read), Gate::new(), Arc::new(()));
        transfer.keep_alive(memory.clone());
        transfer.post(Post::after(&gate.stream)).unwrap();
        let slow = Arc::new(SlowWaker(Barrier::new(2)));
        let waker = Waker::from(slow.clone());
        assert!(pin!(transfer.into_future()).poll(&mut Context::from_waker(&waker)).is_pending());
        gate.open();
        slow.0.wait();
        assert!(transfer.poll().unwrap());
        drop(transfer);
        assert_eq!(Arc::strong_count(&memory), 1);
        slow.0.wait();
    });
}

#[track_caller]
fn next_success() -> u64 {
    match Events::global().unwrap().next(LONG).unwrap() {
        Some(Event::TransferDone { tag, error: None }) => tag,
        other => panic!("{other:?}"),
    }
}

fn event_fd_reports_the_end() {
    Scene::new().run(|sides| {
        let (events, transfer) = (Events::global().unwrap(), sides.whole(Op::Read));
        let gate = Gate::new();
        transfer.post(Post::after(&gate.stream).event(42)).unwrap();
        assert!(!is_readable(events, MOMENT));
        gate.open();
        assert!(is_readable(events, LONG));
        sides.assert_all_was_read();
        assert_eq!(next_success(), 42);

        transfer.post(Post::now()).unwrap();
        transfer.wait(LONG).unwrap();
        assert!(!is_readable(events, Duration::ZERO), "a tag is for one post only");
    });
}

fn end_is_kept_for_a_queue_that_is_opened_later() {
    Scene::new().run(|sides| {
        let transfer = sides.whole(Op::Read);
        transfer.post(Post::now().event(1)).unwrap();
        transfer.wait(LONG).unwrap();
        assert_eq!(next_success(), 1);
    });
}

fn transfer_is_over_by_the_time_that_its_end_is_heard_of() {
    Scene::new().run(|sides| {
        let transfer = sides.prepare(Op::Read, [sides.block(0, 0, 8)]);
        for round in 0..500 {
            transfer.post(Post::now().event(round)).unwrap();
            assert_eq!(next_success(), round);
            assert!(transfer.poll().unwrap(), "in round {round}");
        }
    });
}

fn post_accepts_an_end_that_only_a_stream_has_shown() {
    let scene = Scene::new();
    let driver = scene.count_calls();
    driver.delay("cuEventQuery", Duration::from_millis(100));
    let transfer = scene.run(|sides| {
        let (transfer, stream) = (sides.whole(Op::Read), HostStream::new(0));
        transfer.post(Post::now()).unwrap();
        transfer.hold_back(&stream).unwrap();
        stream.synchronize();
        hold(transfer)
    });
    eventually("a library thread is asking the driver", || driver.count("cuEventQuery") > 0);
    scene.importer.run(transfer, |transfer| transfer.get().post(Post::now()).unwrap());
}

fn one_thread_posts_another_polls_and_a_third_drops() {
    fn on_fresh_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
        let work = || {
            let (result, mut context) = (work(), 1usize);
            cu!(cuCtxGetCurrent(&mut context));
            assert_eq!(context, 0, "the thread was left with a context");
            result
        };
        std::thread::scope(|scope| scope.spawn(work).join().unwrap())
    }
    Scene::new().run(|sides| {
        let transfer = on_fresh_thread(|| sides.whole(Op::Read));
        on_fresh_thread(|| transfer.post(Post::now()).unwrap());
        on_fresh_thread(|| eventually("it is over", || transfer.poll().unwrap()));
        on_fresh_thread(|| drop(transfer));
        sides.assert_all_was_read();
        assert_eq!(leased_regions(), 0);
    });
}

fn hundreds_of_transfers_are_in_flight_at_once() {
    Scene::new().run(|sides| {
        let blocks = sides.scattered(300, 100);
        let transfers: Vec<_> = blocks.iter().map(|one| sides.prepare(Op::Read, [*one])).collect();
        let gate = Gate::new();
        for (transfer, tag) in transfers.iter().zip(0..) {
            transfer.post(Post::after(&gate.stream).event(tag)).unwrap();
        }
        gate.open();
        let mut tags: Vec<_> = transfers.iter().map(|_| next_success()).collect();
        tags.sort();
        assert_eq!(tags, Vec::from_iter(0..300));
        sides.assert_read(&blocks);
    });
}
