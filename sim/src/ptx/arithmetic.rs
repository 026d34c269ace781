//! Integer types and functions, applied to all the lanes of a warp at once.
//!
//! A register is 64 bits whatever its type, and its bits above the type's width are arbitrary, so
//! whatever depends on them calls [`Type::extend`] first.

use super::warp::{LANES, Lanes};

#[derive(Clone, Copy, Debug)]
pub(super) struct Type {
    pub bits: u32,
    signed: bool,
}

impl Type {
    pub fn parse(name: &str) -> Option<Type> {
        let (kind, bits) = match name {
            "pred" => ("b", 1),
            _ => match name.split_at_checked(1)? {
                (kind @ ("b" | "u" | "s"), bits @ ("8" | "16" | "32" | "64")) => {
                    (kind, bits.parse().ok()?)
                }
                _ => return None,
            },
        };
        Some(Type { bits, signed: kind == "s" })
    }

    /// As `parse`, for the types that memory can hold.
    pub fn parse_stored(name: &str) -> Option<Type> {
        Type::parse(name).filter(|ty| ty.bytes() > 0)
    }

    pub fn bytes(self) -> usize {
        self.bits as usize / 8
    }

    /// Extends a value of this type to 64 bits, by sign or by zeros.
    pub fn extend(self, value: u64) -> u64 {
        let sign = u64::from(self.signed) << (self.bits - 1);
        ((value & (u64::MAX >> (64 - self.bits))) ^ sign).wrapping_sub(sign)
    }

    /// Maps the values of this type to unsigned numbers in the same order.
    fn rank(self, value: u64) -> u64 {
        (value << (64 - self.bits)) ^ (u64::from(self.signed) << 63)
    }

    /// The number that a value of this type stands for.
    fn number(self, value: u64) -> i128 {
        let value = self.extend(value);
        if self.signed { (value as i64).into() } else { value.into() }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Function {
    Move,
    /// To this type, from the type of the instruction.
    Convert(Type),
    /// `mov.b64 dst, {low, high}`.
    Pack,
    Add,
    Subtract,
    Negate,
    /// `a * b + c` on extended operands, whose low bits serve both `.lo` and `.wide`.
    MultiplyAdd,
    MultiplyHigh,
    Divide,
    Remainder,
    Min,
    Max,
    And,
    Or,
    Xor,
    Not,
    ShiftLeft,
    ShiftRight,
    Select,
    /// With `false`, each of these gives the opposite.
    Equal(bool),
    Less(bool),
    Greater(bool),
}

impl Function {
    #[inline(always)]
    pub fn apply(self, ty: Type, operands: [&Lanes; 3]) -> Lanes {
        // One loop for each function, so that the compiler can vectorize it.
        #[inline(always)]
        fn each([a, b, c]: [&Lanes; 3], f: impl Fn(u64, u64, u64) -> u64) -> Lanes {
            let mut result = [0; LANES];
            for lane in 0..LANES {
                result[lane] = f(a[lane], b[lane], c[lane]);
            }
            result
        }
        let number = |value| ty.number(value);
        let less = |a, b| ty.rank(a) < ty.rank(b);
        // PTX leaves the result of a division by zero unspecified, and does not fault.
        let quotient = |result: Option<i128>| result.unwrap_or(-1) as u64;
        match self {
            Self::Move => *operands[0],
            Self::Convert(to) => each(operands, |a, _, _| to.extend(ty.extend(a))),
            Self::Pack => each(operands, |a, b, _| u64::from(a as u32) | (b << 32)),
            Self::Add => each(operands, |a, b, _| a.wrapping_add(b)),
            Self::Subtract => each(operands, |a, b, _| a.wrapping_sub(b)),
            Self::Negate => each(operands, |a, _, _| a.wrapping_neg()),
            Self::MultiplyAdd => {
                each(operands, |a, b, c| ty.extend(a).wrapping_mul(ty.extend(b)).wrapping_add(c))
            }
            Self::MultiplyHigh => {
                each(operands, |a, b, _| (number(a).wrapping_mul(number(b)) >> ty.bits) as u64)
            }
            Self::Divide => each(operands, |a, b, _| quotient(number(a).checked_div(number(b)))),
            Self::Remainder => each(operands, |a, b, _| quotient(number(a).checked_rem(number(b)))),
            Self::Min => each(operands, |a, b, _| if less(a, b) { a } else { b }),
            Self::Max => each(operands, |a, b, _| if less(a, b) { b } else { a }),
            Self::And => each(operands, |a, b, _| a & b),
            Self::Or => each(operands, |a, b, _| a | b),
            Self::Xor => each(operands, |a, b, _| a ^ b),
            Self::Not => each(operands, |a, _, _| !a),
            Self::ShiftLeft => each(operands, |a, b, _| a.unbounded_shl(b as u32)),
            Self::ShiftRight => each(operands, |a, b, _| number(a).unbounded_shr(b as u32) as u64),
            Self::Select => each(operands, |a, b, c| if c & 1 == 1 { a } else { b }),
            Self::Equal(wanted) => {
                each(operands, |a, b, _| ((ty.rank(a ^ b) == ty.rank(0)) == wanted).into())
            }
            Self::Less(wanted) => each(operands, |a, b, _| (less(a, b) == wanted).into()),
            Self::Greater(wanted) => each(operands, |a, b, _| (less(b, a) == wanted).into()),
        }
    }
}
