//! The two forms in which a record travels between processes: 64 bytes, or an fd.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::SeqCst;

use super::layout::Reference;
use super::shared::{FD_BYTES, KnownLiveness};
use super::store::{Hold, Store};
use crate::abi::{
    INVALID_HANDLE, INVALID_VALUE, OPERATING_SYSTEM, Opaque, Outcome, UNKNOWN, require,
};
use crate::sys;

/// Half the words of a handle.
const HALF: usize = 4;

impl Hold {
    /// Bytes that name the record without pinning it.
    pub fn to_opaque(&self) -> Opaque {
        self.store.encode(self.reference)
    }

    /// An fd that pins the record. It is the lock file, opened anew: its position names the
    /// record, and both position and lock follow it through `SCM_RIGHTS`.
    pub fn to_fd(&self) -> Outcome<i32> {
        let byte = FD_BYTES + self.reference.index() as u64;
        let mut file = self.store.shared.reopen("locks").or(Err(OPERATING_SYSTEM))?;
        file.seek(SeekFrom::Start(byte)).or(Err(OPERATING_SYSTEM))?;
        require(sys::lock_byte(&file, byte, false), OPERATING_SYSTEM)?;
        self.record().has_had_fd.store(1, SeqCst);
        self.store.count_new_holder(self.reference);
        Ok(file.into_raw_fd())
    }
}

impl Store {
    /// The words after the first are a checksum that also ties the handle to this machine.
    fn encode(&self, reference: Reference) -> Opaque {
        let mut word = reference.0;
        Opaque(std::array::from_fn(|_| {
            let next = sys::mix(word ^ self.shared.id());
            std::mem::replace(&mut word, next).to_le_bytes()
        }))
    }

    /// Corrupt bytes give 1; a record that is gone, or whose exporter is, gives 400.
    pub fn hold_opaque(&'static self, handle: Opaque) -> Outcome<Hold> {
        let reference = Reference(u64::from_le_bytes(handle.0[0]));
        require(self.encode(reference) == handle, INVALID_VALUE)?;
        // A record that nobody keeps is gone, even if its slot has yet to reclaim it.
        require(self.shared.is_pinned(reference, &mut KnownLiveness::default()), INVALID_HANDLE)?;
        let hold = self.hold(reference).ok_or(INVALID_HANDLE)?;
        require(self.shared.process_is_alive(hold.description().creator), INVALID_HANDLE)?;
        Ok(hold)
    }

    /// The two handles that [`Store::join_handles`] was given the records of.
    pub fn split_handle(&self, handle: Opaque) -> Outcome<[Opaque; 2]> {
        let references = [0, HALF].map(|word| Reference(u64::from_le_bytes(handle.0[word])));
        require(self.join_handles(references) == handle, INVALID_VALUE)?;
        Ok(references.map(|reference| self.encode(reference)))
    }

    /// One handle that names two records, with half the checksum of each.
    pub fn join_handles(&self, references: [Reference; 2]) -> Opaque {
        let halves = references.map(|reference| self.encode(reference));
        Opaque(std::array::from_fn(|word| halves[word / HALF].0[word % HALF]))
    }

    pub fn hold_fd(&'static self, fd: u64) -> Outcome<Hold> {
        let fd = i32::try_from(fd).or(Err(UNKNOWN))?;
        // SAFETY: the fd is only queried and never closed; one that is not open gives errors.
        let mut file = ManuallyDrop::new(unsafe { File::from_raw_fd(fd) });
        let inode =
            |file: &File| file.metadata().map(|about| (about.dev(), about.ino())).or(Err(UNKNOWN));
        require(inode(&file)? == inode(&self.shared.probe)?, UNKNOWN)?;
        let index = file
            .stream_position()
            .ok()
            .and_then(|byte| byte.checked_sub(FD_BYTES))
            .ok_or(UNKNOWN)?;
        self.hold(self.shared.reference(Reference(index).index())).ok_or(UNKNOWN)
    }
}
