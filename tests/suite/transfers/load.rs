//! Transfers among many others, and beside an exporter that does not answer.

use std::time::Duration;

use cuda_ipc_cache::{Error, ErrorKind, Kind, Op, Post, Transfer};
use testkit::sim::Config;
use testkit::{Key, Test, World, cache, eventually, hold, tests};

use super::scene::{Gate, LEN, LONG, MOMENT, Scene, Sides, complete, leased_regions, pinned};

pub fn tests() -> Vec<Test> {
    tests![
        transfers_share_streams_only_while_they_must,
        post_that_waits_for_its_exporter_holds_up_no_other_call,
        host_buffer_is_left_alone_after_a_failed_synchronisation,
        timeout_of_a_read_covers_the_wait_for_its_exporter,
        reach_is_known_at_once_or_after_one_map,
    ]
}

fn timeout_of_a_read_covers_the_wait_for_its_exporter() {
    let world = World::new();
    // With this setting, only the call's own timeout can end it before the hang guard does.
    let importer = world.process("importer").set("PEER_TIMEOUT", "1h").spawn();
    let exporter = world.spawn("exporter");
    let sides = Sides::new(&importer, exporter.share(Kind::Legacy, LEN));
    fn read(sides: &Sides, timeout: Duration) -> Result<(), Error> {
        // SAFETY: the local memory is never freed.
        unsafe { cache().read(&sides.shared.key, 0, sides.local.ptr, Post::now(), timeout) }
    }
    exporter.stop();
    let text = importer.run(sides.clone(), |sides| {
        let error = read(&sides, MOMENT).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        error.to_string()
    });
    assert!(text.contains(&format!("pid {}", exporter.pid())), "{text}");
    exporter.signal(libc::SIGCONT);
    importer.run(sides, |sides| {
        read(&sides, LONG).unwrap();
        sides.assert_all_was_read();
    });
}

fn reach_is_known_at_once_or_after_one_map() {
    let world = World::simulated(&Config { gpus: 3, non_peers: vec![(0, 2)], ..Config::default() });
    let exporter = world.spawn("exporter");
    let keys = [(); 2].map(|()| exporter.share(Kind::Legacy, LEN).key);
    let without_gpu_0 = world.process("without GPU 0").env("CUDA_VISIBLE_DEVICES", "1,2").spawn();
    fn ask((key, device): (Key, usize)) -> String {
        let answer = cache().check_reach(&key, device, Duration::ZERO);
        format!("{:?}", answer.map_err(|error| error.kind()))
    }
    exporter.stop();
    let with_all_gpus = world.spawn("with all GPUs");
    let answers = [0, 1, 2].map(|device| with_all_gpus.run((keys[0].clone(), device), ask));
    assert_eq!(answers, ["Ok(())", "Ok(())", "Err(NoPeerAccess)"]);
    for device in [0, 1] {
        assert_eq!(without_gpu_0.run((keys[0].clone(), device), ask), "Err(Timeout)");
    }
    exporter.signal(libc::SIGCONT);
    for (device, answer) in [(0, "Ok(())"), (1, "Err(NoPeerAccess)")] {
        eventually("the map of the first key has given the answer", || {
            without_gpu_0.run((keys[1].clone(), device), ask) == answer
        });
    }
    assert_eq!(without_gpu_0.controls().resources().legacy_mappings, 1);
}

fn transfers_share_streams_only_while_they_must() {
    // A GPU's streams share hardware queues, so there a gate may hold up any of them.
    Scene::on(World::simulated(&Config::default()), Kind::Legacy).run(|sides| {
        let transfers = Vec::from_iter(
            (0..200).map(|i| sides.prepare(Op::Read, [sides.block(8 * i, 8 * i, 8)])),
        );
        let post_behind_a_gate = |some: &[Transfer]| {
            let gate = Gate::new();
            some.iter().for_each(|transfer| transfer.post(Post::after(&gate.stream)).unwrap());
            gate
        };
        // Nobody polls these, so each still has its tracker.
        post_behind_a_gate(&transfers).open();
        eventually("the burst is over", || leased_regions() == 0);
        let gate = post_behind_a_gate(&transfers[..63]);
        // Transfer 64 shared a stream with transfer 0 in the burst, and must not wait for it now.
        transfers[64..].iter().for_each(complete);
        gate.open();
        transfers.iter().for_each(|transfer| transfer.wait(LONG).unwrap());
    });
}

fn post_that_waits_for_its_exporter_holds_up_no_other_call() {
    let scene = Scene::new();
    let transfer = scene.run(|sides| {
        let transfer = sides.whole(Op::Read);
        complete(&transfer);
        sides.reset_local();
        cache().trim().unwrap();
        hold(transfer)
    });
    scene.exporter.stop();
    let post = scene.importer.start(transfer, |it| it.get().post(Post::now()).unwrap());
    scene.importer.run(transfer, |transfer| {
        let transfer = transfer.get();
        eventually("the post has begun", || !transfer.poll().unwrap());
        // With the lock held, this would wait until the first post had timed out.
        assert!(matches!(transfer.post(Post::now()), Err(Error::InFlight)));
    });
    scene.exporter.signal(libc::SIGCONT);
    post.wait();
    scene.importer.run(transfer, |transfer| transfer.get().wait(LONG).unwrap());
    scene.run(|sides| sides.assert_all_was_read());
}

fn host_buffer_is_left_alone_after_a_failed_synchronisation() {
    let scene = Scene::on(World::simulated(&Config::default()), Kind::Legacy);
    let (mapping, host) = scene
        .run(|sides| (hold(cache().map(&sides.shared.key, 0).unwrap()), pinned(LEN).ptr as usize));
    let driver = scene.importer.controls();
    driver.pause_streams();
    driver.fail_from("cuStreamSynchronize", 1, 999);
    scene.importer.run((mapping, host), |(mapping, host)| {
        // SAFETY: the memory is that long, and is never freed.
        let host = unsafe { std::slice::from_raw_parts_mut(host as *mut u8, LEN) };
        mapping.get().read(0, host).unwrap_err();
        host.fill(5);
        mapping.get().write(0, &host[..8]).unwrap_err();
        host.fill(6);
    });
    driver.clear_failures();
    driver.resume_streams();
    scene.importer.run(host, |host| {
        let _context = testkit::InContext::of(0);
        testkit::cu!(cuCtxSynchronize());
        // SAFETY: as above.
        let host = unsafe { std::slice::from_raw_parts(host as *const u8, LEN) };
        assert!(host.iter().all(|byte| *byte == 6), "written after the call had returned");
    });
    assert_ne!(scene.remote_bytes()[..8], [6; 8], "read after the call had returned");
}
