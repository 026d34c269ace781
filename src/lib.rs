//! Share GPU memory between processes.
