//! The table of driver functions: each row exports one, and says which rules apply to it.

#![allow(non_snake_case, non_camel_case_types)]

use std::ffi::{c_char, c_void};

use super::{gate, lookup};
use crate::abi::{
    AccessDesc, AllocationProp, Code, CopyAttributes, HostFn, Location, Opaque, PoolProps, Ptr,
    StreamCallback,
};
use crate::driver::memory::{heap, host, legacy, pointer, pool, vmm};
use crate::driver::work::pitched::{Copy2D, Copy3D};
use crate::driver::work::{
    batch, capture, context_event, copy, event, graph, kernel, pitched, signal, stream,
    stream_info, timing, user_object,
};
use crate::driver::{context, device, peer_access};

pub struct Symbol {
    pub name: &'static str,
    pub address: fn() -> *const c_void,
}

pub mod class {
    /// Reports a sticky error instead of running.
    pub const STICKY: u8 = 1;
    /// Is prohibited during a graph capture, unless the thread is in relaxed mode.
    pub const BREAKS_CAPTURE: u8 = 2;
    /// Takes the lock of [`Config::one_lock`](crate::Config::one_lock).
    pub const ONE_LOCK: u8 = 4;
    /// The same as `BREAKS_CAPTURE`, under
    /// [`Config::mapping_breaks_captures`](crate::Config::mapping_breaks_captures).
    pub const MAY_BREAK_CAPTURE: u8 = 8;
    /// Destroys, imports or exports a pool or a pool pointer.
    pub const SHARES_POOL: u8 = 128;
}

const PLAIN: u8 = 0;
const WORK: u8 = class::STICKY;
const QUERY: u8 = WORK | class::ONE_LOCK;
const BLOCKS: u8 = WORK | class::BREAKS_CAPTURE;
const MAPS: u8 = QUERY | class::MAY_BREAK_CAPTURE;
const OPENS: u8 = BLOCKS | class::ONE_LOCK;
const POOL_EXPORT: u8 = WORK | class::SHARES_POOL;
const POOL_MAPS: u8 = OPENS | class::SHARES_POOL;

macro_rules! export {
    ($gate:ident $class:ident $body:path, $name:ident ($($arg:ident: $kind:ty),*) $($stream:ident)?) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($arg: $kind),*) -> Code {
            $(let $stream = if $stream == 0 { stream::PER_THREAD } else { $stream };)?
            gate::$gate(Index::$name as usize, $class, move |state| $body(state, $($arg),*))
        }
    };
}

macro_rules! direct {
    ($name:ident ($($arg:ident: $kind:ty),*)) => {
        #[inline]
        pub fn $name($($arg: $kind),*) -> Outcome {
            // SAFETY: the runtime passes on what its own caller vouched for, as the same call.
            let code = unsafe { super::$name($($arg),*) };
            require(code == 0, code)
        }
    };
}

/// A row that ends in `| name(argument)` also has a twin whose null stream is the per-thread one.
macro_rules! symbols {
    ($($gate:ident { $($class:ident $name:ident $args:tt = $body:path $(| $twin:ident($stream:ident))?;)* })*) => {
        enum Index { $($($name, $($twin,)?)*)* }

        pub static SYMBOLS: &[Symbol] = &[$($(
            Symbol { name: stringify!($name), address: || $name as *const c_void },
            $(Symbol { name: stringify!($twin), address: || $twin as *const c_void },)?
        )*)*];

        $($(
            export!($gate $class $body, $name $args);
            $(export!($gate $class $body, $twin $args $stream);)?
        )*)*

        /// The exported functions, for the runtime to call.
        #[allow(dead_code, clippy::too_many_arguments)]
        pub(super) mod direct {
            use super::*;
            use crate::abi::{Outcome, require};

            $($(direct!($name $args);)*)*
        }
    };
}

const _: () = assert!(SYMBOLS.len() <= crate::controls::state::ANY);

symbols! {
    with_link {
        PLAIN cuInit(flags: u32) = gate::init;
        PLAIN cuDriverGetVersion(out: Ptr<i32>) = lookup::version;
        PLAIN cuGetErrorName(code: Code, out: Ptr<*const u8>) = lookup::error_name;
        PLAIN cuGetErrorString(code: Code, out: Ptr<*const u8>) = lookup::error_name;
        PLAIN cuGetProcAddress_v2(name: Ptr<c_char>, out: Ptr<*const c_void>, version: i32, flags: u64, status: Ptr<u32>) = lookup::proc_address;
    }
    with_driver {
        PLAIN cuDeviceGetCount(out: Ptr<i32>) = device::count;
        PLAIN cuDeviceGet(out: Ptr<i32>, ordinal: i32) = device::get;
        PLAIN cuDeviceGetName(out: Ptr<c_char>, capacity: i32, device: i32) = device::name;
        PLAIN cuDeviceGetUuid(out: Ptr<[u8; 16]>, device: i32) = device::uuid;
        PLAIN cuDeviceGetUuid_v2(out: Ptr<[u8; 16]>, device: i32) = device::uuid;
        PLAIN cuDeviceGetPCIBusId(out: Ptr<c_char>, capacity: i32, device: i32) = device::pci_id;
        PLAIN cuDeviceGetByPCIBusId(out: Ptr<i32>, id: Ptr<c_char>) = device::with_pci_id;
        PLAIN cuDeviceGetAttribute(out: Ptr<i32>, attribute: u32, device: i32) = device::attribute;
        PLAIN cuDeviceTotalMem_v2(out: Ptr<u64>, device: i32) = device::total_memory;
        PLAIN cuDeviceCanAccessPeer(out: Ptr<i32>, device: i32, peer: i32) = device::can_access_peer;
        WORK cuMemGetInfo_v2(free: Ptr<u64>, total: Ptr<u64>) = device::memory_info;

        PLAIN cuDevicePrimaryCtxRetain(out: Ptr<u64>, device: i32) = context::retain_primary;
        PLAIN cuDevicePrimaryCtxRelease_v2(device: i32) = context::release_primary;
        PLAIN cuDevicePrimaryCtxReset_v2(device: i32) = context::reset_primary;
        PLAIN cuDevicePrimaryCtxGetState(device: i32, flags: Ptr<u32>, active: Ptr<i32>) = context::primary_state;
        PLAIN cuCtxCreate_v2(out: Ptr<u64>, flags: u32, device: i32) = context::create;
        PLAIN cuCtxCreate_v4(out: Ptr<u64>, parameters: Ptr<[u64; 3]>, flags: u32, device: i32) = context::create_with_parameters;
        PLAIN cuCtxDestroy_v2(context: u64) = context::destroy;
        PLAIN cuCtxPushCurrent_v2(context: u64) = context::push;
        PLAIN cuCtxPopCurrent_v2(out: Ptr<u64>) = context::pop;
        PLAIN cuCtxGetCurrent(out: Ptr<u64>) = context::get_current;
        PLAIN cuCtxSetCurrent(context: u64) = context::set_current;
        PLAIN cuCtxGetId(context: u64, out: Ptr<u64>) = context::id;
        PLAIN cuCtxGetDevice(out: Ptr<i32>) = context::current_device;
        PLAIN cuCtxGetDevice_v2(out: Ptr<i32>, context: u64) = context::device;
        PLAIN cuCtxGetStreamPriorityRange(least: Ptr<i32>, greatest: Ptr<i32>) = stream_info::priority_range;
        PLAIN cuCtxGetFlags(out: Ptr<u32>) = context::flags;
        PLAIN cuCtxSetFlags(flags: u32) = context::set_flags;
        WORK cuCtxEnablePeerAccess(peer: u64, flags: u32) = peer_access::enable;
        WORK cuCtxDisablePeerAccess(peer: u64) = peer_access::disable;
        WORK cuCtxRecordEvent(context: u64, event: u64) = context_event::record;
        WORK cuCtxWaitEvent(context: u64, event: u64) = context_event::wait;
        BLOCKS cuCtxSynchronize() = context::synchronize_current;
        BLOCKS cuCtxSynchronize_v2(context: u64) = context::synchronize;

        BLOCKS cuMemAlloc_v2(out: Ptr<u64>, size: u64) = heap::allocate;
        BLOCKS cuMemFree_v2(address: u64) = heap::free;
        WORK cuMemFreeAsync(address: u64, stream: u64) = heap::free_async | cuMemFreeAsync_ptsz(stream);
        BLOCKS cuMemAllocManaged(out: Ptr<u64>, size: u64, flags: u32) = host::allocate_managed;
        BLOCKS cuMemHostAlloc(out: Ptr<u64>, size: u64, flags: u32) = host::allocate_with_flags;
        BLOCKS cuMemAllocHost_v2(out: Ptr<u64>, size: u64) = host::allocate_pinned;
        BLOCKS cuMemFreeHost(address: u64) = host::free_pinned;
        BLOCKS cuMemHostRegister_v2(address: u64, size: u64, flags: u32) = host::register;
        BLOCKS cuMemHostUnregister(address: u64) = host::unregister;
        WORK cuMemHostGetDevicePointer_v2(out: Ptr<u64>, address: u64, flags: u32) = host::device_pointer;

        QUERY cuPointerGetAttribute(out: Ptr<u8>, attribute: u32, address: u64) = pointer::attribute;
        QUERY cuPointerGetAttributes(count: u32, attributes: Ptr<u32>, outs: Ptr<Ptr<u8>>, address: u64) = pointer::attributes;
        QUERY cuPointerSetAttribute(value: Ptr<u8>, attribute: u32, address: u64) = pointer::set_attribute;
        QUERY cuMemGetAddressRange_v2(base: Ptr<u64>, size: Ptr<u64>, address: u64) = pointer::address_range;
        WORK cuMemRangeGetAttribute(out: Ptr<i32>, out_size: usize, attribute: u32, address: u64, size: u64) = pointer::managed_attribute;
        WORK cuMemGetHandleForAddressRange(out: Ptr<i32>, address: u64, size: u64, kind: u32, flags: u64) = pointer::dma_buf;

        WORK cuIpcGetMemHandle(out: Ptr<Opaque>, address: u64) = legacy::export;
        MAPS cuIpcOpenMemHandle_v2(out: Ptr<u64>, handle: Opaque, flags: u32) = legacy::open;
        MAPS cuIpcCloseMemHandle(address: u64) = legacy::close;

        WORK cuMemGetAllocationGranularity(out: Ptr<u64>, properties: Ptr<AllocationProp>, option: u32) = vmm::granularity;
        BLOCKS cuMemCreate(out: Ptr<u64>, size: u64, properties: Ptr<AllocationProp>, flags: u64) = vmm::create;
        MAPS cuMemRelease(handle: u64) = vmm::release;
        WORK cuMemRetainAllocationHandle(out: Ptr<u64>, address: u64) = vmm::retain;
        WORK cuMemGetAllocationPropertiesFromHandle(out: Ptr<AllocationProp>, handle: u64) = vmm::properties;
        WORK cuMemExportToShareableHandle(out: Ptr<u8>, handle: u64, kind: u32, flags: u64) = vmm::export;
        MAPS cuMemImportFromShareableHandle(out: Ptr<u64>, shareable: Ptr<u8>, kind: u32) = vmm::import;
        WORK cuMemAddressReserve(out: Ptr<u64>, size: u64, alignment: u64, hint: u64, flags: u64) = vmm::reserve;
        WORK cuMemAddressFree(address: u64, size: u64) = vmm::free_addresses;
        MAPS cuMemMap(address: u64, size: u64, offset: u64, handle: u64, flags: u64) = vmm::map;
        MAPS cuMemUnmap(address: u64, size: u64) = vmm::unmap;
        MAPS cuMemSetAccess(address: u64, size: u64, grants: Ptr<AccessDesc>, count: usize) = vmm::set_access;
        WORK cuMemGetAccess(out: Ptr<u64>, location: Ptr<Location>, address: u64) = vmm::access;

        WORK cuMemPoolCreate(out: Ptr<u64>, properties: Ptr<PoolProps>) = pool::create;
        POOL_MAPS cuMemPoolDestroy(pool: u64) = pool::destroy;
        WORK cuDeviceGetDefaultMemPool(out: Ptr<u64>, device: i32) = pool::default_of_device;
        WORK cuDeviceGetMemPool(out: Ptr<u64>, device: i32) = pool::current_of_device;
        WORK cuDeviceSetMemPool(device: i32, pool: u64) = pool::set_current_of_device;
        BLOCKS cuMemPoolSetAccess(pool: u64, grants: Ptr<AccessDesc>, count: usize) = pool::set_access;
        WORK cuMemPoolGetAccess(out: Ptr<u32>, pool: u64, location: Ptr<Location>) = pool::access;
        WORK cuMemPoolGetAttribute(pool: u64, attribute: u32, out: Ptr<u8>) = pool::attribute;
        WORK cuMemPoolSetAttribute(pool: u64, attribute: u32, value: Ptr<u8>) = pool::set_attribute;
        WORK cuMemPoolTrimTo(pool: u64, keep: u64) = pool::trim;
        WORK cuMemAllocAsync(out: Ptr<u64>, size: u64, stream: u64) = pool::allocate_from_current | cuMemAllocAsync_ptsz(stream);
        WORK cuMemAllocFromPoolAsync(out: Ptr<u64>, size: u64, pool: u64, stream: u64) = pool::allocate | cuMemAllocFromPoolAsync_ptsz(stream);
        POOL_EXPORT cuMemPoolExportToShareableHandle(out: Ptr<u8>, pool: u64, kind: u32, flags: u64) = pool::export;
        POOL_MAPS cuMemPoolImportFromShareableHandle(out: Ptr<u64>, shareable: Ptr<u8>, kind: u32, flags: u64) = pool::import;
        POOL_EXPORT cuMemPoolExportPointer(out: Ptr<Opaque>, address: u64) = pool::export_pointer;
        POOL_MAPS cuMemPoolImportPointer(out: Ptr<u64>, pool: u64, handle: Ptr<Opaque>) = pool::import_pointer;

        WORK cuStreamCreate(out: Ptr<u64>, flags: u32) = stream::create;
        WORK cuStreamCreateWithPriority(out: Ptr<u64>, flags: u32, priority: i32) = stream::create_with_priority;
        WORK cuStreamDestroy_v2(stream: u64) = stream::destroy;
        BLOCKS cuStreamSynchronize(stream: u64) = stream::synchronize | cuStreamSynchronize_ptsz(stream);
        BLOCKS cuStreamQuery(stream: u64) = stream::query | cuStreamQuery_ptsz(stream);
        WORK cuStreamGetCtx(stream: u64, out: Ptr<u64>) = stream_info::context;
        WORK cuStreamGetCtx_v2(stream: u64, out: Ptr<u64>, green: Ptr<u64>) = stream_info::contexts;
        WORK cuStreamGetDevice(stream: u64, out: Ptr<i32>) = stream_info::device;
        WORK cuStreamGetFlags(stream: u64, out: Ptr<u32>) = stream_info::flags;
        WORK cuStreamGetPriority(stream: u64, out: Ptr<i32>) = stream_info::priority;
        WORK cuStreamGetId(stream: u64, out: Ptr<u64>) = stream_info::id;
        WORK cuLaunchHostFunc(stream: u64, function: HostFn, data: u64) = signal::host_function | cuLaunchHostFunc_ptsz(stream);
        WORK cuStreamAddCallback(stream: u64, function: StreamCallback, data: u64, flags: u32) = signal::callback;
        WORK cuStreamWaitValue32_v2(stream: u64, address: u64, value: u32, flags: u32) = signal::wait_value | cuStreamWaitValue32_v2_ptsz(stream);
        WORK cuStreamWaitValue64_v2(stream: u64, address: u64, value: u64, flags: u32) = signal::wait_value | cuStreamWaitValue64_v2_ptsz(stream);
        WORK cuStreamWriteValue32_v2(stream: u64, address: u64, value: u32, flags: u32) = signal::write_value | cuStreamWriteValue32_v2_ptsz(stream);
        WORK cuStreamWriteValue64_v2(stream: u64, address: u64, value: u64, flags: u32) = signal::write_value | cuStreamWriteValue64_v2_ptsz(stream);

        WORK cuStreamBeginCapture_v2(stream: u64, mode: u32) = capture::begin;
        WORK cuStreamEndCapture(stream: u64, out: Ptr<u64>) = capture::end;
        WORK cuStreamIsCapturing(stream: u64, out: Ptr<u32>) = capture::status;
        WORK cuStreamGetCaptureInfo_v2(stream: u64, status: Ptr<u32>, id: Ptr<u64>, graph: Ptr<u64>, nodes: Ptr<u64>, count: Ptr<usize>) = graph::capture_info_v2;
        WORK cuStreamGetCaptureInfo_v3(stream: u64, status: Ptr<u32>, id: Ptr<u64>, graph: Ptr<u64>, nodes: Ptr<u64>, edges: Ptr<u64>, count: Ptr<usize>) = graph::capture_info;
        WORK cuGraphGetNodes(graph: u64, nodes: Ptr<u64>, count: Ptr<usize>) = graph::nodes;
        WORK cuGraphInstantiateWithFlags(out: Ptr<u64>, graph: u64, flags: u64) = graph::instantiate;
        WORK cuGraphLaunch(graph: u64, stream: u64) = graph::launch;
        WORK cuGraphDestroy(graph: u64) = graph::destroy::<false>;
        WORK cuGraphExecDestroy(graph: u64) = graph::destroy::<true>;
        WORK cuUserObjectCreate(out: Ptr<u64>, data: u64, destructor: user_object::Destructor, count: u32, flags: u32) = user_object::create;
        WORK cuUserObjectRelease(object: u64, count: u32) = user_object::release;
        WORK cuGraphRetainUserObject(graph: u64, object: u64, count: u32, flags: u32) = user_object::retain_in_graph;
        PLAIN cuThreadExchangeStreamCaptureMode(mode: Ptr<u32>) = capture::exchange_mode;

        WORK cuEventCreate(out: Ptr<u64>, flags: u32) = event::create;
        WORK cuEventDestroy_v2(event: u64) = event::destroy;
        WORK cuEventRecord(event: u64, stream: u64) = event::record | cuEventRecord_ptsz(stream);
        WORK cuEventRecordWithFlags(event: u64, stream: u64, flags: u32) = event::record_with_flags;
        WORK cuEventElapsedTime(out: Ptr<f32>, start: u64, end: u64) = timing::elapsed;
        WORK cuEventElapsedTime_v2(out: Ptr<f32>, start: u64, end: u64) = timing::elapsed;
        BLOCKS cuEventQuery(event: u64) = event::query;
        BLOCKS cuEventSynchronize(event: u64) = event::synchronize;
        WORK cuStreamWaitEvent(stream: u64, event: u64, flags: u32) = event::wait_in_stream | cuStreamWaitEvent_ptsz(stream);
        WORK cuIpcGetEventHandle(out: Ptr<Opaque>, event: u64) = event::export;
        OPENS cuIpcOpenEventHandle(out: Ptr<u64>, handle: Opaque) = event::open;

        WORK cuMemcpy(to: u64, from: u64, len: u64) = copy::now::<{ copy::INFERRED }>;
        WORK cuMemcpyHtoD_v2(to: u64, from: u64, len: u64) = copy::now::<{ copy::TO_DEVICE }>;
        WORK cuMemcpyDtoH_v2(to: u64, from: u64, len: u64) = copy::now::<{ copy::FROM_DEVICE }>;
        WORK cuMemcpyDtoD_v2(to: u64, from: u64, len: u64) = copy::on_legacy_stream;
        WORK cuMemcpyAsync(to: u64, from: u64, len: u64, stream: u64) = copy::queue::<{ copy::INFERRED }> | cuMemcpyAsync_ptsz(stream);
        WORK cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: u64, stream: u64) = copy::queue::<{ copy::TO_DEVICE }>;
        WORK cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: u64, stream: u64) = copy::queue::<{ copy::FROM_DEVICE }>;
        WORK cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: u64, stream: u64) = copy::queue::<{ copy::ON_DEVICE }> | cuMemcpyDtoDAsync_v2_ptsz(stream);
        WORK cuMemcpyPeerAsync(to: u64, to_context: u64, from: u64, from_context: u64, len: u64, stream: u64) = copy::between_contexts;
        WORK cuMemcpy2D_v2(copy: Ptr<Copy2D>) = pitched::now;
        WORK cuMemcpy3D_v2(copy: Ptr<Copy3D>) = pitched::now;
        WORK cuMemcpy2DAsync_v2(copy: Ptr<Copy2D>, stream: u64) = pitched::queue | cuMemcpy2DAsync_v2_ptsz(stream);
        WORK cuMemcpy3DAsync_v2(copy: Ptr<Copy3D>, stream: u64) = pitched::queue | cuMemcpy3DAsync_v2_ptsz(stream);
        WORK cuMemsetD8_v2(to: u64, value: u8, count: u64) = copy::fill_now;
        WORK cuMemsetD8Async(to: u64, value: u8, count: u64, stream: u64) = copy::fill;
        WORK cuMemsetD16_v2(to: u64, value: u16, count: u64) = copy::fill_now;
        WORK cuMemsetD16Async(to: u64, value: u16, count: u64, stream: u64) = copy::fill;
        WORK cuMemsetD32_v2(to: u64, value: u32, count: u64) = copy::fill_now;
        WORK cuMemsetD32Async(to: u64, value: u32, count: u64, stream: u64) = copy::fill;
        WORK cuMemcpyBatchAsync(to: Ptr<u64>, from: Ptr<u64>, lens: Ptr<u64>, count: usize, attributes: Ptr<CopyAttributes>, starts: Ptr<usize>, runs: usize, failed: Ptr<usize>, stream: u64) = batch::with_fail_index | cuMemcpyBatchAsync_ptsz(stream);
        WORK cuMemcpyBatchAsync_v2(to: Ptr<u64>, from: Ptr<u64>, lens: Ptr<u64>, count: usize, attributes: Ptr<CopyAttributes>, starts: Ptr<usize>, runs: usize, stream: u64) = batch::without_fail_index | cuMemcpyBatchAsync_v2_ptsz(stream);

        WORK cuModuleLoadData(out: Ptr<u64>, image: Ptr<c_char>) = kernel::load;
        WORK cuModuleUnload(module: u64) = kernel::unload;
        WORK cuModuleGetFunction(out: Ptr<u64>, module: u64, name: Ptr<c_char>) = kernel::function;
        WORK cuLaunchKernel(function: u64, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32, shared_bytes: u32, stream: u64, parameters: Ptr<Ptr<u8>>, extra: Ptr<u8>) = kernel::launch | cuLaunchKernel_ptsz(stream);
    }
}
