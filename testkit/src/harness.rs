//! Runs tests that can find out only at run time that they must be skipped.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use cuda_ipc_cache::Kind;
use libtest_mimic::{Arguments, Completion, Trial};

use crate::GpuUse;
use crate::child::panic_message;

/// The hang guard: no wait of a test lasts longer.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// A timeout that is meant to pass.
pub const BRIEFLY: Duration = Duration::from_millis(20);
/// A timeout that is not meant to pass. It ends before the hang guard, so its error is seen.
pub const PATIENTLY: Duration = Duration::from_secs(PATIENCE.as_secs() / 2);

/// A named test. [`tests!`](crate::tests) makes them.
pub struct Test {
    name: String,
    body: Box<dyn FnOnce() + Send>,
    gpu_use: GpuUse,
    /// It repeats a story with a further kind.
    is_repeat: bool,
}

struct Skipped(String);

/// Ends the calling test, and reports it as skipped.
pub fn skip(reason: impl Into<String>) -> ! {
    resume_unwind(Box::new(Skipped(reason.into())))
}

impl Test {
    /// `path` is a module path, whose crate is left out.
    pub fn new(path: &str, body: impl FnOnce() + Send + 'static) -> Self {
        let name = path.split_once("::").map_or(path, |(_, name)| name);
        Self { name: name.into(), body: Box::new(body), gpu_use: GpuUse::Shared, is_repeat: false }
    }

    fn into_trial(self) -> Trial {
        let Self { name, body, gpu_use, .. } = self;
        Trial::ignorable_test(name.clone(), move || {
            let Err(payload) = gpu_use.run(|| catch_unwind(AssertUnwindSafe(body))) else {
                return Ok(Completion::Completed);
            };
            match payload.downcast::<Skipped>() {
                Ok(skipped) => Ok(Completion::ignored_with(format!("skipped: {}", skipped.0))),
                Err(payload) => {
                    // The harness names failures only at the end, which a time limit may cut off.
                    eprintln!("{name} failed: {}", panic_message(&*payload));
                    resume_unwind(payload)
                }
            }
        })
    }

    /// One test for each of `kinds`, skipped where the driver lacks the kind.
    pub fn for_kinds(path: &str, kinds: &[Kind], body: fn(Kind)) -> Vec<Self> {
        // Stories take turns among the kinds that need no fabric.
        let first = [Kind::Legacy, Kind::VmmFd, Kind::PoolFd][path.len() % 3];
        let one = |&kind: &Kind| {
            let test = Self::new(&format!("{path}::{kind}"), move || {
                crate::world::need_kind(kind);
                body(kind);
            });
            Self { is_repeat: kind != first && kinds.contains(&first), ..test }
        };
        kinds.iter().map(one).collect()
    }
}

/// Gives each of `tests` a real GPU to itself.
pub fn exclusive(tests: Vec<Test>) -> Vec<Test> {
    tests.into_iter().map(|test| Test { gpu_use: GpuUse::Exclusive, ..test }).collect()
}

/// Lists a module's tests: `tests![plain, takes_a_kind: Kind::ALL, another: [Kind::Legacy]]`.
#[macro_export]
macro_rules! tests {
    (@one $name:ident) => {
        vec![$crate::Test::new(concat!(module_path!(), "::", stringify!($name)), $name)]
    };
    (@one $name:ident $kinds:expr) => {
        $crate::Test::for_kinds(concat!(module_path!(), "::", stringify!($name)), &$kinds, $name)
    };
    ($($name:ident $(: $kinds:expr)?),* $(,)?) => {
        [$($crate::tests!(@one $name $($kinds)?)),*].into_iter().flatten().collect::<Vec<_>>()
    };
}

/// Runs the tests that the command line selects. Call [`serve_if_child`](crate::serve_if_child) first.
pub fn run(groups: impl IntoIterator<Item = Vec<Test>>) -> std::process::ExitCode {
    println!("driver: {}", crate::driver_label());
    let mut tests = Vec::from_iter(groups.into_iter().flatten());
    if crate::is_real() {
        // Contexts are slow to make, so a run that is cut short should have seen every story once.
        // An exclusive test would hold its thread until the shared ones before it are over.
        tests.sort_by_key(|test| (test.is_repeat, test.gpu_use));
    }
    let trials = tests.into_iter().map(Test::into_trial).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// Waits until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep((start.elapsed() / 8).min(Duration::from_millis(10)));
    }
}
