//! Calls the package's modules that are written in Python: `Script::Foreign` is `_foreign.py`, and so on.

use std::sync::OnceLock;

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

use crate::interpreter::ForeignCall;

/// One of those modules.
#[derive(Clone, Copy)]
pub enum Script {
    Callbacks,
    Captures,
    Errors,
    Foreign,
    Nests,
    Records,
    Storages,
}

static SCRIPTS: OnceLock<[Py<PyModule>; 7]> = OnceLock::new();

pub fn import(py: Python) -> PyResult<()> {
    let import = |name| py.import(format!("cuda_ipc_cache.{name}")).map(Bound::unbind);
    let all = [
        import("_callbacks")?,
        import("_captures")?,
        import("_errors")?,
        import("_foreign")?,
        import("_nests")?,
        import("_records")?,
        import("_storages")?,
    ];
    let _ = SCRIPTS.set(all);
    Ok(())
}

impl Script {
    /// One of the module's functions or classes.
    pub fn get<'py>(self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        SCRIPTS.get().expect("importing the module sets them")[self as usize].bind(py).getattr(name)
    }

    /// Calls one of the module's functions or classes.
    pub fn call<'py>(
        self,
        py: Python<'py>,
        name: &str,
        args: impl PyCallArgs<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let _foreign = ForeignCall::begin();
        self.get(py, name)?.call1(args)
    }
}
