//! A pool's attributes. A simulated pool keeps nothing in reserve, so the settings have no effect.

use std::collections::HashMap;

use crate::abi::{INVALID_VALUE, Outcome, Ptr, require};
use crate::machine::layout::PAGE;

const RELEASE_THRESHOLD: u32 = 4;
const RESERVED: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED: u32 = 7;
const USED_HIGH: u32 = 8;

#[derive(Default)]
pub struct Attributes {
    /// Attributes 1 to 3, which allow kinds of reuse and start as true.
    reuse_is_off: [bool; 3],
    release_threshold: u64,
    /// The size of each allocation, by region.
    sizes: HashMap<u32, u64>,
    used: u64,
    used_high: u64,
    reserved_high: u64,
}

impl Attributes {
    pub fn count_allocation(&mut self, region: u32, size: u64) {
        self.sizes.insert(region, size);
        self.used += size;
        self.used_high = self.used_high.max(self.used);
        self.reserved_high = self.reserved_high.max(self.reserved());
    }

    pub fn count_free(&mut self, region: u32) {
        self.used -= self.sizes.remove(&region).unwrap_or(0);
    }

    fn reserved(&self) -> u64 {
        self.used.next_multiple_of(PAGE)
    }

    pub fn get(&self, attribute: u32, out: Ptr<u8>) -> Outcome {
        let value = match attribute {
            1..=3 => return out.cast().set(i32::from(!self.reuse_is_off[attribute as usize - 1])),
            RELEASE_THRESHOLD => self.release_threshold,
            RESERVED => self.reserved(),
            RESERVED_HIGH => self.reserved_high,
            USED => self.used,
            USED_HIGH => self.used_high,
            _ => return Err(INVALID_VALUE),
        };
        out.cast().set(value)
    }

    /// A high mark can only be reset, by setting it to zero.
    pub fn set(&mut self, attribute: u32, value: Ptr<u8>) -> Outcome {
        let reset = |to| require(value.cast::<u64>().get()? == 0, INVALID_VALUE).map(|()| to);
        match attribute {
            1..=3 => self.reuse_is_off[attribute as usize - 1] = value.cast::<i32>().get()? == 0,
            RELEASE_THRESHOLD => self.release_threshold = value.cast().get()?,
            RESERVED_HIGH => self.reserved_high = reset(self.reserved())?,
            USED_HIGH => self.used_high = reset(self.used)?,
            _ => return Err(INVALID_VALUE),
        }
        Ok(())
    }
}
