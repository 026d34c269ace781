//! Preparing transfers.

use std::borrow::Borrow;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use cuda_ipc_cache::{Block, CopyMethod, Layer, Op, Pages, RemoteKey, Result, Strided, Transfer};
use libc::size_t;

use crate::args::{self, need};
use crate::boundary::{cache, call, free, give, give_handle};
use crate::callback::{Guard, cic_release_callback};
use crate::status::cic_status;

/// From the peer's memory to local memory.
pub const CIC_READ: c_int = 0;
/// From local memory to the peer's.
pub const CIC_WRITE: c_int = 1;

/// The library's choice for the shape.
pub const CIC_METHOD_AUTO: c_int = 0;
/// The driver's own copies: `cuMemcpyBatchAsync` for blocks, and 2D copies for strided arrays.
pub const CIC_METHOD_BATCH: c_int = 1;
/// The library's kernels, which take any number of blocks and strided arrays in a launch.
pub const CIC_METHOD_KERNEL: c_int = 2;

/// The same pages in each layer of a paged cache. Layer `i` goes with the transfer's key `i`.
#[repr(C)]
pub struct cic_pages {
    /// The bytes in a page, on both sides.
    pub page_len: u64,
    /// The local side of each layer.
    pub layers: *const Layer,
    /// How many layers there are.
    pub n_layers: size_t,
    /// Page numbers within each local layer.
    pub local: *const u32,
    /// For each of those, the page number within each key's range.
    pub remote: *const u32,
    /// The length of `local` and of `remote`.
    pub n_pages: size_t,
}

#[inline(always)]
pub fn op_from_c(op: c_int) -> Result<Op> {
    match op {
        CIC_READ => Ok(Op::Read),
        CIC_WRITE => Ok(Op::Write),
        _ => Err(args::invalid("op", op, "CIC_READ or CIC_WRITE")),
    }
}

/// # Safety
/// The contract of `cic_transfer_prepare`.
#[inline(always)]
unsafe fn prepare(
    op: c_int,
    device: c_int,
    (keys, n_keys): (*const *const RemoteKey, usize),
    blocks: impl IntoIterator<Item = impl Borrow<Block>>,
) -> Result<Transfer> {
    let op = op_from_c(op)?;
    // SAFETY: that contract makes the same demand of its caller.
    unsafe {
        let keys = args::handles(keys, n_keys, "keys")?;
        Transfer::prepare(cache()?, op, args::device(device)?, keys, blocks)
    }
}

/// Checks each block on both sides, maps the keys that they use, and merges neighbours. An error
/// names the block. `device` does the copying. The keys and blocks may be freed on return.
///
/// Local memory must stay allocated whenever the transfer is in flight. While idle, a transfer holds
/// no lease. Where destinations overlap, the last block wins; one that overlaps a source is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cic_transfer_prepare(
    op: c_int,
    device: c_int,
    keys: *const *const RemoteKey,
    n_keys: size_t,
    blocks: *const Block,
    n_blocks: size_t,
    out: Option<&mut MaybeUninit<*mut Transfer>>,
) -> cic_status {
    // SAFETY: the header's contract.
    give_handle(out, || unsafe {
        prepare(op, device, (keys, n_keys), args::array(blocks, n_blocks, "blocks")?)
    })
}

/// Like `cic_transfer_prepare`, for runs of equal blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cic_transfer_prepare_strided(
    op: c_int,
    device: c_int,
    keys: *const *const RemoteKey,
    n_keys: size_t,
    runs: *const Strided,
    n_runs: size_t,
    out: Option<&mut MaybeUninit<*mut Transfer>>,
) -> cic_status {
    // SAFETY: the header's contract.
    give_handle(out, || unsafe {
        prepare(op, device, (keys, n_keys), Strided::blocks(args::array(runs, n_runs, "runs")?)?)
    })
}

/// Like `cic_transfer_prepare`, for the pages of a paged cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cic_transfer_prepare_pages(
    op: c_int,
    device: c_int,
    keys: *const *const RemoteKey,
    n_keys: size_t,
    pages: Option<&cic_pages>,
    out: Option<&mut MaybeUninit<*mut Transfer>>,
) -> cic_status {
    // SAFETY: the header's contract.
    give_handle(out, || unsafe {
        let given = need(pages, "pages")?;
        let pages = Pages {
            page_len: given.page_len,
            layers: args::array(given.layers, given.n_layers, "layers")?,
            local: args::array(given.local, given.n_pages, "local")?,
            remote: args::array(given.remote, given.n_pages, "remote")?,
        };
        prepare(op, device, (keys, n_keys), pages.blocks()?)
    })
}

/// Chooses the `CIC_METHOD_` of later posts. `out`, which may be NULL, gets the one that they will
/// use: the batch call if the kernel does not load, or cannot reach the local memory. No other
/// thread may use `t` meanwhile.
#[unsafe(no_mangle)]
pub extern "C" fn cic_transfer_set_method(
    t: Option<&mut Transfer>,
    method: c_int,
    out: Option<&mut MaybeUninit<c_int>>,
) -> cic_status {
    give(out.or(Some(&mut MaybeUninit::uninit())), || {
        let wanted = match method {
            CIC_METHOD_AUTO => CopyMethod::Auto,
            CIC_METHOD_BATCH => CopyMethod::Batch,
            CIC_METHOD_KERNEL => CopyMethod::Kernel,
            _ => return Err(args::invalid("method", method, "a CIC_METHOD_ constant")),
        };
        let is_kernel = need(t, "t")?.set_method(wanted)? == CopyMethod::Kernel;
        Ok(if is_kernel { CIC_METHOD_KERNEL } else { CIC_METHOD_BATCH })
    })
}

/// Calls `release(data)` once the transfer has been freed and the GPU has done its later posts: the
/// right time to free the local memory. No other thread may use `t` during this call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cic_transfer_keep_alive(
    t: Option<&mut Transfer>,
    release: cic_release_callback,
    data: *mut c_void,
) -> cic_status {
    call(|| {
        // SAFETY: the header's contract.
        need(t, "t")?.keep_alive(unsafe { Guard::new(release, data) }?);
        Ok(())
    })
}

/// Frees a transfer without waiting. A post in flight goes on, and holds its leases to the end.
#[unsafe(no_mangle)]
pub extern "C" fn cic_transfer_free(t: Option<Box<Transfer>>) {
    free(t);
}
