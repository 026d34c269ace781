//! Short ways to call the driver.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

pub const MIB: u64 = 1 << 20;
pub const FD: u32 = 1;
pub const FABRIC: u32 = 8;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Handle(pub [u8; 64]);

impl Handle {
    pub const ZERO: Self = Self([0; 64]);
}

/// Widens integers to a whole register, so that a literal suits a parameter of any width.
pub trait Argument {
    type Raw;
    fn raw(self) -> Self::Raw;
}

macro_rules! integers {
    ($($kind:ty),*) => {$(
        impl Argument for $kind {
            type Raw = u64;
            fn raw(self) -> u64 {
                self as u64
            }
        }
    )*};
}
integers!(i32, u32, u64, usize);

impl Argument for Handle {
    type Raw = Self;
    fn raw(self) -> Self {
        self
    }
}

impl<T: ?Sized> Argument for &T {
    type Raw = *const u8;
    fn raw(self) -> *const u8 {
        std::ptr::from_ref(self).cast()
    }
}

impl<T: ?Sized> Argument for &mut T {
    type Raw = *mut u8;
    fn raw(self) -> *mut u8 {
        std::ptr::from_mut(self).cast()
    }
}

macro_rules! inferred {
    ($argument:expr) => {
        _
    };
}

/// Calls the function at an address.
macro_rules! call_at {
    ($address:expr, $($argument:expr),*) => {{
        let address: *const std::ffi::c_void = $address;
        assert!(!address.is_null());
        // SAFETY: each test passes the arguments that the function documents.
        let function: extern "C" fn($(inferred!($argument)),*) -> i32 = unsafe { std::mem::transmute(address) };
        function($($crate::cuda::Argument::raw($argument)),*)
    }};
}

/// Calls a driver function and gives its result code.
macro_rules! code {
    ($name:ident($($argument:expr),*)) => {
        call_at!(cuda_ipc_cache_sim::resolve(&std::ffi::CString::new(stringify!($name)).unwrap()), $($argument),*)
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

pub fn export(address: u64) -> Handle {
    let mut handle = Handle::ZERO;
    ok!(cuIpcGetMemHandle(&mut handle, address));
    handle
}

pub fn open(handle: Handle) -> u64 {
    get!(cuIpcOpenMemHandle_v2(handle, 1))
}

/// Serves as both `CUmemAllocationProp` and `CUmemPoolProps`, on device 0.
pub fn properties(handle_types: u32) -> [u32; 22] {
    let mut properties = [0; 22];
    properties[..3].copy_from_slice(&[1, handle_types, 1]);
    properties
}

pub fn read_write(device: u32) -> [u32; 3] {
    [1, device, 3]
}

/// Reserves, maps and grants device 0 access, and gives up the handle.
pub fn map(handle: u64, size: u64) -> u64 {
    let address = get!(cuMemAddressReserve(size, 0, 0, 0));
    ok!(cuMemMap(address, size, 0, handle, 0));
    ok!(cuMemSetAccess(address, size, &read_write(0), 1));
    ok!(cuMemRelease(handle));
    address
}

pub fn owned(fd: u64) -> OwnedFd {
    // SAFETY: the driver has just made this fd for the caller.
    unsafe { OwnedFd::from_raw_fd(fd as i32) }
}

pub fn import_fd(fd: OwnedFd) -> u64 {
    get!(cuMemImportFromShareableHandle(fd.as_raw_fd(), FD))
}
