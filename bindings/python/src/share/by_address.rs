//! A hash table whose keys are the addresses of Python objects.

use std::hash::{BuildHasherDefault, Hasher};

pub type ByAddress<T> = hashbrown::HashMap<usize, T, BuildHasherDefault<AddressHasher>>;

/// Hashes neighbouring addresses to neighbouring slots. Objects are mostly met in the order in which
/// they were allocated, so a large table is then walked in order, and not at random.
#[derive(Default)]
pub struct AddressHasher(u64);

impl Hasher for AddressHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("only addresses are hashed");
    }

    #[inline]
    fn write_usize(&mut self, address: usize) {
        // The table takes a slot from the low bits, and a tag from the top ones.
        let scatter = |bits: usize| (bits as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let slot = (scatter(address >> 12) >> 32) + (address as u64 >> 5 & 127);
        self.0 = scatter(address) & !(u64::MAX >> 7) | slot;
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}
