//! The contract report: what a driver does in the cases that CUDA's documentation leaves open.
//!
//! `CIC_TEST_DRIVER=real` prints the real driver's answers beside the simulator's, and marks those
//! that differ. A difference is news about the simulator, and no failure; a case that could not run
//! is one. Arguments choose probes, by number or by a word of their title.

#[macro_use]
mod cuda;

mod abilities;
mod answer;
mod handles;
mod journal;
mod lab;
mod linger;
mod probes;
mod report;
mod runner;
mod self_check;

use std::process::ExitCode;

use abilities::Abilities;
use lab::Driver;
use report::Report;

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
    let is_chosen = |(number, probe): &(usize, runner::Probe)| {
        let names = |filter: &String| *filter == number.to_string() || probe.title.contains(filter);
        filters.is_empty() || filters.iter().any(names)
    };
    let chosen: Vec<_> = (1..).zip(probes::all()).filter(is_chosen).collect();
    if chosen.is_empty() {
        println!("No probe has that number, from 1 to 15, or that word in its title.");
        return Ok(ExitCode::SUCCESS);
    }
    // Some probes crash, and a CUDA process's core is gigabytes.
    let no_core = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
    rustix::process::setrlimit(rustix::process::Resource::Core, no_core)
        .map_err(|e| e.to_string())?;

    let real = testkit::is_real().then(|| Abilities::of(Driver::Real)).transpose()?;
    let simulator = Abilities::of(Driver::simulator_like(real.as_ref()))?;
    self_check::run(&simulator);
    let mut report = Report::begin(&simulator, real.as_ref());
    for (number, probe) in chosen {
        let columns = [Some(&simulator), real.as_ref()].into_iter().flatten();
        report.add(number, &probe, &Vec::from_iter(columns.map(|driver| probe.run(driver))));
    }
    Ok(report.end())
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
