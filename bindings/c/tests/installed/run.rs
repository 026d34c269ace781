//! Runs a program on a simulated machine of its own.

use std::ffi::OsStr;
use std::process::{Child, Command, ExitStatus, Stdio};

use cuda_ipc_cache_sim::{Config, Machine};

use crate::prefix::{DRIVER, PREFIX};

pub struct Run {
    pub command: Command,
    machine: Machine,
}

#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub out: String,
    pub err: String,
}

impl Run {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        // Valgrind gives a process little address space.
        let config = Config { address_space: 4 << 30, ..Config::default() };
        let machine = Machine::new(&config).unwrap();
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(std::env::vars_os().filter(|(name, _)| name == "PATH"))
            .env("LD_LIBRARY_PATH", std::env::join_paths([&PREFIX.join("lib"), &*DRIVER]).unwrap())
            .env("CUDA_SIM_MACHINE", machine.dir())
            .env("CUDA_IPC_CACHE_PEER_TIMEOUT", "60s")
            .env("CUDA_IPC_CACHE_EXIT_TIMEOUT", "60s")
            .env("EXPECTED_VERSION", env!("CARGO_PKG_VERSION"))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        Self { command, machine }
    }

    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Calls `meanwhile` on the running program. Ends when its forked peers have ended too.
    pub fn finish_after(mut self, meanwhile: impl FnOnce(&mut Child)) -> Outcome {
        let spawned = self.command.spawn();
        let mut child = spawned.unwrap_or_else(|e| panic!("cannot run {:?}: {e}", self.command));
        meanwhile(&mut child);
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let outcome =
            Outcome { status: output.status, out: text(&output.stdout), err: text(&output.stderr) };
        assert_eq!(self.machine.violations(), [""; 0], "{outcome:?}");
        outcome
    }

    pub fn finish(self) -> Outcome {
        self.finish_after(|_| ())
    }

    /// What the program prints. It must succeed, with nothing on standard error.
    #[track_caller]
    pub fn quietly(self) -> String {
        let Outcome { status, out, err } = self.finish();
        assert!(status.success() && err.is_empty(), "{status}:\n{err}");
        out
    }
}
