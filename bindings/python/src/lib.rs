//! The native part of the Python module `cuda_ipc_cache`.
//!
//! Three rules keep the interpreter safe, and each has one module. [`interpreter`] keeps its exit
//! from aborting the process. Whatever can block goes through [`wait`], without the GIL. And no
//! thread of the core ever waits for the GIL: it leaves its work in the [`gil_queue`].

mod args;
mod array;
mod cache;
mod captures;
mod current;
mod errors;
mod events;
mod gil_queue;
mod hang_handler;
mod importer;
mod interpreter;
mod ipc_event;
mod key;
mod logging;
mod mailbox;
mod memory;
mod process;
mod progress;
mod records;
mod registration;
mod scripts;
mod share;
mod side_work;
mod signal_mask;
mod start;
mod stream;
mod transfer;
mod wait;
mod working_set;

use pyo3::prelude::*;

// With the GIL held across a fork, no lock of this crate that is taken under it can be inherited.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        cache::RegionCache,
        captures::protect_capture,
        events::Events,
        hang_handler::set_hang_handler,
        ipc_event::IpcEvent,
        key::Key,
        mailbox::{Mailbox, Notifier},
        memory::{Mapping, Memory, SharedBuffer},
        process::{
            driver_info, forget_device, is_initialized, own_id, processes, settings, shutdown,
        },
        progress::Progress,
        registration::register::{collect, key_for, register},
        registration::sleep::{refresh_all, resume_all, suspend_all},
        registration::{Registration, revoke_all},
        share::{PickledCopy, Shared, cancel_unopened, reclaim, share},
        side_work::SideWork,
        start::init,
        transfer::{LocalPages, Transfer},
        working_set::WorkingSet,
    };

    #[pymodule_init]
    fn prepare(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::interpreter::stop_thread_exit_at_our_frames();
        crate::scripts::import(module.py())?;
        crate::logging::install();
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        module.add("NO_STREAM", crate::stream::NO_STREAM)?;
        module.add("MAX_BLOCKS", cuda_ipc_cache::MAX_BLOCKS)?;
        module.add("GLOBAL_CACHE", RegionCache::global())
    }
}
