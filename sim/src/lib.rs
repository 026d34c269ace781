//! A simulated CUDA driver.

pub mod ptx;
