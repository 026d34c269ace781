//! Gives each register, constant and special register of a kernel a slot in one table.

use std::collections::HashMap;

/// An index into a warp's registers.
pub(super) type Register = usize;

/// What a register holds when a thread starts. The numbers are axes, 0 for x.
#[derive(Clone, Copy, Debug)]
pub(super) enum Initial {
    Undefined,
    Constant(u64),
    ThreadIndex(usize),
    BlockShape(usize),
    BlockIndex(usize),
    GridShape(usize),
    Lane,
}

#[derive(Default)]
pub(super) struct Registers<'a> {
    /// Each declared name, with the `N` of `name<N>` if it has one.
    declared: Vec<(&'a str, Option<u64>)>,
    by_name: HashMap<&'a str, Register>,
    by_value: HashMap<u64, Register>,
    slots: Vec<Initial>,
}

impl<'a> Registers<'a> {
    pub fn declare(&mut self, name: &'a str, count: Option<u64>) {
        self.declared.push((name, count));
    }

    pub fn constant(&mut self, value: u64) -> Register {
        *self.by_value.entry(value).or_insert_with(|| {
            self.slots.push(Initial::Constant(value));
            self.slots.len() - 1
        })
    }

    pub fn readable(&mut self, name: &'a str) -> Result<Register, String> {
        match special(name) {
            Some(initial) => Ok(self.slot(name, initial)),
            None => self.writable(name),
        }
    }

    pub fn writable(&mut self, name: &'a str) -> Result<Register, String> {
        let declared = self.declared.iter().any(|&(prefix, count)| match count {
            None => name == prefix,
            Some(count) => name
                .strip_prefix(prefix)
                .and_then(|number| number.parse::<u64>().ok())
                .is_some_and(|number| number < count),
        });
        if !declared {
            return Err(format!("`{name}` is not a declared register"));
        }
        Ok(self.slot(name, Initial::Undefined))
    }

    pub fn into_slots(self) -> Vec<Initial> {
        self.slots
    }

    fn slot(&mut self, name: &'a str, initial: Initial) -> Register {
        *self.by_name.entry(name).or_insert_with(|| {
            self.slots.push(initial);
            self.slots.len() - 1
        })
    }
}

fn special(name: &str) -> Option<Initial> {
    if name == "%laneid" {
        return Some(Initial::Lane);
    }
    let (vector, axis) = name.split_once('.')?;
    let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
    match vector {
        "%tid" => Some(Initial::ThreadIndex(axis)),
        "%ntid" => Some(Initial::BlockShape(axis)),
        "%ctaid" => Some(Initial::BlockIndex(axis)),
        "%nctaid" => Some(Initial::GridShape(axis)),
        _ => None,
    }
}
