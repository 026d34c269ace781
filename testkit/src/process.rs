//! A test's hold on one of its processes.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::ErrorKind;
use std::marker::PhantomData;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::sim::Controls;
use crate::wire::{self, Caller, Order, Reply, Wire};
use crate::{PATIENCE, World, child, eventually, skip};

/// A process that has yet to start.
pub struct Spawn<'a> {
    world: &'a World,
    name: String,
    wrapper: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
}

impl<'a> Spawn<'a> {
    pub(crate) fn new(world: &'a World, name: &str) -> Self {
        Self { world, name: name.into(), wrapper: Vec::new(), env: Vec::new() }
    }

    /// Sets `CUDA_IPC_CACHE_<name>`.
    pub fn set(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env(&format!("CUDA_IPC_CACHE_{name}"), value)
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    /// Runs the process under a command such as `unshare --net`.
    pub fn under(mut self, command: &[&str]) -> Self {
        self.wrapper = command.iter().map(OsString::from).collect();
        self
    }

    /// Starts it.
    pub fn spawn(self) -> Process {
        let Self { world, name, mut wrapper, env } = self;
        let dir = tempfile::tempdir_in(world.dir()).expect("the process's directory").keep();
        let create = |name| File::create(dir.join(name)).expect("an output file");
        let (socket, theirs) = UnixStream::pair().expect("a socket pair");
        socket.set_read_timeout(Some(PATIENCE)).expect("a hang guard");
        wrapper.push(std::env::current_exe().expect("this executable").into());
        let mut command = Command::new(&wrapper[0]);
        command.args(&wrapper[1..]).process_group(0);
        command.stdin(OwnedFd::from(theirs)).stdout(create("stdout")).stderr(create("stderr"));
        create("log");
        command.env(child::LOG_FILE, dir.join("log"));
        let controls = world.machine.as_ref().map(|machine| {
            machine.attach(&mut command, &name).env("LD_LIBRARY_PATH", world.dir().join("lib"));
            machine.process(&name)
        });
        let child = command.envs(env).spawn().expect("the process starts");
        let (pid, child) = (child.id(), Mutex::new(child));
        Process { name, pid, child, socket, dir, controls, replies: Mutex::default() }
    }
}

/// A running process. Dropping it kills it, with its process group.
pub struct Process {
    name: String,
    pid: u32,
    child: Mutex<Child>,
    socket: UnixStream,
    dir: PathBuf,
    pub(crate) controls: Option<Controls>,
    /// Those that came while another was awaited.
    replies: Mutex<HashMap<u64, Result<Vec<u8>, String>>>,
}

/// A closure that a process is running.
pub struct Pending<'a, R> {
    process: &'a Process,
    id: u64,
    result: PhantomData<R>,
}

/// Why a closure gave no result.
#[derive(Debug)]
pub enum Mishap {
    /// With this message.
    Panicked(String),
    /// It is still running.
    Hangs,
    /// Its process ended first.
    Ended(Ending),
}

/// How a process ended.
#[derive(Debug)]
pub struct Ending {
    /// Its exit status.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error, which has its warnings and errors.
    pub stderr: String,
    /// Its log, each line beginning with the level.
    pub logs: Vec<String>,
}

impl Ending {
    /// Checks for this exit status, and for no output and no log line above debug.
    #[track_caller]
    pub fn assert_silent(&self, status: i32) {
        let quiet =
            self.logs.iter().all(|line| line.starts_with("DEBUG") || line.starts_with("TRACE"));
        let silent = quiet && self.stdout.is_empty() && self.stderr.is_empty();
        assert!(silent && self.status.code() == Some(status), "{self:#?}");
    }
}

impl Process {
    /// Runs `closure` on the process's main thread, and returns its result.
    #[track_caller]
    pub fn run<A: Wire, R: Wire>(&self, argument: A, closure: fn(A) -> R) -> R {
        self.start_on_main(argument, closure).wait()
    }

    /// Starts `closure` on a new thread, which has no context.
    pub fn start<A: Wire, R: Wire>(&self, argument: A, closure: fn(A) -> R) -> Pending<'_, R> {
        self.order(argument, closure, true)
    }

    /// Starts `closure` on the main thread, which takes no other order until it returns.
    pub fn start_on_main<A: Wire, R: Wire>(
        &self,
        argument: A,
        closure: fn(A) -> R,
    ) -> Pending<'_, R> {
        self.order(argument, closure, false)
    }

    fn order<A: Wire, R: Wire>(
        &self,
        argument: A,
        closure: fn(A) -> R,
        on_new_thread: bool,
    ) -> Pending<'_, R> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let caller: Caller = |closure, argument| {
            // SAFETY: this address and this caller were sent together, below.
            let closure: fn(A) -> R = unsafe { std::mem::transmute(closure) };
            wire::encode(&closure(borsh::from_slice(argument).expect("the argument")))
        };
        let [caller, closure] =
            [caller as usize, closure as usize].map(|at| at.wrapping_sub(wire::anchor()));
        let (id, argument) = (NEXT.fetch_add(1, Ordering::Relaxed), wire::encode(&argument));
        // If the process has ended, the wait says how.
        let _ =
            wire::send(&self.socket, &Order::Call { id, caller, closure, argument, on_new_thread });
        Pending { process: self, id, result: PhantomData }
    }

    /// Its pid here. Under a wrapper that forks, that is the wrapper's.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Its simulated driver. Skips the test on the real one.
    pub fn controls(&self) -> &Controls {
        self.controls.as_ref().unwrap_or_else(|| skip("it needs the simulator's controls"))
    }

    /// Sends a signal.
    pub fn signal(&self, signal: i32) {
        if !self.has_ended() {
            // SAFETY: the child has not been reaped, so the pid is still its own.
            unsafe { libc::kill(self.pid as i32, signal) };
        }
    }

    /// Stops it with SIGSTOP, and waits until it has stopped.
    pub fn stop(&self) {
        self.signal(libc::SIGSTOP);
        // SAFETY: the status is not asked for, and only a stop or an end is waited for.
        unsafe { libc::waitpid(self.pid as i32, std::ptr::null_mut(), libc::WUNTRACED) };
    }

    /// Kills it with SIGKILL, and waits for its end.
    pub fn kill(&self) -> Ending {
        self.signal(libc::SIGKILL);
        self.wait()
    }

    /// Has `main` return `status`, and waits for the end.
    #[track_caller]
    pub fn return_from_main(&self, status: u8) -> Ending {
        let _ = wire::send(&self.socket, &Order::ReturnFromMain(status));
        self.wait()
    }

    fn status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap_or_else(PoisonError::into_inner).try_wait().ok().flatten()
    }

    /// Whether it has ended.
    pub fn has_ended(&self) -> bool {
        self.status().is_some()
    }

    /// Waits for it to end.
    #[track_caller]
    pub fn wait(&self) -> Ending {
        eventually(&format!("{} has ended", self.name), || self.has_ended());
        let (stdout, stderr) = (self.output("stdout"), self.output("stderr"));
        Ending { status: self.status().expect("it has ended"), stdout, stderr, logs: self.logs() }
    }

    /// Its log so far, each line beginning with the level.
    pub fn logs(&self) -> Vec<String> {
        self.output("log").lines().map(String::from).collect()
    }

    fn output(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.dir.join(name)).unwrap_or_default()).into()
    }
}

impl<R: Wire> Pending<'_, R> {
    /// The closure's result.
    #[track_caller]
    pub fn wait(self) -> R {
        let (process, name) = (self.process, &self.process.name);
        match self.outcome() {
            Ok(result) => result,
            Err(Mishap::Panicked(why)) => panic!("in {name}: {why}\n{}", process.output("stderr")),
            Err(Mishap::Hangs) => panic!("{name} hangs\n{}", process.output("stderr")),
            Err(Mishap::Ended(ending)) => panic!("{name} ended early: {ending:#?}"),
        }
    }

    /// The closure's result, or why there is none after `limit`, which must be above zero.
    pub fn outcome_within(self, limit: Duration) -> Result<R, Mishap> {
        let socket = &self.process.socket;
        socket.set_read_timeout(Some(limit)).expect("the hang guard");
        let outcome = self.outcome();
        socket.set_read_timeout(Some(PATIENCE)).expect("the hang guard");
        outcome
    }

    fn outcome(self) -> Result<R, Mishap> {
        let Self { process, id, .. } = self;
        let mut replies = process.replies.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            match replies.remove(&id) {
                Some(Ok(bytes)) => return Ok(borsh::from_slice(&bytes).expect("the result")),
                Some(Err(message)) => return Err(Mishap::Panicked(message)),
                None => match wire::receive::<Reply>(&process.socket) {
                    Ok((id, reply)) => _ = replies.insert(id, reply),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        return Err(Mishap::Hangs);
                    }
                    Err(_) => return Err(Mishap::Ended(process.wait())),
                },
            }
        }
    }

    /// Like [`Pending::wait`], with no hang guard: for long runs that have their own.
    #[track_caller]
    pub fn wait_unguarded(self) -> R {
        let socket = &self.process.socket;
        socket.set_read_timeout(None).expect("the hang guard");
        let result = self.wait();
        socket.set_read_timeout(Some(PATIENCE)).expect("the hang guard");
        result
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.has_ended() {
            // SAFETY: the child has not been reaped, so the group is still its own.
            unsafe { libc::kill(-(self.pid as i32), libc::SIGKILL) };
            let _ = self.child.get_mut().unwrap_or_else(PoisonError::into_inner).wait();
        }
    }
}
