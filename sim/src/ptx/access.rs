//! Executes a load or a store for the active lanes of a warp.

use std::sync::atomic::{Ordering, fence};
use std::thread;

use super::Memory;
use super::instruction::Access;
use super::warp::{LANES, Lanes, Mask, each};

impl Access {
    pub fn load(
        &self,
        registers: &mut [Lanes],
        active: Mask,
        memory: &mut dyn Memory,
    ) -> Result<(), String> {
        let bases = registers[self.base];
        self.for_each_value(&bases, active, false, memory, |register, lane, from| {
            // SAFETY: `Memory::resolve` vouches for one value at `from`.
            let value = unsafe {
                match self.ty.bits {
                    8 => from.read().into(),
                    16 => from.cast::<u16>().read_unaligned().into(),
                    32 => from.cast::<u32>().read_unaligned().into(),
                    _ => from.cast::<u64>().read_unaligned(),
                }
            };
            registers[register][lane] = self.ty.extend(value);
        })?;
        if self.synchronizes {
            fence(Ordering::Acquire);
            thread::yield_now();
        }
        Ok(())
    }

    pub fn store(
        &self,
        registers: &[Lanes],
        active: Mask,
        memory: &mut dyn Memory,
    ) -> Result<(), String> {
        if self.synchronizes {
            fence(Ordering::Release);
        }
        self.for_each_value(&registers[self.base], active, true, memory, |register, lane, to| {
            let value = registers[register][lane];
            // SAFETY: `Memory::resolve` vouches for one value at `to`.
            unsafe {
                match self.ty.bits {
                    8 => to.write(value as u8),
                    16 => to.cast::<u16>().write_unaligned(value as u16),
                    32 => to.cast::<u32>().write_unaligned(value as u32),
                    _ => to.cast::<u64>().write_unaligned(value),
                }
            }
        })
    }

    /// Calls `visit` with each value's register and lane, and its place in this process.
    #[inline(always)]
    fn for_each_value(
        &self,
        bases: &Lanes,
        active: Mask,
        is_store: bool,
        memory: &mut dyn Memory,
        mut visit: impl FnMut(usize, usize, *mut u8),
    ) -> Result<(), String> {
        let (size, len) = (self.ty.bytes(), self.ty.bytes() * self.values.len());
        let address = |lane: usize| bases[lane % LANES].wrapping_add(self.offset);
        // Every access has a power of two for its size.
        let is_aligned = |address: u64| address & (len as u64 - 1) == 0;

        // Mostly all lanes are within one allocation, and one lookup serves them.
        let (low, high, bits) = each(active)
            .map(address)
            .fold((u64::MAX, 0, 0), |(low, high, bits), it| (low.min(it), high.max(it), bits | it));
        let span = ((high - low) as usize).checked_add(len).filter(|_| is_aligned(bits));
        if let Some(first) = span.and_then(|span| memory.resolve(low, span, is_store)) {
            for (index, &register) in self.values.iter().enumerate() {
                let origin = first.wrapping_add(index * size).wrapping_sub(low as usize);
                each(active).for_each(|lane| {
                    visit(register, lane, origin.wrapping_add(address(lane) as usize))
                });
            }
            return Ok(());
        }

        let (verb, refused) =
            if is_store { ("stores", "unmapped or read-only") } else { ("loads", "unmapped") };
        for (lane, address) in each(active).map(|lane| (lane, address(lane))) {
            let fault =
                |why| format!("lane {lane} {verb} {len} bytes at {why} address {address:#x}");
            if !is_aligned(address) {
                return Err(fault("misaligned"));
            }
            let first = memory.resolve(address, len, is_store).ok_or_else(|| fault(refused))?;
            for (index, &register) in self.values.iter().enumerate() {
                visit(register, lane, first.wrapping_add(index * size));
            }
        }
        Ok(())
    }
}
