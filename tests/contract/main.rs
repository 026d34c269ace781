//! The contract report: what a driver does in the cases that CUDA's documentation leaves open.
//!
//! The simulator's answers must be those in `answers.txt`, which `--update` rewrites. With
//! `CIC_TEST_DRIVER=real`, the real driver's must be the simulator's, under its defaults or with one
//! setting switched. Other arguments choose probes, by number or by a word of their title.

#[macro_use]
mod cuda;

mod abilities;
mod answer;
mod busy_kernel;
mod handles;
mod journal;
mod lab;
mod probes;
mod report;
mod runner;
mod self_check;
mod settings;
mod snapshot;

use std::process::ExitCode;

use abilities::Abilities;
use lab::Driver;
use report::Report;
use runner::{Case, Probe, observe, observe_each};
use testkit::GpuUse;

fn main() -> ExitCode {
    testkit::serve_if_child().unwrap_or_else(|| {
        compare().unwrap_or_else(|why| {
            eprintln!("error: {why}");
            ExitCode::FAILURE
        })
    })
}

fn compare() -> Result<ExitCode, String> {
    let Some(filters) = filters() else { return Ok(ExitCode::SUCCESS) };
    let updates = std::env::args().any(|argument| argument == "--update");
    if updates && (testkit::is_real() || !filters.is_empty()) {
        return Err("--update runs every probe, on the simulator".into());
    }
    let is_chosen = |(number, probe): &(usize, Probe)| {
        let names = |filter: &String| *filter == number.to_string() || probe.title.contains(filter);
        filters.is_empty() || filters.iter().any(names)
    };
    let (probes, mut cases) = (probes::all(), Vec::new());
    let count = probes.len();
    for (number, probe) in (1..).zip(probes).filter(is_chosen) {
        cases.extend(probe.into_cases(number));
    }
    if cases.is_empty() {
        println!("No probe has that number, from 1 to {count}, or that word in its title.");
        return Ok(ExitCode::SUCCESS);
    }
    // Some probes crash, and a CUDA process's core is gigabytes.
    let no_core = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
    rustix::process::setrlimit(rustix::process::Resource::Core, no_core)
        .map_err(|e| e.to_string())?;

    let survey_real = || GpuUse::Shared.run(|| Abilities::of(Driver::Real));
    let real = testkit::is_real().then(survey_real).transpose()?;
    let simulator = Abilities::of(Driver::simulator_like(real.as_ref()))?;
    self_check::run(&simulator);
    match real {
        Some(real) => Ok(compare_drivers(cases, &simulator, &real)),
        None if updates => snapshot::write(&cases, observe(&cases, &simulator)),
        None => Ok(snapshot::check(&cases, observe(&cases, &simulator), filters.is_empty())),
    }
}

fn compare_drivers(
    mut cases: Vec<&'static Case>,
    simulator: &Abilities,
    real: &Abilities,
) -> ExitCode {
    let mut report = Report::new(["simulator", "real driver"]);
    for (name, Abilities { has, .. }) in [("simulator", simulator), ("real driver", real)] {
        println!("{name}: version {}, {} x {}", has.version, has.gpus, has.name);
    }
    println!("≠ marks an answer that differs, and ≈ one that a setting of the simulator gives.");
    println!("What is in [brackets] is not compared. Cases that need the GPU alone come last.");
    cases.sort_by_key(|case| case.gpu_use);
    let expected = observe(&cases, simulator);
    observe_each(&cases, real, |index, found| {
        let switched = || settings::with_each_switched(cases[index], simulator);
        report.add(cases[index], [&expected[index], &found], switched);
    });
    report.end()
}

/// `cargo test` passes its own options to every test program. None if those ask for no run.
fn filters() -> Option<Vec<String>> {
    let (mut arguments, mut filters) = (std::env::args().skip(1), Vec::new());
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--list" | "--ignored" => return None,
            "--color" | "--format" | "--skip" | "--test-threads" => drop(arguments.next()),
            _ => filters.extend(Some(argument).filter(|word| !word.starts_with('-'))),
        }
    }
    Some(filters)
}
