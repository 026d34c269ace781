//! The native part of the Python module `cuda_ipc_cache`.
