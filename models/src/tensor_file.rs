//! Safetensors files. Tensors are read one by one, with ordinary reads, so a file is never in memory twice.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::pod_read_unaligned as from_bytes;
use half::{bf16, f16};
use nwm_kernels::{Layout, Weights};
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

pub struct TensorFile {
    /// For messages.
    name: String,
    source: Source,
    header: Metadata,
    data_start: u64,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
        let len = file.metadata()?.len();
        Self::new(&name, Source::File(file), len)
    }

    pub fn embedded(name: &str, bytes: &'static [u8]) -> Result<Self> {
        Self::new(name, Source::Memory(bytes), bytes.len() as u64)
    }

    fn new(name: &str, source: Source, len: u64) -> Result<Self> {
        let parse = || {
            let header_len = u64::from_le_bytes(from_bytes(&source.read(0, 8)?));
            ensure!(header_len <= MAX_HEADER_BYTES.min(len - 8), "it does not start with a header");
            let header: Metadata = serde_json::from_slice(&source.read(8, header_len as usize)?)?;
            let expected = (8 + header_len).saturating_add(header.data_len() as u64);
            ensure!(len == expected, "it has {len} bytes where its header describes {expected}");
            Ok((header, 8 + header_len))
        };
        let (header, data_start) =
            parse().with_context(|| format!("{name} is not a whole safetensors file; copy or download it again"))?;
        Ok(Self { name: name.into(), source, header, data_start })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    pub fn contains(&self, tensor: &str) -> bool {
        self.header.info(tensor).is_some()
    }

    fn info(&self, tensor: &str) -> Result<&TensorInfo> {
        self.header.info(tensor).with_context(|| format!("{} holds no tensor {tensor}", self.name))
    }

    pub fn shape(&self, tensor: &str) -> Result<&[usize]> {
        Ok(&self.info(tensor)?.shape)
    }

    /// A tensor of the given shape as float32.
    pub fn read(&self, tensor: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.shape(tensor)?.iter().product()];
        self.read_into(tensor, shape, &mut values)?;
        Ok(values)
    }

    pub fn read_into(&self, tensor: &str, shape: &[usize], values: &mut [f32]) -> Result<()> {
        fn convert<T: bytemuck::Pod>(bytes: &[u8], values: &mut [f32], widen: impl Fn(T) -> f32) {
            let stored = bytes.chunks_exact(size_of::<T>());
            values.iter_mut().zip(stored).for_each(|(value, stored)| *value = widen(from_bytes(stored)));
        }
        let TensorInfo { dtype, shape: found, data_offsets: (start, end) } = self.info(tensor)?;
        ensure!(found == shape, "{tensor} in {} has shape {found:?}, but this model needs {shape:?}", self.name);
        let bytes = self.source.read(self.data_start + *start as u64, end - start);
        let bytes = bytes.with_context(|| format!("cannot read {tensor} from {}", self.name))?;
        match dtype {
            Dtype::F32 => convert(&bytes, values, |value: f32| value),
            Dtype::F16 => convert(&bytes, values, f16::to_f32),
            Dtype::BF16 => convert(&bytes, values, bf16::to_f32),
            Dtype::I8 => convert(&bytes, values, |value: i8| value.into()),
            Dtype::I64 => convert(&bytes, values, |value: i64| value as f32),
            other => bail!("{tensor} in {} is {other:?}; save it as float32", self.name),
        }
        Ok(())
    }

    /// The tensors named `prefix` and then each parameter's name. They must be all that the file has under `prefix`.
    pub fn weights(&self, layout: &Arc<Layout>, prefix: &str) -> Result<Weights> {
        let weights = Weights::build(layout, |parameter, values| {
            self.read_into(&format!("{prefix}{}", parameter.name), &parameter.shape, values)
        })?;
        let (held, needed) = (self.header.offset_keys(), layout.parameters().len());
        let held = held.iter().filter(|name| name.starts_with(prefix)).count();
        ensure!(held == needed, "{} holds {held} tensors, but this model has {needed}: is its depth right?", self.name);
        Ok(weights)
    }
}

/// Writes sets of weights as float32, each with a prefix before its names.
pub fn write(sets: &[(&str, Weights)], to: impl Write) -> Result<()> {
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
    let mut header = serde_json::to_vec(&Metadata::new(None, entries)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let mut to = BufWriter::new(to);
    for bytes in [&(header.len() as u64).to_le_bytes(), header.as_slice()].into_iter().chain(data) {
        to.write_all(bytes)?;
    }
    Ok(to.flush()?)
}
