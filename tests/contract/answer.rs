//! What driver calls give, in words that two drivers can share.

use std::fmt;

use borsh::{BorshDeserialize, BorshSerialize};
use cuda_ipc_cache::DriverCode;

pub type Answer<T = ()> = Result<T, Refusal>;

/// A result code other than success.
#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub struct Refusal {
    pub call: String,
    pub code: i32,
}

impl Refusal {
    pub fn check(call: &str, code: i32) -> Answer {
        if code == 0 { Ok(()) } else { Err(Self { call: call.into(), code }) }
    }

    /// Whether every later call in the process will give this code too.
    pub fn poisons(&self) -> bool {
        matches!(self.code, 214 | 220 | 226 | 700 | 702 | 710 | 714..=719)
    }
}

/// The call is a detail, in brackets, which comparisons leave out.
impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}]", code_name(self.code), self.call)
    }
}

pub fn code_name(code: i32) -> String {
    let name = DriverCode(code).name().and_then(|name| name.strip_prefix("CUDA_ERROR_"));
    name.map_or(code.to_string(), |name| format!("{code} {name}"))
}

/// `ok`, or the code, for an observation that is made of several calls.
pub fn brief<T>(answer: &Answer<T>) -> String {
    answer.as_ref().map_or_else(|refusal| code_name(refusal.code), |_| "ok".into())
}

/// A value as the report shows it.
pub trait Shown {
    fn shown(&self) -> String {
        "ok".into()
    }
}

impl Shown for () {}

/// An address or a handle, which says nothing across drivers.
impl Shown for u64 {}

impl Shown for crate::cuda::Opaque {}

impl Shown for bool {
    fn shown(&self) -> String {
        if *self { "yes" } else { "no" }.into()
    }
}

impl Shown for &str {
    fn shown(&self) -> String {
        (*self).into()
    }
}

impl Shown for String {
    fn shown(&self) -> String {
        self.clone()
    }
}
