//! CUDA events that cross processes.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use cuda_ipc_cache::IpcEvent;
use libc::size_t;

use crate::args::{self, need};
use crate::boundary::{call, free, give, give_handle, starting};
use crate::status::cic_status;

/// Creates an IPC event on `device`. Keep it for as long as other processes use it.
///
/// A wait binds to the latest record, and an event that was never recorded counts as done. So record
/// first, then tell the other process, and let it wait only then.
#[unsafe(no_mangle)]
pub extern "C" fn cic_ipc_event_new(
    device: c_int,
    out: Option<&mut MaybeUninit<*mut IpcEvent>>,
) -> cic_status {
    give_handle(out, || starting(|| IpcEvent::new(args::device(device)?)))
}

/// Writes the event's 64-byte `CUipcEventHandle` to `buf`, like `cic_key_pack`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cic_ipc_event_pack(
    event: Option<&IpcEvent>,
    buf: *mut c_void,
    cap: size_t,
    len: Option<&mut MaybeUninit<size_t>>,
) -> cic_status {
    call(|| {
        let bytes = need(event, "event")?.to_bytes();
        // SAFETY: the header's contract.
        unsafe { args::room((buf.cast(), cap), len, bytes.len()) }?.copy_from_slice(&bytes);
        Ok(())
    })
}

/// Opens a packed event for use with `device`. Both processes need the same /dev/shm.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cic_ipc_event_open(
    bytes: *const c_void,
    len: size_t,
    device: c_int,
    out: Option<&mut MaybeUninit<*mut IpcEvent>>,
) -> cic_status {
    give_handle(out, || {
        // SAFETY: the header's contract.
        let bytes = unsafe { args::array(bytes.cast(), len, "bytes") }?;
        starting(|| IpcEvent::open(bytes, args::device(device)?))
    })
}

/// Makes the event stand for the work now queued on `stream`, a stream of the event's device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cic_ipc_event_record(
    event: Option<&IpcEvent>,
    stream: *mut c_void,
) -> cic_status {
    // SAFETY: the header's contract.
    call(|| need(event, "event")?.record(&unsafe { args::stream(stream) }?))
}

/// Makes work queued on `stream` from now on wait for the latest record. If the process that
/// recorded it dies, that wait may never end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cic_ipc_event_hold_back(
    event: Option<&IpcEvent>,
    stream: *mut c_void,
) -> cic_status {
    // SAFETY: the header's contract.
    call(|| need(event, "event")?.hold_back(&unsafe { args::stream(stream) }?))
}

/// Says whether the work of the latest record is done.
#[unsafe(no_mangle)]
pub extern "C" fn cic_ipc_event_is_done(
    event: Option<&IpcEvent>,
    out: Option<&mut MaybeUninit<bool>>,
) -> cic_status {
    give(out, || need(event, "event")?.is_done())
}

/// Frees an IPC event.
#[unsafe(no_mangle)]
pub extern "C" fn cic_ipc_event_free(event: Option<Box<IpcEvent>>) {
    free(event);
}
