//! The exported C functions.

mod control;
pub mod gate;
pub mod lookup;
mod nvml;
pub mod symbols;
