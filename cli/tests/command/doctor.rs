//! `doctor` on one machine, with each fault that it must name.

use serde_json::{Value, json};
use testkit::{Test, tests};

use crate::shell::{assert_check, cli, column, machine, under};

pub fn tests() -> Vec<Test> {
    tests![
        healthy_machine_passes_every_check,
        missing_driver_or_gpu_fails_and_is_never_simulated,
        old_driver_is_named,
        gpu_without_fabric_is_no_fault,
        missing_imex_channel_is_a_warning_unless_the_kind_is_required,
        gpus_without_peer_access_are_named,
        one_failing_kind_does_not_hide_the_others,
        low_fd_limit_is_a_warning,
        exhausted_fd_limit_names_the_cure,
    ]
}

fn doctor(options: &str, settings: &str, status: i32) -> Value {
    let ran =
        cli(&format!("doctor --simulator --json {options}")).env("CUDA_SIM_CONFIG", settings).run();
    let findings = ran.exits(status).json();
    assert_eq!(findings["ok"], status == 0);
    findings
}

fn healthy_machine_passes_every_check() {
    let findings = doctor("", "", 0);
    let names = json!(["socket", "legacy", "vmm-fd", "vmm-fabric", "pool-fd", "pool-fabric"]);
    assert_eq!(column(&findings["importing"], "name"), names);
    assert_eq!(column(&findings["importing"], "status"), json!(vec!["ok"; 6]));
    assert_check(&findings["machine"], "peer access", "ok", "GPU 0 reaches GPU 1, 2, 3");
    cli("doctor --simulator")
        .run()
        .succeeds_silently()
        .prints("(not a GPU)")
        .prints("Sharing works");
}

fn missing_driver_or_gpu_fails_and_is_never_simulated() {
    let no_driver = cli("doctor --json").set("DRIVER", "libcuda.so.0");
    let machine = machine("gpus=0");
    let no_gpu = cli("doctor --json").on(&machine);
    for (doctor, cure) in [(no_driver, "install the NVIDIA driver"), (no_gpu, "check nvidia-smi")] {
        let findings = doctor.run().exits(1).json();
        assert_check(&findings["machine"], "driver", "failed", cure);
        assert_eq!((&findings["driver"], &findings["importing"]), (&Value::Null, &json!([])));
    }
}

fn old_driver_is_named() {
    assert_check(
        &doctor("", "driver_version=12020", 0)["machine"],
        "driver",
        "warning",
        "12.8 or later",
    );
    assert_check(
        &doctor("", "driver_version=11080", 1)["machine"],
        "driver",
        "failed",
        "12.0 or later",
    );
}

fn gpu_without_fabric_is_no_fault() {
    let statuses = column(&doctor("", "fabric=absent", 0)["importing"], "status");
    assert_eq!(statuses, json!(["ok", "ok", "ok", "absent", "ok", "absent"]));
}

fn missing_imex_channel_is_a_warning_unless_the_kind_is_required() {
    let findings = doctor("", "fabric=not_permitted", 0);
    assert_check(&findings["importing"], "vmm-fabric", "warning", "IMEX channel");

    let findings = doctor("--kind legacy,VMM_FABRIC", "fabric=not_permitted", 1);
    assert_eq!(column(&findings["importing"], "name"), json!(["socket", "legacy", "vmm-fabric"]));
    assert_check(&findings["importing"], "vmm-fabric", "failed", "IMEX channel");
}

fn gpus_without_peer_access_are_named() {
    let findings = doctor("--exporter-device 1", "non_peers=0-2", 0);
    assert_check(&findings["machine"], "peer access", "warning", "GPU 0 cannot reach GPU 2");

    let findings = doctor("--exporter-device 2", "non_peers=0-2", 1);
    for kind in ["legacy", "vmm-fd", "pool-fd"] {
        assert_check(&findings["importing"], kind, "failed", "no peer access");
    }
}

fn one_failing_kind_does_not_hide_the_others() {
    let doctor =
        cli("doctor --simulator").env("CUDA_SIM_CONTROLS", "fail_from=cuIpcOpenMemHandle_v2:1:205");
    let ran = doctor.run().exits(1).prints("CUDA_ERROR_MAP_FAILED").prints("1 check failed.");
    assert_eq!(ran.stdout.matches("works: ").count(), 4);
}

fn low_fd_limit_is_a_warning() {
    let findings =
        under(&["prlimit", "--nofile=100"], "doctor --simulator --json").run().exits(0).json();
    assert_check(&findings["machine"], "fd limit", "warning", "ulimit -n");
}

/// Each limit runs out at another step. Which one depends on the fds that the test inherited.
fn exhausted_fd_limit_names_the_cure() {
    const LOADER_FAILED: Option<i32> = Some(127);
    let run = |limit| under(&["prlimit", &format!("--nofile={limit}")], "doctor --simulator").run();
    let started = (3..100).map(run).skip_while(|ran| ran.status == LOADER_FAILED);
    let mut failed_checks = 0;
    for ran in started.take_while(|ran| ran.status != Some(0)) {
        let ran = ran.exits(1);
        let failed = ran.stdout.matches("FAILED").count();
        let report = if failed == 0 { &ran.stderr } else { &ran.stdout };
        assert_eq!(report.matches("raise the fd limit").count(), failed.max(1), "{ran:#?}");
        failed_checks += failed;
    }
    assert!(failed_checks > 0, "no limit was low enough");
}
