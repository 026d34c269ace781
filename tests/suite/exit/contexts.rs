//! Teardown after the host has reset a device, or a kernel has poisoned it.

use cuda_ipc_cache::{Kind, forget_device, shutdown};
use testkit::{MIB, Process, Test, World, cache, cu, tests};

use super::stage::{Stage, on_simulator};

pub fn tests() -> Vec<Test> {
    tests![
        after_a_reset_dead_mappings_are_forgotten_not_closed,
        exit_after_a_reset_closes_nothing_that_died_and_makes_no_context,
        after_forget_device_the_next_map_opens_again: Kind::ALL,
        a_sticky_error_makes_no_noise_in_drops_shutdown_or_exit,
    ]
}

/// What a reset destroys, and so must never be named to the driver again.
const DEAD: [&str; 5] = [
    "cuIpcCloseMemHandle",
    "cuStreamDestroy_v2",
    "cuEventDestroy_v2",
    "cuModuleUnload",
    "cuMemFreeHost",
];

fn reset(process: &Process) {
    process.run((), |()| cu!(cuDevicePrimaryCtxReset_v2(0i32)));
}

fn after_a_reset_dead_mappings_are_forgotten_not_closed() {
    let stage = Stage::new();
    let (subject, handles) = stage.subject("subject");
    reset(&subject);
    subject.release(handles);
    subject.run((), |()| _ = cache().trim().unwrap());
    // VMM and pool mappings outlive a reset, so those are really closed.
    on_simulator(&subject, |driver| {
        assert_eq!(DEAD.map(|call| driver.count(call)), [0; 5]);
        super::stage::assert_no_import_left(driver);
    });
    stage.finish();
    subject.return_from_main(3).assert_silent(3);
}

fn exit_after_a_reset_closes_nothing_that_died_and_makes_no_context() {
    let stage = Stage::new();
    let (subject, _) = stage.subject("subject");
    reset(&subject);
    subject.return_from_main(3).assert_silent(3);
    on_simulator(&subject, |driver| {
        assert_eq!(DEAD.map(|call| driver.count(call)), [0; 5]);
        assert_eq!(driver.count("cuDevicePrimaryCtxRetain"), 0);
    });
    stage.finish();
}

fn after_forget_device_the_next_map_opens_again(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (idle, leased) = (exporter.share(kind, MIB), exporter.share(kind, MIB));
    importer.read(&idle);
    let old_lease = importer.lease(&leased);

    reset(&importer);
    importer.run((), |()| forget_device(0).unwrap());
    importer.read(&idle);
    let new_lease = importer.lease(&leased);
    importer.release(old_lease);
    importer.run((new_lease, leased.clone()), |(lease, shared)| shared.check(&lease.take()));
    assert_eq!(importer.run((), |()| cache().stats().unwrap().total.misses), 4);

    exporter.revoke_and_free(&idle);
    exporter.revoke_and_free(&leased);
    world.assert_no_early_free();
    importer.return_from_main(0).assert_silent(0);
}

fn a_sticky_error_makes_no_noise_in_drops_shutdown_or_exit() {
    const ILLEGAL_ADDRESS: i32 = 700;
    let stage = Stage::simulated();
    for way in ["drop", "shutdown", "exit"] {
        let (subject, handles) = stage.subject(way);
        subject.controls().sticky_error(ILLEGAL_ADDRESS);
        match way {
            "drop" => subject.release(handles),
            "shutdown" => subject.run((), |()| shutdown().unwrap()),
            _ => {}
        }
        let ending = subject.return_from_main(3);
        ending.assert_silent(3);
        assert!(ending.logs.iter().any(|line| line.contains("CUDA_ERROR_ILLEGAL_ADDRESS")));
        let calls = |name| subject.controls().count(name);
        assert_eq!(calls("cuCtxPushCurrent_v2"), calls("cuCtxPopCurrent_v2"));
    }
    stage.finish();
}
