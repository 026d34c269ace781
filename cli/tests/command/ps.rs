//! `ps`. It runs with a network of its own, so that it finds only the test's processes.

use cuda_ipc_cache::Kind;
use serde_json::json;
use testkit::{MIB, Process, Test, World, tests};

use crate::shell::{Cli, unshared};

pub fn tests() -> Vec<Test> {
    tests![
        empty_list_needs_no_driver,
        leased_and_idle_bytes_are_listed_by_exporter,
        revocation_that_waits_is_shown_with_its_holder,
        stopped_process_is_listed_and_fails_the_command,
        process_name_cannot_control_the_terminal,
    ]
}

fn ps(world: &World, options: &str) -> Cli {
    let ps = unshared(&["--net"], &format!("ps {options}"));
    ps.set("SOCKET_DIR", world.dir()).set("DRIVER", "libcuda.so.0")
}

fn spawn(world: &World, name: &str) -> Process {
    let process = world.process(name).set("SOCKET_DIR", world.dir()).spawn();
    process.run(name.to_owned(), |name| std::fs::write("/proc/self/comm", name).unwrap());
    process
}

/// With single spaces between the columns.
fn rows(text: &str) -> Vec<String> {
    text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

fn empty_list_needs_no_driver() {
    let world = World::on_simulator(&Default::default());
    ps(&world, "").run().succeeds_silently().prints("No process");
    assert_eq!(ps(&world, "--json").run().succeeds_silently().json(), json!({ "processes": [] }));
}

fn leased_and_idle_bytes_are_listed_by_exporter() {
    let world = World::on_simulator(&Default::default());
    let (exporter, importer) = (spawn(&world, "prefill"), spawn(&world, "decode"));
    let leased = exporter.share(Kind::Legacy, 2 * MIB);
    importer.lease(&leased);
    importer.read(&exporter.share(Kind::Legacy, 4 * MIB));
    let (from, to) = (exporter.pid(), importer.pid());

    let text = rows(&ps(&world, "--timeout 30s").run().succeeds_silently().stdout);
    for row in [
        format!("{from} prefill 2 6 MiB 1 0 B"),
        format!("{to} decode 0 0 B 0 6 MiB"),
        format!("{to} decode {from} prefill legacy 2 2 MiB 4 MiB"),
    ] {
        assert!(text.contains(&row), "no {row:?} in {text:#?}");
    }

    // The whole record, which therefore holds no key or secret.
    let listing = ps(&world, "--timeout 30s --json").run().succeeds_silently().json();
    let of = |pid| {
        listing["processes"].as_array().unwrap().iter().find(|row| row["pid"] == pid).unwrap()
    };
    let prefill =
        json!({ "peer": leased.key.exporter().to_string(), "pid": from, "command": "prefill" });
    let maps = json!([{
        "exporter": prefill, "kind": "legacy", "regions": 2,
        "leased_regions": 1, "leased_bytes": 2 * MIB, "idle_bytes": 4 * MIB,
    }]);
    let decode = json!({
        "peer": of(from)["importers"][0]["peer"], "pid": to, "command": "decode", "answered": true,
        "registrations": 0, "registered_bytes": 0, "maps": maps, "importers": [], "omitted_rows": 0,
    });
    assert_eq!(*of(to), decode);
}

fn revocation_that_waits_is_shown_with_its_holder() {
    let world = World::on_simulator(&Default::default());
    let (exporter, importer) = (spawn(&world, "prefill"), spawn(&world, "decode"));
    let shared = exporter.share(Kind::VmmFd, MIB);
    importer.lease(&shared);
    exporter
        .run(shared.registration, |held| drop(held.get().revoke(Default::default()).unwrap_err()));

    let (from, to) = (exporter.pid(), importer.pid());
    let waits =
        format!("{from} prefill waits for {to} decode to let go of 1 revoked registration.");
    ps(&world, "--timeout 30s").run().succeeds_silently().prints(&waits);
}

fn stopped_process_is_listed_and_fails_the_command() {
    let world = World::on_simulator(&Default::default());
    let exporter = spawn(&world, "prefill");
    exporter.share(Kind::Legacy, MIB);
    exporter.stop();
    ps(&world, "--timeout 50ms")
        .run()
        .exits(1)
        .prints(&exporter.pid().to_string())
        .prints("no answer");
}

fn process_name_cannot_control_the_terminal() {
    let world = World::on_simulator(&Default::default());
    let exporter = spawn(&world, "a\x1b[2J\tb\nc");
    exporter.share(Kind::Legacy, MIB);
    let ran = ps(&world, "--timeout 30s --socket-dir").arg(world.dir()).set("SOCKET_DIR", "").run();
    ran.succeeds_silently().prints("a\u{fffd}[2J\u{fffd}b\u{fffd}c");
}
