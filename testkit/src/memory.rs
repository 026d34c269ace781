//! Memory and streams of the host's own, which the library knows nothing of.

use std::sync::Mutex;

use borsh::{BorshDeserialize, BorshSerialize};
use cuda_ipc_cache::{AsStream, Kind, Stream};

use crate::cuda::{Access, ChunkProperties, PoolProperties, handle_type};
use crate::{InContext, MIB, cu, pattern};

/// The kinds that are made of chunks.
pub const VMM: [Kind; 2] = [Kind::VmmFd, Kind::VmmFabric];

/// An allocation. It is plain data, and stays until [`Memory::free`].
#[derive(Clone, Copy, Debug, BorshSerialize, BorshDeserialize)]
pub struct Memory {
    /// The device pointer.
    pub ptr: u64,
    /// The length; for VMM memory, a multiple of 2 MiB.
    pub len: usize,
    /// How it was allocated.
    pub kind: Kind,
    /// The GPU that holds it.
    pub device: usize,
}

impl Memory {
    /// Allocates. Pool memory of one kind and device comes from one pool.
    pub fn new(kind: Kind, device: usize, len: usize) -> Self {
        let _context = InContext::of(device);
        let mut ptr = 0u64;
        match kind {
            Kind::Legacy => cu!(cuMemAlloc_v2(&mut ptr, len)),
            Kind::VmmFd | Kind::VmmFabric => {
                return Self::of_chunks(kind, device, &[len.next_multiple_of(2 * MIB)]);
            }
            Kind::PoolFd | Kind::PoolFabric => {
                cu!(cuMemAllocFromPoolAsync(&mut ptr, len, Self::pool(kind, device), 0));
                cu!(cuStreamSynchronize(0));
            }
        }
        Self { ptr, len, kind, device }
    }

    /// For reading and writing memory of any kind that something else owns, such as a mapping.
    pub fn at(ptr: u64, len: usize, device: usize) -> Self {
        Self { ptr, len, kind: Kind::Legacy, device }
    }

    /// The `CUmemoryPool` that [`Memory::new`] uses.
    pub fn pool(kind: Kind, device: usize) -> usize {
        static POOLS: Mutex<[[usize; 5]; 16]> = Mutex::new([[0; 5]; 16]);
        let pool = &mut POOLS.lock().unwrap()[device][kind as usize];
        if *pool == 0 {
            let properties = PoolProperties::new(handle_type(kind), device as u32);
            cu!(cuMemPoolCreate(&raw mut *pool, &properties));
        }
        *pool
    }

    /// VMM chunks of these sizes, side by side.
    pub fn of_chunks(kind: Kind, device: usize, sizes: &[usize]) -> Self {
        let memory = Self::reserve(kind, device, sizes.iter().sum());
        sizes.iter().fold(0, |offset, &len| {
            memory.map_chunk(offset, len);
            offset + len
        });
        memory
    }

    /// A VMM reservation with nothing mapped.
    pub fn reserve(kind: Kind, device: usize, len: usize) -> Self {
        let mut ptr = 0u64;
        cu!(cuMemAddressReserve(&mut ptr, len, 0, 0, 0));
        Self { ptr, len, kind, device }
    }

    /// Maps a new chunk into a reservation.
    pub fn map_chunk(&self, offset: usize, len: usize) {
        let (at, device, mut chunk) = (self.ptr + offset as u64, self.device as u32, 0u64);
        let properties = ChunkProperties::new(handle_type(self.kind), device);
        cu!(cuMemCreate(&mut chunk, len, &properties, 0));
        cu!(cuMemMap(at, len, 0, chunk, 0));
        cu!(cuMemRelease(chunk));
        cu!(cuMemSetAccess(at, len, &Access::read_write(device as i32), 1));
    }

    /// Unmaps whole chunks.
    pub fn unmap(&self, offset: usize, len: usize) {
        cu!(cuMemUnmap(self.ptr + offset as u64, len));
    }

    /// Frees it, whoever may be using it.
    pub fn free(self) {
        let _context = InContext::of(self.device);
        if let Kind::VmmFd | Kind::VmmFabric = self.kind {
            self.unmap(0, self.len);
            cu!(cuMemAddressFree(self.ptr, self.len));
        } else {
            cu!(cuMemFree_v2(self.ptr));
        }
    }

    /// Fills it with [`pattern`].
    pub fn fill(self, seed: u64) -> Self {
        self.write(0, &pattern(seed, self.len));
        self
    }

    /// Copies from the host, and returns when that is done.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let _context = InContext::of(self.device);
        cu!(cuMemcpyHtoD_v2(self.ptr + offset as u64, bytes.as_ptr(), bytes.len()));
        cu!(cuStreamSynchronize(0));
    }

    /// Copies to the host.
    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let _context = InContext::of(self.device);
        let mut bytes = vec![0u8; len];
        cu!(cuMemcpyDtoH_v2(bytes.as_mut_ptr(), self.ptr + offset as u64, len));
        bytes
    }
}

/// A non-blocking `CUstream`, which is never destroyed.
#[derive(Clone, Copy, Debug, BorshSerialize, BorshDeserialize)]
pub struct HostStream(pub usize);

impl HostStream {
    /// Creates one on `device`.
    pub fn new(device: usize) -> Self {
        let _context = InContext::of(device);
        let mut stream = 0usize;
        cu!(cuStreamCreate(&mut stream, 1));
        Self(stream)
    }

    /// Waits for its work.
    pub fn synchronize(self) {
        cu!(cuStreamSynchronize(self.0));
    }
}

impl AsStream for HostStream {
    fn as_stream(&self) -> Stream<'_> {
        // SAFETY: the stream is never destroyed.
        unsafe { Stream::from_raw(self.0 as *mut _) }
    }
}
