//! What copies of the library know of each other. They may be of different releases and compilers,
//! so nothing here may change. A later release may add fields at the end of [`Registry`] and
//! [`Member`], and tells by `size` whether another copy has them.

/// The process's one registry. Its functions are those of the copy that was initialised first. They
/// call neither the driver nor the host, and work whatever state that copy is in.
#[repr(C)]
pub struct Registry {
    pub size: usize,
    pub join: extern "C" fn(&'static Member),
    /// The members in the order in which they joined, and then `None`.
    pub member: extern "C" fn(usize) -> Option<&'static Member>,
    /// Returns [`OPEN`], [`YOURS`] or [`WAIT`]. The first two count the caller as a user.
    pub enter: extern "C" fn(&OpenId, ptr: &mut u64) -> u32,
    /// Ends an open or a close: the allocation is now mapped at `ptr`, or with 0 not at all.
    pub set: extern "C" fn(&OpenId, ptr: u64),
    /// Counts one user less. If that was the last, the caller closes the mapping and calls `set`.
    pub leave: extern "C" fn(&OpenId) -> bool,
    /// Waits for at most this many microseconds for the turn to make a pool call.
    pub take_pool_turn: extern "C" fn(u64) -> bool,
    /// Only for the thread that has the turn.
    pub end_pool_turn: unsafe extern "C" fn(),
}

/// The allocation is mapped, and its pointer has been written.
pub const OPEN: u32 = 0;
/// The caller opens the allocation, and then calls `set`.
pub const YOURS: u32 = 1;
/// Another copy is opening or closing it.
pub const WAIT: u32 = 2;

/// One copy of the library. Any thread may call its functions.
#[repr(C)]
pub struct Member {
    pub size: usize,
    /// Its `PeerId`.
    pub id: [u64; 2],
    /// Starts to close the imports that the driver would confuse with this one. Returns 0 if there
    /// are none, 1 if they are about to go, 2 if one is leased, and 3 if one is of newer memory.
    pub make_way: extern "C" fn(&Wanted) -> u32,
    /// Closes about this many idle imports. Says whether there was any.
    pub make_room: extern "C" fn(usize) -> bool,
}

/// Names a legacy or pool allocation.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct OpenId {
    /// The first copy of the library in the process that has the allocation. All zeros for a bare handle.
    pub owner: [u64; 2],
    /// The owner's id for it. For a bare handle, [`Wanted::handle`].
    pub allocation: [u64; 2],
    /// For legacy memory, one more than the id of the context that it is opened in. Otherwise 0.
    pub scope: u64,
}

/// An allocation that a copy is about to open. What is unknown is 0.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Wanted {
    pub id: OpenId,
    /// The copy of the library, in the owner's process, whose key names it.
    pub exporter: [u64; 2],
    /// Its range in the exporter.
    pub base: u64,
    pub len: u64,
    /// Higher for a later allocation of one exporter.
    pub birth: u64,
    pub pid: u64,
    /// The XXH3-128 of its handle; for a pool pointer, of the imported pool's `CUmemoryPool` and then
    /// its handle.
    pub handle: [u64; 2],
}
