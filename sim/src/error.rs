//! What can go wrong in setting up a machine.

use std::path::PathBuf;

/// A failure to open a machine or to understand a setting.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file of the machine could not be made, opened or mapped.
    #[error("cannot use {path}: {source}; {}", cure(source))]
    Machine {
        /// The file or directory.
        path: PathBuf,
        /// The system's reason.
        source: std::io::Error,
    },
    /// A setting or control, given as text, is unknown or has a bad value.
    #[error("`{0}` is not a valid simulator setting or control; the simulator's README lists them")]
    Setting(String),
    /// Every process name of the machine is taken.
    #[error("the machine has run out of process names; reuse names, or start a new machine")]
    TooManyNames,
    /// [`Machine::join`](crate::Machine::join) came too late.
    #[error("this process is already on a machine; join before the first use of the simulator")]
    AlreadyJoined,
}

impl Error {
    pub(crate) fn at(path: &std::path::Path) -> impl FnOnce(std::io::Error) -> Self {
        move |source| Self::Machine { path: path.to_owned(), source }
    }
}

fn cure(error: &std::io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EMFILE) => "raise the fd limit (ulimit -n)",
        _ => "set CUDA_SIM_MACHINE to a writable directory that allows sparse 8 TiB files",
    }
}
