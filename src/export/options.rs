//! How a range is registered.

use super::allocation::Allocation;
use super::buffer;
use super::locate::Located;
use crate::Result;
use crate::key::KeyFlags;

/// The options of [`register_with`](crate::register_with).
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct RegisterOptions(KeyFlags);

impl RegisterOptions {
    /// Those of [`register`](crate::register): peers may write, and the host tells before it frees.
    pub fn new() -> Self {
        Self::default()
    }

    /// Peers may only read. Every call of this library that would write gives
    /// [`Error::ReadOnly`](crate::Error::ReadOnly), and VMM memory is mapped so that a kernel's write
    /// faults. It guards against mistakes: the handles admit a peer that ignores it.
    pub fn read_only(self) -> Self {
        Self(self.0 | KeyFlags::READ_ONLY)
    }

    /// For VMM memory whose pages may be swapped unannounced. Each call that uses such keys first
    /// asks the exporter, once for all of them, about the chunks that it touches. So it gets the pages
    /// that are there now, or [`Error::Suspended`](crate::Error::Suspended) if there are none.
    ///
    /// Other kinds of memory, and a [`SharedBuffer`](crate::SharedBuffer)'s, are never swapped, and are not checked.
    pub fn checked(self) -> Self {
        Self(self.0 | KeyFlags::CHECKED)
    }

    /// For a VMM range that has holes after its first chunk, or will have. Peers can map all of it, and
    /// a copy that touches a hole gives [`Error::Suspended`](crate::Error::Suspended).
    pub fn elastic(self) -> Self {
        Self(self.0 | KeyFlags::ELASTIC)
    }

    #[inline]
    pub(super) fn locate(self, ptr: u64, len: u64) -> Result<Located> {
        let is_elastic = self.0.contains(KeyFlags::ELASTIC);
        let located =
            if is_elastic { Located::with_holes(ptr, len) } else { Located::find(ptr, len) };
        located.map(|located| self.apply_to(located))
    }

    pub(super) fn apply_to(self, located: Located) -> Located {
        if self.is_read_only() { located.read_only() } else { located }
    }

    pub(crate) fn is_read_only(self) -> bool {
        self.0.contains(KeyFlags::READ_ONLY)
    }

    /// The flags of a key to this memory.
    pub(super) fn flags(self, allocation: &Allocation) -> KeyFlags {
        if !allocation.layout.kind.is_vmm() {
            self.0 & KeyFlags::READ_ONLY
        } else if self.0.contains(KeyFlags::CHECKED)
            && buffer::is_in_vmm_buffer(allocation.layout.base)
        {
            self.0 - KeyFlags::CHECKED
        } else {
            self.0
        }
    }
}
