//! Reads and writes of arrays, pages and lists of blocks.
//!
//! [`prepare`] turns a constructor's arguments into a [`prepared`] transfer, which [`post`] starts once
//! [`order`] has found the work that it must follow.

mod blocks;
mod class;
mod column;
mod local_pages;
mod locals;
mod order;
mod page_size;
mod pairs;
mod post;
mod prepare;
mod prepared;
mod producers;

pub use self::class::Transfer;
pub use self::local_pages::LocalPages;
pub use self::post::copy;
pub use self::prepare::Options;
