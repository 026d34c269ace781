//! The ways to offer memory to peers, whether it is this process's own or another's.
//!
//! A *registration* lasts until its exporter ends it. A *share* lasts until nobody needs it.

mod copy;
mod holds;
mod lifetime;
mod message;
mod onward;
mod open;
mod register;
mod send;
mod shared;
mod table;

pub use copy::SerialisedCopy;
pub use open::{Opened, OpenedRange, Opening};
pub use register::{key_for, reclaim, reclaim_range, register, register_with, start_reclaim};
pub use send::{ShareOptions, share};
pub use shared::Shared;
pub use table::cancel_unopened;
