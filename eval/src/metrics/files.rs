//! Finding the metrics' weights, under the names that their publishers give them.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use nwm_kernels::Engine;
use nwm_models::alexnet::Lpips;
use nwm_models::dino;
use nwm_models::dreamsim::{Adapter, DreamSim};
use nwm_models::inception::Inception;
use nwm_models::tensor_file::TensorFile;
use nwm_models::vit::Vit;
use serde::Deserialize;

static BUNDLED: &[u8] = include_bytes!("../../weights/dinov2-small.int8.safetensors");
const TORCHVISION: &str = "https://download.pytorch.org/models";
const LPIPS: &str = "https://github.com/richzhang/PerceptualSimilarity/raw/master/lpips/weights/v0.1";
const DINO: &str = "https://dl.fbaipublicfiles.com/dino/dino_vitbase16_pretrain";
const DREAMSIM: &str =
    "https://github.com/ssundaram21/dreamsim/releases/download/v0.2.0-checkpoints/dreamsim_ensemble_checkpoint.zip";

pub fn perceptual(engine: Engine) -> Result<Vit> {
    dino::load(&TensorFile::embedded("the bundled DINOv2 weights", BUNDLED)?, engine)
}

pub struct WeightFiles {
    /// Each is searched with its `checkpoints` folder, where `torch.hub` puts what it downloads.
    pub folders: Vec<PathBuf>,
    /// The `model.safetensors` of a model on the hub.
    pub hub: fn(&str) -> Result<PathBuf>,
}

impl WeightFiles {
    /// For the metrics that need no file.
    pub const NONE: Self = Self { folders: Vec::new(), hub: |model| bail!("{model} may not be downloaded") };

    /// The first of `names` that is there. `how` says how to get it.
    fn find(&self, names: &[&str], how: &str) -> Result<PathBuf> {
        let folders = self.folders.iter().flat_map(|folder| [folder.clone(), folder.join("checkpoints")]);
        let mut paths = folders.flat_map(|folder| names.iter().map(move |name| folder.join(name)));
        paths.find(|path| path.is_file()).with_context(|| {
            let folders = Vec::from_iter(self.folders.iter().map(|folder| folder.display().to_string())).join(" or ");
            format!(
                "{} is not in {folders}; {how} there, or name its folder with --metric-weights or eval.weights_dir",
                names[0]
            )
        })
    }

    /// From a folder, or else the same weights from the hub.
    fn open(&self, name: &str, site: &str, on_hub: Option<&str>) -> Result<TensorFile> {
        TensorFile::open(&match (self.find(&[name], &format!("save {site}/{name}")), on_hub) {
            (Err(absent), Some(model)) => {
                (self.hub)(model).with_context(|| format!("{absent}. The hub's {model} failed too"))?
            }
            (found, _) => found?,
        })
    }

    pub(super) fn lpips(&self) -> Result<Lpips> {
        match [self.open("alexnet-owt-7be5be79.pth", TORCHVISION, None), self.open("alex.pth", LPIPS, None)] {
            [Err(first), Err(second)] => bail!("{first:#}. {second:#}"),
            [alexnet, heads] => Lpips::load(&alexnet?, &heads?),
        }
    }

    pub(super) fn inception(&self) -> Result<Inception> {
        Inception::load(&self.open(
            "inception_v3_google-0cc3c7bd.pth",
            TORCHVISION,
            Some("timm/inception_v3.tv_in1k"),
        )?)
    }

    pub(super) fn dreamsim(&self, engine: Engine) -> Result<DreamSim> {
        #[derive(Deserialize)]
        struct Lora {
            r: usize,
            lora_alpha: f32,
        }
        let released = |names: &[&str]| self.find(names, &format!("unzip {DREAMSIM}"));
        let path = released(&["ensemble_lora/adapter_config.json"])?;
        let lora = fs::read(&path).map_err(anyhow::Error::from).and_then(|json| Ok(serde_json::from_slice(&json)?));
        let Lora { r: rank, lora_alpha: alpha } = lora.with_context(|| format!("cannot read {}", path.display()))?;
        ensure!((1..=768).contains(&rank), "r in {} must be from 1 to 768", path.display());
        let open = |names: &[&str]| TensorFile::open(&released(names)?);
        let file = open(&["ensemble_lora/adapter_model.safetensors", "ensemble_lora/adapter_model.bin"])?;
        let (clip, open_clip) =
            (open(&["clip_vitb16_pretrain.pth.tar"])?, open(&["open_clip_vitb16_pretrain.pth.tar"])?);
        let dino = self.open("dino_vitbase16_pretrain.pth", DINO, Some("timm/vit_base_patch16_224.dino"))?;
        DreamSim::load(&[dino, clip, open_clip], &Adapter { file, rank, alpha }, engine)
    }
}
