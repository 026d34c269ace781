//! Shares GPU memory between processes: maps a peer's CUDA memory, caches the mappings, moves blocks
//! through them, and gives the memory back.
//!
//! ```
//! use cuda_ipc_cache::{RegionCache, RemoteKey, SharedBuffer};
//! use std::time::Duration;
//! # let mut config = cuda_ipc_cache::Config::default();
//! # config.driver = unsafe { cuda_ipc_cache::DriverSource::linked(cuda_ipc_cache_sim::resolve) };
//! # cuda_ipc_cache::init(config)?;
//!
//! // The exporter. `register` does the same for memory from any other allocator.
//! let buffer = SharedBuffer::new(0, 1 << 20)?;
//! buffer.write(0, b"hello")?;
//! let bytes = buffer.key().to_bytes(); // send these over any channel
//!
//! // The importer.
//! let key = RemoteKey::from_bytes(&bytes)?;
//! let mapping = RegionCache::global()?.map(&key, 0)?; // a lease on `mapping.ptr()`
//! let mut greeting = [0; 5];
//! mapping.read(0, &mut greeting)?;
//! assert_eq!(&greeting, b"hello");
//! drop(mapping); // stays cached, so the next `map` is a hit
//!
//! // The exporter again. After `Ok`, no process can use this key.
//! buffer.registration().revoke(Duration::from_secs(10))?;
//! # Ok::<(), cuda_ipc_cache::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | send memory and forget it | [`share`], [`Shared`], [`Opened`] |
//! | offer memory for as long as you choose | [`register`], [`key_for`], [`SharedBuffer`] |
//! | take it back | [`Registration::revoke`], [`revoke_all`], [`reclaim`], [`collect`] |
//! | map it | [`RegionCache`], [`Mapping`], and `SharedSlice` with the default feature `cudarc` |
//! | map it ahead of use | [`RegionCache::prefetch`], [`WorkingSet`] |
//! | copy blocks | [`Transfer`], [`RegionCache::read`], [`RegionCache::write`] |
//! | copy tensors and KV pages | [`ArrayKey`], [`Transfer::prepare_arrays`], [`Transfer::prepare_pages`] |
//! | signal a peer | [`Mailbox`], [`Notifier`], [`IpcEvent`] |
//! | drive a progress loop | [`CopyQueue`], [`Events`], [`RegionCache::try_map`], [`watchdog`] |
//! | change settings | [`Config`] and [`init`], or the environment |
//!
//! Any thread may make any call, with or without a CUDA context. The first call initialises the
//! library, and exit needs no call at all.

mod cache;
mod cleanup;
mod completion;
mod config;
mod copies;
mod ctx;
mod driver;
mod error;
mod events;
mod export;
mod handle;
mod id;
#[cfg(feature = "cudarc")]
mod interop;
mod ipc;
mod key;
mod layout;
mod mempool;
mod monitor;
mod os;
mod peer;
mod runtime;
mod scheduler;
mod sharing;
mod sync;
mod transfer;
mod vmm;
pub mod watchdog;

pub use cache::{Counts, Mapping, PeerCounts, Prefetch, RegionCache, Released, Stats, WorkingSet};
pub use cleanup::{forget_device, init, is_exiting, is_initialized, own_id, settings, shutdown};
pub use completion::Milestone;
pub use config::{Config, DriverSource, HangAction, Limits};
pub use ctx::{
    AsStream, DeviceInfo, DriverInfo, ExpectedCapture, Stream, current_device, device_of,
    driver_info, keep_for_graph, protect_capture, protect_captures_on,
};
pub use error::{DriverCode, Error, ErrorKind, Holders, Result, Unshareable};
pub use events::{Event, Events};
pub use export::{
    RegisterOptions, Registration, Revocation, SharedBuffer, collect, refresh_all, resume_all,
    revoke_all, suspend_all,
};
pub use handle::{Handle, MAX_CHUNKS, ShareableHandle};
pub use id::{KeyId, Kind, Peer, PeerId};
#[cfg(feature = "cudarc")]
pub use interop::{SharedSlice, register_slice};
pub use ipc::IpcEvent;
pub use key::{Origin, PeerAddress, RemoteKey};
pub use layout::{ArrayKey, DLDataType, DType, Layout, LocalArray, Subscript};
pub use peer::{
    Importer, Mailbox, Mapped, Notification, Notifier, ProcessStatus, ShareCounts, processes,
};
pub use sharing::{
    Opened, OpenedRange, Opening, SerialisedCopy, ShareOptions, Shared, cancel_unopened, key_for,
    reclaim, reclaim_range, register, register_with, share, start_reclaim,
};
pub use transfer::{
    Block, Completion, CopyMethod, CopyQueue, Done, Layer, LocalPages, MAX_BLOCKS, Op, PageAxes,
    Pages, Post, Strided, Transfer,
};
