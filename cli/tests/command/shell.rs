//! Starts the command in surroundings of the test's own.

use std::ffi::OsStr;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;
use testkit::sim::{self, Machine};
use testkit::{eventually, skip};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_cuda-ipc-cache");

/// A command that has yet to start. It has its own TMPDIR, and none of the caller's settings.
pub struct Cli {
    pub command: Command,
    tmp: TempDir,
}

pub fn cli(arguments: &str) -> Cli {
    under(&[], arguments)
}

/// Under a wrapper such as `prlimit`.
pub fn under(wrapper: &[&str], arguments: &str) -> Cli {
    let mut words = wrapper.iter().copied().chain([PROGRAM]).chain(arguments.split_whitespace());
    let (mut command, tmp) = (Command::new(words.next().unwrap()), TempDir::new().unwrap());
    command.args(words).env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("TMPDIR", tmp.path());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Cli { command, tmp }
}

/// In new namespaces. Skips the test where they are forbidden.
pub fn unshared(namespaces: &[&str], arguments: &str) -> Cli {
    let wrapper = [&["unshare", "--map-root-user"], namespaces].concat();
    let tried = Command::new(wrapper[0]).args(&wrapper[1..]).arg("true").output();
    if !tried.is_ok_and(|output| output.status.success()) {
        skip("this machine forbids new namespaces");
    }
    under(&wrapper, arguments)
}

impl Cli {
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Sets `CUDA_IPC_CACHE_<name>`.
    pub fn set(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env(&format!("CUDA_IPC_CACHE_{name}"), value)
    }

    /// Makes the loaded simulator the installed driver.
    pub fn on(self, machine: &Machine) -> Self {
        self.set("DRIVER", sim::built_library().unwrap()).env("CUDA_SIM_MACHINE", machine.dir())
    }

    pub fn start(mut self) -> Running {
        Running { child: self.command.spawn().unwrap(), tmp: self.tmp }
    }

    #[track_caller]
    pub fn run(self) -> Ran {
        self.start().wait()
    }
}

/// Dropping it kills it.
pub struct Running {
    pub child: Child,
    tmp: TempDir,
}

impl Running {
    pub fn temporary_files(&self) -> Vec<PathBuf> {
        files_in(self.tmp.path())
    }

    /// Every run must leave its TMPDIR empty. No output here is long enough to fill a pipe.
    #[track_caller]
    pub fn wait(mut self) -> Ran {
        eventually("the command has ended", || self.child.try_wait().unwrap().is_some());
        let (stdout, stderr) = (read(self.child.stdout.take()), read(self.child.stderr.take()));
        let ran = Ran { status: self.child.wait().unwrap().code(), stdout, stderr };
        assert_eq!(self.temporary_files(), [] as [PathBuf; 0], "{ran:#?}");
        ran
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn read(pipe: Option<impl Read>) -> String {
    pipe.map(|pipe| std::io::read_to_string(pipe).unwrap()).unwrap_or_default()
}

pub fn files_in(dir: &Path) -> Vec<PathBuf> {
    std::fs::read_dir(dir).unwrap().map(|file| file.unwrap().path()).collect()
}

#[derive(Debug)]
pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn succeeds_silently(self) -> Self {
        assert_eq!(self.stderr, "", "{self:#?}");
        self.exits(0)
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "no {text:?} in {self:#?}");
        self
    }

    #[track_caller]
    pub fn complains(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in {self:#?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }
}

pub fn machine(settings: &str) -> Machine {
    Machine::new(&settings.parse().unwrap()).unwrap()
}

/// One field of each object in a list.
pub fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

/// Checks one of the doctor's findings: its status, and some words of its detail or cure.
#[track_caller]
pub fn assert_check(section: &Value, name: &str, status: &str, words: &str) {
    let check = section.as_array().unwrap().iter().find(|check| check["name"] == name);
    let fits = |check: &Value| check["status"] == status && check.to_string().contains(words);
    assert!(check.is_some_and(fits), "{name} is not {status} with {words:?}: {section:#}");
}
