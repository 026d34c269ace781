//! GPU memory that other libraries can wrap: mappings and buffers.

mod base;
mod buffer;
mod export;
mod hold;
mod host_copy;
mod mapping;
mod read_only;
mod revoke;

pub use self::base::{Memory, take_array};
pub use self::buffer::SharedBuffer;
pub use self::hold::{OpenShare, Source};
pub use self::mapping::Mapping;
pub use self::revoke::{Revocable, revoke};
