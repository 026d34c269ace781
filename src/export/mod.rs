//! The exporter's side: registrations, the grants on them, and taking them back.

mod admit;
mod allocation;
mod buffer;
mod end;
mod follow;
mod lend;
mod locate;
mod options;
mod registration;
mod revoke;
mod serve;
mod sites;
mod sleep;
mod survey;
mod swap;
mod sweep;
mod table;

pub use buffer::{SharedBuffer, is_in_vmm_buffer};
pub(crate) use lend::{Loan, LoanKeys, lend, take_back};
pub use options::RegisterOptions;
pub use registration::Registration;
pub(crate) use registration::automatic_key;
pub use revoke::{Revocation, revoke_all};
pub use swap::{refresh_all, resume_all, suspend_all};
pub use sweep::collect;
pub(crate) use table::Owner;
pub(crate) use table::serial_behind;
