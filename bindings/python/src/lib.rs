//! The native part of the Python module `cuda_ipc_cache`.
//!
//! Three rules keep the interpreter safe, and each has one home. Python code is run only through
//! [`host`]. Whatever can block goes through [`wait`], without the GIL. And no library thread ever
//! waits for the GIL: it leaves its work with the [`courier`].

mod args;
mod array;
mod cache;
mod courier;
mod errors;
mod events;
mod host;
mod key;
mod memory;
mod process;
mod registration;
mod signals;
mod transfer;
mod wait;
mod watchdog;
mod working_set;

use pyo3::prelude::*;

// With the GIL held across a fork, no lock of this crate that is taken under it can be inherited.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        cache::RegionCache,
        events::Events,
        key::Key,
        memory::{Mapping, Memory, SharedBuffer},
        process::{
            driver_info, forget_device, init, is_initialized, own_id, processes, settings, shutdown,
        },
        registration::{Registration, collect, key_for, register, revoke_all},
        signals::{IpcEvent, Mailbox, Notifier},
        transfer::Transfer,
        watchdog::{Progress, set_hang_handler},
        working_set::WorkingSet,
    };

    #[pymodule_init]
    fn prepare(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::host::import_scripts(module.py())?;
        crate::courier::forward_logs();
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        module.add("NO_STREAM", crate::args::NO_STREAM)?;
        module.add("MAX_BLOCKS", cuda_ipc_cache::MAX_BLOCKS)?;
        module.add("GLOBAL_CACHE", RegionCache::global())
    }
}
