//! `simulate`, with the shell and the command itself as its programs.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};
use testkit::{Test, eventually, tests};

use crate::shell::{Cli, PROGRAM, Running, cli};

pub fn tests() -> Vec<Test> {
    tests![
        program_finds_the_configured_gpus_in_place_of_any_other_driver,
        copy_of_the_command_needs_no_other_file,
        arguments_environment_and_status_pass_through,
        ucx_and_open_mpi_get_the_settings_that_the_user_has_not_given,
        signal_reaches_the_program,
        death_by_signal_is_repeated,
        killing_the_command_kills_the_program,
        misuse_is_reported_and_fails_a_run_that_succeeded,
        bad_setting_and_missing_program_are_named,
    ]
}

fn script(text: &str) -> Cli {
    cli("simulate -- sh -c").arg(text)
}

/// Starts a script that prints a line when it is ready, and gives that line.
fn ready(text: &str) -> (Running, String) {
    let (mut running, mut line) = (script(text).start(), String::new());
    BufReader::new(running.child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    (running, line.trim().into())
}

fn program_finds_the_configured_gpus_in_place_of_any_other_driver() {
    let doctor = cli("simulate --config gpus=3 --").arg(PROGRAM).arg("doctor").arg("--json");
    let findings = doctor.set("DRIVER", "/no/such/libcuda.so").run().succeeds_silently().json();
    assert_eq!(findings["driver"]["gpus"], 3, "{findings:#}");
}

fn copy_of_the_command_needs_no_other_file() {
    let dir = tempfile::tempdir().unwrap();
    let copy = dir.path().join("command");
    // By another process, or a sibling test's child could inherit the file while it is written.
    assert!(std::process::Command::new("cp").arg(PROGRAM).arg(&copy).status().unwrap().success());
    let inner = "env -i \"$0\" simulate --config gpus=5 \"$0\" doctor --json";
    assert_eq!(script(inner).arg(&copy).run().succeeds_silently().json()["driver"]["gpus"], 5);
}

fn arguments_environment_and_status_pass_through() {
    let text = "echo \"$0 $1 $MINE ${LD_LIBRARY_PATH#*:} ${PYTHONPATH#*:}\"; exit 7";
    let program = cli("simulate sh -c").arg(text).arg("--json").arg("--config").env("MINE", "kept");
    let program = program.env("LD_LIBRARY_PATH", "/a:/b").env("PYTHONPATH", "/c");
    let ran = program.set("MAX_BYTES", "lots").run().exits(7);
    assert_eq!((&*ran.stdout, &*ran.stderr), ("--json --config kept /a:/b /c\n", ""));
}

fn ucx_and_open_mpi_get_the_settings_that_the_user_has_not_given() {
    let show = || script("echo $UCX_MEMTYPE_CACHE $PMIX_MCA_gds");
    assert_eq!(show().run().stdout, "n hash\n");
    assert_eq!(show().env("UCX_MEMTYPE_CACHE", "y").run().stdout, "y hash\n");
}

fn signal_reaches_the_program() {
    for (signal, name) in [(Signal::TERM, "TERM"), (Signal::USR1, "USR1")] {
        let (running, _) =
            ready(&format!("trap 'exit 9' {name}; echo; while sleep 0.01; do :; done"));
        kill_process(Pid::from_child(&running.child), signal).unwrap();
        running.wait().exits(9);
    }
}

fn death_by_signal_is_repeated() {
    for signal in [libc::SIGTERM, libc::SIGKILL] {
        let mut running = script(&format!("kill -{signal} $$")).start();
        assert_eq!(running.child.wait().unwrap().signal(), Some(signal));
        running.wait();
    }
}

fn killing_the_command_kills_the_program() {
    let (running, pid) = ready("echo $$; exec sleep 100");
    // A process that has ended has no executable, even before it is waited for.
    let is_running = || Path::new("/proc").join(&pid).join("exe").exists();
    assert!(is_running());
    drop(running);
    eventually("the program has ended", || !is_running());
}

fn misuse_is_reported_and_fails_a_run_that_succeeded() {
    // A push that only claims to succeed leaves the pop that follows it unmatched.
    for (own_status, status) in [(0, 1), (5, 5)] {
        let program = script(&format!("\"$0\" doctor >/dev/null 2>&1; exit {own_status}"));
        let faulty =
            program.arg(PROGRAM).env("CUDA_SIM_CONTROLS", "fail_from=cuCtxPushCurrent_v2:1:0");
        faulty.run().exits(status).complains("of the driver:").complains("popped an empty");
    }
}

fn bad_setting_and_missing_program_are_named() {
    cli("simulate --config gpus=99 -- true").run().exits(2).complains("`gpus=99` is not a valid");
    cli("simulate").run().exits(2).complains("<PROGRAM>");
    cli("simulate no-such-program").run().exits(127).complains("cannot run no-such-program");
    cli("simulate /dev/null").run().exits(126).complains("cannot run /dev/null");
}
