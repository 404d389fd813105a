//! Files of tensors: safetensors, and those of `torch.save`. Tensors are read one by one, with ordinary reads, so
//! only those that are needed are ever in memory.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::pod_read_unaligned as from_bytes;
use half::{bf16, f16};
use nwm_kernels::{Layout, Weights};
use nwm_pickle::torch;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

enum Source {
    File(File),
    Memory(&'static [u8]),
}

impl Source {
    fn read(&self, start: u64, len: usize) -> io::Result<Cow<'static, [u8]>> {
        match self {
            Source::Memory(bytes) => Ok(Cow::Borrowed(&bytes[start as usize..][..len])),
            Source::File(file) => {
                let mut bytes = vec![0; len];
                file.read_exact_at(&mut bytes, start)?;
                Ok(Cow::Owned(bytes))
            }
        }
    }
}

struct Stored {
    /// Or the name of a type that cannot be read.
    dtype: Result<Dtype, String>,
    shape: Vec<usize>,
    /// In elements, unless it is row-major.
    strides: Option<Vec<usize>>,
    start: u64,
    len: usize,
}

impl Stored {
    fn convert<T: bytemuck::Pod>(&self, bytes: &[u8], values: &mut [f32], widen: impl Fn(T) -> f32) {
        let element = |bytes: &[u8]| widen(from_bytes(&bytes[..size_of::<T>()]));
        let Some(strides) = &self.strides else {
            return values
                .iter_mut()
                .zip(bytes.chunks_exact(size_of::<T>()))
                .for_each(|(to, from)| *to = element(from));
        };
        for (index, value) in values.iter_mut().enumerate() {
            let axes = self.shape.iter().zip(strides).rev();
            let (_, at) = axes.fold((index, 0), |(rest, at), (len, stride)| (rest / len, at + rest % len * stride));
            *value = element(&bytes[at * size_of::<T>()..]);
        }
    }
}

impl From<torch::Tensor> for Stored {
    fn from(torch::Tensor { storage_type, shape, strides, start, len }: torch::Tensor) -> Self {
        let dtype = match storage_type.as_str() {
            "FloatStorage" => Ok(Dtype::F32),
            "HalfStorage" => Ok(Dtype::F16),
            "BFloat16Storage" => Ok(Dtype::BF16),
            "LongStorage" => Ok(Dtype::I64),
            _ => Err(storage_type),
        };
        let after = |axis: usize| shape[axis + 1..].iter().fold(1usize, |total, &len| total.saturating_mul(len));
        let row_major = (0..shape.len()).all(|axis| shape[axis] == 1 || strides[axis] == after(axis));
        Stored { dtype, strides: (!row_major).then_some(strides), shape, start, len }
    }
}

pub struct TensorFile {
    /// For messages.
    name: String,
    source: Source,
    tensors: HashMap<String, Stored>,
    /// Of a PyTorch file, the numbers beside its tensors.
    metadata: HashMap<String, String>,
}

impl TensorFile {
    /// The tensors in a PyTorch file's nested dicts have dotted names, without what `torch.compile` adds to them.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
        let contents = torch::read(&file)
            .with_context(|| format!("{name} is not a whole PyTorch file; copy or download it again"))?;
        let Some(torch::Contents { tensors, numbers }) = contents else {
            let len = file.metadata()?.len();
            return Self::safetensors(name, Source::File(file), len);
        };
        let tensors = tensors.into_iter().map(|(name, tensor)| (name.replace("_orig_mod.", ""), tensor.into()));
        let metadata = numbers.into_iter().map(|(key, number)| (key, number.to_string())).collect();
        Ok(Self { name, source: Source::File(file), tensors: tensors.collect(), metadata })
    }

    pub fn embedded(name: &str, bytes: &'static [u8]) -> Result<Self> {
        Self::safetensors(name.into(), Source::Memory(bytes), bytes.len() as u64)
    }

    fn safetensors(name: String, source: Source, len: u64) -> Result<Self> {
        let parse = || {
            let header_len = u64::from_le_bytes(from_bytes(&source.read(0, 8)?));
            ensure!(header_len <= MAX_HEADER_BYTES.min(len - 8), "it does not start with a header");
            let header: Metadata = serde_json::from_slice(&source.read(8, header_len as usize)?)?;
            let expected = (8 + header_len).saturating_add(header.data_len() as u64);
            ensure!(len == expected, "it has {len} bytes where its header describes {expected}");
            Ok((header, 8 + header_len))
        };
        let (header, data_start) = parse()
            .with_context(|| format!("{name} is not a whole safetensors or PyTorch file; copy or download it again"))?;
        let stored = |&TensorInfo { dtype, ref shape, data_offsets: (start, end) }: &TensorInfo| Stored {
            dtype: Ok(dtype),
            shape: shape.clone(),
            strides: None,
            start: data_start + start as u64,
            len: end - start,
        };
        let tensors = header.tensors().into_iter().map(|(name, info)| (name, stored(info))).collect();
        Ok(Self { name, source, tensors, metadata: header.metadata().clone().unwrap_or_default() })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    pub fn contains(&self, tensor: &str) -> bool {
        self.tensors.contains_key(tensor)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    fn info(&self, tensor: &str) -> Result<&Stored> {
        self.tensors.get(tensor).with_context(|| format!("{} holds no tensor {tensor}", self.name))
    }

    pub fn shape(&self, tensor: &str) -> Result<&[usize]> {
        Ok(&self.info(tensor)?.shape)
    }

    /// A tensor of the given shape as float32.
    pub fn read(&self, tensor: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let mut values = vec![0.0; shape.iter().product()];
        self.read_into(tensor, shape, &mut values)?;
        Ok(values)
    }

    pub fn read_into(&self, tensor: &str, shape: &[usize], values: &mut [f32]) -> Result<()> {
        let stored = self.info(tensor)?;
        let found = &stored.shape;
        ensure!(found == shape, "{tensor} in {} has shape {found:?}, but this model needs {shape:?}", self.name);
        let bytes = self.source.read(stored.start, stored.len);
        let bytes = bytes.with_context(|| format!("cannot read {tensor} from {}", self.name))?;
        match &stored.dtype {
            Ok(Dtype::F32) => stored.convert(&bytes, values, |value: f32| value),
            Ok(Dtype::F16) => stored.convert(&bytes, values, f16::to_f32),
            Ok(Dtype::BF16) => stored.convert(&bytes, values, bf16::to_f32),
            Ok(Dtype::I8) => stored.convert(&bytes, values, |value: i8| value.into()),
            Ok(Dtype::I64) => stored.convert(&bytes, values, |value: i64| value as f32),
            Ok(other) => bail!("{tensor} in {} is {other:?}; save it as float32", self.name),
            Err(other) => bail!("{tensor} in {} is a {other}; save it as float32", self.name),
        }
        Ok(())
    }

    /// The tensors named `prefix` and then each parameter's name. They must be all that the file has under `prefix`.
    pub fn weights(&self, layout: &Arc<Layout>, prefix: &str) -> Result<Weights> {
        let weights = Weights::build(layout, |parameter, values| {
            self.read_into(&format!("{prefix}{}", parameter.name), &parameter.shape, values)
        })?;
        let (held, needed) =
            (self.tensors.keys().filter(|name| name.starts_with(prefix)).count(), layout.parameters().len());
        ensure!(held == needed, "{} holds {held} tensors, but this model has {needed}: is its depth right?", self.name);
        Ok(weights)
    }
}

/// Writes sets of weights as float32 safetensors, each with a prefix before its names.
pub fn write(sets: &[(&str, Weights)], metadata: Option<HashMap<String, String>>, to: impl Write) -> Result<()> {
    let (mut entries, mut data, mut end) = (Vec::new(), Vec::new(), 0);
    for (prefix, weights) in sets {
        for parameter in weights.layout().parameters() {
            let bytes: &[u8] = bytemuck::cast_slice(weights.get(parameter));
            let (shape, data_offsets) = (parameter.shape.clone(), (end, end + bytes.len()));
            entries
                .push((format!("{prefix}{}", parameter.name), TensorInfo { dtype: Dtype::F32, shape, data_offsets }));
            data.push(bytes);
            end += bytes.len();
        }
    }
    let mut header = serde_json::to_vec(&Metadata::new(metadata, entries)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let mut to = BufWriter::new(to);
    for bytes in [&(header.len() as u64).to_le_bytes(), header.as_slice()].into_iter().chain(data) {
        to.write_all(bytes)?;
    }
    Ok(to.flush()?)
}
