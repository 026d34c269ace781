//! From a constructor's arguments to a prepared transfer.

use std::sync::Arc;
use std::time::Duration;

use cuda_ipc_cache::{
    ArrayKey, CopyMethod, ErrorKind, Layer, LocalArray, Op, PageAxes, RemoteKey, Transfer,
};
use pyo3::prelude::*;

use super::blocks::{Blocks, BothSides};
use super::column::Column;
use super::local_pages::LocalPages;
use super::locals::Locals;
use super::order::Order;
use super::page_size;
use super::pairs::Pairs;
use super::prepared::Prepared;
use super::producers::Producers;
use crate::cache::{GLOBAL, RegionCache};
use crate::errors::{Failure, Result, invalid};
use crate::key::{Key, keys_of, shares_of};
use crate::stream::{Handle, Stream};
use crate::{args, wait};

pub const METHODS: [(&str, CopyMethod); 3] =
    [("auto", CopyMethod::Auto), ("batch", CopyMethod::Batch), ("kernel", CopyMethod::Kernel)];

/// What every constructor takes.
pub struct Options<'a, 'py> {
    pub op: &'a str,
    pub device: Option<&'a Bound<'py, PyAny>>,
    pub stream: Option<&'a Bound<'py, PyAny>>,
    pub method: &'a str,
    pub cache: Option<&'a RegionCache>,
}

/// [`Options`], read and checked.
pub struct Request<'a, 'py> {
    py: Python<'py>,
    op: Op,
    method: CopyMethod,
    cache: &'a cuda_ipc_cache::RegionCache,
    stream: Option<Stream>,
    device: Option<&'a Bound<'py, PyAny>>,
    /// For mapping the keys.
    pub timeout: Duration,
}

/// The local and the remote page numbers.
type PageLists<'a> = [&'a [i64]; 2];

impl<'a, 'py> Request<'a, 'py> {
    pub fn new(py: Python<'py>, options: Options<'a, 'py>) -> Result<Self> {
        Ok(Self {
            py,
            op: choose("op", options.op, &[("read", Op::Read), ("write", Op::Write)])?,
            method: choose("method", options.method, &METHODS)?,
            cache: options.cache.unwrap_or(&GLOBAL).get(py)?,
            stream: options.stream.map(Stream::keep).transpose()?,
            device: options.device,
            timeout: Duration::MAX,
        })
    }

    /// Each key's whole array.
    pub fn arrays(self, keys: &Bound<'py, PyAny>, local: &Bound<'py, PyAny>) -> Result<Prepared> {
        let (pairs, Locals { arrays, keep, producers }) = self.pair_up(keys, local)?;
        let (cache, op, device) = (self.cache, self.op, producers.copying_device(self.device)?);
        self.finish(&pairs, Arc::new(producers), device, keep, |keys| {
            // SAFETY: the transfer keeps the arrays. For bare pointers, the caller has promised.
            unsafe {
                Transfer::prepare_arrays(cache, op, device, keys.iter().copied().zip(&arrays))
            }
        })
    }

    /// Pages along an axis of arrays that are taken now.
    pub fn pages(
        self,
        keys: &Bound<'py, PyAny>,
        local: &Bound<'py, PyAny>,
        axes: PageAxes,
        lists: PageLists,
    ) -> Result<Prepared> {
        let (pairs, locals) = self.pair_up(keys, local)?;
        self.pages_of(&pairs, locals, axes, lists)
    }

    /// Pages of arrays that were taken before.
    pub fn prepared_pages(
        self,
        keys: &Bound<'py, PyAny>,
        local: &LocalPages,
        [local_pages, remote_pages]: PageLists,
    ) -> Result<Prepared> {
        if self.device.is_some() && args::device(self.device)? != local.device {
            return Err(invalid(format!("the LocalPages are for device {}", local.device)).into());
        }
        let pairs = Pairs::of(keys, local.layers.bind(self.py), false)?;
        let producers = local.producers.clone();
        let (cache, op, checked) = (self.cache, self.op, local.checked());
        // SAFETY: `checked` has kept the arrays, and the transfer keeps it.
        self.finish(&pairs, producers, local.device, checked.clone(), |keys| unsafe {
            Transfer::prepare_pages(cache, op, keys, &checked.pages, local_pages, remote_pages)
        })
    }

    /// Pages of `size` bytes.
    pub fn sized_pages(
        self,
        keys: &Bound<'py, PyAny>,
        local: &Bound<'py, PyAny>,
        size: u64,
        columns: [Column; 2],
    ) -> Result<Prepared> {
        let (pairs, locals) = self.pair_up(keys, local)?;
        let len = super::blocks::checked_len(&columns)?;
        let lists = [columns[0].to_vec(len)?, columns[1].to_vec(len)?];
        let layouts = locals.arrays.iter().zip(&pairs.keys);
        let layouts = layouts.map(|(local, key)| (local.layout(), key.get().layout()));
        let how = page_size::how_to_copy(layouts, size, [&lists[0], &lists[1]]);
        let how = how.map_err(|error| pairs.name_in(error))?;
        match how.axis.filter(|_| !how.as_bytes) {
            Some(axis) => {
                let axes = PageAxes { pages: axis as i64, tokens: None };
                self.pages_of(&pairs, locals, axes, [&lists[0], &lists[1]])
            }
            None => self.blocks_of(&pairs.keys, Some(locals), Blocks::Pages(lists, size)),
        }
    }

    /// Blocks of bytes. With no local arrays, their local offsets are pointers.
    pub fn blocks(
        self,
        keys: &Bound<'py, PyAny>,
        local: &Bound<'py, PyAny>,
        blocks: Blocks,
        has_key_indices: bool,
    ) -> Result<Prepared> {
        let (keys, locals) = match local.is_none() {
            true => (keys_of(keys)?, None),
            false => {
                let pairs = Pairs::of(keys, local, true)?;
                let locals = Locals::of(&pairs, self.handle())?;
                (pairs.keys, Some(locals))
            }
        };
        if keys.len() > 1 && !has_key_indices {
            let reason = format!("there are {} keys; say which one each block uses", keys.len());
            return Err(invalid(reason + ", with key_indices= or, in strided, key_index=").into());
        }
        self.blocks_of(&keys, locals, blocks)
    }

    fn handle(&self) -> Option<Handle> {
        self.stream.as_ref().map_or(Some(Handle::LEGACY), |named| named.handle)
    }

    fn pair_up(
        &self,
        keys: &Bound<'py, PyAny>,
        local: &Bound<'py, PyAny>,
    ) -> Result<(Pairs<'py>, Locals)> {
        if local.is_none() {
            return Err(invalid("whole arrays and pages need local arrays, not None").into());
        }
        // Reads of several keys into one array would overwrite each other.
        let pairs = Pairs::of(keys, local, self.op == Op::Write)?;
        let locals = Locals::of(&pairs, self.handle())?;
        Ok((pairs, locals))
    }

    fn pages_of(
        self,
        pairs: &Pairs,
        Locals { arrays, keep, producers }: Locals,
        axes: PageAxes,
        [local_pages, remote_pages]: PageLists,
    ) -> Result<Prepared> {
        let (cache, op, device) = (self.cache, self.op, producers.copying_device(self.device)?);
        self.finish(pairs, Arc::new(producers), device, keep, |keys| {
            let local = cuda_ipc_cache::LocalPages::new(device, arrays, axes)?;
            // SAFETY: the transfer keeps the arrays. For bare pointers, the caller has promised.
            unsafe { Transfer::prepare_pages(cache, op, keys, &local, local_pages, remote_pages) }
        })
    }

    fn blocks_of(
        self,
        keys: &[Bound<Key>],
        locals: Option<Locals>,
        blocks: Blocks,
    ) -> Result<Prepared> {
        let (op, has_arrays) = (self.op, locals.is_some());
        let Locals { arrays, keep, producers } = locals.unwrap_or_default();
        keys.iter().enumerate().try_for_each(|(index, key)| op.check_array(index, &key.get().0))?;
        let is_refused = |local: &LocalArray| op == Op::Read && local.layout().is_readonly();
        if let Some(index) = arrays.iter().position(is_refused) {
            return Err(invalid(format!("the destination of key {index} is read-only")).into());
        }
        let range = |array: &LocalArray| Layer { ptr: array.start(), len: array.layout().span() };
        let locals = match has_arrays {
            true => arrays.iter().map(range).collect(),
            false => vec![Layer { ptr: 0, len: u64::MAX }; keys.len()],
        };
        let (cache, method) = (self.cache.clone(), self.method);
        let (device, keep) = (producers.copying_device(self.device)?, (keep, shares_of(keys)));
        let keys =
            keys.iter().map(|key| key.get().for_transfer()).collect::<Result<Vec<_>, _>>()?;
        // A list of blocks need not use every key, and the core maps only those that it does.
        let uses_all = keys.len() == 1 || matches!(blocks, Blocks::Pages(..));
        match self.map_missing(keys.iter().filter(|key| key.len() > 0), device) {
            Err(Failure::Core(error)) if !uses_all && error.kind() != ErrorKind::Timeout => {}
            outcome => outcome?,
        }
        let sides = BothSides { cache, op, device, keys, locals };
        let transfer = wait::without_gil(self.py, move || {
            let (sides, blocks, keep) = (sides, blocks, keep);
            // SAFETY: the transfer keeps the arrays. For bare pointers, the caller has promised.
            with_method_and_owner(unsafe { sides.prepare(&blocks) }?, method, keep)
        })?;
        self.wrap(transfer, Arc::new(producers), device)
    }

    /// Maps the keys that are not cached, with their round trips overlapped.
    fn map_missing<'k>(
        &self,
        keys: impl Iterator<Item = &'k RemoteKey>,
        device: usize,
    ) -> Result<()> {
        let missing = Vec::from_iter(keys.filter(|key| !self.cache.contains(key, device)));
        match missing.is_empty() {
            true => Ok(()),
            false => wait::prefetch(self.py, (self.cache, device), missing, self.timeout),
        }
    }

    /// Maps the keys, and then runs `prepare` without the GIL.
    fn finish(
        self,
        pairs: &Pairs,
        producers: Arc<Producers>,
        device: usize,
        keep: impl Send + Sync + 'static,
        prepare: impl FnOnce(&[&ArrayKey]) -> cuda_ipc_cache::Result<Transfer> + Send,
    ) -> Result<Prepared> {
        self.map_missing(pairs.keys.iter().filter_map(|key| key.get().memory()), device)?;
        let (method, keep) = (self.method, (keep, shares_of(&pairs.keys)));
        let keys = Vec::from_iter(pairs.keys.iter().map(|key| &key.get().0));
        let transfer =
            wait::without_gil(self.py, || with_method_and_owner(prepare(&keys)?, method, keep));
        self.wrap(transfer.map_err(|error| pairs.name_in(error))?, producers, device)
    }

    fn wrap(
        self,
        transfer: Transfer,
        producers: Arc<Producers>,
        device: usize,
    ) -> Result<Prepared> {
        let order = Order::new(self.py, producers, device, self.stream)?;
        let (is_posted, waiters) = Default::default();
        Ok(Prepared { transfer, cache: self.cache.clone(), order, is_posted, waiters })
    }
}

fn with_method_and_owner(
    mut transfer: Transfer,
    method: CopyMethod,
    keep: impl Send + Sync + 'static,
) -> cuda_ipc_cache::Result<Transfer> {
    transfer.keep_alive(keep);
    if method != CopyMethod::Auto {
        transfer.set_method(method)?;
    }
    Ok(transfer)
}

fn choose<T: Copy>(what: &str, text: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    Ok(found.map(|(_, value)| *value).ok_or_else(|| {
        let names = Vec::from_iter(choices.iter().map(|(name, _)| *name));
        invalid(format!("{what} is one of {names:?}, not {text:?}"))
    })?)
}
