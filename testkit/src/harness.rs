//! Runs tests that can find out only at run time that they must be skipped.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use cuda_ipc_cache::Kind;
use libtest_mimic::{Arguments, Completion, Trial};

/// The hang guard: no wait of a test lasts longer.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A named test. [`tests!`](crate::tests) makes them.
pub struct Test(Trial);

struct Skipped(String);

/// Ends the calling test, and reports it as skipped.
pub fn skip(reason: impl Into<String>) -> ! {
    resume_unwind(Box::new(Skipped(reason.into())))
}

impl Test {
    /// `path` is a module path, whose crate is left out.
    pub fn new(path: &str, body: impl FnOnce() + Send + 'static) -> Self {
        let name = path.split_once("::").map_or(path, |(_, name)| name);
        Self(Trial::ignorable_test(name, || match catch_unwind(AssertUnwindSafe(body)) {
            Ok(()) => Ok(Completion::Completed),
            Err(payload) => match payload.downcast::<Skipped>() {
                Ok(skipped) => Ok(Completion::ignored_with(format!("skipped: {}", skipped.0))),
                Err(payload) => resume_unwind(payload),
            },
        }))
    }

    /// One test for each of `kinds`, skipped where the driver lacks the kind.
    pub fn for_kinds(path: &str, kinds: &[Kind], body: fn(Kind)) -> Vec<Self> {
        let one = |&kind: &Kind| {
            Self::new(&format!("{path}::{kind}"), move || {
                crate::world::need_kind(kind);
                body(kind);
            })
        };
        kinds.iter().map(one).collect()
    }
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
    let trials = groups.into_iter().flatten().map(|test| test.0).collect();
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
