//! The grammar of a PTX module: directives, kernels, labels and statements.

use super::Kernel;
use super::arithmetic::Type;
use super::decode::{Operand, Scope, Statement};
use super::tokens::Tokens;

pub(super) fn kernels(text: &str) -> Result<Vec<Kernel>, String> {
    let mut tokens = Tokens::new(text);
    let entries = module(&mut tokens).map_err(|why| format!("line {}: {why}", tokens.line()))?;
    entries.into_iter().map(Entry::decode).collect()
}

/// A kernel as written. It is decoded once all its labels are known.
struct Entry<'a> {
    name: &'a str,
    scope: Scope<'a>,
    statements: Vec<Statement<'a>>,
}

impl Entry<'_> {
    fn decode(mut self) -> Result<Kernel, String> {
        let code = self.statements.iter().map(|statement| {
            let decoded = self.scope.decode(statement);
            decoded.map_err(|why| format!("line {}: `{}`: {why}", statement.line, statement.opcode))
        });
        Ok(Kernel {
            name: self.name.to_owned(),
            code: code.collect::<Result<_, _>>()?,
            param_sizes: self.scope.params.iter().map(|(_, ty)| ty.bytes()).collect(),
            registers: self.scope.registers.into_slots(),
        })
    }
}

fn module<'a>(tokens: &mut Tokens<'a>) -> Result<Vec<Entry<'a>>, String> {
    for directive in [".version", ".target"] {
        tokens.expect(directive)?;
        tokens.take()?;
    }
    tokens.expect(".address_size")?;
    tokens.expect("64")?;
    let mut entries = Vec::new();
    while !tokens.at_end() {
        tokens.accept(".visible");
        match tokens.take()? {
            ".entry" => entries.push(entry(tokens)?),
            other => return Err(format!("`{other}` is unsupported outside a kernel")),
        }
    }
    Ok(entries)
}

fn entry<'a>(tokens: &mut Tokens<'a>) -> Result<Entry<'a>, String> {
    let name = tokens.take()?;
    let (mut scope, mut statements) = (Scope::default(), Vec::new());
    if tokens.accept("(") && !tokens.accept(")") {
        scope.params = tokens.list(")", |tokens| {
            tokens.expect(".param")?;
            let ty = declared_type(tokens, Type::parse_stored)?;
            Ok((tokens.take()?, ty))
        })?;
    }
    tokens.expect("{")?;
    loop {
        match tokens.take()? {
            "}" => {
                return Ok(Entry { name, scope, statements });
            }
            ".reg" => declare_registers(tokens, &mut scope)?,
            ".pragma" => while tokens.take()? != ";" {},
            other if other.starts_with(['.', '{']) => {
                return Err(format!("`{other}` is unsupported inside a kernel"));
            }
            "@" => {
                let wanted = !tokens.accept("!");
                let (predicate, opcode) = (tokens.take()?, tokens.take()?);
                statements.push(statement(tokens, Some((predicate, wanted)), opcode)?);
            }
            label if tokens.accept(":") => {
                if scope.labels.insert(label, statements.len()).is_some() {
                    return Err(format!("the label `{label}` is defined twice"));
                }
            }
            opcode => statements.push(statement(tokens, None, opcode)?),
        }
    }
}

fn declared_type(tokens: &mut Tokens, parse: fn(&str) -> Option<Type>) -> Result<Type, String> {
    let name = tokens.take()?;
    let ty = name.strip_prefix('.').and_then(parse);
    ty.ok_or_else(|| format!("the type `{name}` is unsupported"))
}

fn declare_registers<'a>(tokens: &mut Tokens<'a>, scope: &mut Scope<'a>) -> Result<(), String> {
    declared_type(tokens, Type::parse)?;
    tokens.list(";", |tokens| {
        let name = tokens.take()?;
        let mut count = None;
        if tokens.accept("<") {
            count = Some(tokens.integer()?);
            tokens.expect(">")?;
        }
        scope.registers.declare(name, count);
        Ok(())
    })?;
    Ok(())
}

fn statement<'a>(
    tokens: &mut Tokens<'a>,
    guard: Option<(&'a str, bool)>,
    opcode: &'a str,
) -> Result<Statement<'a>, String> {
    let line = tokens.line();
    let operands = if tokens.accept(";") { Vec::new() } else { tokens.list(";", operand)? };
    Ok(Statement { guard, opcode, operands, line })
}

fn operand<'a>(tokens: &mut Tokens<'a>) -> Result<Operand<'a>, String> {
    if tokens.accept("{") {
        return Ok(Operand::Vector(tokens.list("}", scalar)?));
    }
    if tokens.accept("[") {
        let base = tokens.take()?;
        let offset = if tokens.accept("+") { tokens.integer()? } else { 0 };
        tokens.expect("]")?;
        return Ok(Operand::Address(base, offset));
    }
    match scalar(tokens)? {
        Operand::Name(first) if tokens.accept("|") => Ok(Operand::Pair(first, tokens.take()?)),
        single => Ok(single),
    }
}

fn scalar<'a>(tokens: &mut Tokens<'a>) -> Result<Operand<'a>, String> {
    match tokens.accept_integer() {
        Some(value) => Ok(Operand::Integer(value)),
        None => Ok(Operand::Name(tokens.take()?)),
    }
}
