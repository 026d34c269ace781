//! Short ways to call the linked simulator.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

pub use testkit::cuda::{Access, ChunkProperties, FABRIC, Opaque, POSIX_FD, PoolProperties};

pub const MIB: u64 = 1 << 20;

/// Calls a driver function and gives its result code.
macro_rules! code {
    ($name:ident($($argument:expr),*)) => {
        testkit::call_at!(cuda_ipc_cache_sim::resolve(&std::ffi::CString::new(stringify!($name)).unwrap()) $(, $argument)*)
    };
}

macro_rules! ok {
    ($name:ident $arguments:tt) => {
        assert_eq!(code!($name $arguments), 0, stringify!($name))
    };
}

/// Calls a function whose first parameter is a 64-bit output, and gives that.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut out = 0u64;
        ok!($name(&mut out $(, $argument)*));
        out
    }};
}

/// Initialises the driver and makes a device's primary context current.
pub fn enter(device: i32) -> u64 {
    ok!(cuInit(0));
    let context = get!(cuDevicePrimaryCtxRetain(device));
    ok!(cuCtxSetCurrent(context));
    context
}

pub fn filled(size: u64, byte: i32) -> u64 {
    let address = get!(cuMemAlloc_v2(size));
    ok!(cuMemsetD8_v2(address, byte, size));
    address
}

pub fn byte_at(address: u64) -> u8 {
    get!(cuMemcpyDtoH_v2(address, 1)) as u8
}

pub fn attribute(attribute: i32, address: u64) -> u64 {
    get!(cuPointerGetAttribute(attribute, address))
}

pub fn export(address: u64) -> Opaque {
    let mut handle = Opaque::default();
    ok!(cuIpcGetMemHandle(&mut handle, address));
    handle
}

pub fn open(handle: Opaque) -> u64 {
    get!(cuIpcOpenMemHandle_v2(handle, 1))
}

/// Reserves, maps and grants device 0 access, and gives up the handle.
pub fn map(handle: u64, size: u64) -> u64 {
    let address = get!(cuMemAddressReserve(size, 0, 0, 0));
    ok!(cuMemMap(address, size, 0, handle, 0));
    ok!(cuMemSetAccess(address, size, &Access::read_write(0), 1));
    ok!(cuMemRelease(handle));
    address
}

pub fn owned(fd: u64) -> OwnedFd {
    // SAFETY: the driver has just made this fd for the caller.
    unsafe { OwnedFd::from_raw_fd(fd as i32) }
}

pub fn import_fd(fd: OwnedFd) -> u64 {
    get!(cuMemImportFromShareableHandle(fd.as_raw_fd(), POSIX_FD))
}
