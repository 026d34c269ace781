//! The classes of error that a program acts on.

use super::{DriverCode, Error};

/// What sort of failure an [`Error`] is. C statuses and Python exceptions follow these classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ErrorKind {
    /// The driver library is missing or too old.
    NoDriver,
    /// The driver finds no GPU.
    NoDevice,
    /// A driver call failed for a reason that has no class of its own.
    Driver,
    /// The GPU has no memory left, even with every idle mapping closed.
    OutOfMemory,
    /// The library or the driver has shut down.
    ShutDown,
    /// The caller is a forked child.
    Forked,
    /// A setting is malformed, or came too late.
    InvalidSetting,
    /// An argument is wrong.
    InvalidArgument,
    /// A range does not fit in its allocation or key.
    OutOfRange,
    /// A block of a transfer is wrong.
    InvalidBlock,
    /// CUDA cannot share this memory.
    NotShareable,
    /// This GPU, driver or container set-up lacks what the call needs.
    Unsupported,
    /// The bytes are not a key that this build can read.
    InvalidKey,
    /// The exporter took the memory back, or closed the mailbox.
    Revoked,
    /// The peer has exited.
    PeerGone,
    /// The peer is on another node or in another network namespace.
    Unreachable,
    /// The peer does not accept this user or this key.
    Denied,
    /// The peer met an error while it served the request.
    PeerFailed,
    /// The two GPUs cannot reach each other.
    NoPeerAccess,
    /// A lease on freed memory stands in the way of the new mapping.
    StaleOverlap,
    /// The deadline passed. The call may be repeated.
    Timeout,
    /// Revocation cannot vouch for the importers of a portable key.
    Unverified,
    /// The watchdog found this process or the peer stuck.
    Hung,
    /// Not now: a transfer is in flight or a queue is full.
    Busy,
    /// A documented limit was passed.
    Limit,
    /// A system call failed.
    Os,
    /// There are no pages behind the key, or behind local memory, for now. Try again after waking.
    Suspended,
    /// A write through a read-only key.
    ReadOnly,
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        use ErrorKind as K;
        match self {
            Self::NoDriver { .. } | Self::MissingSymbol { .. } => K::NoDriver,
            Self::NoDevice => K::NoDevice,
            Self::Driver { code: DriverCode::OUT_OF_MEMORY, .. } => K::OutOfMemory,
            Self::Driver { .. } => K::Driver,
            Self::DriverShutDown | Self::ShutDown => K::ShutDown,
            Self::Forked => K::Forked,
            Self::AlreadyInitialized | Self::InvalidSetting { .. } => K::InvalidSetting,
            Self::InvalidDevice { .. } | Self::InvalidArgument(_) | Self::Capturing => {
                K::InvalidArgument
            }
            Self::OutOfRange { .. } => K::OutOfRange,
            Self::InvalidArray { .. } | Self::OverlappingArrays { .. } => K::InvalidArgument,
            Self::InvalidBlock { .. } => K::InvalidBlock,
            Self::NotShareable { .. } => K::NotShareable,
            Self::Unsupported { .. } | Self::SamePid { .. } => K::Unsupported,
            Self::InvalidKey { .. } | Self::KeyVersion { .. } => K::InvalidKey,
            Self::Revoked | Self::MailboxClosed => K::Revoked,
            Self::Suspended | Self::LocalUnmapped { .. } => K::Suspended,
            Self::ReadOnly | Self::ReadOnlyArray { .. } => K::ReadOnly,
            Self::PeerGone { .. } => K::PeerGone,
            Self::Unreachable { .. } => K::Unreachable,
            Self::Denied { .. } => K::Denied,
            Self::PeerFailed { .. } => K::PeerFailed,
            Self::NoPeerAccess { .. } => K::NoPeerAccess,
            Self::StaleOverlap => K::StaleOverlap,
            Self::Timeout { .. } | Self::NoAnswer { .. } | Self::StillLeased { .. } => K::Timeout,
            Self::Unverified => K::Unverified,
            Self::Hung { .. } => K::Hung,
            Self::InFlight | Self::QueueFull { .. } => K::Busy,
            Self::Limit { .. } => K::Limit,
            Self::Os { .. } => K::Os,
        }
    }
}
