//! Reads Python pickles as data. A call in a pickle is recorded and never made.

mod machine;
mod numpy;
pub mod torch;
pub mod write;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub use numpy::Array;

const MAX_BYTES: u64 = 64 << 20;

/// A pickle's bytes, if they are within the limit.
pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    ensure!(fs::metadata(path)?.len() <= MAX_BYTES, "it is larger than the limit of {} MiB", MAX_BYTES >> 20);
    Ok(fs::read(path)?)
}

/// An index into [`Pickle::objects`]. Objects refer to each other by these, so sharing and cycles cost nothing.
type Id = usize;

#[derive(Debug)]
enum Object<'a> {
    None,
    Number(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
    /// A list, a tuple or a set.
    Items(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A function or class, without its module.
    Global(&'a str),
    Call {
        function: Id,
        arguments: Id,
        state: Option<Id>,
    },
    /// What names something that is stored outside the pickle.
    Persistent(Id),
}

/// A tuple of a name and whole numbers.
pub type Record = (String, Vec<i64>);

pub struct Pickle<'a> {
    objects: Vec<Object<'a>>,
    root: Id,
}

impl<'a> Pickle<'a> {
    pub fn parse(mut bytes: &'a [u8]) -> Result<Self> {
        machine::parse(&mut bytes)
    }

    /// The numbers under `key` in the dict that the pickle holds.
    pub fn array(&self, key: &str) -> Result<Array> {
        let entries = self.entries(self.root).context("it does not hold a dict")?;
        let entry = entries.into_iter().find(|entry| self.text(entry[0]) == Some(key));
        let value = entry.with_context(|| format!("it has no `{key}`"))?[1];
        numpy::read(self, value).with_context(|| format!("`{key}` is not an array of numbers"))
    }

    /// The list that the pickle holds, if each of its entries is a short name and `numbers` whole numbers.
    pub fn records(&self, numbers: usize) -> Option<Vec<Record>> {
        let whole = |&id| numpy::read(self, id).filter(|it| it.shape.is_empty() && it.values[0].fract() == 0.0);
        let record = |&id| {
            let (&name, rest) = self.items(id)?.split_first().filter(|(_, rest)| rest.len() == numbers)?;
            let rest: Option<_> = rest.iter().map(|id| Some(whole(id)?.values[0] as i64)).collect();
            Some((self.text(name).filter(|name| name.len() < 1024)?.into(), rest?))
        };
        self.items(self.root)?.iter().map(record).collect()
    }

    fn items(&self, id: Id) -> Option<&[Id]> {
        match &self.objects[id] {
            Object::Items(items) => Some(items),
            _ => None,
        }
    }

    /// A dict's keys and values.
    fn entries(&self, id: Id) -> Option<Vec<[Id; 2]>> {
        match (&self.objects[id], self.call(id)) {
            (Object::Dict(items), _) => Some(items.as_chunks().0.into()),
            // As Python 2 saved them.
            (_, Some(("OrderedDict", &[pairs], _))) => {
                self.items(pairs)?.iter().map(|&pair| self.items(pair)?.try_into().ok()).collect()
            }
            _ => None,
        }
    }

    fn text(&self, id: Id) -> Option<&'a str> {
        match self.objects[id] {
            Object::Text(text) | Object::Global(text) => Some(text),
            Object::Bytes(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    /// A call's function, its arguments and the state that it is given afterwards.
    fn call(&self, id: Id) -> Option<(&'a str, &[Id], &[Id])> {
        let Object::Call { function, arguments, state } = self.objects[id] else { return None };
        let state = state.and_then(|state| self.items(state)).unwrap_or_default();
        Some((self.text(function)?, self.items(arguments)?, state))
    }
}
