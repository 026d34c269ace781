//! The note of a share that Python made: its arrays, and then the nest around them.
//! `docs/wire-format.md` describes the bytes.

use cuda_ipc_cache::{Error, Layout, Result, Shared};

use super::token::{Form, Reader, Token, malformed};

const MAGIC: [u8; 4] = *b"CICP";
const VERSION: u8 = 1;
/// The most containers around any value.
pub const MAX_DEPTH: usize = 100;
/// The most containers, keys and values in a nest.
pub const MAX_ITEMS: usize = 1 << 24;
/// The range of an empty array, if no range is on its GPU.
pub const NO_RANGE: u32 = u32::MAX;

/// An array in GPU memory.
pub struct Entry {
    pub form: Form,
    /// The range that it lies in. For an empty array, any range on the same GPU.
    pub range: u32,
    /// Where its span starts in that range. For an empty array, the sender's ordinal for its GPU.
    pub offset: u64,
    pub layout: Layout,
}

/// A note that has been checked: each array fits its range, and the nest is whole.
pub struct Note {
    pub arrays: Vec<Entry>,
    nest: Vec<u8>,
}

pub fn check_limit(what: &'static str, requested: usize, limit: usize) -> Result<()> {
    match requested <= limit {
        true => Ok(()),
        false => Err(Error::Limit { what, requested: requested as u64, limit: limit as u64 }),
    }
}

/// A note that is being written. Arrays go straight into its bytes, which are far smaller than entries.
pub struct Writer {
    bytes: Vec<u8>,
    /// Where the range and offset of each array are in `bytes`.
    places: Vec<usize>,
}

impl Default for Writer {
    fn default() -> Self {
        let mut bytes = Vec::with_capacity(128);
        bytes.extend(MAGIC);
        bytes.extend([VERSION, 0, 0, 0, 0]);
        Self { bytes, places: Vec::new() }
    }
}

impl Writer {
    pub fn array_count(&self) -> usize {
        self.places.len()
    }

    pub fn reserve(&mut self, arrays: usize) {
        self.bytes.reserve(32 * arrays);
        self.places.reserve(arrays);
    }

    #[inline]
    pub fn add(&mut self, Entry { form, range, offset, layout }: &Entry) {
        self.bytes.push(form.to_byte());
        self.places.push(self.bytes.len());
        self.bytes.extend(range.to_le_bytes());
        self.bytes.extend(offset.to_le_bytes());
        layout.write_to(&mut self.bytes);
    }

    /// Ends the note with `nest`. `correct` gives each array's final range and offset.
    pub fn finish(self, mut correct: impl FnMut(u32, u64) -> (u32, u64), nest: &[u8]) -> Vec<u8> {
        let Self { mut bytes, places } = self;
        bytes[MAGIC.len() + 1..][..4].copy_from_slice(&(places.len() as u32).to_le_bytes());
        for place in places {
            let (range, rest) = bytes[place..].split_first_chunk_mut().expect("`add` wrote it");
            let offset = rest.first_chunk_mut().expect("`add` wrote it");
            let new = correct(u32::from_le_bytes(*range), u64::from_le_bytes(*offset));
            (*range, *offset) = (new.0.to_le_bytes(), new.1.to_le_bytes());
        }
        bytes.extend_from_slice(nest);
        bytes
    }
}

impl Note {
    pub fn of(shared: &Shared) -> Result<Self> {
        let lens = Vec::from_iter(shared.range_lens());
        let Some(mut reader) = shared.note().strip_prefix(&MAGIC).map(Reader) else {
            return Self::of_bare_ranges(&lens);
        };
        let [found] = reader.fixed()?;
        if found != VERSION {
            return Err(Error::KeyVersion { found, supported: VERSION });
        }
        let count = reader.count()?;
        check_limit("arrays in a share", count, Shared::MAX_RANGES)?;
        let mut arrays = Vec::with_capacity(count.min(reader.0.len() / 16));
        for _ in 0..count {
            let (form, range) = (reader.form()?, reader.count()? as u32);
            let offset = u64::from_le_bytes(reader.fixed()?);
            let entry = Entry { form, range, offset, layout: Layout::read_from(&mut reader.0)? };
            entry.check(&lens)?;
            arrays.push(entry);
        }
        let nest = reader.0;
        let mut checker = Checker { reader, arrays: count, items: 0 };
        checker.check(0, false)?;
        if !checker.reader.0.is_empty() {
            return Err(malformed());
        }
        Ok(Self { arrays, nest: nest.to_vec() })
    }

    /// A share from Rust or C is a list of plain bytes.
    fn of_bare_ranges(lens: &[usize]) -> Result<Self> {
        let mut note = Self { arrays: Vec::new(), nest: Vec::new() };
        Token::List(lens.len()).write_to(&mut note.nest);
        for (index, len) in lens.iter().enumerate() {
            let range = if *len > 0 { index as u32 } else { NO_RANGE };
            let layout = Layout::bytes(*len)?;
            note.arrays.push(Entry { form: Form::Mapping, range, offset: 0, layout });
            Token::Array(index).write_to(&mut note.nest);
        }
        Ok(note)
    }

    pub fn nest(&self) -> Reader<'_> {
        Reader(&self.nest)
    }
}

impl Entry {
    fn check(&self, lens: &[usize]) -> Result<()> {
        let len = lens.get(self.range as usize).map_or(0, |len| *len as u64);
        let fits = match self.layout.span() {
            0 => self.range == NO_RANGE || len > 0,
            span => self.offset.checked_add(span).is_some_and(|end| end <= len),
        };
        if !fits {
            return Err(Error::InvalidKey { reason: "an array lies outside its range" });
        }
        let offset = if self.layout.span() > 0 { self.offset } else { 0 };
        match self.form != Form::NumPy && self.form.can_have(&self.layout, offset) {
            true => Ok(()),
            false => Err(Error::InvalidKey { reason: "an array's library cannot have its layout" }),
        }
    }
}

struct Checker<'a> {
    reader: Reader<'a>,
    arrays: usize,
    items: usize,
}

impl Checker<'_> {
    /// Passes over one value.
    fn check(&mut self, depth: usize, is_key: bool) -> Result<()> {
        self.items += 1;
        check_limit("items in a nest", self.items, MAX_ITEMS)?;
        check_limit("levels in a nest", depth, MAX_DEPTH)?;
        let token = self.reader.next()?;
        if is_key && !token.is_hashable() {
            return Err(malformed());
        }
        match token {
            Token::Array(index) if index >= self.arrays => Err(malformed()),
            Token::List(len) | Token::Tuple(len) => {
                (0..len).try_for_each(|_| self.check(depth + 1, is_key))
            }
            Token::Dict(len) | Token::OrderedDict(len) | Token::StateDict(len) => {
                (0..2 * len).try_for_each(|at| self.check(depth + 1, at % 2 == 0))?;
                match token {
                    Token::StateDict(_) => self.check(depth + 1, false),
                    _ => Ok(()),
                }
            }
            _ => Ok(()),
        }
    }
}
