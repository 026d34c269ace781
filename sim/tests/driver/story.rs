//! Runs each role of a test in a process of its own, by starting the same test again.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus, Stdio};

use cuda_ipc_cache_sim::Machine;
use testkit::cuda::Opaque;
use testkit::{PATIENCE, fds};

#[track_caller]
pub fn eventually(condition: impl FnMut() -> bool) {
    testkit::eventually("the condition holds", condition);
}

/// One end of a socket between two roles.
pub struct Wire(UnixStream);

impl Wire {
    pub fn pair() -> (Self, Self) {
        let (a, b) = UnixStream::pair().unwrap();
        [&a, &b].iter().for_each(|end| end.set_read_timeout(Some(PATIENCE)).unwrap());
        (Self(a), Self(b))
    }

    pub fn send(&self, handle: Opaque) {
        (&self.0).write_all(handle.0.map(u32::to_ne_bytes).as_flattened()).unwrap();
    }

    pub fn receive(&self) -> Opaque {
        let mut words = [[0; 4]; 16];
        (&self.0).read_exact(words.as_flattened_mut()).unwrap();
        Opaque(words.map(u32::from_ne_bytes))
    }

    /// Returns once the other side has got to its own `meet`.
    pub fn meet(&self) {
        self.send(Opaque::default());
        self.receive();
    }

    /// Returns once the other side has ended.
    pub fn outlive(&self) {
        assert_eq!((&self.0).read(&mut [0]).unwrap(), 0);
    }

    pub fn send_fd(&self, fd: OwnedFd) {
        fds::send_one(&self.0, fd);
    }

    pub fn receive_fd(&self) -> OwnedFd {
        fds::receive_one(&self.0)
    }
}

/// In the process started for the role `name`, plays it and exits. Elsewhere, does nothing.
pub fn role(name: &str, play: impl FnOnce(Wire)) {
    if std::env::var("STORY_ROLE").is_ok_and(|role| role == name) {
        play(Wire(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into()));
        std::process::exit(FINISHED);
    }
}

/// Not zero, which is also the status of a test binary that ran no test.
const FINISHED: i32 = 42;

/// Killed when dropped.
pub struct Process(Child);

impl Process {
    pub fn command(machine: &Machine, role: &str, wire: Wire) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        command
            .env("STORY_ROLE", role)
            .env_remove("CUDA_VISIBLE_DEVICES")
            .stdin(OwnedFd::from(wire.0))
            .stdout(Stdio::null());
        machine.attach(&mut command, role);
        command
    }

    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn start(machine: &Machine, role: &str) -> (Self, Wire) {
        let (ours, theirs) = Wire::pair();
        (Self::spawn(&mut Self::command(machine, role, theirs)), ours)
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: the child has not been waited for, so the pid is still its own.
        assert_eq!(unsafe { libc::kill(self.0.id() as i32, signal) }, 0);
    }

    /// Waits until it has ended or all its threads sleep, and says whether it has ended.
    pub fn has_ended_once_idle(&mut self) -> bool {
        let tasks = format!("/proc/{}/task", self.0.id());
        let sleeps = |task: std::fs::DirEntry| {
            std::fs::read_to_string(task.path().join("status"))
                .is_ok_and(|it| it.contains("(sleeping)"))
        };
        eventually(|| {
            self.0.try_wait().unwrap().is_some()
                || std::fs::read_dir(&tasks).unwrap().flatten().all(sleeps)
        });
        self.0.try_wait().unwrap().is_some()
    }

    pub fn status(&mut self) -> ExitStatus {
        eventually(|| self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }

    pub fn finish(mut self) {
        assert_eq!(self.status().code(), Some(FINISHED));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn machine(config: &str) -> Machine {
    Machine::new(&config.parse().unwrap()).unwrap()
}

/// Runs one process, called `solo`.
pub fn solo(config: &str, play: impl FnOnce()) -> Machine {
    role("solo", |_| play());
    let machine = machine(config);
    Process::start(&machine, "solo").0.finish();
    machine
}

/// Runs the processes `exporter` and `importer`, with a wire between them.
pub fn pair(config: &str, exporter: impl FnOnce(Wire), importer: impl FnOnce(Wire)) -> Machine {
    role("exporter", exporter);
    role("importer", importer);
    let machine = machine(config);
    let (exporter, wire) = Process::start(&machine, "exporter");
    let importer = Process::spawn(&mut Process::command(&machine, "importer", wire));
    importer.finish();
    exporter.finish();
    machine
}

/// Asserts that the violations are exactly these, each given by a part of its text.
#[track_caller]
pub fn expect(machine: &Machine, parts: &[&str]) {
    let violations = machine.violations();
    let matches = violations.len() == parts.len()
        && violations.iter().zip(parts).all(|(line, part)| line.contains(part));
    assert!(matches, "expected {parts:?}, got {violations:#?}");
}
