//! Other libraries' arrays. [`Array::take`] takes one in, and [`Library::wrap`] makes one.

pub mod dlpack;
pub mod dtype;
pub mod interface;
mod library;
mod storages;
mod take;
mod torch;

pub use self::library::Library;
pub use self::storages::Storages;
pub use self::take::{Array, KeepAlive, Producer};
pub use self::torch::Torch;
