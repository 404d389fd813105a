//! Where the tensors of a `torch.save` file lie. None of their bytes is read here.
//!
//! Since PyTorch 1.6 such a file is an uncompressed zip of a pickle and an entry for each storage. Before, it was five
//! pickles and then the storages, each after its length.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use zip::{CompressionMethod, ZipArchive};

use crate::{Id, MAX_BYTES, Object, Pickle, machine};

const ZIP_START: &[u8] = b"PK\x03\x04";
const OLD_START: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46";
/// `opt.state.0.exp_avg` is as deep as checkpoints go.
const MAX_DEPTH: usize = 4;
const MAX_ENTRIES: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 512;

pub struct Tensor {
    /// PyTorch's name for the type of its storage, such as `FloatStorage`.
    pub storage_type: String,
    pub shape: Vec<usize>,
    /// In elements.
    pub strides: Vec<usize>,
    /// Of its first element in the file.
    pub start: u64,
    /// Bytes from there to the end of its last.
    pub len: usize,
}

/// What the file's nested dicts hold, by dotted key. Anything else in them is passed over.
#[derive(Default)]
pub struct Contents {
    pub tensors: HashMap<String, Tensor>,
    pub numbers: HashMap<String, f64>,
}

/// The start and length in bytes of each storage, by key.
type Storages = HashMap<String, (u64, u64)>;

/// None if the file is of another kind.
pub fn read(file: &File) -> Result<Option<Contents>> {
    let mut start = [0; 8];
    let read = file.read_at(&mut start, 0)?;
    match &start[..read] {
        start if start.starts_with(ZIP_START) => read_zip(file).map(Some),
        OLD_START => read_old(file).map(Some),
        _ => Ok(None),
    }
}

fn read_zip(file: &File) -> Result<Contents> {
    let (mut zip, mut storages, mut bytes) = (ZipArchive::new(BufReader::new(file))?, Storages::new(), Vec::new());
    for index in 0..zip.len() {
        let entry = zip.by_index_raw(index)?;
        ensure!(entry.compression() == CompressionMethod::Stored, "it is compressed, which torch.save never does");
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let place = (entry.data_start().context("an entry has no data")?, entry.size());
        if name.ends_with("/data.pkl") {
            drop(entry);
            zip.by_index(index)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
        } else if let Some((_, key)) = name.rsplit_once("/data/") {
            storages.insert(key.into(), place);
        }
    }
    contents(&Pickle::parse(&bytes)?, &storages)
}

fn read_old(file: &File) -> Result<Contents> {
    let mut bytes = vec![0; file.metadata()?.len().min(MAX_BYTES) as usize];
    file.read_exact_at(&mut bytes, 0)?;
    let mut rest = bytes.as_slice();
    let [_magic, _version, _machine, main, order] = [(); 5].map(|_| machine::parse(&mut rest));
    let (main, order) = (main?, order?);
    let described = (0..main.objects.len()).filter_map(|id| storage(&main, id));
    let sizes = HashMap::<_, _>::from_iter(described.map(|storage| (storage.key, storage.len * storage.width)));
    let (mut end, mut storages) = ((bytes.len() - rest.len()) as u64, Storages::new());
    for &key in order.items(order.root).context("it lists no storages")? {
        let (&key, &size) = order.text(key).and_then(|key| sizes.get_key_value(key)).context("it is malformed")?;
        storages.insert(key.into(), (end + 8, size as u64));
        end += 8 + size as u64;
        ensure!(end <= file.metadata()?.len(), "it ends early");
    }
    contents(&main, &storages)
}

fn contents(pickle: &Pickle, storages: &Storages) -> Result<Contents> {
    ensure!(pickle.entries(pickle.root).is_some(), "it does not hold a dict");
    let (mut contents, mut waiting, mut seen) = (Contents::default(), vec![(String::new(), pickle.root, 0)], 0);
    while let Some((name, id, depth)) = waiting.pop() {
        if let Object::Number(number) = pickle.objects[id] {
            contents.numbers.insert(name, number);
        } else if let Some(arguments) = tensor_arguments(pickle, id) {
            let tensor = tensor(pickle, arguments, storages).with_context(|| format!("its {name} is malformed"))?;
            contents.tensors.insert(name, tensor);
        } else if let Some(entries) = pickle.entries(id).filter(|_| depth < MAX_DEPTH) {
            seen += entries.len();
            ensure!(seen <= MAX_ENTRIES, "it has more than the limit of {MAX_ENTRIES} entries");
            for [key, value] in entries {
                let text = pickle.text(key).filter(|text| text.len() < MAX_NAME_BYTES).map(String::from);
                let key = text.or_else(|| count(pickle, key).map(|index| index.to_string()));
                waiting
                    .extend(key.map(|key| (if depth == 0 { key } else { format!("{name}.{key}") }, value, depth + 1)));
            }
        }
    }
    Ok(contents)
}

/// Below 2⁴⁰, so that sizes in bytes cannot overflow.
fn count(pickle: &Pickle, id: Id) -> Option<usize> {
    let Object::Number(number) = pickle.objects[id] else { return None };
    (0.0..(1u64 << 40) as f64).contains(&number).then_some(number as usize)
}

struct Storage<'a> {
    kind: &'a str,
    key: &'a str,
    /// In elements of `width` bytes.
    len: usize,
    width: usize,
}

fn storage<'a>(pickle: &Pickle<'a>, id: Id) -> Option<Storage<'a>> {
    let Object::Persistent(description) = pickle.objects[id] else { return None };
    let &[_, kind, key, _device, len, ..] = pickle.items(description)? else { return None };
    let kind = pickle.text(kind)?;
    let width = match kind.strip_suffix("Storage")? {
        "Double" | "Long" => 8,
        "Float" | "Int" => 4,
        "Half" | "BFloat16" | "Short" => 2,
        _ => 1,
    };
    Some(Storage { kind, key: pickle.text(key)?, len: count(pickle, len)?, width })
}

fn tensor_arguments<'a>(pickle: &'a Pickle, id: Id) -> Option<&'a [Id]> {
    let unwrapped = match pickle.call(id)? {
        ("_rebuild_parameter", &[tensor, ..], _) => pickle.call(tensor)?,
        call => call,
    };
    matches!(unwrapped.0, "_rebuild_tensor" | "_rebuild_tensor_v2").then_some(unwrapped.1)
}

fn tensor(pickle: &Pickle, arguments: &[Id], storages: &Storages) -> Option<Tensor> {
    let &[held_in, offset, shape, strides, ..] = arguments else { return None };
    let counts = |id| -> Option<Vec<_>> {
        pickle.items(id).filter(|axes| axes.len() <= 8)?.iter().map(|&id| count(pickle, id)).collect()
    };
    let (storage, shape, strides) = (storage(pickle, held_in)?, counts(shape)?, counts(strides)?);
    let reach = |(len, &stride): (&usize, _)| len.saturating_sub(1).saturating_mul(stride);
    let last = shape.iter().zip(&strides).map(reach).fold(0, usize::saturating_add);
    let len = if shape.contains(&0) { 0 } else { last.checked_add(1)?.checked_mul(storage.width)? };
    let (&(start, size), offset) = (storages.get(storage.key)?, (count(pickle, offset)? * storage.width) as u64);
    let fits = shape.len() == strides.len() && offset.checked_add(len as u64)? <= size;
    fits.then(|| Tensor { storage_type: storage.kind.into(), shape, strides, start: start + offset, len })
}
