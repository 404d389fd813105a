//! The stack machine of protocols 2 to 5, as Python's `pickletools` documents it.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use crate::{Id, Object, Pickle};

/// An object takes far more memory than the byte that may describe it.
const MAX_OBJECTS: usize = 1 << 23;

/// Reads one pickle off the front of `input`.
pub fn parse<'a>(input: &mut &'a [u8]) -> Result<Pickle<'a>> {
    let mut machine = Machine { input, ..Default::default() };
    loop {
        match machine.take(1)?[0] {
            b'.' => break,
            opcode => machine.execute(opcode)?,
        }
        let held = machine.objects.len().max(machine.stack.len() + machine.marks.len() + machine.memo.len());
        ensure!(held <= MAX_OBJECTS, "it holds more than the limit of {MAX_OBJECTS} objects");
    }
    *input = machine.input;
    Ok(Pickle { root: machine.pop()?, objects: machine.objects })
}

#[derive(Default)]
struct Machine<'a> {
    input: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Machine<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.input.split_off(..len).context("it ends early")
    }

    fn unsigned(&mut self, width: usize) -> Result<usize> {
        Ok(self.take(width)?.iter().rev().fold(0, |total, &byte| total << 8 | usize::from(byte)))
    }

    /// Bytes that follow their length.
    fn counted(&mut self, width: usize) -> Result<&'a [u8]> {
        let len = self.unsigned(width)?;
        self.take(len)
    }

    fn line(&mut self) -> Result<&'a str> {
        let len = self.input.iter().position(|&byte| byte == b'\n').context("it ends early")?;
        Ok(str::from_utf8(&self.take(len + 1)?[..len])?)
    }

    fn pop(&mut self) -> Result<Id> {
        Ok(self.pop_many(1)?[0])
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>> {
        ensure!(count <= self.stack.len(), "it is malformed");
        Ok(self.stack.split_off(self.stack.len() - count))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let mark = self.marks.pop().context("it is malformed")?;
        self.pop_many(self.stack.len().wrapping_sub(mark))
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().context("it is malformed")
    }

    fn execute(&mut self, opcode: u8) -> Result<()> {
        let width = |opcodes: &[u8], widths: &[usize]| widths[opcodes.iter().position(|&o| o == opcode).unwrap_or(0)];
        let object = match opcode {
            b'N' => Object::None,
            0x88 | 0x89 => Object::Number(f64::from(opcode == 0x88)),
            b'K' | b'M' => Object::Number(self.unsigned(width(b"KM", &[1, 2]))? as f64),
            b'J' => Object::Number(f64::from(self.unsigned(4)? as i32)),
            0x8a => Object::Number(signed(self.counted(1)?)),
            b'G' => Object::Number(f64::from_be_bytes(self.take(8)?.try_into()?)),
            0x8c | b'X' | 0x8d => Object::Text(str::from_utf8(self.counted(width(b"\x8cX\x8d", &[1, 4, 8]))?)?),
            b'C' | b'U' | b'B' | b'T' | 0x8e | 0x96 => {
                Object::Bytes(self.counted(width(b"CUBT\x8e\x96", &[1, 1, 4, 4, 8, 8]))?)
            }
            b')' | b']' | 0x8f => Object::Items(Vec::new()),
            b'}' => Object::Dict(Vec::new()),
            b'Q' => Object::Persistent(self.pop()?),
            0x85..=0x87 => Object::Items(self.pop_many(usize::from(opcode - 0x84))?),
            b't' | 0x91 => Object::Items(self.pop_to_mark()?),
            b'c' => Object::Global(self.line().and_then(|_module| self.line())?),
            0x93 => match self.pop_many(2).map(|names| &self.objects[names[1]])? {
                &Object::Text(name) => Object::Global(name),
                _ => bail!("it is malformed"),
            },
            b'R' | 0x81 => Object::Call { arguments: self.pop()?, function: self.pop()?, state: None },
            _ => return self.rearrange(opcode),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    /// The opcodes that make no new object.
    fn rearrange(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            // The protocol's number, a frame's length and a read-only flag say nothing of the data.
            0x80 => drop(self.take(1)?),
            0x95 => drop(self.take(8)?),
            0x98 => {}
            b'(' => self.marks.push(self.stack.len()),
            b'q' | b'r' | 0x94 => {
                let slot =
                    if opcode == 0x94 { self.memo.len() } else { self.unsigned(if opcode == b'q' { 1 } else { 4 })? };
                self.memo.insert(slot, self.top()?);
            }
            b'h' | b'j' => {
                let slot = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&slot).context("it is malformed")?);
            }
            b'a' | b's' | b'e' | b'u' | 0x90 => {
                let added = match opcode {
                    b'a' => self.pop_many(1)?,
                    b's' => self.pop_many(2)?,
                    _ => self.pop_to_mark()?,
                };
                let top = self.top()?;
                match &mut self.objects[top] {
                    Object::Items(items) | Object::Dict(items) => items.extend(added),
                    // A subclass of dict or list, such as OrderedDict.
                    other if b"su".contains(&opcode) => *other = Object::Dict(added),
                    other => *other = Object::Items(added),
                }
            }
            b'b' => {
                let (built, top) = (self.pop()?, self.top()?);
                if let Object::Call { state, .. } = &mut self.objects[top] {
                    *state = Some(built);
                }
            }
            _ => bail!("it is not a pickle of protocol 2 to 5"),
        }
        Ok(())
    }
}

/// A little-endian integer in two's complement.
pub fn signed(bytes: &[u8]) -> f64 {
    let Some((&top, rest)) = bytes.split_last() else { return 0.0 };
    rest.iter().rev().fold(f64::from(top as i8), |total, &byte| total * 256.0 + f64::from(byte))
}
