//! What holds for every command.

use std::fs::File;

use testkit::{Test, tests};

use crate::shell::cli;

pub fn tests() -> Vec<Test> {
    tests![
        each_help_has_examples_and_exit_statuses,
        bad_option_is_named_with_what_would_do,
        bad_setting_is_named_by_every_command,
        misspelt_setting_is_a_warning,
        log_setting_chooses_what_is_logged,
        closed_pipe_is_no_error,
        full_disk_is_an_error,
    ]
}

fn each_help_has_examples_and_exit_statuses() {
    for command in ["", "demo", "doctor", "ps", "bench", "simulate", "run"] {
        let help = cli(command).arg("--help").run().succeeds_silently();
        let example = format!("Examples:\n  cuda-ipc-cache {command}");
        help.prints(&example).prints("--json").prints("Exit status");
    }
}

fn bad_option_is_named_with_what_would_do() {
    for (arguments, words) in [
        ("doktor", "doctor"),
        ("doctor --kind vmm", "vmm-fd"),
        ("doctor --listen a --connect a", "cannot be used with"),
        ("doctor --listen no-such-volume", "is not a directory"),
        ("ps --socket-dir no-such-volume", "is not a directory"),
        ("bench --time 5", "such as 500ms"),
        ("demo --simulator --device 4", "there is no device 4"),
        ("doctor --simulator --exporter-device 9", "there is no device 9"),
    ] {
        cli(arguments).run().exits(2).complains(words);
        let error = cli(arguments).arg("--json").run().exits(2).json()["error"].to_string();
        assert!(error.contains(words), "{error}");
    }
}

fn bad_setting_is_named_by_every_command() {
    for command in ["demo", "doctor", "ps", "bench"] {
        let ran = cli(command).arg("--json").set("MAX_BYTES", "lots").run().exits(2);
        let error = ran.complains("CUDA_IPC_CACHE_MAX_BYTES").json()["error"].to_string();
        assert!(error.contains("such as 2GiB"), "{error}");
    }
}

fn misspelt_setting_is_a_warning() {
    let ran = cli("doctor --simulator").set("MAX_BYTE", "1").run().exits(0);
    assert_eq!(
        ran.stderr.matches("\"CUDA_IPC_CACHE_MAX_BYTE\" is not a setting").count(),
        1,
        "{ran:#?}"
    );
}

fn log_setting_chooses_what_is_logged() {
    cli("doctor --simulator").set("LOG", "debug").run().exits(0).complains("DEBUG cuda_ipc_cache");
    cli("doctor --simulator").set("LOG", "off").set("MAX_BYTE", "1").run().succeeds_silently();
}

fn closed_pipe_is_no_error() {
    for arguments in ["doctor --simulator", "doctor --simulator --json"] {
        let mut cli = cli(arguments);
        cli.command.stdout(std::io::pipe().unwrap().1);
        cli.run().succeeds_silently();
    }
}

fn full_disk_is_an_error() {
    let mut cli = cli("doctor --simulator");
    cli.command.stdout(File::options().write(true).open("/dev/full").unwrap());
    cli.run().exits(1).complains("cannot write to standard output");
}
