//! Transfers in order with the host's streams, with another process's, and with graph capture.

use cuda_ipc_cache::{Error, IpcEvent, Kind, Op, Post, Stream};
use testkit::{Held, HostStream, InContext, Memory, Test, cu, eventually, hold, tests};

use super::scene::{
    Gate, LEN, LONG, Line, METHODS, MOMENT, Scene, Sides, assert_stays_in_flight, complete,
    leased_regions, using,
};

pub fn tests() -> Vec<Test> {
    tests![
        copy_and_notification_follow_the_queued_producer,
        producer_may_be_on_the_default_stream,
        producer_may_be_in_another_context,
        producer_may_be_on_another_gpu,
        transfer_posted_now_waits_for_no_stream,
        transfer_does_not_hold_up_the_stream_that_it_follows,
        stream_can_be_made_to_wait_for_a_transfer,
        capturing_stream_is_refused_and_its_capture_is_unharmed,
        another_threads_global_capture_is_unharmed,
        transfer_waits_for_the_exporters_producer,
        post_does_not_wait_for_the_producer_of_a_dead_exporter,
        importers_stream_waits_for_the_exporters_producer,
        event_opens_in_its_own_process_and_refuses_misuse,
    ]
}

fn write_follows_producer_on(make_stream: fn(()) -> HostStream, scene: Scene) {
    let Scene { exporter, importer, sides, .. } = &scene;
    let (line, stream) = (Line::new(importer, exporter), importer.run((), make_stream));
    let gate = importer.run((sides.clone(), line, stream), |(sides, line, stream)| {
        let transfer = sides.whole(Op::Write);
        let gate = Gate::across(stream).then_fill(sides.local, 9);
        transfer.post(Post::after(&stream).notify(&line.notifier.get(), b"written")).unwrap();
        assert_stays_in_flight(&transfer);
        gate
    });
    exporter.run(line, |line| assert_eq!(line.mailbox.get().receive(MOMENT).unwrap(), None));
    let seen = exporter.start((line, sides.shared.memory), |(line, memory)| {
        assert_eq!(line.receive(), b"written");
        assert!(memory.read(0, LEN) == [9; LEN]);
    });
    importer.run(gate, Gate::open);
    seen.wait();
}

fn copy_and_notification_follow_the_queued_producer() {
    write_follows_producer_on(|()| HostStream::new(0), Scene::new());
}

fn producer_may_be_on_the_default_stream() {
    write_follows_producer_on(|()| HostStream(0), Scene::new());
}

fn producer_may_be_in_another_context() {
    let in_new_context = |()| {
        let mut stream = 0usize;
        cu!(cuCtxCreate_v2(&mut 0usize, 0u32, 0i32));
        cu!(cuStreamCreate(&mut stream, 1u32));
        cu!(cuCtxPopCurrent_v2(&mut 0usize));
        HostStream(stream)
    };
    write_follows_producer_on(in_new_context, Scene::new());
}

fn producer_may_be_on_another_gpu() {
    let scene = Scene::new();
    scene.world.need_gpus(2);
    scene.run(|sides| {
        let (transfer, gate) = (sides.whole(Op::Read), Gate::across(HostStream::new(1)));
        transfer.post(Post::after(&gate.stream)).unwrap();
        assert_stays_in_flight(&transfer);
        gate.open();
        transfer.wait(LONG).unwrap();
        sides.assert_all_was_read();
    });
}

fn transfer_posted_now_waits_for_no_stream() {
    Scene::new().run(|sides| {
        let (stuck, free) = (sides.prepare(Op::Read, []), sides.whole(Op::Read));
        let gate = Gate::across(HostStream(0));
        stuck.post(Post::after(&Stream::DEFAULT)).unwrap();
        complete(&free);
        assert!(!stuck.poll().unwrap());
        gate.open();
        sides.assert_all_was_read();
    });
}

fn transfer_does_not_hold_up_the_stream_that_it_follows() {
    Scene::new().run(|sides| {
        let (transfer, event) = (sides.whole(Op::Read), IpcEvent::new(0).unwrap());
        let (stream, gate) = (HostStream::new(0), Gate::new());
        event.record(&gate.stream).unwrap();
        transfer.post(Post::after(&stream).after_event(&event)).unwrap();
        stream.synchronize();
        assert_stays_in_flight(&transfer);
        gate.open();
        transfer.wait(LONG).unwrap();
    });
}

/// Queues a consumer on `stream`, checks that it waits for `release`, and returns what it saw.
fn consume(from: u64, into: Memory, stream: HostStream, release: impl FnOnce()) -> Vec<u8> {
    let _context = InContext::of(0);
    cu!(cuMemcpyAsync(into.ptr, from, LEN, stream.0));
    std::thread::sleep(MOMENT);
    assert_eq!(testkit::cu_code!(cuStreamQuery(stream.0)), 600, "the consumer did not wait");
    release();
    stream.synchronize();
    into.read(0, LEN)
}

fn stream_can_be_made_to_wait_for_a_transfer() {
    Scene::new().run(|sides| {
        let (result, consumer) = (Memory::new(Kind::Legacy, 0, LEN), HostStream::new(0));
        let (transfer, gate) = (sides.whole(Op::Read), Gate::new());
        transfer.post(Post::after(&gate.stream)).unwrap();
        transfer.hold_back(&consumer).unwrap();
        drop(transfer);
        let seen = consume(sides.local.ptr, result, consumer, || gate.open());
        assert!(seen == sides.first_remote_bytes());
    });
}

/// Runs `work` during a capture in global mode, which must then end well.
fn while_capturing(work: impl FnOnce(HostStream)) {
    let (stream, _context, mut graph) = (HostStream::new(0), InContext::of(0), 0usize);
    cu!(cuStreamBeginCapture_v2(stream.0, 0u32));
    work(stream);
    cu!(cuStreamEndCapture(stream.0, &mut graph));
    cu!(cuGraphDestroy(graph));
}

fn capturing_stream_is_refused_and_its_capture_is_unharmed() {
    Scene::new().run(|sides| {
        let (refused, in_flight) = (sides.whole(Op::Read), sides.prepare(Op::Read, []));
        let (event, gate) = (IpcEvent::new(0).unwrap(), Gate::new());
        in_flight.post(Post::after(&gate.stream)).unwrap();
        while_capturing(|stream| {
            let posted = refused.post(Post::after(&stream));
            for outcome in [
                posted,
                in_flight.hold_back(&stream),
                event.record(&stream),
                event.hold_back(&stream),
            ] {
                assert!(matches!(outcome, Err(Error::Capturing)), "{outcome:?}");
            }
        });
        gate.open();
        assert_eq!(leased_regions(), 0);
        sides.assert_read(&[]);
        complete(&refused);
    });
}

fn another_threads_global_capture_is_unharmed() {
    fn use_everything(sides: &Sides, stream: HostStream) {
        let event = IpcEvent::new(0).unwrap();
        event.record(&stream).unwrap();
        event.is_done().unwrap();
        for method in METHODS {
            // The last is dropped in flight, and each outgrows the kernel's table.
            for count in [1, 50, 500] {
                let transfer = using(method, sides.prepare(Op::Read, sides.scattered(count, 64)));
                transfer.post(Post::after(&stream).after_event(&event)).unwrap();
                if count < 500 {
                    transfer.wait(LONG).unwrap();
                }
            }
            eventually("the dropped one is complete", || leased_regions() == 0);
        }
    }
    Scene::new().run(|sides| {
        let stream = HostStream::new(0);
        while_capturing(|_| {
            std::thread::scope(|scope| _ = scope.spawn(|| use_everything(&sides, stream)));
        });
        sides.assert_read(&sides.scattered(500, 64));
    });
}

/// Has the exporter queue a producer of sevens behind a gate, and the importer open its event.
fn queue_remote_producer(scene: &Scene) -> (Gate, Held<IpcEvent>) {
    scene.importer.read(&scene.sides.shared);
    let (gate, handle) = scene.exporter.run(scene.sides.shared.memory, |memory| {
        let (event, gate) = (IpcEvent::new(0).unwrap(), Gate::new().then_fill(memory, 7));
        event.record(&gate.stream).unwrap();
        (gate, hold(event).get().to_bytes())
    });
    (gate, scene.importer.run(handle, |handle| hold(IpcEvent::open(&handle, 0).unwrap())))
}

fn transfer_waits_for_the_exporters_producer() {
    let scene = Scene::new();
    let (gate, event) = queue_remote_producer(&scene);
    let transfer = scene.importer.run((scene.sides.clone(), event), |(sides, event)| {
        let transfer = sides.whole(Op::Read);
        transfer.post(Post::now().after_event(&event.get())).unwrap();
        assert_stays_in_flight(&transfer);
        assert!(!event.get().is_done().unwrap());
        hold(transfer)
    });
    scene.exporter.run(gate, Gate::open);
    scene.importer.run((transfer, event, scene.sides.local), |(transfer, event, local)| {
        transfer.get().wait(LONG).unwrap();
        assert!(local.read(0, LEN) == [7; LEN]);
        assert!(event.get().is_done().unwrap());
    });
}

fn post_does_not_wait_for_the_producer_of_a_dead_exporter() {
    let scene = Scene::new();
    let (_gate, event) = queue_remote_producer(&scene);
    let transfer = scene.run(|sides| hold(sides.whole(Op::Read)));
    scene.exporter.kill();
    scene.importer.run((transfer, event), |(transfer, event)| {
        let posted = transfer.get().post(Post::now().after_event(&event.get()));
        assert!(matches!(posted, Err(Error::PeerGone { .. })), "{posted:?}");
    });
}

fn importers_stream_waits_for_the_exporters_producer() {
    let scene = Scene::new();
    let line = Line::new(&scene.importer, &scene.exporter);
    let (gate, event) = queue_remote_producer(&scene);
    let opener = scene.exporter.start((line, gate), |(line, gate)| {
        line.receive();
        gate.open();
    });
    scene.importer.run((scene.sides.clone(), event, line), |(sides, event, line)| {
        let (mapping, stream) =
            (testkit::cache().map(&sides.shared.key, 0).unwrap(), HostStream::new(0));
        event.get().hold_back(&stream).unwrap();
        assert!(consume(mapping.ptr(), sides.local, stream, || line.send(b"go")) == [7; LEN]);
    });
    opener.wait();
}

fn event_opens_in_its_own_process_and_refuses_misuse() {
    let scene = Scene::new();
    scene.run(|_| {
        let event = IpcEvent::new(0).unwrap();
        let (same, gate) = (IpcEvent::open(&event.to_bytes(), 0).unwrap(), Gate::new());
        assert!(same.is_done().unwrap(), "it was never recorded");
        event.record(&gate.stream).unwrap();
        drop(event);
        assert!(!same.is_done().unwrap());
        gate.open();
        eventually("the record is reached", || same.is_done().unwrap());

        let short = IpcEvent::open(&same.to_bytes()[..63], 0).unwrap_err();
        assert!(short.to_string().contains("64 bytes long"), "{short}");
        assert!(matches!(IpcEvent::open(&[0; 64], 0), Err(Error::Driver { .. })));
    });
    scene.world.need_gpus(2);
    scene.run(|_| {
        let error = IpcEvent::new(0).unwrap().record(&HostStream::new(1)).unwrap_err();
        assert!(error.to_string().contains("a stream of its own device"), "{error}");
    });
}
