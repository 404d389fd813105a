//! DreamSim's ensemble (Fu et al., 2023): DINO, CLIP and OpenCLIP ViT-B/16, each with a LoRA on its `qkv`.
//!
//! What the engines lack is folded into the weights, exactly. QuickGELU(x) is SiLU(1.702 x) / 1.702, and a norm whose
//! epsilon is ten times the engines' is theirs on a residual stream that is √10 times smaller.

use anyhow::Result;
use nalgebra::{DMatrix, DMatrixViewMut, DVector};
use nwm_kernels::{Activation, Engine, Parameter};

use crate::tensor_file::TensorFile;
use crate::vit::{Design, IMAGENET, Statistics, Vit};

const WIDTH: usize = 768;
const PATCH: usize = 16;
const PROJECTED: usize = 512;
const QUICK_GELU: f32 = 1.702;
const OPENAI: Statistics = [[0.481_454_66, 0.457_827_5, 0.408_210_73], [0.268_629_54, 0.261_302_6, 0.275_777_1]];
/// Our names for the parts of a network, and those in the files.
const NAMES: [(&str, &str); 9] = [
    ("layers", "blocks"),
    ("patches", "patch_embed.proj"),
    ("first_norm", "pos_drop"),
    ("attention_norm", "norm1"),
    ("mlp_norm", "norm2"),
    ("qkv", "attn.qkv"),
    ("projection", "attn.proj"),
    ("fc1", "mlp.fc1"),
    ("fc2", "mlp.fc2"),
];

pub struct Adapter {
    pub file: TensorFile,
    pub rank: usize,
    pub alpha: f32,
}

struct Backbone<'a> {
    /// In the ensemble.
    place: usize,
    design: Design,
    file: &'a TensorFile,
    adapter: &'a Adapter,
}

impl Backbone<'_> {
    fn is_clip(&self) -> bool {
        self.place > 0
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.file.read(&format!("{}{name}", if self.is_clip() { "state_dict." } else { "" }), shape)
    }

    fn read(&self, Parameter { name, shape, .. }: &Parameter, values: &mut [f32]) -> Result<()> {
        let theirs = name.split('.').map(|part| NAMES.iter().find(|(ours, _)| *ours == part).map_or(part, |it| it.1));
        let theirs = Vec::from_iter(theirs).join(".");
        values.copy_from_slice(&match name.as_str() {
            "positions" => self.positions()?,
            "patches.weight" => self.tensor(&theirs, &[WIDTH, 3, PATCH, PATCH])?,
            gate if gate.ends_with("_gate") => vec![1.0; WIDTH],
            _ => self.tensor(&theirs, shape)?,
        });
        if let Some(layer) = theirs.strip_suffix("qkv.weight") {
            self.adapt(layer, values)?;
        }
        let factor = self.folded_factor(name);
        values.iter_mut().for_each(|value| *value *= factor);
        Ok(())
    }

    fn positions(&self) -> Result<Vec<f32>> {
        let mut positions = self.tensor("pos_embed", &[1, self.design.tokens(), WIDTH])?;
        let (class, bias) =
            (self.tensor("cls_token", &[1, 1, WIDTH])?, self.tensor("patch_embed.proj.bias", &[WIDTH])?);
        (0..WIDTH).for_each(|at| positions[at] += class[at] - bias[at]);
        Ok(positions)
    }

    /// The matrices here are column-major, and so the transposes of those in the files.
    fn adapt(&self, layer: &str, weight: &mut [f32]) -> Result<()> {
        let Adapter { file, rank, alpha } = self.adapter;
        let factor = |part: &str, [rows, cols]: [usize; 2]| {
            let name = format!("base_model.model.extractor_list.{}.model.{layer}qkv.lora_{part}.weight", self.place);
            file.read(&name, &[rows, cols]).map(|values| DMatrix::from_vec(cols, rows, values))
        };
        let (down, up) = (factor("A", [*rank, WIDTH])?, factor("B", [3 * WIDTH, *rank])?);
        DMatrixViewMut::from_slice(weight, WIDTH, 3 * WIDTH).gemm(alpha / *rank as f32, &down, &up, 1.0);
        Ok(())
    }

    fn folded_factor(&self, name: &str) -> f32 {
        let quick = self.design.activation == Activation::Silu;
        let feeds_stream = ["positions", "patches", "first_norm", "_gate"].iter().any(|part| name.contains(part));
        match name {
            _ if feeds_stream && self.is_clip() => 0.1f32.sqrt(),
            _ if quick && name.contains("fc1") => QUICK_GELU,
            _ if quick && name.ends_with("fc2.weight") => QUICK_GELU.recip(),
            _ => 1.0,
        }
    }
}

/// Each network, and for a CLIP the projection of its class token.
pub struct DreamSim(Vec<(Vit, Option<DMatrix<f32>>)>);

impl DreamSim {
    /// `files` are those of DINO, CLIP and OpenCLIP.
    pub fn load(files: &[TensorFile; 3], adapter: &Adapter, engine: Engine) -> Result<Self> {
        let load = |(place, file)| {
            let (clip, activation) = (place > 0, if place == 1 { Activation::Silu } else { Activation::Gelu });
            let statistics = if clip { OPENAI } else { IMAGENET };
            let design =
                Design { width: WIDTH, patch: PATCH, activation, first_norm: clip, last_norm: clip, statistics };
            let backbone = Backbone { place, design, file, adapter };
            let projection = clip.then(|| backbone.tensor("proj", &[WIDTH, PROJECTED])).transpose()?;
            let vit = Vit::load(design, engine, |parameter, values| backbone.read(parameter, values))?;
            Ok((vit, projection.map(|values| DMatrix::from_vec(PROJECTED, WIDTH, values))))
        };
        files.iter().enumerate().map(load).collect::<Result<_>>().map(Self)
    }

    /// The three networks' features, joined. Each image is `[224, 224, 3]`.
    pub fn features(&mut self, images: &[Vec<u8>]) -> Result<Vec<Vec<f32>>> {
        let mut joined = vec![Vec::new(); images.len()];
        for (vit, projection) in &mut self.0 {
            for (features, token) in joined.iter_mut().zip(vit.class_tokens(images)?) {
                match projection {
                    Some(projection) => features.extend((&*projection * DVector::from_vec(token)).iter()),
                    None => features.extend(token),
                }
            }
        }
        Ok(joined)
    }
}
