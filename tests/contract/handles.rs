//! Exporting, opening and closing each kind of memory, in raw calls.

use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use borsh::{BorshDeserialize, BorshSerialize};
use cuda_ipc_cache::Kind;
use testkit::{MIB, Memory, fds, pattern};

use crate::answer::{Answer, Shown};
use crate::cuda::*;

/// One VMM chunk, and one block of legacy memory.
pub const LEN: usize = 2 * MIB;
pub const LOCAL_KINDS: [Kind; 3] = [Kind::Legacy, Kind::VmmFd, Kind::PoolFd];

/// The seeds of what an allocation holds at first, and of what its successor holds.
pub const OLD: u64 = 1;
pub const NEW: u64 = 2;
const MARK_LEN: usize = 4096;

/// Makes one driver call, under whatever condition a probe is about.
pub type Around<'a> = &'a dyn Fn(&str, &mut (dyn FnMut() -> Answer + Send)) -> Answer;

/// Has `around` make a call, under the call's name.
macro_rules! step {
    ($around:expr, $name:ident $arguments:tt) => {
        $around(stringify!($name), &mut || $name $arguments)
    };
}
pub(crate) use step;

/// Memory on device 0 that begins with the pattern of `seed`.
pub fn marked(kind: Kind, len: usize, seed: u64) -> Memory {
    let memory = Memory::new(kind, 0, len);
    memory.write(0, &pattern(seed, MARK_LEN));
    memory
}

/// Which mark the memory at `ptr` begins with.
pub fn contents(ptr: u64) -> Answer<&'static str> {
    let mut bytes = vec![0; MARK_LEN];
    cuMemcpyDtoH_v2(bytes.as_mut_ptr(), ptr, MARK_LEN)?;
    let known = [(OLD, "the first bytes"), (NEW, "the later bytes")];
    let found = known.into_iter().find(|(seed, _)| bytes == pattern(*seed, MARK_LEN));
    Ok(found.map_or("other bytes", |(_, name)| name))
}

#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct Handle {
    pub kind: Kind,
    pub len: usize,
    /// The legacy handle, or the pool pointer's.
    pub pointer: Opaque,
    /// The chunk's or the pool's: a fabric handle, or in its first word an fd of this process.
    pub shareable: Opaque,
}

/// A handle on its way to another process. Its fd waits at a socket.
#[derive(BorshSerialize, BorshDeserialize)]
pub struct Parcel(Handle, Option<String>);

#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct Import {
    pub kind: Kind,
    pub ptr: u64,
    pub len: usize,
    pub pool: u64,
}

impl Shown for Import {}

impl Handle {
    pub fn export(Memory { kind, ptr, len, .. }: Memory) -> Answer<Self> {
        let mut handle =
            Self { kind, len, pointer: Opaque::default(), shareable: Opaque::default() };
        match kind {
            Kind::Legacy => cuIpcGetMemHandle(&mut handle.pointer, ptr)?,
            Kind::VmmFd | Kind::VmmFabric => {
                let chunk = get!(cuMemRetainAllocationHandle(_, ptr))?;
                cuMemExportToShareableHandle(&mut handle.shareable, chunk, handle_type(kind), 0)?;
                cuMemRelease(chunk)?;
            }
            Kind::PoolFd | Kind::PoolFabric => {
                let pool = Memory::pool(kind, 0) as u64;
                cuMemPoolExportToShareableHandle(
                    &mut handle.shareable,
                    pool,
                    handle_type(kind),
                    0,
                )?;
                cuMemPoolExportPointer(&mut handle.pointer, ptr)?;
            }
        }
        Ok(handle)
    }

    fn has_fd(&self) -> bool {
        matches!(self.kind, Kind::VmmFd | Kind::PoolFd)
    }

    /// Takes over the fd, so that dropping the result closes it.
    pub fn into_fd(self) -> Option<OwnedFd> {
        // SAFETY: the fd is open in this process, and its user calls this once.
        self.has_fd().then(|| unsafe { OwnedFd::from_raw_fd(self.shareable.0[0] as i32) })
    }

    /// Imports take an fd's value, but a fabric handle's address.
    pub fn argument(&self) -> u64 {
        if self.has_fd() { self.shareable.0[0].into() } else { &raw const self.shareable as u64 }
    }

    /// An open fd keeps memory alive, so this process's is closed once it has been sent.
    pub fn post(self) -> Parcel {
        let offer = |fd: OwnedFd| {
            let path = std::env::temp_dir().join(format!("fd-{:x}", fastrand::u64(..)));
            let listener = UnixListener::bind(&path).expect("a socket for the fd");
            let accept = move || listener.accept().expect("the importer comes").0;
            std::thread::spawn(move || fds::send_one(accept(), fd));
            path.to_string_lossy().into_owned()
        };
        Parcel(self, self.into_fd().map(offer))
    }

    pub fn open(&self) -> Answer<Import> {
        self.open_on(0, &|_, call| call())
    }

    pub fn open_on(&self, device: i32, around: Around) -> Answer<Import> {
        let Self { kind, len, mut pointer, .. } = *self;
        let (mut ptr, mut pool, mut chunk, access) = (0, 0, 0, Access::read_write(device));
        let (shareable, types) = (self.argument(), handle_type(kind));
        match kind {
            Kind::Legacy => {
                step!(around, cuIpcOpenMemHandle_v2(&mut ptr, pointer, LAZY_PEER_ACCESS))?
            }
            Kind::VmmFd | Kind::VmmFabric => {
                step!(around, cuMemImportFromShareableHandle(&mut chunk, shareable, types))?;
                step!(around, cuMemAddressReserve(&mut ptr, len, 0, 0, 0))?;
                step!(around, cuMemMap(ptr, len, 0, chunk, 0))?;
                step!(around, cuMemRelease(chunk))?;
                step!(around, cuMemSetAccess(ptr, len, &access, 1))?;
            }
            Kind::PoolFd | Kind::PoolFabric => {
                step!(around, cuMemPoolImportFromShareableHandle(&mut pool, shareable, types, 0))?;
                step!(around, cuMemPoolSetAccess(pool, &access, 1))?;
                step!(around, cuMemPoolImportPointer(&mut ptr, pool, &mut pointer))?;
            }
        }
        Ok(Import { kind, ptr, len, pool })
    }
}

impl Parcel {
    pub fn collect(self) -> Handle {
        let Self(mut handle, Some(path)) = self else { return self.0 };
        let socket = UnixStream::connect(path).expect("the exporter offers the fd");
        handle.shareable.0[0] = fds::receive_one(socket).into_raw_fd() as u32;
        handle
    }
}

impl Import {
    pub fn close(self) -> Answer {
        self.close_with(&|_, call| call())
    }

    pub fn close_with(self, around: Around) -> Answer {
        let Self { kind, ptr, len, pool } = self;
        match kind {
            Kind::Legacy => step!(around, cuIpcCloseMemHandle(ptr)),
            Kind::VmmFd | Kind::VmmFabric => {
                step!(around, cuMemUnmap(ptr, len))?;
                step!(around, cuMemAddressFree(ptr, len))
            }
            Kind::PoolFd | Kind::PoolFabric => {
                around("cuMemFree_v2 of an import", &mut || cuMemFree_v2(ptr))?;
                step!(around, cuMemPoolDestroy(pool))
            }
        }
    }
}
