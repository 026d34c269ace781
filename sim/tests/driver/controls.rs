//! The controls, and the driver's life cycle.

use cuda_ipc_cache_sim::{Call, Config, Controls, resolve};

use crate::cuda::*;
use crate::story::{Process, eventually, expect, machine, role, solo};

fn count_devices() -> i32 {
    code!(cuDeviceGetCount(&mut 0i32))
}

fn results(calls: &[Call]) -> Vec<Option<i32>> {
    calls.iter().map(|call| call.result).collect()
}

#[test]
fn teardown_comes_between_the_exit_handlers_before_and_after_init() {
    extern "C" fn probe() {
        count_devices();
    }
    // SAFETY: the handler is a plain function.
    let probe_at_exit = || assert_eq!(unsafe { libc::atexit(probe) }, 0);
    let machine = solo("", || {
        Controls::current().record(true);
        count_devices();
        probe_at_exit();
        ok!(cuInit(0));
        probe_at_exit();
    });
    let controls = machine.process("solo");
    assert_eq!(results(&controls.calls()), [3, 0, 0, 4].map(Some));
    assert_eq!([controls.count("cuDeviceGetCount"), controls.count("*")], [3, 4]);
}

#[test]
fn failures_set_before_a_process_starts_hit_the_chosen_calls() {
    role("child", |_| (0..8).for_each(|_| _ = code!(cuInit(0))));
    let machine = machine("");
    let controls = machine.process("child");
    controls.apply("record,fail_nth=cuInit:2:999,fail_from=*:5:304,shut_down_at=7").unwrap();
    assert!(controls.failure_is_pending("cuInit"));
    Process::start(&machine, "child").0.finish();
    assert_eq!(results(&controls.calls()), [0, 999, 0, 0, 304, 304, 4, 4].map(Some));
    assert!(!controls.failure_is_pending("cuInit"));
}

#[test]
fn random_failures_repeat_with_their_seed() {
    solo("", || {
        enter(0);
        let run = |seed| {
            Controls::current().fail_randomly(&["cuDeviceGetCount"], 0.25, 999, seed);
            (0..1000).filter(|_| count_devices() == 999).collect::<Vec<_>>()
        };
        assert!(run(1) == run(1) && run(1) != run(2) && (200..300).contains(&run(1).len()));
    });
}

fn hang_in_an_unmap(controls: &Controls) {
    enter(0);
    let address = map(get!(cuMemCreate(2 * MIB, &ChunkProperties::new(0, 0), 0)), 2 * MIB);
    controls.hang("cuMemUnmap");
    std::thread::spawn(move || code!(cuMemUnmap(address, 2 * MIB)));
    eventually(|| controls.hung_threads("cuMemUnmap") == 1);
}

#[test]
fn a_hung_call_blocks_exit_but_no_other_call() {
    role("child", |wire| {
        hang_in_an_unmap(&Controls::current());
        assert_ne!(attribute(7, filled(1, 0)), 0);
        wire.meet();
    });
    let machine = machine("");
    let (mut child, wire) = Process::start(&machine, "child");
    wire.meet();
    assert!(!child.has_ended_once_idle());
    machine.process("child").release("cuMemUnmap");
    child.finish();
    machine.configure(&Config { hang_blocks_exit: false, ..Config::default() }).unwrap();
    let (child, wire) = Process::start(&machine, "child");
    wire.meet();
    child.finish();
    assert_eq!(machine.process("child").hung_threads("cuMemUnmap"), 1);
}

#[test]
fn under_one_lock_a_query_waits_for_a_hung_call() {
    solo("one_lock", || {
        let controls = Controls::current();
        hang_in_an_unmap(&controls);
        let address = get!(cuMemAddressReserve(2 * MIB, 0, 0, 0)) - 2 * MIB;
        controls.record(true);
        let query = std::thread::spawn(move || code!(cuPointerGetAttribute(&mut 0u64, 7, address)));
        eventually(|| controls.calls() == [Call { symbol: "cuPointerGetAttribute", result: None }]);
        controls.release("cuMemUnmap");
        assert_eq!(query.join().unwrap(), 1, "the query ran before the unmap");
    });
}

#[test]
fn no_device_and_sticky_errors_spare_the_calls_that_a_real_driver_spares() {
    solo("", || {
        let controls = Controls::current();
        controls.no_device(true);
        assert_eq!(
            [code!(cuInit(0)), count_devices(), code!(cuDriverGetVersion(&mut 0i32))],
            [100, 3, 0]
        );
        controls.reset();
        enter(0);
        controls.sticky_error(226);
        assert_eq!(
            [code!(cuMemAlloc_v2(&mut 0u64, 1)), count_devices(), code!(cuCtxPopCurrent_v2(0))],
            [226, 0, 0]
        );
    });
}

#[test]
fn symbols_follow_the_driver_version() {
    solo("driver_version=12080", || {
        assert!(resolve(c"cuMemcpyBatchAsync_v2").is_null());
        let find = |name: &std::ffi::CStr, version: i32| {
            let (mut function, mut status) = (0usize, 0u32);
            ok!(cuGetProcAddress_v2(name, &mut function, version, 0, &mut status));
            (function, status)
        };
        assert_eq!(find(c"cuMemcpyBatchAsync", 13000), (resolve(c"cuMemcpyBatchAsync").addr(), 0));
        assert_eq!(find(c"cuMemAlloc", 12000), (resolve(c"cuMemAlloc_v2").addr(), 0));
        assert_eq!(
            [find(c"cuMemcpyBatchAsync", 12000), find(c"cuMemAlloc_v2", 12000)],
            [(0, 2), (0, 1)]
        );
        Controls::current().hide("cuMemMap");
        assert!(resolve(c"cuMemMap").is_null());
    });
}

#[test]
fn bad_settings_are_named() {
    let machine = machine("");
    for bad in ["gpus=9", "gpus=two", "colour=red"] {
        assert!(format!("one_lock,{bad}").parse::<Config>().unwrap_err().to_string().contains(bad));
    }
    assert!(
        machine
            .process("child")
            .apply("hang=cuMemAlloc")
            .unwrap_err()
            .to_string()
            .contains("hang=cuMemAlloc")
    );
    expect(&machine, &[]);
}
