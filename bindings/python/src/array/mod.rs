//! Other libraries' arrays. [`Array::take`] takes one in, and [`Library::wrap`] makes one.

mod class;
pub mod dlpack;
pub mod dtype;
pub mod interface;
mod kept;
mod library;
mod storages;
mod take;
mod torch;

pub use self::class::ArrayClass;
pub use self::kept::{KeepAlive, KeptArrays};
pub use self::library::Library;
pub use self::take::{Array, Producer};
pub use self::torch::Torch;
