//! The exporter's side: registrations, the grants on them, and taking them back.

mod allocation;
mod buffer;
mod registration;
mod revoke;
mod serve;
mod sweep;
mod table;

pub use buffer::SharedBuffer;
pub use registration::{Registration, key_for, register};
pub use revoke::revoke_all;
pub(crate) use serve::{demand, departed};
pub use sweep::collect;
pub use table::Importer;
pub(crate) use table::{revoke_everything, serial_behind, summary, wake_revokers};
