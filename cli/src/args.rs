//! The command line, and its help.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand};
use cuda_ipc_cache::Kind;

/// Try, diagnose, list and time GPU memory sharing between processes
#[derive(Parser)]
#[command(
    name = "cuda-ipc-cache",
    version,
    after_help = "\
Examples:
  cuda-ipc-cache demo            see it work, with or without a GPU
  cuda-ipc-cache doctor          find out why sharing fails here
  cuda-ipc-cache ps              see who maps whose memory
  cuda-ipc-cache bench --json    time it, for a script
  cuda-ipc-cache simulate -- python test.py    run your own program with no GPU
  cuda-ipc-cache run -- vllm serve MODEL       have a program's UCX use this library

Settings come from CUDA_IPC_CACHE_* variables; CUDA_IPC_CACHE_LOG=debug shows what the library does.

Exit status: 0 all is well, 1 something failed, 2 a bad option or setting."
)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON object instead of text
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Share each kind of memory with a second process, and move a paged KV cache
    #[command(after_help = "\
Uses the GPU if there is one, and otherwise the simulator.

Examples:
  cuda-ipc-cache demo
  cuda-ipc-cache demo --exporter-device 1    map GPU 1's memory on GPU 0
  cuda-ipc-cache demo --simulator --json

Exit status: 0 every byte arrived, 1 something failed, 2 a bad option or setting.")]
    Demo(Gpus),

    /// Try each kind of memory between two processes, and say what to change if it fails
    #[command(after_help = "\
Tests the real driver, unless --simulator is given. Run it with your program's settings.

Examples:
  cuda-ipc-cache doctor
  cuda-ipc-cache doctor --kind vmm-fabric    fail unless this kind works
  cuda-ipc-cache doctor --listen /shared     in one container,
  cuda-ipc-cache doctor --connect /shared    and in another that mounts the same volume

Exit status: 0 no check failed, 1 one did, 2 a bad option or setting.")]
    Doctor(Doctor),

    /// List this user's processes that use the library, and what they share and map
    #[command(after_help = "\
Needs no GPU or driver, and shows no key or secret.

Examples:
  cuda-ipc-cache ps
  cuda-ipc-cache ps --socket-dir /shared     also those in other containers
  cuda-ipc-cache ps --json | jq '.processes[].pid'

Exit status: 0 every process answered, 1 one did not, 2 a bad option or setting.")]
    Ps(Ps),

    /// Time hits, first maps and transfers between two processes
    #[command(after_help = "\
Uses the GPU if there is one, and otherwise the simulator. Takes about 200 MiB of GPU memory.

Examples:
  cuda-ipc-cache bench
  cuda-ipc-cache bench --exporter-device 1   between two GPUs
  cuda-ipc-cache bench --kernel --time 1s --json

Exit status: 0 all was measured, 1 something failed, 2 a bad option or setting.")]
    Bench(Bench),

    /// Run a program on simulated GPUs, and report any misuse of the driver
    #[command(after_help = "\
The program and its children share a fresh machine, which is removed when the program ends.
PyTorch and CuPy run unmodified, except for their kernels.

Examples:
  cuda-ipc-cache simulate -- python -m pytest
  cuda-ipc-cache simulate --config gpus=2,fabric=absent -- ./server --port 8000

Exit status: the program's own, but 1 if that is 0 and it misused the driver; 2 a bad option,
126 it could not be run, 127 it was not found.")]
    Simulate(Simulate),

    /// Run a program whose UCX is to copy GPU memory through this library
    #[command(after_help = "\
For programs on NIXL, Open MPI or UCX itself. It adds to your UCX_ and OMPI_MCA_ variables, and
overrides none. Start both sides of a transfer this way.

Examples:
  cuda-ipc-cache run -- vllm serve MODEL --kv-transfer-config ...
  cuda-ipc-cache run -- mpirun -n 2 ./program
  cuda-ipc-cache run -- env                  see what it sets

Exit status: the program's own; 1 the transport is not installed, 2 a bad option, 126 the program
could not be run, 127 it was not found.")]
    Run(Run),

    /// A process in which doctor tries a UCX
    #[command(hide = true)]
    UcxProbe { library: PathBuf },

    /// The second process of the other commands
    #[command(hide = true)]
    Exporter { device: usize, simulated_machine: Option<PathBuf> },
}

#[derive(clap::Args, Clone, Copy)]
pub struct Gpus {
    /// Use the simulated driver, even if there is a GPU
    #[arg(long)]
    pub simulator: bool,
    /// The GPU of this process
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub device: usize,
    /// The GPU of the second process [default: the same]
    #[arg(long, value_name = "N")]
    pub exporter_device: Option<usize>,
}

#[derive(clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    pub gpus: Gpus,
    /// Try only these, and fail if one is not available: legacy, vmm-fd, vmm-fabric, pool-fd,
    /// pool-fabric
    #[arg(long = "kind", value_name = "KIND", value_delimiter = ',')]
    pub kinds: Vec<Kind>,
    /// Try only this libucp, and fail unless it chooses the transport
    #[arg(long, value_name = "FILE", conflicts_with_all = ["simulator", "meeting"])]
    pub ucx: Option<PathBuf>,
    /// Wait in this shared directory for a doctor in another container
    #[arg(long, value_name = "DIR", group = "meeting", conflicts_with = "exporter_device")]
    pub listen: Option<PathBuf>,
    /// Meet the doctor that listens in this shared directory
    #[arg(long, value_name = "DIR", group = "meeting", conflicts_with = "exporter_device")]
    pub connect: Option<PathBuf>,
    /// How long to wait for the other doctor
    #[arg(long, value_name = "TIME", default_value = "2min", value_parser = time, requires = "meeting")]
    pub timeout: Duration,
}

#[derive(clap::Args)]
pub struct Ps {
    /// Also ask the processes that listen here [default: CUDA_IPC_CACHE_SOCKET_DIR]
    #[arg(long, value_name = "DIR")]
    pub socket_dir: Option<PathBuf>,
    /// How long to wait for the answers
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = time)]
    pub timeout: Duration,
}

#[derive(clap::Args)]
pub struct Bench {
    #[command(flatten)]
    pub gpus: Gpus,
    /// How long to repeat each measurement
    #[arg(long, value_name = "TIME", default_value = "300ms", value_parser = time)]
    pub time: Duration,
    /// Time each transfer by both the batch call and the kernel, not by its default method
    #[arg(long)]
    pub kernel: bool,
}

#[derive(clap::Args)]
pub struct Simulate {
    /// The machine's settings, such as gpus=2,driver_version=12080; the simulator's README lists them
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    pub config: cuda_ipc_cache_sim::Config,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub program: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Run {
    /// Leave UCX's own cuda_ipc on too, for NVLink between nodes and UCX's device API
    #[arg(long)]
    pub keep_cuda_ipc: bool,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub program: Vec<OsString>,
}

fn time(text: &str) -> Result<Duration, &'static str> {
    // In lower case, because to the parser `5M` is five months.
    let time = humantime::parse_duration(&text.trim().to_lowercase()).ok();
    time.filter(|time| !time.is_zero())
        .ok_or("expected a time above zero with its unit, such as 500ms, 10s or 2min")
}
