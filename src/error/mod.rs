//! Every way in which a call can fail.

mod code;
mod holders;
mod kind;
mod unshareable;

use std::fmt;
use std::time::Duration;

pub use code::DriverCode;
pub use holders::Holders;
pub use kind::ErrorKind;
pub use unshareable::Unshareable;

use crate::{Kind, PeerId};

/// The result of a call into this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message names the cause and, where there is one, the cure.
///
/// A failed call has undone whatever it had done. [`Error::kind`] sorts errors into the classes
/// that a program acts on.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    #[error(
        "cannot load the CUDA driver: {reason}; install the NVIDIA driver, start the container \
         with GPU access, or name the library in CUDA_IPC_CACHE_DRIVER"
    )]
    NoDriver { reason: String },

    #[error("the CUDA driver has no {symbol}; version 12.0 or later is needed")]
    MissingSymbol { symbol: &'static str },

    #[error(
        "the CUDA driver finds no device; check nvidia-smi, CUDA_VISIBLE_DEVICES and that the \
         container was started with GPU access"
    )]
    NoDevice,

    #[error("there is no device {device}: this process sees {count}")]
    InvalidDevice { device: usize, count: usize },

    #[error("{call} failed with {code}{}", driver_cure(*code))]
    Driver { call: &'static str, code: DriverCode },

    #[error("the CUDA driver has shut down")]
    DriverShutDown,

    #[error("cuda-ipc-cache has been shut down in this process")]
    ShutDown,

    #[error(
        "this process was forked from one that had initialised CUDA, and cannot use it; start \
         children with exec (in Python, the \"spawn\" start method)"
    )]
    Forked,

    #[error("cuda-ipc-cache is already initialised; give settings before any other call")]
    AlreadyInitialized,

    #[error("{}={value:?} is not valid: {reason}", name.escape_debug())]
    InvalidSetting { name: Box<str>, value: Box<str>, reason: Box<str> },

    #[error("{0}")]
    InvalidArgument(String),

    #[error("{len} bytes at offset {offset} do not fit in the {available} bytes that there are")]
    OutOfRange { offset: u64, len: u64, available: u64 },

    #[error("block {index} cannot be copied: {reason}")]
    InvalidBlock { index: usize, reason: String },

    #[error("array {name} cannot be copied: {reason}")]
    InvalidArray { index: usize, name: Box<str>, reason: Box<str> },

    #[error(
        "the destination of array {} overlaps the source of array {}; copy through other memory, or \
         in two transfers",
        names[0],
        names[1]
    )]
    OverlappingArrays { indices: [usize; 2], names: Box<[String; 2]> },

    #[error("{ptr:#x} {cause}")]
    NotShareable { ptr: u64, cause: Unshareable },

    #[error("{kind} memory is not available: {reason}")]
    Unsupported { kind: Kind, reason: &'static str },

    #[error("not a valid key or address: {reason}")]
    InvalidKey { reason: &'static str },

    #[error(
        "the key has format version {found} and this build reads version {supported}; use the same \
         release of cuda-ipc-cache in both processes"
    )]
    KeyVersion { found: u8, supported: u8 },

    #[error("the exporter has revoked this key, or has freed its memory")]
    Revoked,

    #[error(
        "the exporter has no pages behind this range for now: it has suspended the key, or has \
         unmapped the memory. The key stays good, so try again when the exporter has woken"
    )]
    Suspended,

    #[error(
        "this process's own memory at {ptr:#x} has no pages now: its engine is asleep, or it has been \
         freed. Post again when it has woken"
    )]
    LocalUnmapped { ptr: u64 },

    #[error("the key is read-only; its exporter must register the memory without that option")]
    ReadOnly,

    #[error(
        "array {name} cannot be copied: the destination is read-only, as its exporter's array or \
         registration was"
    )]
    ReadOnlyArray { index: usize, name: Box<str> },

    #[error("{} has exited; its keys are of no further use, so get new ones", peer.described())]
    PeerGone { peer: PeerId },

    #[error("{} cannot be reached: {reason}", peer.described())]
    Unreachable { peer: PeerId, reason: &'static str },

    #[error("{} refused access: {reason}", peer.described())]
    Denied { peer: PeerId, reason: &'static str },

    #[error("{} could not serve the request: {reason}", peer.described())]
    PeerFailed { peer: PeerId, reason: String },

    #[error(
        "device {device} has no peer access to the exporter's GPU ({call} gave {code}); use \
         another device, or another transport for this peer"
    )]
    NoPeerAccess { device: usize, call: &'static str, code: DriverCode },

    #[error(
        "the driver refuses this legacy handle ({code}), as it does when exporter and importer \
         have the same pid number ({pid}); share a pid namespace, or use VMM or pool memory"
    )]
    SamePid { pid: u32, code: DriverCode },

    #[error(
        "the exporter has reused the address of memory that this process still leases; drop the \
         old mappings, then map again"
    )]
    StaleOverlap,

    #[error("timed out after {after:?} waiting for {what}")]
    Timeout { what: &'static str, after: Duration },

    #[error(
        "{} did not answer within {after:?}; it may be stopped. Retry, or raise the timeout \
         (CUDA_IPC_CACHE_PEER_TIMEOUT, unless the call takes its own)",
        peer.described()
    )]
    NoAnswer { peer: PeerId, after: Duration },

    #[error("{holders}; do not free the memory yet, and repeat the call")]
    StillLeased { holders: Holders },

    #[error(
        "a portable key was made for this registration, and its importers cannot be asked; make \
         sure by other means that they are done before freeing the memory"
    )]
    Unverified,

    #[error("gave up waiting, because {report}")]
    Hung { report: String },

    #[error("the transfer is still in flight; wait for it before posting it again")]
    InFlight,

    #[error("{} is behind with this process's notifications; send again later", peer.described())]
    QueueFull { peer: PeerId },

    #[error("the peer has closed this mailbox")]
    MailboxClosed,

    #[error(
        "the stream is capturing a graph, which could run at any later time; use a stream that \
         is not capturing, and keep the mapping for as long as the graph lives"
    )]
    Capturing,

    #[error("{requested} {what} is above the limit of {limit}")]
    Limit { what: &'static str, requested: u64, limit: u64 },

    #[error("cannot {action}: {}{}", std::io::Error::from_raw_os_error(*errno), os_cure(*errno))]
    Os { action: &'static str, errno: i32 },
}

impl Error {
    /// The driver's result code, if that is all there is to this error.
    pub fn driver_code(&self) -> Option<DriverCode> {
        match self {
            Self::Driver { code, .. } => Some(*code),
            _ => None,
        }
    }

    /// Gives an error about an array the name that goes with its index. Others stay as they are.
    #[must_use]
    pub fn with_array_name(mut self, name_of: impl Fn(usize) -> String) -> Self {
        match &mut self {
            Self::InvalidArray { index, name, .. } | Self::ReadOnlyArray { index, name } => {
                *name = name_of(*index).into();
            }
            Self::OverlappingArrays { indices, names } => **names = indices.map(name_of),
            _ => {}
        }
        self
    }

    /// For `map_err` on a system call.
    pub(crate) fn os(action: &'static str) -> impl Fn(rustix::io::Errno) -> Self {
        move |errno| Self::Os { action, errno: errno.raw_os_error() }
    }

    /// Turns a timeout into one that names the peer which was waited for.
    pub(crate) fn blaming(self, peer: PeerId) -> Self {
        match self {
            Self::Timeout { after, .. } if peer != PeerId::NONE => Self::NoAnswer { peer, after },
            other => other,
        }
    }

    /// For `map_err` on a `try_reserve`.
    #[cold]
    pub(crate) fn no_memory(_: impl std::error::Error) -> Self {
        Self::Os { action: "allocate host memory", errno: libc::ENOMEM }
    }

    pub(crate) fn no_imex(kind: Kind) -> Self {
        let reason = "the driver does not permit fabric handles here; give both processes the same \
                      IMEX channel under /dev/nvidia-caps-imex-channels, or use an fd kind";
        Self::Unsupported { kind, reason }
    }

    pub(crate) fn check_limit(what: &'static str, requested: usize, limit: usize) -> Result<()> {
        if requested > limit {
            return Err(Self::Limit { what, requested: requested as u64, limit: limit as u64 });
        }
        Ok(())
    }

    /// Fails unless `len` bytes at `offset` lie within `available` bytes.
    #[inline]
    pub(crate) fn check_range(offset: u64, len: u64, available: u64) -> Result<()> {
        if offset > available || len > available - offset {
            return Err(Self::OutOfRange { offset, len, available });
        }
        Ok(())
    }
}

/// Like [`Vec::push`], with an error in place of an abort when the host has no memory left.
#[inline(always)]
pub(crate) fn push<T>(list: &mut Vec<T>, item: T) -> Result<()> {
    if list.len() == list.capacity() {
        list.try_reserve(1).map_err(Error::no_memory)?;
    }
    list.push(item);
    Ok(())
}

/// Like [`push`], for a large item on a hot path: it is made in its place, and not copied there.
#[inline(always)]
pub(crate) fn push_with<T>(list: &mut Vec<T>, make: impl FnOnce() -> Result<T>) -> Result<()> {
    if list.len() == list.capacity() {
        list.try_reserve(1).map_err(Error::no_memory)?;
    }
    let (len, place) = (list.len(), &mut list.spare_capacity_mut()[0]);
    place.write(make()?);
    // SAFETY: the item after the last has just been written.
    unsafe { list.set_len(len + 1) };
    Ok(())
}

/// The driver does not say which system call failed, but each handle that it exports takes an fd.
fn driver_cure(code: DriverCode) -> &'static str {
    match code {
        DriverCode::OPERATING_SYSTEM => {
            "; if the process is out of fds, raise the fd limit (ulimit -n)"
        }
        _ => "",
    }
}

fn os_cure(errno: i32) -> &'static str {
    match errno {
        libc::EMFILE | libc::ETOOMANYREFS => "; raise the fd limit (ulimit -n)",
        libc::EFBIG => "; raise the limit on the size of files (ulimit -f) above 160 MiB",
        _ => "",
    }
}

/// Shows items with commas between them.
pub(crate) struct List<'a, T>(pub &'a [T]);

impl<T: fmt::Display> fmt::Display for List<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (i, item) in self.0.iter().enumerate() {
            write!(f, "{}{item}", if i == 0 { "" } else { ", " })?;
        }
        Ok(())
    }
}
