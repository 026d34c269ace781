//! What a process has of the driver's, for finding leaks.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::MAX_GPUS;

#[repr(transparent)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn sub(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

macro_rules! resources {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What a process has now, or had when it ended.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Resources {
            $($(#[$doc])* pub $name: u64,)*
            /// Unreleased retains of each primary context, by the process's device ordinal.
            pub primary_retains: [u64; MAX_GPUS],
            /// Active contexts, primary or not, by the process's device ordinal.
            pub active_contexts: [u64; MAX_GPUS],
        }

        #[repr(C)]
        pub struct Counters {
            $(pub $name: Counter,)*
            pub primary_retains: [Counter; MAX_GPUS],
            pub active_contexts: [Counter; MAX_GPUS],
        }

        impl Counters {
            pub fn read(&self) -> Resources {
                Resources {
                    $($name: self.$name.get(),)*
                    primary_retains: self.primary_retains.each_ref().map(Counter::get),
                    active_contexts: self.active_contexts.each_ref().map(Counter::get),
                }
            }

            pub fn clear(&self) {
                $(self.$name.set(0);)*
                self.primary_retains.iter().chain(&self.active_contexts).for_each(|counter| counter.set(0));
            }
        }

        impl Resources {
            /// A field by name; those kept by device are summed.
            pub(crate) fn get(&self, name: &str) -> Option<u64> {
                match name {
                    $(stringify!($name) => Some(self.$name),)*
                    "primary_retains" => Some(self.primary_retains.iter().sum()),
                    "active_contexts" => Some(self.active_contexts.iter().sum()),
                    _ => None,
                }
            }
        }
    };
}

resources! {
    /// Legacy handles that are open, each counted once however often it was opened.
    legacy_mappings,
    /// Chunks mapped by `cuMemMap`, own or imported.
    vmm_mappings,
    /// Creations, imports and retains of VMM handles that have had no `cuMemRelease`.
    vmm_handles,
    /// Address reservations.
    reservations,
    /// The size of all address reservations.
    reserved_bytes,
    /// Pools that the process created.
    pools,
    /// Pool imports that have had no `cuMemPoolDestroy`.
    imported_pools,
    /// Imported pool pointers.
    imported_pool_pointers,
    /// Device allocations of the process's own, ordinary or from a pool.
    allocations,
    /// Pinned, registered and managed host ranges.
    host_allocations,
    /// Streams that the process created.
    streams,
    /// Events, own or imported.
    events,
    /// Loaded modules.
    modules,
}
