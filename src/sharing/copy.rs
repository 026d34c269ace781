//! One serialised copy of a share, as the process that made it knows it.

use super::lifetime::FORWARDED;
use super::table;
use crate::key::Credential;
use crate::{peer, runtime};

/// Names the copy that [`Shared::serialise`](crate::Shared::serialise) has made. It keeps nothing alive.
#[derive(Clone, Copy)]
pub struct SerialisedCopy {
    /// `None` if the share has no memory.
    pub(super) share: Option<Credential>,
    pub(super) copy: u64,
}

impl SerialisedCopy {
    /// Gives up on the copy. That does nothing once it has been opened.
    pub fn cancel(&self) {
        match self.share.filter(|_| runtime::is_running()) {
            Some(share) if self.copy & FORWARDED != 0 => peer::discard_copy(&share, self.copy),
            Some(share) => table::cancel_copy(share.serial, self.copy),
            None => {}
        }
    }

    /// Whether this process is the sender, and has not heard that the copy was opened or dropped.
    pub fn is_unopened(&self) -> bool {
        let share = self.share.filter(|_| runtime::is_running() && self.copy & FORWARDED == 0);
        share.is_some_and(|share| table::is_unopened(share.serial, self.copy))
    }
}
