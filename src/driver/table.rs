//! The function table, filled by exact symbol name. `cuGetProcAddress` is no use here: asked for
//! a version above the driver's, it may return a function with another signature.

use std::ffi::{CStr, c_char, c_void};

use super::types::*;
use crate::config::Source;
use crate::{Error, Result};

macro_rules! table {
    (
        required { $($name:ident($($arg:ty),*);)* }
        optional { $($optional:ident($($optional_arg:ty),*);)* }
    ) => {
        #[allow(non_snake_case)]
        pub struct Table {
            $(pub $name: Option<unsafe extern "C" fn($($arg),*) -> i32>,)*
            $(pub $optional: Option<unsafe extern "C" fn($($optional_arg),*) -> i32>,)*
        }

        impl Table {
            /// # Safety
            /// `resolve` gives null or the driver's function of that name.
            #[allow(clippy::missing_transmute_annotations)]
            unsafe fn fill(resolve: impl Fn(&CStr) -> *const c_void) -> Result<Self> {
                let find = |name: &str| CStr::from_bytes_with_nul(name.as_bytes())
                    .map_or(std::ptr::null(), &resolve);
                // SAFETY: each field has the signature in `cuda.h`, and null becomes `None`.
                let table = unsafe {
                    Self {
                        $($name: std::mem::transmute(find(concat!(stringify!($name), "\0"))),)*
                        $($optional: std::mem::transmute(
                            find(concat!(stringify!($optional), "\0"))
                        ),)*
                    }
                };
                $(if table.$name.is_none() {
                    return Err(Error::MissingSymbol { symbol: stringify!($name) });
                })*
                Ok(table)
            }
        }
    };
}

table! {
    required {
        cuInit(u32);
        cuDriverGetVersion(*mut i32);
        cuDeviceGetCount(*mut i32);
        cuDeviceGet(*mut i32, i32);
        cuDeviceGetName(*mut c_char, i32, i32);
        cuDeviceGetUuid_v2(*mut [u8; 16], i32);
        cuDeviceGetAttribute(*mut i32, DeviceAttribute, i32);
        cuDeviceCanAccessPeer(*mut i32, i32, i32);
        cuDevicePrimaryCtxRetain(*mut RawContext, i32);
        cuDevicePrimaryCtxRelease_v2(i32);
        cuCtxGetCurrent(*mut RawContext);
        cuCtxGetDevice(*mut i32);
        cuCtxSynchronize();
        cuCtxGetId(RawContext, *mut u64);
        cuCtxPushCurrent_v2(RawContext);
        cuCtxPopCurrent_v2(*mut RawContext);
        cuCtxEnablePeerAccess(RawContext, u32);
        cuThreadExchangeStreamCaptureMode(*mut i32);

        cuPointerGetAttribute(*mut c_void, i32, u64);
        cuPointerGetAttributes(u32, *const i32, *const *mut c_void, u64);
        cuMemGetAddressRange_v2(*mut u64, *mut usize, u64);
        cuMemAlloc_v2(*mut u64, usize);
        cuMemFree_v2(u64);
        cuMemHostAlloc(*mut *mut c_void, usize, u32);
        cuMemFreeHost(*mut c_void);
        cuIpcGetMemHandle(*mut HandleBytes, u64);
        cuIpcOpenMemHandle_v2(*mut u64, ByValue, u32);
        cuIpcCloseMemHandle(u64);

        cuMemGetAllocationGranularity(*mut usize, *const ChunkProperties, u32);
        cuMemCreate(*mut RawChunk, usize, *const ChunkProperties, u64);
        cuMemRelease(RawChunk);
        cuMemRetainAllocationHandle(*mut RawChunk, u64);
        cuMemExportToShareableHandle(*mut c_void, RawChunk, u32, u64);
        cuMemImportFromShareableHandle(*mut RawChunk, *const c_void, u32);
        cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
        cuMemAddressFree(u64, usize);
        cuMemMap(u64, usize, usize, RawChunk, u64);
        cuMemUnmap(u64, usize);
        cuMemSetAccess(u64, usize, *const Access, usize);

        cuMemPoolCreate(*mut RawPool, *const PoolProperties);
        cuMemPoolDestroy(RawPool);
        cuMemPoolSetAccess(RawPool, *const Access, usize);
        cuMemPoolExportToShareableHandle(*mut c_void, RawPool, u32, u64);
        cuMemPoolImportFromShareableHandle(*mut RawPool, *const c_void, u32, u64);
        cuMemPoolExportPointer(*mut HandleBytes, u64);
        cuMemPoolImportPointer(*mut u64, RawPool, *const HandleBytes);
        cuMemAllocFromPoolAsync(*mut u64, usize, RawPool, RawStream);

        cuStreamCreate(*mut RawStream, u32);
        cuStreamDestroy_v2(RawStream);
        cuStreamGetCtx(RawStream, *mut RawContext);
        cuStreamIsCapturing(RawStream, *mut i32);
        cuStreamQuery(RawStream);
        cuStreamSynchronize(RawStream);
        cuStreamWaitEvent(RawStream, RawEvent, u32);
        cuEventCreate(*mut RawEvent, u32);
        cuEventDestroy_v2(RawEvent);
        cuEventRecord(RawEvent, RawStream);
        cuEventQuery(RawEvent);
        cuIpcGetEventHandle(*mut HandleBytes, RawEvent);
        cuIpcOpenEventHandle(*mut RawEvent, ByValue);

        cuMemcpyAsync(u64, u64, usize, RawStream);
        cuMemcpy2DAsync_v2(*const Copy2D, RawStream);
        cuMemcpyHtoDAsync_v2(u64, *const u8, usize, RawStream);
        cuMemcpyDtoHAsync_v2(*mut u8, u64, usize, RawStream);
        cuModuleLoadData(*mut RawModule, *const c_char);
        cuModuleUnload(RawModule);
        cuModuleGetFunction(*mut RawFunction, RawModule, *const c_char);
        cuLaunchKernel(
            RawFunction, u32, u32, u32, u32, u32, u32, u32, RawStream,
            *const *const c_void, *const *const c_void
        );
    }
    optional {
        cuCtxRecordEvent(RawContext, RawEvent);
        cuStreamGetCaptureInfo_v2(RawStream, *mut i32, *mut u64, *mut usize, *mut usize, *mut usize);
        cuUserObjectCreate(*mut usize, *mut c_void, unsafe extern "C" fn(*mut c_void), u32, u32);
        cuUserObjectRelease(usize, u32);
        cuGraphRetainUserObject(usize, usize, u32, u32);
        cuMemcpyBatchAsync(
            *const u64, *const u64, *const u64, usize, *const CopyAttributes, *const usize, usize,
            *mut usize, RawStream
        );
        cuMemcpyBatchAsync_v2(
            *const u64, *const u64, *const u64, usize, *const CopyAttributes, *const usize, usize,
            RawStream
        );
    }
}

impl Table {
    pub fn load(source: &Source) -> Result<Self> {
        let name = match source {
            // SAFETY: `DriverSource::linked` has its caller promise this.
            Source::Linked(resolve) => return unsafe { Self::fill(resolve) },
            Source::Library(name) => name,
        };
        // SAFETY: the user names this library as their CUDA driver, and so trusts its code.
        let library = unsafe { libloading::Library::new(name) }.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            Error::NoDriver { reason: cause.to_string() }
        })?;
        // The driver has threads and exit handlers, so it is never unloaded.
        let library = std::mem::ManuallyDrop::new(library);
        // SAFETY: the symbols are read as plain addresses, from the driver's own library.
        unsafe {
            Self::fill(|name| library.get::<*const c_void>(name).map_or(std::ptr::null(), |f| *f))
        }
    }
}
