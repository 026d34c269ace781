//! The controls, for C and Python. A null `process` is the caller; any other is a name on its machine.

#![allow(non_snake_case)]

use std::ffi::c_char;

use crate::Controls;
use crate::abi::Ptr;
use crate::link::Link;

fn controls(process: Ptr<c_char>) -> Option<Controls> {
    let link = Link::get().ok()?;
    match process.is_null() {
        true => Some(link.controls.clone()),
        false => Controls::named(link.shared.clone(), process.text().ok()?).ok(),
    }
}

/// Applies controls given as text; 0 on success, -1 on a bad one.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuSimControl(process: Ptr<c_char>, text: Ptr<c_char>) -> i32 {
    let apply = || controls(process)?.apply(text.text().ok()?).ok();
    apply().map_or(-1, |()| 0)
}

/// Reads a call count, a resource or `memory_in_use`; -1 for an unknown name.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuSimRead(process: Ptr<c_char>, what: Ptr<c_char>) -> i64 {
    let read = || match what.text().ok()? {
        "memory_in_use" => Some(Link::get().ok()?.shared.memory_in_use().iter().sum()),
        "early_frees" => Some(Link::get().ok()?.shared.state.early_frees.lines().len() as u64),
        what => controls(process)?.read(what),
    };
    read().map_or(-1, |value| value as i64)
}

/// Counts the machine's violations, and writes as much of them as fits, one a line.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuSimViolations(text: Ptr<c_char>, capacity: usize) -> i64 {
    let Ok(link) = Link::get() else { return -1 };
    let lines = link.shared.state.violations.lines();
    // A caller that wants only the count passes no buffer.
    let _ = text.set_text(&lines.join("\n"), capacity);
    lines.len() as i64
}
