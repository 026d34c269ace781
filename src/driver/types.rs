//! The driver's C types. cudarc's change with the CUDA version that a downstream crate picks; these
//! layouts are the same on every 12.x and 13.x driver.

use std::ffi::c_void;

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub(crate) usize);
    )*};
}

handles! {
    /// `CUcontext`
    RawContext,
    /// `CUstream`
    RawStream,
    /// `CUevent`
    RawEvent,
    /// `CUmemoryPool`
    RawPool,
    /// `CUmodule`
    RawModule,
    /// `CUfunction`
    RawFunction,
    /// `CUmemGenericAllocationHandle`
    RawChunk,
}

/// The bytes of a legacy, event, fabric or pool-pointer handle.
pub type HandleBytes = [u8; 64];

/// Legacy and event handles are passed by value.
#[repr(C)]
pub struct ByValue(pub HandleBytes);

/// Bits of `CUmemAllocationHandleType`.
pub const HANDLE_FD: u32 = 1;
pub const HANDLE_FABRIC: u32 = 8;

/// `CUdevice_attribute`
#[derive(Clone, Copy)]
#[repr(i32)]
pub enum DeviceAttribute {
    Vmm = 102,
    FdHandles = 103,
    RdmaWithVmm = 110,
    Pools = 115,
    PoolHandleTypes = 119,
    FabricHandles = 128,
}

#[repr(C)]
pub struct Location {
    kind: u32,
    id: i32,
}

impl Location {
    fn device(id: i32) -> Self {
        Self { kind: 1, id }
    }
}

const PINNED: u32 = 1;

/// `CUmemAllocationProp`
#[repr(C)]
pub struct ChunkProperties {
    kind: u32,
    handle_types: u32,
    location: Location,
    win32: *const c_void,
    compression: u8,
    rdma_capable: u8,
    reserved: [u8; 6],
}

impl ChunkProperties {
    pub fn new(device: i32, handle_types: u32, rdma_capable: bool) -> Self {
        Self {
            kind: PINNED,
            handle_types,
            location: Location::device(device),
            win32: std::ptr::null(),
            compression: 0,
            rdma_capable: rdma_capable.into(),
            reserved: [0; 6],
        }
    }
}

/// `CUmemPoolProps`
#[repr(C)]
pub struct PoolProperties {
    kind: u32,
    handle_types: u32,
    location: Location,
    rest: [u64; 9],
}

impl PoolProperties {
    pub fn new(device: i32, handle_types: u32) -> Self {
        Self { kind: PINNED, handle_types, location: Location::device(device), rest: [0; 9] }
    }
}

/// `CUmemAccessDesc`
#[repr(C)]
pub struct Access {
    location: Location,
    flags: u32,
}

impl Access {
    pub fn new(device: i32, read_only: bool) -> Self {
        Self { location: Location::device(device), flags: if read_only { 1 } else { 3 } }
    }
}

/// `CUmemcpyAttributes`
#[repr(C)]
pub struct CopyAttributes {
    source_access_order: u32,
    hints_and_flags: [u32; 5],
}

impl CopyAttributes {
    pub const STREAM_ORDER: Self = Self { source_access_order: 1, hints_and_flags: [0; 5] };
}

/// One side of a `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct PitchedRows {
    origin: [usize; 2],
    memory_type: u32,
    host: usize,
    device: u64,
    array: usize,
    pitch: u64,
}

impl PitchedRows {
    pub fn new((device, pitch): (u64, u64)) -> Self {
        const UNIFIED: u32 = 4;
        Self { origin: [0; 2], memory_type: UNIFIED, host: 0, device, array: 0, pitch }
    }
}

/// `CUDA_MEMCPY2D`
#[repr(C)]
pub struct Copy2D {
    pub src: PitchedRows,
    pub dst: PitchedRows,
    pub width: u64,
    pub height: u64,
}

const _: () = {
    assert!(size_of::<Copy2D>() == 128);
    assert!(size_of::<ChunkProperties>() == 32);
    assert!(size_of::<PoolProperties>() == 88);
    assert!(size_of::<Access>() == 12);
    assert!(size_of::<CopyAttributes>() == 24);
};

impl RawStream {
    /// Whether it is NULL, `CU_STREAM_LEGACY` or `CU_STREAM_PER_THREAD`.
    pub fn is_default(self) -> bool {
        self.0 <= 2
    }

    /// Whether it is NULL or `CU_STREAM_LEGACY`, which cannot be captured.
    pub fn is_legacy(self) -> bool {
        self.0 <= 1
    }
}
