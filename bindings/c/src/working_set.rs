//! Keys that are mapped ahead of use.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use cuda_ipc_cache::{RemoteKey, WorkingSet};

use crate::args::{self, need};
use crate::boundary::{cache, call, free, give_handle};
use crate::status::cic_status;

/// A set with no keys and no devices. Each key is mapped in the background for each device, so no
/// call waits for a peer. A key that cannot be mapped is left for its first use to report.
///
/// The set holds no lease: eviction, revocation and an exporter's death close mappings as usual.
#[unsafe(no_mangle)]
pub extern "C" fn cic_working_set_new(
    out: Option<&mut MaybeUninit<*mut WorkingSet>>,
) -> cic_status {
    give_handle(out, || cache().map(WorkingSet::new))
}

/// Starts to map every key for `device`, now and as keys are added. No other GPU is touched.
#[unsafe(no_mangle)]
pub extern "C" fn cic_working_set_add_device(
    set: Option<&WorkingSet>,
    device: c_int,
) -> cic_status {
    call(|| need(set, "set")?.add_device(args::device(device)?))
}

/// Starts to map a copy of `key`. It stays until it has been removed as often as it was added.
#[unsafe(no_mangle)]
pub extern "C" fn cic_working_set_add(
    set: Option<&WorkingSet>,
    key: Option<&RemoteKey>,
) -> cic_status {
    call(|| need(set, "set")?.add(need(key, "key")?))
}

/// Undoes one `cic_working_set_add`, if there was one. Once no set has the key, its mappings close
/// in the background, the leased ones with their last lease.
#[unsafe(no_mangle)]
pub extern "C" fn cic_working_set_remove(
    set: Option<&WorkingSet>,
    key: Option<&RemoteKey>,
) -> cic_status {
    call(|| {
        need(set, "set")?.remove(need(key, "key")?);
        Ok(())
    })
}

/// Removes every key, and frees the set.
#[unsafe(no_mangle)]
pub extern "C" fn cic_working_set_free(set: Option<Box<WorkingSet>>) {
    free(set);
}
