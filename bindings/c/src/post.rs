//! Starting copies, and waiting for them.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use cuda_ipc_cache::{IpcEvent, Notifier, Post, RemoteKey, Stream, Transfer};
use libc::size_t;

use crate::args::{self, need};
use crate::boundary::{cache, call, give};
use crate::status::cic_status;

/// When a transfer starts, and how its end is reported. With all zeros, it starts after the
/// default stream.
#[repr(C)]
pub struct cic_post {
    /// Starts after the work now queued on this stream, or with `CIC_NO_STREAM`, at once.
    pub after_stream: *mut c_void,
    /// Unless NULL, also waits for the latest record of this event.
    pub after_event: *const IpcEvent,
    /// Unless NULL, sends the note there once the transfer has succeeded. If the mailbox has no room
    /// for it, the post gives `CIC_ERROR_BUSY` and nothing is copied.
    pub notifier: *const Notifier,
    /// The bytes to send. The post copies them.
    pub note: *const c_void,
    /// Their number.
    pub note_len: size_t,
    /// Whether to report the end as `CIC_EVENT_TRANSFER_DONE`.
    pub report: bool,
    /// The tag of that event.
    pub tag: u64,
}

#[inline(always)]
fn after<'a>(stream: &'a Option<Stream>) -> Post<'a> {
    stream.as_ref().map_or(Post::now(), Post::after)
}

/// Leases the keys anew and queues the copies, after the work now on `after_stream`, which they do
/// not hold up. `CIC_NO_STREAM` starts them at once. Gives `CIC_ERROR_BUSY` until the last post is
/// over. If the driver fails midway, some copies may run; a wait gives the error once they are over.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cic_transfer_post(
    t: *mut Transfer,
    after_stream: *mut c_void,
) -> cic_status {
    // SAFETY: the header's contract.
    call(|| unsafe { args::shared(t, "t")?.post(after(&args::optional_stream(after_stream))) })
}

/// Like `cic_transfer_post`, with options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cic_transfer_post_with(
    t: *mut Transfer,
    options: Option<&cic_post>,
) -> cic_status {
    // SAFETY: the same contract.
    unsafe { cic_transfer_post_within(t, options, u32::MAX) }
}

/// Like `cic_transfer_post_with`, with a limit on the wait for exporters, which check their pages or map
/// an evicted key again. After `CIC_ERROR_TIMEOUT` nothing has been copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cic_transfer_post_within(
    t: *mut Transfer,
    options: Option<&cic_post>,
    timeout_ms: u32,
) -> cic_status {
    // SAFETY: the header's contract, which covers the pointers in `options`.
    call(|| unsafe {
        let options = need(options, "options")?;
        let stream = args::optional_stream(options.after_stream);
        let mut post = after(&stream).check_within(args::timeout(timeout_ms));
        if let Some(event) = options.after_event.as_ref() {
            post = post.after_event(event);
        }
        let note = args::array(options.note.cast(), options.note_len, "note")?;
        if !options.notifier.is_null() || !note.is_empty() {
            post = post.notify(need(options.notifier.as_ref(), "notifier")?, note);
        }
        if options.report {
            post = post.event(options.tag);
        }
        args::shared(t, "t")?.post(post)
    })
}

/// Whether a post first asks an exporter about its pages, as it does for a checked key.
#[unsafe(no_mangle)]
pub extern "C" fn cic_transfer_is_checked(
    t: Option<&Transfer>,
    out: Option<&mut MaybeUninit<bool>>,
) -> cic_status {
    give(out, || need(t, "t").map(Transfer::is_checked))
}

/// Waits for the last post, and gives its outcome; a timeout of 0 polls. After `CIC_ERROR_TIMEOUT` it
/// is still in flight, and may be waited for again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cic_transfer_wait(t: *mut Transfer, timeout_ms: u32) -> cic_status {
    call(|| {
        // SAFETY: the header's contract.
        let transfer = unsafe { args::shared(t, "t") }?;
        // `wait` polls first too, but a finished transfer is about 5 ns faster this way.
        if transfer.poll()? { Ok(()) } else { transfer.wait(args::timeout(timeout_ms)) }
    })
}

/// Says whether the last post is over, or gives its error if it failed. The cheapest way to poll.
#[unsafe(no_mangle)]
pub extern "C" fn cic_transfer_is_done(
    t: Option<&Transfer>,
    out: Option<&mut MaybeUninit<bool>>,
) -> cic_status {
    give(out, || need(t, "t")?.poll())
}

/// Makes work queued on `stream` from now on wait for the last post. The host does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cic_transfer_hold_back(
    t: Option<&Transfer>,
    stream: *mut c_void,
) -> cic_status {
    // SAFETY: the header's contract.
    call(|| need(t, "t")?.hold_back(&unsafe { args::stream(stream) }?))
}

/// Copies the key's whole range to `local_ptr`, as a transfer of one block would, and waits for that.
/// The timeout covers the map too. After `CIC_ERROR_TIMEOUT` or `CIC_ERROR_HUNG` the copy may still
/// run, so keep the local memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cic_read(
    key: Option<&RemoteKey>,
    device: c_int,
    local_ptr: u64,
    after_stream: *mut c_void,
    timeout_ms: u32,
) -> cic_status {
    // SAFETY: the header makes the same demand of its caller.
    call(|| unsafe {
        let (key, device) = (need(key, "key")?, args::device(device)?);
        let stream = args::optional_stream(after_stream);
        cache()?.read(key, device, local_ptr, after(&stream), args::timeout(timeout_ms))
    })
}

/// Copies from `local_ptr` to the key's whole range, like `cic_read`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cic_write(
    key: Option<&RemoteKey>,
    device: c_int,
    local_ptr: u64,
    after_stream: *mut c_void,
    timeout_ms: u32,
) -> cic_status {
    // SAFETY: the header makes the same demand of its caller.
    call(|| unsafe {
        let (key, device) = (need(key, "key")?, args::device(device)?);
        let stream = args::optional_stream(after_stream);
        cache()?.write(key, device, local_ptr, after(&stream), args::timeout(timeout_ms))
    })
}
