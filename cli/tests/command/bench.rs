//! `bench`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::FromRawFd;
use std::ptr::{null, null_mut};

use serde_json::json;
use testkit::{Test, tests};

use crate::shell::{cli, column, machine};

pub fn tests() -> Vec<Test> {
    tests![
        hits_first_maps_and_transfers_are_timed_on_a_named_driver,
        slow_driver_call_shows_in_its_figure,
        progress_is_drawn_on_a_terminal,
        kernel_that_does_not_load_is_not_timed_as_the_kernel,
        transfer_that_moves_nothing_is_an_error,
    ]
}

fn hits_first_maps_and_transfers_are_timed_on_a_named_driver() {
    let machine = machine("fabric=absent");
    let bench = cli("bench --time 1ms --json").on(&machine).run().succeeds_silently().json();
    assert_eq!(bench["driver"]["simulated"], true);
    assert_eq!(column(&bench["transfers"], "blocks"), json!([1, 64, 1024, 100_000]));
    assert_eq!(
        column(&bench["transfers"], "method"),
        json!(["batch", "kernel", "kernel", "kernel"])
    );
    let timed = |list: &str| -> Vec<_> {
        bench[list].as_array().unwrap().iter().map(|row| row["ns"].as_f64() > Some(0.0)).collect()
    };
    assert_eq!(timed("hits")[..2], [true; 2]);
    assert_eq!(timed("first_maps"), [true, true, false, true, false]);
    assert_eq!(timed("transfers"), [true; 4]);
    assert_eq!(machine.violations(), [""; 0]);
}

fn slow_driver_call_shows_in_its_figure() {
    let slow = "delay=cuMemPoolImportPointer:50000,delay=cuMemcpyAsync:50000";
    let bench =
        cli("bench --simulator --time 1ms --json").env("CUDA_SIM_CONTROLS", slow).run().json();
    assert!(bench["first_maps"][3]["ns"].as_f64() >= Some(50e6), "{bench:#}");
    assert!(bench["transfers"][0]["ns"].as_f64() >= Some(50e6), "{bench:#}");
}

fn progress_is_drawn_on_a_terminal() {
    let (mut screen, mut terminal) = (0, 0);
    // SAFETY: the call writes two new fds, and its other arguments are optional.
    let [screen, terminal] = unsafe {
        assert_eq!(libc::openpty(&mut screen, &mut terminal, null_mut(), null(), null()), 0);
        [screen, terminal].map(|fd| File::from_raw_fd(fd))
    };
    let mut bench = cli("bench --simulator --time 1ms").env("TERM", "xterm");
    bench.command.stderr(terminal);
    let bench = bench.start();
    let watch =
        move || BufReader::new(screen).split(b'\r').map_while(Result::ok).collect::<Vec<_>>();
    let drawn = std::thread::spawn(watch);

    bench.wait().exits(0).prints("the simulator (not a GPU)").prints("100000 x 256 B");
    let drawn = String::from_utf8_lossy(&drawn.join().unwrap().concat()).into_owned();
    assert!(drawn.contains("transfers of"), "{drawn:?}");
}

fn kernel_that_does_not_load_is_not_timed_as_the_kernel() {
    let bench = cli("bench --simulator --time 1ms --kernel");
    let bench = bench.env("CUDA_SIM_CONTROLS", "fail_from=cuModuleLoadData:1:222");
    bench.run().exits(1).complains("leave out --kernel");
}

fn transfer_that_moves_nothing_is_an_error() {
    let bench = cli("bench --simulator --time 1ms").env("CUDA_SIM_CONTROLS", "no_bytes");
    bench.run().exits(1).complains("wrong bytes");
}
