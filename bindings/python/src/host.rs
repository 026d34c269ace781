//! Runs Python code from Rust.
//!
//! Any Python code may give up the GIL. Before 3.14, a daemon thread that asks for it back during
//! exit is ended with `pthread_exit`, and unwinding through our frames would abort the process. So
//! the unwinding is stopped where it would enter them, and the thread sleeps, as it does from 3.14.

use std::hint::black_box;
use std::mem::{forget, transmute};
use std::sync::OnceLock;

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{BoundObject, IntoPyObject};

/// The package's modules that are written in Python.
#[derive(Clone, Copy)]
pub enum Script {
    Callbacks,
    Errors,
    Foreign,
    Records,
}

static SCRIPTS: OnceLock<[Py<PyModule>; 4]> = OnceLock::new();

pub fn import_scripts(py: Python) -> PyResult<()> {
    let import = |name| py.import(format!("cuda_ipc_cache.{name}")).map(Bound::unbind);
    let all = [import("_callbacks")?, import("_errors")?, import("_foreign")?, import("_records")?];
    let _ = SCRIPTS.set(all);
    Ok(())
}

impl Script {
    /// Calls one of the module's functions or classes.
    pub fn call<'py, A>(self, py: Python<'py>, name: &str, args: A) -> PyResult<Bound<'py, PyAny>>
    where
        A: IntoPyObject<'py, Target = PyTuple>,
    {
        let module = &SCRIPTS.get().expect("importing the module sets them")[self as usize];
        let callable = module.bind(py).getattr(name)?;
        let args = args.into_pyobject(py).map_err(Into::into)?.into_bound();
        type Call<T> = unsafe extern "C" fn(T, T) -> T;
        type Unwinding<T> = unsafe extern "C-unwind" fn(T, T) -> T;
        // SAFETY: the ABIs differ only in allowing unwinding, the GIL is held, and the result is a
        // new reference or null.
        unsafe {
            let call = transmute::<Call<*mut PyObject>, Unwinding<*mut PyObject>>;
            let call = black_box(call(ffi::PyObject_CallObject));
            Bound::from_owned_ptr_or_err(py, shielded(|| call(callable.as_ptr(), args.as_ptr())))
        }
    }
}

/// Drops a reference that may be the last to an object with a finaliser.
pub fn release(_: Python, object: Py<PyAny>) {
    type Release<T> = unsafe extern "C" fn(T);
    type Unwinding<T> = unsafe extern "C-unwind" fn(T);
    // SAFETY: the ABIs differ only in allowing unwinding, the GIL is held, and the reference is ours.
    unsafe {
        let release = transmute::<Release<*mut PyObject>, Unwinding<*mut PyObject>>;
        let (release, object) = (black_box(release(ffi::Py_DecRef)), object.into_ptr());
        shielded(|| release(object));
    }
}

/// Runs one call of a `C-unwind` function, and never returns if that unwinds. The compiler must not
/// know the function as one that cannot, hence the `black_box` at each use.
#[inline(never)]
pub fn shielded<T>(call: impl FnOnce() -> T) -> T {
    struct Sleep;
    impl Drop for Sleep {
        fn drop(&mut self) {
            loop {
                std::thread::park();
            }
        }
    }
    let sleep = Sleep;
    let result = call();
    forget(sleep);
    result
}

/// Whether the interpreter is being taken apart. What is dropped from then on is left to the core's
/// exit path, which waits for no peer.
pub fn is_exiting() -> bool {
    // SAFETY: it reads a flag, on any thread and at any time.
    unsafe { ffi::Py_IsInitialized() == 0 }
}
