//! Why a command, or one step of it, did not work.

use std::fmt::{self, Display};

use cuda_ipc_cache::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// Plain data, so that the exporter's failures can cross to the importer.
#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    pub class: Class,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Class {
    /// A bad option or setting.
    Usage,
    /// The machine does not offer a kind of memory.
    Unavailable,
    /// The other process is gone or silent.
    Disconnected,
    Other,
}

impl Failure {
    pub fn new(class: Class, message: impl Display) -> Self {
        Self { class, message: message.to_string() }
    }

    /// For `map_err` on a system call.
    pub fn cannot<E: Into<std::io::Error>>(action: impl Display) -> impl FnOnce(E) -> Self {
        move |error| {
            let error = error.into();
            let no_fds = error.raw_os_error() == Some(rustix::io::Errno::MFILE.raw_os_error());
            let cure = if no_fds { "; raise the fd limit (ulimit -n)" } else { "" };
            Self::new(Class::Other, format!("cannot {action}: {error}{cure}"))
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let class = match error {
            Error::Unsupported { reason, .. } => return Self::new(Class::Unavailable, reason),
            Error::InvalidDevice { .. } => Class::Usage,
            _ if error.kind() == ErrorKind::InvalidSetting => Class::Usage,
            _ => Class::Other,
        };
        Self::new(class, error)
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
