//! `nwm doctor`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nwm_datasets::listing;
use nwm_kernels::gpu::cuda::{self, Card, Toolkit};
use nwm_kernels::{Device, Engine, EngineKind};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::cli::DoctorArgs;
use crate::parity::{Case, Errors, fault};
use crate::{Failure, log, self_check};

#[derive(Serialize)]
struct Verdict {
    #[serde(flatten)]
    subject: Subject,
    #[serde(flatten)]
    engine: Engine,
    errors: Errors,
    ok: bool,
    message: String,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Subject {
    File(String),
    Name(String),
}

impl Verdict {
    fn new(subject: Subject, engine: Engine, outcome: Result<Errors>) -> Self {
        let (errors, fault) = match outcome {
            Ok(errors) => (errors.clone(), fault(&errors, engine.precision())),
            Err(error) => (Errors::new(), Some(format!("{error:#}"))),
        };
        let (ok, largest) = (fault.is_none(), errors.values().fold(0.0, |a, &b| b.max(a)));
        Self { subject, engine, errors, ok, message: fault.unwrap_or_else(|| format!("largest error {largest:.1e}")) }
    }

    fn line(&self) -> String {
        let (Subject::File(subject) | Subject::Name(subject)) = &self.subject;
        format!("{:<7}{subject}, {}: {}", if self.ok { "ok" } else { "FAILED" }, self.engine, self.message)
    }
}

pub fn doctor(DoctorArgs { parity, operations, hardware, output }: DoctorArgs) -> Result<()> {
    // Each line is shown at once, so that a device that hangs leaves the lines before.
    let say = |line: &str| if output.json { Ok(()) } else { log::to_stdout(line) };
    say(concat!("nwm ", env!("CARGO_PKG_VERSION")))?;
    let mut found = Map::new();
    for (part, outcome) in parts() {
        let (usable, detail) = outcome.map_or_else(|error| (false, format!("{error:#}")), |detail| (true, detail));
        say(&format!("{part:<9}{}{detail}", if usable { "" } else { "missing: " }))?;
        found.insert(part.into(), json!({ "usable": usable, "detail": detail }));
    }

    let chosen = Engine::choose(hardware.engine.0, hardware.device.0, None);
    let devices = hardware.device.0.map_or(vec![Device::Cpu, Device::Cuda], |device| vec![device]);
    let mut engines = Vec::from_iter(devices.into_iter().flat_map(Engine::available));
    engines.retain(|engine| hardware.engine.0.is_none_or(|kind| kind == engine.kind()));
    let mut verdicts = Vec::new();
    let mut judge = |subject, engine, outcome| say(&verdicts.push_mut(Verdict::new(subject, engine, outcome)).line());
    for file in parity.as_deref().map(case_files).transpose()?.unwrap_or_default() {
        let (case, name) = (Case::open(&file)?, file.display().to_string());
        engines.iter().try_for_each(|&engine| judge(Subject::File(name.clone()), engine, case.run(engine)))?;
    }
    for &engine in &engines {
        let mut judge = |name: &str, outcome| judge(Subject::Name(name.into()), engine, outcome);
        if let Some(word) = operations.as_deref().filter(|_| engine.kind() == EngineKind::Fused) {
            let mut chosen = self_check::operations();
            chosen.retain(|(name, _)| name.contains(word));
            ensure!(!chosen.is_empty(), "no operation has `{word}` in its name");
            chosen.iter().try_for_each(|(name, check)| judge(name, check(engine)))?;
        } else if operations.is_none() && parity.is_none() {
            judge("training", self_check::training(engine))?;
        }
    }

    let failed = verdicts.iter().filter(|verdict| !verdict.ok).count();
    let summary = format!("{} passed, {failed} failed", verdicts.len() - failed);
    let (cases, checks): (Vec<_>, Vec<_>) = verdicts.iter().partition(|it| matches!(it.subject, Subject::File(_)));
    let ok = failed == 0 && chosen.is_ok();
    output.print(&json!({ "ok": ok, "found": Value::Object(found), "cases": cases, "checks": checks }), summary)?;
    ensure!(failed == 0, Failure("a check failed".into()));
    chosen.map(drop)
}

/// Each thing that an engine needs, as it was found or with the way to get it. CUDA's libraries are looked for even
/// without a GPU, so that a login node can show what the others will find.
fn parts() -> Vec<(&'static str, Result<String>)> {
    let (card, shown) = (Card::chosen(), |path: &Path| path.display().to_string());
    let toolkit = Toolkit::find(card.as_ref().map_or(cuda::NEWEST, |card| card.cuda));
    let mut parts = vec![("cpu", Device::Cpu.describe()), ("gpu", card.map(|card| card.to_string()))];
    match toolkit {
        Err(error) => parts.push(("nvrtc", Err(error))),
        Ok(toolkit) => parts.extend([
            ("nvrtc", Ok(shown(&toolkit.nvrtc_path))),
            ("cublasLt", toolkit.blas().map(|(path, _)| shown(path))),
            ("nccl", toolkit.nccl().map(|(path, _)| shown(path))),
            ("headers", toolkit.header_folders().map(|all| Vec::from_iter(all.iter().map(|it| shown(it))).join(", "))),
        ]),
    }
    if let Ok(system) = cuda::System::get() {
        let checks = [("fused", system.check_fused()), ("burn", system.check_burn())];
        parts.extend(checks.map(|(engine, outcome)| (engine, outcome.map(|()| "has what it needs for CUDA".into()))));
    }
    parts
}

fn case_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = listing::in_order(folder)?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "safetensors"));
    ensure!(!files.is_empty(), "{} holds no .safetensors file", folder.display());
    Ok(files)
}
