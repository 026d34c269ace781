//! Memory mappings, byte-range locks and futexes.

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Address space that is unmapped on drop.
pub struct Map {
    address: usize,
    len: usize,
}

impl Map {
    fn new(hint: usize, len: usize, protection: i32, flags: i32, fd: i32) -> io::Result<Self> {
        let flags = flags | libc::MAP_NORESERVE;
        // SAFETY: without `MAP_FIXED` the call replaces nothing.
        let address = unsafe { libc::mmap(hint as *mut _, len, protection, flags, fd, 0) };
        if address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let map = Self { address: address as usize, len };
        // Terabytes of holes would make a core dump take minutes, and read-ahead would fill them.
        map.advise(0, len, libc::MADV_DONTDUMP);
        map.advise(0, len, libc::MADV_RANDOM);
        Ok(map)
    }

    pub fn shared(file: &File, len: usize) -> io::Result<Self> {
        Self::new(0, len, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd())
    }

    pub fn private(len: usize) -> io::Result<Self> {
        Self::new(
            0,
            len,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
            -1,
        )
    }

    /// Addresses on which the CPU faults.
    pub fn inaccessible(hint: usize, len: usize) -> io::Result<Self> {
        Self::new(hint, len, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)
    }

    pub fn address(&self) -> u64 {
        self.address as u64
    }

    /// Gives part of a shared mapping back to the file system; it then reads as zeros.
    pub fn discard(&self, offset: u64, len: u64) {
        self.advise(offset as usize, len as usize, libc::MADV_REMOVE);
    }

    fn advise(&self, offset: usize, len: usize, advice: i32) {
        assert!(offset + len <= self.len);
        // SAFETY: the range is inside this mapping, and no reference covers what is discarded.
        unsafe { libc::madvise((self.address + offset) as *mut _, len, advice) };
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping.
        unsafe { libc::munmap(self.address as *mut _, self.len) };
    }
}

/// # Safety
/// The type must consist of atomic integers only, so that any bytes are a value of it.
pub unsafe trait Atomics: Sync {}

/// A `T` too large to touch in full, in pages that start as zeros.
pub struct Sparse<T>(Map, PhantomData<T>);

impl<T: Atomics> Sparse<T> {
    pub fn private() -> io::Result<Self> {
        Ok(Self(Map::private(size_of::<T>())?, PhantomData))
    }

    /// `file` must be at least as long as a `T`.
    pub fn shared(file: &File) -> io::Result<Self> {
        Ok(Self(Map::shared(file, size_of::<T>())?, PhantomData))
    }
}

impl<T: Atomics> std::ops::Deref for Sparse<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned and as large as a `T`, and any bytes are a `T`.
        unsafe { &*(self.0.address as *const T) }
    }
}

/// Defines a struct of `u64` fields, and a twin that stores one without a lock.
macro_rules! atomic_struct {
    ($(#[$doc:meta])* $plain:ident in $atomic:ident { $($(#[$field_doc:meta])* $field:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        pub struct $plain { $($(#[$field_doc])* pub $field: u64,)* }

        #[repr(C)]
        pub struct $atomic { $(pub $field: std::sync::atomic::AtomicU64,)* }

        impl $atomic {
            #[inline]
            pub fn load(&self) -> $plain {
                $plain { $($field: self.$field.load(std::sync::atomic::Ordering::Relaxed),)* }
            }

            pub fn store(&self, value: &$plain) {
                $(self.$field.store(value.$field, std::sync::atomic::Ordering::Relaxed);)*
            }
        }
    };
}
pub(crate) use atomic_struct;

fn lock_call(file: &File, command: i32, kind: i32, byte: u64) -> io::Result<i32> {
    // SAFETY: `flock` is plain integers.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_start, lock.l_len) = (kind as _, byte as _, 1);
    // SAFETY: both commands take a pointer to one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Locks a byte, without waiting, until the last fd of this open file is closed in any process.
pub fn lock_byte(file: &File, byte: u64, exclusive: bool) -> bool {
    let kind = if exclusive { libc::F_WRLCK } else { libc::F_RDLCK };
    lock_call(file, libc::F_OFD_SETLK, kind, byte).is_ok()
}

/// Whether another open file has locked the byte.
pub fn byte_is_locked(file: &File, byte: u64) -> bool {
    !matches!(lock_call(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte), Ok(libc::F_UNLCK))
}

/// Sleeps until `ready` accepts the value of a word that any process may change.
pub fn wait_until(word: &AtomicU32, ready: impl Fn(u32) -> bool) {
    // The writer may be killed between its store and its wake-up call.
    let recheck = libc::timespec { tv_sec: 0, tv_nsec: 200_000_000 };
    loop {
        let seen = word.load(std::sync::atomic::Ordering::SeqCst);
        if ready(seen) {
            return;
        }
        // SAFETY: the kernel only reads the word and the timeout.
        unsafe {
            libc::syscall(
                libc::SYS_futex,
                word.as_ptr(),
                libc::FUTEX_WAIT,
                seen,
                &raw const recheck,
            )
        };
    }
}

pub fn wake_all(word: &AtomicU32) {
    // SAFETY: the kernel uses the address only as a key.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}

pub fn block_signals() {
    // SAFETY: the set is plain integers, and is filled before it is read.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, std::ptr::null_mut());
    }
}

/// A panic inside an entry point aborts, so poison carries no information here.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Identifies the calling thread, even while its thread-local values are being destroyed.
pub fn thread_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static ID: u64 = NEXT.fetch_add(1, Relaxed));
    ID.with(|id| *id)
}

/// The SplitMix64 step, which is the same in every build, unlike the standard hashers.
pub fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

pub fn random() -> u64 {
    use std::hash::BuildHasher;
    std::hash::RandomState::new().hash_one(std::process::id())
}
