//! The checks that need no second process.

use cuda_ipc_cache::DriverInfo;
use rustix::process::{Resource, getrlimit};

use super::check::Check;
use crate::driver::cuda_version;

/// The usual default. A link takes a few fds, and a map holds a small batch for a moment.
const ENOUGH_FDS: u64 = 1024;

pub fn checks(info: &DriverInfo, device: usize) -> [Check; 2] {
    [version(info), peer_access(info, device)]
}

fn version(info: &DriverInfo) -> Check {
    let version = cuda_version(info.version);
    if info.version < 12000 {
        Check::failed(
            "driver",
            &format!("CUDA {version} is too old; install a driver for 12.0 or later"),
        )
    } else if !info.batch_copy {
        let message = format!(
            "CUDA {version} has no batch copy, so the batch method makes one call for each block; \
             install a driver for 12.8 or later"
        );
        Check::warning("driver", &message)
    } else {
        Check::ok("driver", &format!("CUDA {version}, with batch copies"))
    }
}

/// Asks the driver, since trying each pair would make a context on every GPU.
fn peer_access(info: &DriverInfo, device: usize) -> Check {
    let others = (0..info.devices.len()).filter(|&other| other != device);
    let (near, far): (Vec<_>, Vec<_>) =
        others.partition(|other| info.devices[device].peers.contains(other));
    let list = |gpus: &[usize]| gpus.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    match (&near[..], &far[..]) {
        ([], []) => Check::ok("peer access", "this process sees one GPU"),
        (near, []) => Check::ok("peer access", &format!("GPU {device} reaches GPU {}", list(near))),
        (_, far) => {
            let message = format!(
                "GPU {device} cannot reach GPU {}; put processes that share memory on GPUs that \
                 `nvidia-smi topo -p2p r` shows as OK, or use another transport between these",
                list(far)
            );
            Check::warning("peer access", &message)
        }
    }
}

pub fn fd_limit() -> Check {
    match getrlimit(Resource::Nofile).current {
        Some(limit) if limit < ENOUGH_FDS => {
            let message = format!(
                "{limit} open files may be too few for many peers; raise it to {ENOUGH_FDS} or \
                 more (ulimit -n, or docker run --ulimit nofile=...)"
            );
            Check::warning("fd limit", &message)
        }
        Some(limit) => Check::ok("fd limit", &format!("{limit} open files")),
        None => Check::ok("fd limit", "none"),
    }
}
