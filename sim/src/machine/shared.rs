//! A machine's files, and what any process can work out from them.
//!
//! Liveness rests on byte locks in the file `locks`, which the kernel drops when a process dies,
//! whatever its namespaces and user. Nobody ever waits for one.

use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::layout::{
    GROUP_RECORDS, NAMES, Record, Reference, SEGMENTS, SLOTS, STORAGE_BYTES, State, kind,
};
use crate::sys::{self, Map, Sparse};
use crate::{Config, Error, MAX_GPUS};

/// Locked by whoever has a slot, or is clearing it for use.
pub const CLAIM_BYTES: u64 = 0;
/// Locked once a slot's holder bits are its present process's own.
pub const ALIVE_BYTES: u64 = SLOTS as u64;
/// Locked by each exported fd of a record.
pub const FD_BYTES: u64 = 2 * SLOTS as u64;

pub struct Shared {
    pub dir: PathBuf,
    pub state: Sparse<State>,
    /// Never takes a lock, so it sees them all.
    pub probe: File,
}

/// Remembers which slots are alive for the length of one scan.
#[derive(Default)]
pub struct KnownLiveness(HashMap<usize, bool>);

fn open_sized(path: &Path, len: u64) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true);
    let file = match options.clone().create_new(true).open(path) {
        // The directory's mode decides who may join.
        Ok(file) => file.set_permissions(Permissions::from_mode(0o666)).map(|()| file),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => options.open(path),
        Err(error) => Err(error),
    }?;
    if file.metadata()?.len() < len {
        file.set_len(len)?;
    }
    Ok(file)
}

impl Shared {
    pub fn open(dir: &Path) -> Result<Self, Error> {
        let dir = std::fs::create_dir_all(dir)
            .and_then(|()| dir.canonicalize())
            .map_err(Error::at(dir))?;
        let open = |name, len| open_sized(&dir.join(name), len).map_err(Error::at(&dir.join(name)));
        open("storage", STORAGE_BYTES)?;
        let probe = open("locks", 0)?;
        let state = open("state", size_of::<State>() as u64)?;
        let state: Sparse<State> = Sparse::shared(&state).map_err(Error::at(&dir))?;
        let _ = state.id.compare_exchange(0, sys::random() | 1, SeqCst, SeqCst);
        Ok(Self { dir, state, probe })
    }

    pub fn map_storage(&self, segments: usize) -> io::Result<Map> {
        Map::shared(&self.reopen("storage")?, segments * (STORAGE_BYTES as usize / SEGMENTS))
    }

    pub fn reopen(&self, name: &str) -> io::Result<File> {
        File::options().read(true).write(true).open(self.dir.join(name))
    }

    pub fn config(&self) -> Result<Config, Error> {
        let path = self.dir.join("config");
        match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Config::default()),
            text => text.map_err(Error::at(&path))?.parse(),
        }
    }

    pub fn id(&self) -> u64 {
        self.state.id.load(Relaxed)
    }

    pub fn gpu_uuid(&self, gpu: usize) -> [u8; 16] {
        let low = sys::mix(self.id().wrapping_add(gpu as u64));
        (u128::from(sys::mix(low)) << 64 | u128::from(low)).to_be_bytes()
    }

    /// Finds or makes the entry of [`State::controls`] for a process name.
    pub fn name_index(&self, name: &str) -> Result<usize, Error> {
        let hash = name.bytes().fold(0, |hash, byte| sys::mix(hash ^ u64::from(byte))) | 1 << 63;
        let take = |&index: &usize| match self.state.names[index]
            .compare_exchange(0, hash, SeqCst, SeqCst)
        {
            Ok(_) => true,
            Err(other) => other == hash,
        };
        (0..NAMES)
            .map(|step| (hash as usize % NAMES + step) % NAMES)
            .find(take)
            .ok_or(Error::TooManyNames)
    }

    pub fn record(&self, reference: Reference) -> &Record {
        &self.state.records[reference.index()]
    }

    /// The reference of a record's present generation, in use or not.
    pub fn reference(&self, index: usize) -> Reference {
        Reference::new(index, self.state.records[index].state.load(SeqCst))
    }

    pub fn is_in_use(&self, reference: Reference) -> bool {
        reference.matches(self.record(reference).state.load(SeqCst))
    }

    /// The records of the groups whose claim `wanted` accepts.
    pub fn records(&self, wanted: impl Fn(u32) -> bool) -> impl Iterator<Item = Reference> {
        // Groups are claimed in order and never given back.
        let claims = self
            .state
            .groups
            .iter()
            .map(|claim| claim.load(SeqCst))
            .take_while(|&claim| claim != 0);
        let groups = claims.enumerate().filter(move |&(_, claim)| wanted(claim));
        groups
            .flat_map(|(group, _)| group * GROUP_RECORDS..(group + 1) * GROUP_RECORDS)
            .map(|index| self.reference(index))
    }

    fn slot_is_alive(&self, slot: usize) -> bool {
        sys::byte_is_locked(&self.probe, ALIVE_BYTES + slot as u64)
    }

    pub fn process_is_alive(&self, process: u64) -> bool {
        let slot = process as usize % SLOTS;
        self.slot_is_alive(slot) && self.state.slots[slot].process.load(SeqCst) == process
    }

    /// Whether a living process other than the one in slot `except` holds the record.
    pub fn has_holder(
        &self,
        reference: Reference,
        except: Option<usize>,
        known: &mut KnownLiveness,
    ) -> bool {
        self.record(reference).holders.iter().enumerate().any(|(word, bits)| {
            let mut bits = bits.load(SeqCst);
            while bits != 0 {
                let slot = word * 64 + bits.trailing_zeros() as usize;
                if Some(slot) != except
                    && *known.0.entry(slot).or_insert_with(|| self.slot_is_alive(slot))
                {
                    return true;
                }
                bits &= bits - 1;
            }
            false
        })
    }

    pub fn is_pinned(&self, reference: Reference, known: &mut KnownLiveness) -> bool {
        let has_fd = || {
            self.record(reference).has_had_fd.load(SeqCst) != 0
                && sys::byte_is_locked(&self.probe, FD_BYTES + reference.index() as u64)
        };
        // An importer sets its bit before it closes the fd, so the bits are read again last.
        self.has_holder(reference, None, known)
            || has_fd()
            || self.has_holder(reference, None, known)
    }

    /// Bytes on each GPU that a living process or an open fd keeps.
    pub fn memory_in_use(&self) -> [u64; MAX_GPUS] {
        let (mut bytes, mut known) = ([0; MAX_GPUS], KnownLiveness::default());
        for reference in self.records(|_| true).filter(|&reference| self.is_in_use(reference)) {
            let block = self.record(reference).description.load();
            if block.kind == kind::BLOCK && self.is_pinned(reference, &mut known) {
                bytes[block.gpu as usize] += block.size;
            }
        }
        bytes
    }
}
