//! Teardown with the driver gone, going, or alive and failing.

use std::collections::BTreeSet;

use cuda_ipc_cache::{Kind, is_initialized, shutdown};
use testkit::{Ending, Held, MIB, Process, Test, World, close_call, sim, tests};

use super::late::{self, Moment};
use super::stage::{Handles, Stage, calls_that_gave, outcome};

pub fn tests() -> Vec<Test> {
    tests![
        a_live_driver_gets_the_probe_and_then_the_close: Kind::ALL,
        a_dead_driver_gets_the_probe_and_nothing_more: Kind::ALL,
        a_close_that_a_live_driver_fails_is_a_warning: Kind::ALL,
        nothing_of_any_sort_is_released_into_a_dead_driver,
        the_driver_may_die_at_each_call_of_exit,
        the_driver_may_die_at_each_call_of_shutdown,
    ]
}

const DEINITIALIZED: i32 = 4;

/// Has an importer with one idle mapping exit, after `prepare` has had its way with the driver.
fn exit_with_an_idle_mapping(
    kind: Kind,
    prepare: fn(&sim::Controls, Kind),
) -> (Ending, Vec<sim::Call>) {
    let world = World::simulated(&sim::Config::default());
    let (exporter, importer) = world.pair();
    importer.read(&exporter.share(kind, MIB));
    importer.controls().record(true);
    prepare(importer.controls(), kind);
    (importer.return_from_main(3), importer.controls().calls())
}

fn a_live_driver_gets_the_probe_and_then_the_close(kind: Kind) {
    let (ending, calls) = exit_with_an_idle_mapping(kind, |_, _| ());
    ending.assert_silent(3);
    assert!(calls.iter().all(|call| call.result == Some(0)), "{calls:?}");
    assert_eq!(calls[0].symbol, "cuDeviceGetCount");

    let bookkeeping = ["cuDeviceGetCount", "cuCtxGet", "cuThreadExchange"];
    let mut work = Vec::from_iter(calls.iter().map(|call| call.symbol));
    work.retain(|call| !bookkeeping.iter().any(|start| call.starts_with(start)));
    let (push, pop) = ("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2");
    let mut expected = match kind {
        Kind::Legacy => vec![push, "cuIpcCloseMemHandle", pop],
        Kind::VmmFd | Kind::VmmFabric => vec!["cuMemUnmap", "cuMemAddressFree"],
        Kind::PoolFd | Kind::PoolFabric => vec![push, "cuMemFree_v2", pop, "cuMemPoolDestroy"],
    };
    expected.push("cuDevicePrimaryCtxRelease_v2");
    assert_eq!(work, expected);
}

fn a_dead_driver_gets_the_probe_and_nothing_more(kind: Kind) {
    let (ending, calls) = exit_with_an_idle_mapping(kind, |driver, _| driver.shut_down());
    assert_one_debug_notice(&ending);
    assert_eq!(calls, [sim::Call { symbol: "cuDeviceGetCount", result: Some(DEINITIALIZED) }]);
}

fn a_close_that_a_live_driver_fails_is_a_warning(kind: Kind) {
    let (ending, calls) =
        exit_with_an_idle_mapping(kind, |driver, kind| driver.fail_from(close_call(kind), 1, 999));
    assert_eq!(ending.status.code(), Some(3));
    let [warning] = ending.stderr.lines().collect::<Vec<_>>()[..] else { panic!("{ending:#?}") };
    assert!(warning.starts_with("WARN cannot release"), "{warning}");
    assert!(warning.contains(close_call(kind)) && warning.contains("CUDA_ERROR_UNKNOWN"));
    assert_eq!(calls.iter().filter(|call| call.symbol == close_call(kind)).count(), 1);
    assert!(calls.iter().any(|call| call.symbol == "cuDevicePrimaryCtxRelease_v2"));
}

#[track_caller]
fn assert_one_debug_notice(ending: &Ending) {
    ending.assert_silent(3);
    let notices = ending.logs.iter().filter(|line| line.contains("CUDA_ERROR_DEINITIALIZED"));
    assert_eq!(notices.count(), 1, "{ending:#?}");
}

fn nothing_of_any_sort_is_released_into_a_dead_driver() {
    let stage = Stage::simulated();
    let (subject, handles) = stage.subject("subject");
    let (driver, before) = (subject.controls(), subject.controls().resources());
    driver.shut_down();
    subject.run((handles, stage.leased[0].key.clone()), |(handles, key)| {
        let handles = handles.take();
        let own = handles.cache.clone();
        own.trim().unwrap();
        drop(handles);
        assert!(!is_initialized());
        assert_eq!(outcome(own.map(&key, 0)), "ShutDown");
        shutdown().unwrap();
    });
    assert_one_debug_notice(&subject.return_from_main(3));
    assert!(calls_that_gave(driver, DEINITIALIZED).iter().all(|call| *call == "cuDeviceGetCount"));
    assert_eq!(driver.resources(), before);
    stage.finish();
}

/// `threads` is how many may be on their way into the driver as it dies. Several take turns
/// differently in each run, so one pass can miss a call.
fn kill_the_driver_at_each_call(threads: usize, end: fn(&Process, Held<Handles>)) {
    let mut missed = BTreeSet::from(Kind::ALL.map(close_call));
    missed.insert("cuCtxPopCurrent_v2");
    for _ in 0..if threads == 1 { 1 } else { 20 } {
        missed = &missed - &one_pass(threads, end);
        if missed.is_empty() {
            return;
        }
    }
    panic!("the driver never died in {missed:?}");
}

/// Kills the driver at the first call of `end`, then at the second, and so on until it survives.
/// Returns the calls that it refused.
fn one_pass(threads: usize, end: fn(&Process, Held<Handles>)) -> BTreeSet<&'static str> {
    let stage = Stage::simulated();
    let mut met = BTreeSet::new();
    for n in 1.. {
        let subject = stage.process(&format!("subject {n}")).spawn();
        subject.run(Moment::BetweenOurHookAndTheDrivers, late::choose);
        let (handles, driver) = (stage.equip(&subject), subject.controls());
        driver.shut_down_at(n);
        end(&subject, handles);
        let ending = subject.return_from_main(3);
        if !driver.is_shut_down() {
            ending.assert_silent(3);
            break;
        }
        assert_one_debug_notice(&ending);
        let refused = calls_that_gave(driver, DEINITIALIZED);
        assert!(refused.len() <= threads, "at call {n}: {refused:?}");
        met.extend(refused);
    }
    stage.finish();
    met
}

fn the_driver_may_die_at_each_call_of_exit() {
    kill_the_driver_at_each_call(1, |subject, handles| {
        subject.run(handles, |handles| late::defer(move || drop(handles.take())));
    });
}

fn the_driver_may_die_at_each_call_of_shutdown() {
    // The caller, and the four threads that close mappings.
    kill_the_driver_at_each_call(5, |subject, _| subject.run((), |()| shutdown().unwrap()));
}
