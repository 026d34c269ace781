//! `simulate`: runs a program on a simulated machine of its own.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitCode, ExitStatus};

use cuda_ipc_cache_sim::{self as sim, Machine};
use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use signal_hook::consts::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::args::Simulate;
use crate::failure::{Class, Failure, Result};
use crate::output::{count, remark};
use crate::run::cannot_run;
use crate::scratch::is_ignored;

type Signals = SignalsInfo<WithRawSiginfo>;

static LIBRARY: &[u8] = cuda_ipc_cache_embed::simulator_library!();

const PASSED_ON: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
const MOST_LINES: usize = 20;

/// Each is set unless the user has set it.
const DEFAULTS: [(&str, &str); 2] = [
    // UCX's hooks miss the simulator's allocations, so its cache would take them for host memory.
    ("UCX_MEMTYPE_CACHE", "n"),
    // Open MPI's PMIx would map shared memory at an address that the simulator has reserved.
    ("PMIX_MCA_gds", "hash"),
];

pub fn run(options: &Simulate) -> Result<ExitCode> {
    // Catch signals before creating any file. The program inherits the signals that are ignored.
    let wanted = PASSED_ON.into_iter().filter(|&signal| !is_ignored(signal)).chain([SIGCHLD]);
    let mut signals = Signals::new(wanted).map_err(Failure::cannot("watch for signals"))?;
    let dir = tempfile::Builder::new()
        .prefix("cuda-ipc-cache-")
        .permissions(std::fs::Permissions::from_mode(0o700))
        .tempdir()
        .map_err(Failure::cannot("make a directory for the simulator in TMPDIR"))?;
    let machine = Machine::open(dir.path().join("machine"))
        .and_then(|machine| machine.configure(&options.config).map(|()| machine))
        .map_err(|error| Failure::new(Class::Other, error))?;
    let mut command = command(options, &machine, &dir.path().join("lib"))
        .map_err(Failure::cannot("install the simulator in TMPDIR"))?;
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => return Ok(cannot_run(&options.program, &error)),
    };
    let status = wait(&mut child, &mut signals).map_err(Failure::cannot("wait for the program"))?;
    report("warning", "early free", "of memory that an importer had open", &machine.early_frees());
    let violations = machine.violations();
    report("error", "misuse", "of the driver", &violations);
    drop((machine, dir));
    Ok(match status.code() {
        Some(0) => u8::from(!violations.is_empty()).into(),
        Some(code) => (code as u8).into(),
        None => die_of(status.signal().unwrap_or(libc::SIGKILL)),
    })
}

fn command(options: &Simulate, machine: &Machine, dir: &Path) -> io::Result<Command> {
    if LIBRARY.is_empty() {
        return Err(io::Error::other("this command was built without Cargo, and lacks it"));
    }
    let library = dir.with_file_name("libcuda_ipc_cache_sim.so");
    std::fs::write(&library, LIBRARY)?;
    sim::install(&library, dir)?;
    let mut command = Command::new(&options.program[0]);
    command.args(&options.program[1..]).envs(sim::environment(dir)?);
    command.env("CUDA_SIM_MACHINE", machine.dir());
    command.envs(DEFAULTS.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
    // These would name another driver, and give all of the program's processes one name.
    command.env_remove("CUDA_IPC_CACHE_DRIVER").env_remove("CUDA_SIM_PROCESS");
    // SIGKILL cannot be caught, so the kernel passes that one on.
    let follow = || Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(follow) };
    Ok(command)
}

fn wait(child: &mut Child, signals: &mut Signals) -> io::Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // The terminal sends Ctrl-C to the whole job, so the program has had that one. It sends a
        // hang-up only to the session's leader.
        let is_for_program = |info: &libc::siginfo_t| match info.si_signo {
            SIGINT | SIGQUIT => info.si_code != libc::SI_KERNEL,
            signal => signal != SIGCHLD,
        };
        let pending = signals.wait().filter(is_for_program);
        for signal in pending.filter_map(|info| Signal::from_named_raw(info.si_signo)) {
            // The child is not yet waited for, so the pid is its own. It may have changed user.
            let _ = process::kill_process(Pid::from_child(child), signal);
        }
    }
}

fn report(level: &str, noun: &str, detail: &str, lines: &[String]) {
    if !lines.is_empty() {
        remark(format_args!("{level}: the simulator saw {} {detail}:", count(lines.len(), noun)));
    }
    lines.iter().take(MOST_LINES).for_each(|line| remark(format_args!("  {line}")));
    if lines.len() > MOST_LINES {
        remark(format_args!("  and {} more", lines.len() - MOST_LINES));
    }
}

/// Ends as the program did, so that the caller sees the signal. Leaves no core file of its own.
fn die_of(signal: i32) -> ExitCode {
    let _ = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    let _ = signal_hook::low_level::emulate_default_handler(signal);
    // The first process of a container cannot signal itself.
    (128 + signal as u8).into()
}
