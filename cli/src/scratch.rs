//! What this run has put on disk, removed at its end or on Ctrl-C.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::failure::{Failure, Result};

static PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Makes a file or directory that lasts as long as this run.
pub fn make(create: impl FnOnce() -> Result<PathBuf>) -> Result<PathBuf> {
    // Held throughout, so that a signal cannot come between making the path and listing it.
    let mut paths = PATHS.lock().unwrap_or_else(PoisonError::into_inner);
    if paths.is_empty() {
        watch_signals().map_err(Failure::cannot("watch for Ctrl-C"))?;
    }
    create().inspect(|path| paths.push(path.clone()))
}

fn watch_signals() -> std::io::Result<()> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let watch = move || {
        if let Some(signal) = signals.forever().next() {
            remove_all();
            // Raising the signal again would not end a container's first process.
            signal_hook::low_level::exit(128 + signal);
        }
    };
    std::thread::Builder::new().spawn(watch).map(drop)
}

pub fn remove_all() {
    for path in PATHS.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
        let _ = std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path));
    }
}
