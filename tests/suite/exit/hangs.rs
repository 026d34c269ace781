//! Ways to get a process stuck, and to hear what its watchdog says.

use std::sync::Mutex;
use std::time::Duration;

use cuda_ipc_cache::watchdog::{self, Progress};
use testkit::{Held, Process, Spawn, World, eventually, hold};

/// Long enough that no healthy call reaches it on a loaded machine.
pub const HARD: Duration = Duration::from_millis(1500);

/// A process whose waits only a watchdog can end.
pub fn patient<'a>(world: &'a World, name: &str) -> Spawn<'a> {
    world.process(name).set("PEER_TIMEOUT", "inf")
}

/// A patient process with a quick watchdog.
pub fn watched<'a>(world: &'a World, name: &str) -> Spawn<'a> {
    patient(world, name).set("HANG_SOFT", "500ms").set("HANG_HARD", format!("{HARD:?}"))
}

/// Starts a progress loop named "steps" that never gets anywhere.
pub fn stall(process: &Process) -> Held<Progress> {
    process.run((), |()| hold(Progress::new("steps").unwrap()))
}

static HANGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Sets a handler that keeps what it is told.
pub fn set_handler(process: &Process) {
    process
        .run((), |()| watchdog::set_handler(|hang| HANGS.lock().unwrap().push(hang.to_string())));
}

/// What the handler has been told, once that is anything.
#[track_caller]
pub fn handled(process: &Process) -> Vec<String> {
    let told = || process.run((), |()| HANGS.lock().unwrap().clone());
    eventually("the handler has run", || !told().is_empty());
    told()
}

/// Gives a story three tries to keep to `limit`, since a loaded machine can spoil any one.
#[track_caller]
pub fn assert_within(limit: Duration, mut story: impl FnMut() -> Duration) {
    let mut times = Vec::new();
    while times.last().is_none_or(|time| *time > limit) {
        assert!(times.len() < 3, "took {times:?}, against a limit of {limit:?}");
        times.push(story());
    }
}

/// Leaves a line in the buffer of C's standard output.
pub fn print_unflushed(process: &Process) {
    // SAFETY: the string ends with a NUL.
    process.run((), |()| _ = unsafe { libc::puts(c"results".as_ptr()) });
}
