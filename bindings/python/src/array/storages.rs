//! Keeps the memory of PyTorch's tensors allocated.

use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::sync::LazyLock;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;
use smallvec::SmallVec;

use crate::gil_queue;
use crate::scripts::Script::Storages as Script;

/// References to `UntypedStorage` objects, which any thread may drop. A reference to a tensor would
/// not do: `module.cpu()`, `tensor.data = ...` and `set_` give it another storage, and free this one.
///
/// A resize would free the memory all the same. So the first reference *locks* the storage until the
/// last has gone: it is then not resizable, and an attribute that raises `BusyError` hides `resize_`.
/// A host storage's move to shared memory would free it as well, so those methods are hidden too.
#[derive(Default)]
pub struct Storages(ManuallyDrop<SmallVec<[Reference; 1]>>);

struct Reference {
    storage: Py<PyAny>,
    /// Set if this reference has locked the storage.
    lock: Option<Lock>,
}

struct Lock {
    /// The address of the storage's flag `resizable_`, if it was found and was set.
    flag: Option<NonZeroUsize>,
    /// It is in host memory that is not shared yet.
    can_move: bool,
}

/// What `share_memory_` and `torch.multiprocessing` call.
const MOVES: [&str; 2] = ["_share_fd_cpu_", "_share_filename_cpu_"];

/// The references to one storage that have not locked it.
#[derive(Default)]
struct Others {
    count: usize,
    /// Left to them by the reference that has, if that went first.
    lock: Option<Lock>,
}

/// By the address of each storage object. Most have one reference, and so are not here. Locked only
/// with the GIL held.
static OTHERS: LazyLock<Mutex<HashMap<usize, Others>>> = LazyLock::new(Mutex::default);

impl Storages {
    pub fn reserve(&mut self, count: usize) {
        self.0.reserve(count);
    }

    #[inline]
    pub fn append(&mut self, mut more: Self) {
        while let Some(reference) = more.0.pop() {
            self.0.push(reference);
        }
    }

    #[inline]
    pub fn keep(&mut self, storage: Bound<PyAny>, is_on_host: bool) -> PyResult<()> {
        let can_move = is_on_host && !storage.call_method0("is_shared")?.is_truthy()?;
        let lock = Lock::take(&storage, can_move)?;
        if lock.is_none() {
            OTHERS.lock().entry(storage.as_ptr() as usize).or_default().count += 1;
        }
        self.0.push(Reference { storage: storage.unbind(), lock });
        Ok(())
    }
}

impl Drop for Storages {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let references = unsafe { ManuallyDrop::take(&mut self.0) };
        if !references.is_empty() {
            gil_queue::send(|py| references.into_iter().for_each(|it| it.release(py)));
        }
    }
}

impl Reference {
    fn release(self, py: Python) {
        let storage = self.storage.into_bound(py);
        let lock = match (OTHERS.lock().entry(storage.as_ptr() as usize), self.lock) {
            (Entry::Vacant(_), lock) => lock,
            (Entry::Occupied(others), None) if others.get().count == 1 => others.remove().lock,
            (Entry::Occupied(mut others), lock) => {
                match lock {
                    Some(lock) => others.get_mut().lock = Some(lock),
                    None => others.get_mut().count -= 1,
                }
                None
            }
        };
        lock.into_iter().for_each(|lock| lock.release(&storage));
    }
}

/// All that a lock needs, made before the first. Making any of it later would let go of the GIL midway
/// through a lock or its release.
struct Tools {
    /// The names `resize_` and `_cdata`.
    method: Py<PyString>,
    address: Py<PyString>,
    refuse: Py<PyAny>,
    /// Where a storage has its flag.
    offset: Option<usize>,
}

impl Tools {
    #[inline]
    fn get(py: Python) -> PyResult<&'static Self> {
        static TOOLS: PyOnceLock<Tools> = PyOnceLock::new();
        TOOLS.get_or_try_init(py, || {
            let [method, address] =
                ["resize_", "_cdata"].map(|it| PyString::intern(py, it).unbind());
            let offset = Script.call(py, "resizable_offset", ())?.extract()?;
            Ok(Self { method, address, refuse: Script.get(py, "refuse_resize")?.unbind(), offset })
        })
    }
}

impl Lock {
    /// `None` if the storage is locked already, or needs no lock.
    #[inline]
    fn take(storage: &Bound<PyAny>, can_move: bool) -> PyResult<Option<Self>> {
        let py = storage.py();
        let Tools { method, address, refuse, offset } = Tools::get(py)?;
        let refuse_move = can_move.then(|| Script.get(py, "refuse_move")).transpose()?;
        if (can_move || offset.is_none()) && storage.getattr(method)?.is(refuse) {
            return Ok(None);
        }
        let mut lock = Self { flag: None, can_move };
        if let Some(offset) = offset {
            // Python converts a large number faster to a signed type.
            let flag = storage.getattr(address)?.extract::<i64>()? as usize + offset;
            // SAFETY: the object keeps its `StorageImpl`, in which the flag is at that offset.
            if unsafe { (flag as *mut bool).replace(false) } {
                lock.flag = NonZeroUsize::new(flag);
            } else if !can_move {
                return Ok(None);
            }
        }
        storage.setattr(method, refuse).inspect_err(|_| lock.set_resizable())?;
        if let Some(refuse_move) = refuse_move {
            MOVES.iter().try_for_each(|method| storage.setattr(method, &refuse_move))?;
        }
        Ok(Some(lock))
    }

    fn set_resizable(&self) {
        // SAFETY: the caller has a reference to the storage whose flag it is.
        self.flag.inspect(|flag| unsafe { (flag.get() as *mut bool).write(true) });
    }

    fn release(self, storage: &Bound<PyAny>) {
        self.set_resizable();
        gil_queue::report(
            storage.py(),
            Tools::get(storage.py()).and_then(|it| storage.delattr(&it.method)),
        );
        if self.can_move {
            gil_queue::report(storage.py(), MOVES.iter().try_for_each(|it| storage.delattr(it)));
        }
    }
}
