//! How two doctors find each other: by a socket file on a volume that both mount.
//!
//! Keys cross that socket, and a key admits whoever holds it. So there is no network port, and the
//! file's mode keeps other users out unless the listener's settings let them in.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::failure::{Class, Failure, Result};
use crate::link::{Link, PATIENCE};
use crate::{output, scratch};

const SOCKET: &str = "cuda-ipc-cache-doctor.sock";
const MACHINE: &str = "cuda-ipc-cache-doctor.sim";

pub struct Meeting {
    path: PathBuf,
    dir: File,
    listener: Option<UnixListener>,
}

impl Meeting {
    pub fn visit(path: &Path) -> Result<Self> {
        if !path.is_dir() {
            let message = format!(
                "{path:?} is not a directory; name one on a volume that both containers mount"
            );
            return Err(Failure::new(Class::Usage, message));
        }
        let dir = File::open(path).map_err(Failure::cannot(format!("open {path:?}")))?;
        Ok(Self { path: path.into(), dir, listener: None })
    }

    pub fn host(path: &Path, allow_other_users: bool) -> Result<Self> {
        let mut meeting = Self::visit(path)?;
        if let Err(std::fs::TryLockError::WouldBlock) = meeting.dir.try_lock() {
            return Err(Failure::new(
                Class::Usage,
                format!("another doctor listens in {path:?}; use --connect"),
            ));
        }
        let socket = path.join(SOCKET);
        scratch::make(|| {
            let listener = listen(&meeting.socket(), if allow_other_users { 0o666 } else { 0o600 });
            meeting.listener =
                Some(listener.map_err(Failure::cannot(format!("listen at {socket:?}")))?);
            Ok(socket)
        })?;
        Ok(meeting)
    }

    /// A socket's path holds 107 bytes, so it is named through the directory's fd.
    fn socket(&self) -> PathBuf {
        format!("/proc/self/fd/{}/{SOCKET}", self.dir.as_raw_fd()).into()
    }

    /// With `--simulator`, the GPUs that both doctors see.
    pub fn simulated_machine(&self) -> Result<PathBuf> {
        scratch::make(|| Ok(self.path.join(MACHINE)))
    }

    /// Either doctor may start first.
    pub fn wait(&self, timeout: Duration) -> Result<Link> {
        scratch::watch_signals()?;
        let (start, path) = (Instant::now(), &self.path);
        let other = if self.listener.is_some() { "--connect" } else { "--listen" };
        let limit = humantime::format_duration(timeout);
        output::remark(format_args!(
            "Waiting up to {limit} for `cuda-ipc-cache doctor {other} DIR` in the other container, \
             where DIR is its path to {path:?}."
        ));
        while start.elapsed() < timeout {
            let met = match &self.listener {
                Some(listener) => listener.accept().map(|(socket, _)| socket),
                None => UnixStream::connect(self.socket()),
            };
            match met.map_err(|error| (error.kind(), error)) {
                Ok(socket) => return Link::new(socket, Some(PATIENCE)),
                Err((
                    ErrorKind::WouldBlock | ErrorKind::NotFound | ErrorKind::ConnectionRefused,
                    _,
                )) => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                Err((ErrorKind::PermissionDenied, _)) => {
                    let message = "it runs as another user; run both as one user, or set \
                                   CUDA_IPC_CACHE_ALLOW_OTHER_USERS=yes on both sides";
                    return Err(Failure::new(Class::Other, message));
                }
                Err((_, error)) => return Err(Failure::cannot("meet the other doctor")(error)),
            }
        }
        let message = format!(
            "no doctor came within {limit}; run one with {other} on this node, and check that \
             {path:?} is the same volume there"
        );
        Err(Failure::new(Class::Other, message))
    }
}

/// The caller has locked the directory, so a socket that is there is a killed doctor's.
fn listen(path: &Path, mode: u32) -> io::Result<UnixListener> {
    if path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()) {
        std::fs::remove_file(path)?;
    }
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    // Nobody can connect before `listen`, so the mode holds from the start.
    std::fs::set_permissions(path, Permissions::from_mode(mode))?;
    rustix::net::listen(&socket, 1)?;
    Ok(socket.into())
}
