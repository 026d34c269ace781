//! The direction of a copy.

use crate::{ArrayKey, Error, RemoteKey, Result};

/// Which way the bytes go. Both use the same path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// From the peer's memory to local memory.
    Read,
    /// From local memory to the peer's.
    Write,
}

impl Op {
    #[inline(always)]
    pub(super) fn check_allowed(self, key: &RemoteKey) -> Result<()> {
        if self == Self::Write && key.is_read_only() { Err(Error::ReadOnly) } else { Ok(()) }
    }

    /// Refuses a write through a read-only key, which is array `index` of its transfer.
    #[inline]
    pub fn check_array(self, index: usize, key: &ArrayKey) -> Result<()> {
        match self == Self::Write && key.layout().is_readonly() {
            true => Err(Error::ReadOnlyArray { index, name: index.to_string().into() }),
            false => Ok(()),
        }
    }

    /// The destination and the source.
    #[inline(always)]
    pub(super) fn order<T>(self, local: T, remote: T) -> (T, T) {
        match self {
            Self::Read => (local, remote),
            Self::Write => (remote, local),
        }
    }
}
