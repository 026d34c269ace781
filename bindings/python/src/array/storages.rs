//! Keeps the memory of PyTorch's tensors allocated.

use std::mem::ManuallyDrop;
use std::sync::LazyLock;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use smallvec::SmallVec;

use crate::gil_queue;
use crate::scripts::Script::Storages as Script;

/// References to `UntypedStorage` objects, which any thread may drop. A reference to a tensor would
/// not do: `module.cpu()`, `tensor.data = ...` and `set_` give it another storage, and free this one.
///
/// A resize would free the memory all the same. So while there is such a reference, the storage is not
/// resizable, and an attribute that raises `BusyError` hides its method `resize_`.
#[derive(Default)]
pub struct Storages(ManuallyDrop<SmallVec<[Py<PyAny>; 1]>>);

/// A storage that has such references.
struct Kept {
    references: usize,
    /// The address of its flag `resizable_`, if we have cleared that.
    cleared: Option<usize>,
}

/// By the address of each storage object. Locked only with the GIL held.
static KEPT: LazyLock<Mutex<HashMap<usize, Kept>>> = LazyLock::new(Mutex::default);

impl Storages {
    #[inline]
    pub fn keep(&mut self, storage: Bound<PyAny>) -> PyResult<()> {
        static TOOLS: PyOnceLock<(Py<PyAny>, Option<usize>)> = PyOnceLock::new();
        let py = storage.py();
        let (refuse, offset) = TOOLS.get_or_try_init(py, || {
            let offset = Script.call(py, "resizable_offset", ())?.extract()?;
            PyResult::Ok((Script.get(py, "refuse_resize")?.unbind(), offset))
        })?;
        let address: usize = storage.getattr(intern!(py, "_cdata"))?.extract()?;
        storage.setattr(intern!(py, "resize_"), refuse)?;
        // SAFETY: the object keeps its `StorageImpl`, in which the flag is at that offset.
        let clear = |flag: &usize| unsafe { (*flag as *mut bool).replace(false) };
        let first = || Kept { references: 0, cleared: offset.map(|it| address + it).filter(clear) };
        KEPT.lock().entry(storage.as_ptr() as usize).or_insert_with(first).references += 1;
        self.0.push(storage.unbind());
        Ok(())
    }
}

impl Drop for Storages {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let storages = unsafe { ManuallyDrop::take(&mut self.0) };
        if !storages.is_empty() {
            gil_queue::send(|py| storages.into_iter().for_each(|it| release(it.into_bound(py))));
        }
    }
}

fn release(storage: Bound<PyAny>) {
    let Kept { cleared, .. } = match KEPT.lock().entry(storage.as_ptr() as usize) {
        Entry::Occupied(kept) if kept.get().references == 1 => kept.remove(),
        kept => {
            kept.and_modify(|kept| kept.references -= 1);
            return;
        }
    };
    // SAFETY: `storage` has kept the flag's `StorageImpl` since it was cleared.
    cleared.inspect(|flag| unsafe { (*flag as *mut bool).write(true) });
    gil_queue::report(storage.py(), storage.delattr(intern!(storage.py(), "resize_")));
}
