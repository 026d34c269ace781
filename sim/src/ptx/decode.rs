//! Turns a statement into an instruction. The supported subset of PTX is what this file matches.

use std::collections::HashMap;
use std::slice;

use super::arithmetic::{Function, Type};
use super::instruction::{Access, Instruction, Op, Shuffle};
use super::registers::{Register, Registers};

use Operand::{Address, Integer, Name, Pair, Vector};

const UNSUPPORTED: &str = "the simulator does not support this instruction";
const BAD_OPERANDS: &str = "the operands do not fit this instruction";

pub(super) struct Statement<'a> {
    pub guard: Option<(&'a str, bool)>,
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
    pub line: usize,
}

pub(super) enum Operand<'a> {
    Name(&'a str),
    Integer(u64),
    /// `[base+offset]`.
    Address(&'a str, u64),
    /// `{a, b}`.
    Vector(Vec<Operand<'a>>),
    /// `a|b`.
    Pair(&'a str, &'a str),
}

/// The names that one kernel declares.
#[derive(Default)]
pub(super) struct Scope<'a> {
    pub params: Vec<(&'a str, Type)>,
    pub labels: HashMap<&'a str, usize>,
    pub registers: Registers<'a>,
}

impl<'a> Scope<'a> {
    pub fn decode(&mut self, statement: &Statement<'a>) -> Result<Instruction, String> {
        let guard = match statement.guard {
            Some((predicate, wanted)) => Some((self.registers.readable(predicate)?, wanted)),
            None => None,
        };
        let opcode: Vec<&str> = statement.opcode.split('.').collect();
        let op = self.op(&opcode, &statement.operands)?;
        Ok(Instruction { guard, op, line: statement.line })
    }

    fn op(&mut self, opcode: &[&str], operands: &[Operand<'a>]) -> Result<Op, String> {
        Ok(match (opcode, operands) {
            (["ret" | "exit"], []) => Op::Exit,
            (["trap"], []) => Op::Trap,
            (["membar", _] | ["fence", "sc" | "acq_rel", _], []) => Op::Fence,
            (["bra"] | ["bra", "uni"], [Name(label)]) => match self.labels.get(label) {
                Some(&target) => Op::Branch(target),
                None => return Err(format!("there is no label `{label}`")),
            },
            (["nanosleep", "u32"], [nanoseconds]) => Op::Sleep(self.source(nanoseconds)?),
            (["mov", "u64" | "b64"], [dst, Name("%globaltimer")]) => Op::ReadTimer(self.dst(dst)?),
            (["mov", "b64"], [Vector(halves), src]) => match &halves[..] {
                [low, high] => {
                    Op::Unpack { halves: [self.dst(low)?, self.dst(high)?], src: self.source(src)? }
                }
                _ => return Err(BAD_OPERANDS.into()),
            },
            (["mov", "b64"], [dst, Vector(halves)]) => {
                self.compute((Function::Pack, 2), "b64", dst, halves)?
            }
            (["ld", "param", ty], [dst, Address(name, 0)]) => self.load_param(ty, dst, name)?,
            (["ld", modifiers @ ..], [values, address]) => {
                Op::Load(self.access(modifiers, address, values, Self::dst)?)
            }
            (["st", modifiers @ ..], [address, values]) => {
                Op::Store(self.access(modifiers, address, values, Self::source)?)
            }
            (["shfl", "sync", "idx", "b32"], [dst, src, from, bounds, members]) => {
                let (dst, in_range) = match *dst {
                    Pair(dst, flag) => (self.dst(&Name(dst))?, Some(self.dst(&Name(flag))?)),
                    _ => (self.dst(dst)?, None),
                };
                Op::Shuffle(Shuffle {
                    dst,
                    in_range,
                    src: self.source(src)?,
                    from: self.source(from)?,
                    bounds: self.source(bounds)?,
                    members: self.source(members)?,
                })
            }
            ([name @ .., ty], [dst, sources @ ..]) => {
                self.compute(function(name).ok_or(UNSUPPORTED)?, ty, dst, sources)?
            }
            _ => return Err(UNSUPPORTED.into()),
        })
    }

    fn compute(
        &mut self,
        (function, arity): (Function, usize),
        ty: &str,
        dst: &Operand<'a>,
        operands: &[Operand<'a>],
    ) -> Result<Op, String> {
        let ty = Type::parse(ty).ok_or(UNSUPPORTED)?;
        if operands.len() != arity {
            return Err(BAD_OPERANDS.into());
        }
        // Padding with zero makes `mul` a `mad`.
        let mut sources = [self.registers.constant(0); 3];
        for (source, operand) in sources.iter_mut().zip(operands) {
            *source = self.source(operand)?;
        }
        Ok(Op::Compute { function, ty, dst: self.dst(dst)?, sources })
    }

    fn load_param(&mut self, ty: &str, dst: &Operand<'a>, name: &str) -> Result<Op, String> {
        let ty = Type::parse_stored(ty).ok_or(UNSUPPORTED)?;
        let fits = |&(param, declared): &(&str, Type)| param == name && declared.bits >= ty.bits;
        match self.params.iter().position(fits) {
            Some(index) => Ok(Op::LoadParam { ty, dst: self.dst(dst)?, index }),
            None => Err(format!("there is no parameter `{name}` of {} bits or more", ty.bits)),
        }
    }

    fn access(
        &mut self,
        modifiers: &[&str],
        address: &Operand<'a>,
        values: &Operand<'a>,
        register: fn(&mut Self, &Operand<'a>) -> Result<Register, String>,
    ) -> Result<Access, String> {
        let (ty, modifiers) = modifiers.split_last().ok_or(UNSUPPORTED)?;
        let ty = Type::parse_stored(ty).ok_or(UNSUPPORTED)?;
        let (mut count, mut synchronizes) = (1, false);
        for &modifier in modifiers {
            match modifier {
                "global" | "nc" | "cta" | "gpu" | "sys" => {}
                "volatile" | "relaxed" | "acquire" | "release" => synchronizes = true,
                "v2" => count = 2,
                "v4" if ty.bits <= 32 => count = 4,
                _ => return Err(UNSUPPORTED.into()),
            }
        }
        let values = match values {
            Vector(values) => values,
            single => slice::from_ref(single),
        };
        match *address {
            Address(base, offset) if values.len() == count => Ok(Access {
                ty,
                values: values.iter().map(|v| register(self, v)).collect::<Result<_, _>>()?,
                base: self.registers.readable(base)?,
                offset,
                synchronizes,
            }),
            _ => Err(BAD_OPERANDS.into()),
        }
    }

    fn source(&mut self, operand: &Operand<'a>) -> Result<Register, String> {
        match *operand {
            Name(name) => self.registers.readable(name),
            Integer(value) => Ok(self.registers.constant(value)),
            _ => Err(BAD_OPERANDS.into()),
        }
    }

    fn dst(&mut self, operand: &Operand<'a>) -> Result<Register, String> {
        match *operand {
            Name(name) => self.registers.writable(name),
            _ => Err(BAD_OPERANDS.into()),
        }
    }
}

/// The function that an opcode names, less its last type, and how many operands it reads.
fn function(opcode: &[&str]) -> Option<(Function, usize)> {
    Some(match opcode {
        // Global and generic addresses are the same.
        ["mov"] | ["cvta", "global"] | ["cvta", "to", "global"] => (Function::Move, 1),
        ["cvt", to] => (Function::Convert(Type::parse_stored(to)?), 1),
        ["neg"] => (Function::Negate, 1),
        ["not"] => (Function::Not, 1),
        ["add"] => (Function::Add, 2),
        ["sub"] => (Function::Subtract, 2),
        ["mul", "lo" | "wide"] => (Function::MultiplyAdd, 2),
        ["mad", "lo" | "wide"] => (Function::MultiplyAdd, 3),
        ["mul", "hi"] => (Function::MultiplyHigh, 2),
        ["div"] => (Function::Divide, 2),
        ["rem"] => (Function::Remainder, 2),
        ["min"] => (Function::Min, 2),
        ["max"] => (Function::Max, 2),
        ["and"] => (Function::And, 2),
        ["or"] => (Function::Or, 2),
        ["xor"] => (Function::Xor, 2),
        ["shl"] => (Function::ShiftLeft, 2),
        ["shr"] => (Function::ShiftRight, 2),
        ["selp"] => (Function::Select, 3),
        ["setp", "eq"] => (Function::Equal(true), 2),
        ["setp", "ne"] => (Function::Equal(false), 2),
        ["setp", "lt" | "lo"] => (Function::Less(true), 2),
        ["setp", "le" | "ls"] => (Function::Greater(false), 2),
        ["setp", "gt" | "hi"] => (Function::Greater(true), 2),
        ["setp", "ge" | "hs"] => (Function::Less(false), 2),
        _ => return None,
    })
}
