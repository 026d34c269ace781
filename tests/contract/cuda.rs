//! The driver's functions that the probes call, as `cuda.h` declares them for 64-bit Linux.
//!
//! `u64` stands for `CUdeviceptr`, for `unsigned long long` and for every handle that is a pointer.
//! The functions are not marked `unsafe`: probes misuse them on purpose, in processes that exist to
//! be lost.

#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::c_char;
use std::mem::offset_of;

use cudarc::driver::sys;
pub use testkit::cuda::*;

use crate::answer::{Answer, Refusal};

/// Calls a function whose first argument receives the result.
macro_rules! get {
    ($name:ident(_ $(, $argument:expr)* $(,)?)) => {{
        let mut out = Default::default();
        $name(&mut out $(, $argument)*).map(|()| out)
    }};
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $kind:ty),*);)*) => {$(
        pub fn $name($($argument: $kind),*) -> Answer {
            let address = testkit::symbol(stringify!($name));
            // SAFETY: this is the function's signature in `cuda.h`.
            let function: extern "C" fn($($kind),*) -> i32 = unsafe { std::mem::transmute(address) };
            Refusal::check(stringify!($name), function($($argument),*))
        }
    )*};
}

functions! {
    cuInit(flags: u32);
    cuDriverGetVersion(version: &mut i32);
    cuGetProcAddress_v2(name: *const c_char, function: &mut u64, version: i32, flags: u64, status: &mut u32);
    cuDeviceGetCount(count: &mut i32);
    cuDeviceGetName(name: *mut c_char, capacity: i32, device: i32);
    cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: i32);
    cuDeviceGetAttribute(value: &mut i32, attribute: u32, device: i32);
    cuDeviceCanAccessPeer(answer: &mut i32, device: i32, peer: i32);

    cuDevicePrimaryCtxRetain(context: &mut u64, device: i32);
    cuDevicePrimaryCtxRelease_v2(device: i32);
    cuDevicePrimaryCtxReset_v2(device: i32);
    cuDevicePrimaryCtxGetState(device: i32, flags: &mut u32, active: &mut i32);
    cuCtxCreate_v2(context: &mut u64, flags: u32, device: i32);
    cuCtxGetCurrent(context: &mut u64);
    cuCtxPushCurrent_v2(context: u64);
    cuCtxPopCurrent_v2(context: Option<&mut u64>);
    cuCtxRecordEvent(context: u64, event: u64);
    cuCtxGetId(context: u64, id: &mut u64);

    cuMemGetInfo_v2(free: &mut usize, total: &mut usize);
    cuMemAlloc_v2(ptr: &mut u64, len: usize);
    cuMemAllocManaged(ptr: &mut u64, len: usize, flags: u32);
    cuMemHostAlloc(ptr: &mut u64, len: usize, flags: u32);
    cuMemFree_v2(ptr: u64);
    cuMemFreeAsync(ptr: u64, stream: u64);
    cuPointerGetAttribute(value: &mut [u64; 4], attribute: u32, ptr: u64);
    cuPointerGetAttributes(count: u32, attributes: &u32, values: &*mut [u64; 4], ptr: u64);
    cuMemGetAddressRange_v2(base: &mut u64, len: &mut usize, ptr: u64);
    cuMemGetHandleForAddressRange(fd: &mut i32, ptr: u64, len: usize, kind: u32, flags: u64);

    cuIpcGetMemHandle(handle: &mut Opaque, ptr: u64);
    cuIpcOpenMemHandle_v2(ptr: &mut u64, handle: Opaque, flags: u32);
    cuIpcCloseMemHandle(ptr: u64);
    cuIpcGetEventHandle(handle: &mut Opaque, event: u64);
    cuIpcOpenEventHandle(event: &mut u64, handle: Opaque);

    cuMemGetAllocationGranularity(len: &mut usize, properties: &ChunkProperties, option: u32);
    cuMemCreate(chunk: &mut u64, len: usize, properties: &ChunkProperties, flags: u64);
    cuMemRelease(chunk: u64);
    cuMemRetainAllocationHandle(chunk: &mut u64, ptr: u64);
    cuMemExportToShareableHandle(handle: &mut Opaque, chunk: u64, kind: u32, flags: u64);
    cuMemImportFromShareableHandle(chunk: &mut u64, fd_or_address: u64, kind: u32);
    cuMemAddressReserve(ptr: &mut u64, len: usize, alignment: usize, hint: u64, flags: u64);
    cuMemAddressFree(ptr: u64, len: usize);
    cuMemMap(ptr: u64, len: usize, offset: usize, chunk: u64, flags: u64);
    cuMemUnmap(ptr: u64, len: usize);
    cuMemSetAccess(ptr: u64, len: usize, access: &Access, count: usize);

    cuDeviceGetDefaultMemPool(pool: &mut u64, device: i32);
    cuMemPoolCreate(pool: &mut u64, properties: &PoolProperties);
    cuMemPoolDestroy(pool: u64);
    cuMemPoolSetAccess(pool: u64, access: &Access, count: usize);
    cuMemAllocFromPoolAsync(ptr: &mut u64, len: usize, pool: u64, stream: u64);
    cuMemPoolExportToShareableHandle(handle: &mut Opaque, pool: u64, kind: u32, flags: u64);
    cuMemPoolImportFromShareableHandle(pool: &mut u64, fd_or_address: u64, kind: u32, flags: u64);
    cuMemPoolExportPointer(handle: &mut Opaque, ptr: u64);
    cuMemPoolImportPointer(ptr: &mut u64, pool: u64, handle: &mut Opaque);

    cuStreamCreate(stream: &mut u64, flags: u32);
    cuStreamDestroy_v2(stream: u64);
    cuStreamQuery(stream: u64);
    cuStreamSynchronize(stream: u64);
    cuStreamIsCapturing(stream: u64, status: *mut u32);
    cuStreamWaitEvent(stream: u64, event: u64, flags: u32);
    cuStreamWaitValue32_v2(stream: u64, ptr: u64, value: u32, flags: u32);
    cuStreamWaitValue64_v2(stream: u64, ptr: u64, value: u64, flags: u32);
    cuStreamWriteValue32_v2(stream: u64, ptr: u64, value: u32, flags: u32);
    cuStreamWriteValue64_v2(stream: u64, ptr: u64, value: u64, flags: u32);
    cuStreamBeginCapture_v2(stream: u64, mode: u32);
    cuStreamEndCapture(stream: u64, graph: &mut u64);
    cuThreadExchangeStreamCaptureMode(mode: &mut u32);
    cuEventCreate(event: &mut u64, flags: u32);
    cuEventDestroy_v2(event: u64);
    cuEventRecord(event: u64, stream: u64);
    cuEventQuery(event: u64);
    cuEventSynchronize(event: u64);

    cuMemcpyDtoH_v2(to: *mut u8, from: u64, len: usize);
    cuMemcpyAsync(to: u64, from: u64, len: usize, stream: u64);
    cuMemcpy2DAsync_v2(copy: &Copy2D, stream: u64);
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: u64);
    cuMemcpyBatchAsync(to: *mut u64, from: *mut u64, lens: *mut usize, count: usize, attributes: &mut CopyAttributes, starts: &mut usize, runs: usize, failed: &mut usize, stream: u64);
    cuMemcpyBatchAsync_v2(to: *mut u64, from: *mut u64, lens: *mut usize, count: usize, attributes: &mut CopyAttributes, starts: &mut usize, runs: usize, stream: u64);

    cuModuleLoadData(module: &mut u64, image: *const c_char);
    cuModuleGetFunction(function: &mut u64, module: u64, name: *const c_char);
    cuLaunchKernel(function: u64, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32, shared: u32, stream: u64, parameters: &[&u64; 3], extra: u64);
}

pub const LAZY_PEER_ACCESS: u32 = 1;
pub const NON_BLOCKING: u32 = 1;
/// `CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING`
pub const IPC_EVENT: u32 = 6;
pub const FIRST_BATCH_VERSION: i32 = 12080;

/// `CUmemcpyAttributes`
#[repr(C)]
#[derive(Default)]
pub struct CopyAttributes {
    source_order: u32,
    hints: [u32; 5],
}

/// `CUDA_MEMCPY2D`
#[repr(C)]
pub struct Copy2D {
    from: Side,
    to: Side,
    width: usize,
    height: usize,
}

#[repr(C)]
#[derive(Default)]
struct Side {
    origin: [usize; 2],
    memory_type: u32,
    host: u64,
    device: u64,
    array: u64,
    pitch: usize,
}

// cudarc's types are generated from `cuda.h`. Those that not every 12.x has go by their size.
const _: () = {
    use sys::{CUmemAccessDesc, CUmemAllocationProp, CUmemPoolProps};
    assert!(size_of::<Opaque>() == size_of::<sys::CUipcMemHandle>());
    assert!(size_of::<Opaque>() == size_of::<sys::CUipcEventHandle>());
    assert!(size_of::<Opaque>() == size_of::<sys::CUmemPoolPtrExportData>());
    assert!(size_of::<ChunkProperties>() == size_of::<CUmemAllocationProp>());
    assert!(offset_of!(ChunkProperties, location) == offset_of!(CUmemAllocationProp, location));
    assert!(
        offset_of!(ChunkProperties, rdma)
            == offset_of!(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable)
    );
    assert!(size_of::<PoolProperties>() == size_of::<CUmemPoolProps>());
    assert!(offset_of!(PoolProperties, location) == offset_of!(CUmemPoolProps, location));
    assert!(size_of::<Access>() == size_of::<CUmemAccessDesc>());
    assert!(offset_of!(Access, flags) == offset_of!(CUmemAccessDesc, flags));
    assert!(size_of::<CopyAttributes>() == 24);
    assert!(size_of::<Copy2D>() == size_of::<sys::CUDA_MEMCPY2D>());
    assert!(offset_of!(Copy2D, to.device) == offset_of!(sys::CUDA_MEMCPY2D, dstDevice));
};

impl Copy2D {
    /// Each side is a device pointer and its pitch.
    pub fn new(to: (u64, usize), from: (u64, usize), width: usize, height: usize) -> Self {
        const DEVICE: u32 = 2;
        let side = |(device, pitch)| Side { memory_type: DEVICE, device, pitch, ..Side::default() };
        Self { from: side(from), to: side(to), width, height }
    }
}

impl CopyAttributes {
    pub fn in_stream_order() -> Self {
        Self { source_order: 1, ..Self::default() }
    }
}

/// Retains a device's primary context once, and makes it current.
pub fn enter(device: i32) -> Answer<u64> {
    let context = get!(cuDevicePrimaryCtxRetain(_, device))?;
    cuCtxPushCurrent_v2(context).map(|()| context)
}

/// Destinations, sources and lengths.
pub type Columns<const N: usize> = ([u64; N], [u64; N], [usize; N]);

/// The batch copy that the driver's own version declares.
pub fn copy_batch<const N: usize>(
    mut columns: Columns<N>,
    mut attributes: CopyAttributes,
    stream: u64,
) -> Answer {
    let (to, from, lens) = (columns.0.as_mut_ptr(), columns.1.as_mut_ptr(), columns.2.as_mut_ptr());
    if get!(cuDriverGetVersion(_))? >= 13000 {
        cuMemcpyBatchAsync_v2(to, from, lens, N, &mut attributes, &mut 0, 1, stream)
    } else {
        cuMemcpyBatchAsync(to, from, lens, N, &mut attributes, &mut 0, 1, &mut 0, stream)
    }
}
