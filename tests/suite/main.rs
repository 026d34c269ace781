//! The multi-process suite. `CIC_TEST_DRIVER=real` runs it on the real driver.

mod chaos;
mod exit;
mod forged;
mod pages;
mod reclaim;
mod shares;
mod sharing;
mod transfers;
mod working_set;

fn main() -> std::process::ExitCode {
    testkit::serve_if_child().unwrap_or_else(|| {
        testkit::run([
            sharing::tests(),
            shares::tests(),
            reclaim::tests(),
            pages::tests(),
            exit::tests(),
            transfers::tests(),
            working_set::tests(),
            chaos::tests(),
        ])
    })
}
