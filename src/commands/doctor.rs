//! `nwm doctor`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nwm_kernels::{Device, Engine};
use serde::Serialize;
use serde_json::json;

use crate::cli::DoctorArgs;
use crate::config::Auto;
use crate::parity::{Case, Errors, failures};
use crate::{Failure, self_check};

#[derive(Serialize)]
struct Verdict {
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<PathBuf>,
    #[serde(flatten)]
    engine: Engine,
    errors: Errors,
    ok: bool,
    message: String,
}

impl Verdict {
    fn new(file: Option<&Path>, engine: Engine, outcome: Result<Errors>) -> Self {
        let (errors, problem) = match outcome {
            Ok(errors) => {
                let failed = failures(&errors, engine.precision());
                let failed: Vec<_> =
                    failed.iter().map(|name| format!("{name} is off by {:.1e}", errors[name])).collect();
                (errors, (!failed.is_empty()).then(|| failed.join(", ")))
            }
            Err(error) => (Errors::new(), Some(format!("{error:#}"))),
        };
        let ok = problem.is_none();
        let message =
            problem.unwrap_or_else(|| format!("largest error {:.1e}", errors.values().fold(0.0, |a, &b| b.max(a))));
        Self { file: file.map(Into::into), engine, errors, ok, message }
    }

    fn line(&self) -> String {
        let file = self.file.as_ref().map(|file| format!("{}, ", file.display())).unwrap_or_default();
        format!("{:<7}{file}{}: {}", if self.ok { "ok" } else { "FAILED" }, self.engine, self.message)
    }
}

pub fn doctor(DoctorArgs { parity, hardware, output }: DoctorArgs) -> Result<()> {
    let (mut lines, mut devices) = (vec![format!("nwm {}", env!("CARGO_PKG_VERSION"))], json!({}));
    for (name, device) in [("cpu", Device::Cpu), ("cuda", Device::Cuda)] {
        let (usable, detail) =
            device.describe().map_or_else(|error| (false, format!("{error:#}")), |found| (true, found));
        lines.push(format!("{name}: {}{detail}", if usable { "" } else { "not usable: " }));
        devices[name] = json!({ "usable": usable, "detail": detail });
    }
    let chosen = hardware.engine(Auto(None));
    let mut engines = Engine::available();
    engines.retain(|it| {
        hardware.device.0.is_none_or(|d| d == it.device()) && hardware.engine.0.is_none_or(|k| k == it.kind())
    });

    let mut verdicts = Vec::new();
    for file in parity.as_deref().map(case_files).transpose()?.unwrap_or_default() {
        let case = Case::open(&file)?;
        verdicts.extend(engines.iter().map(|&engine| Verdict::new(Some(&file), engine, case.run(engine))));
    }
    if parity.is_none() {
        verdicts.extend(engines.iter().map(|&engine| Verdict::new(None, engine, self_check::run(engine))));
    }
    lines.extend(verdicts.iter().map(Verdict::line));
    let (passed, key) = (verdicts.iter().all(|verdict| verdict.ok), if parity.is_some() { "cases" } else { "engines" });
    output.print(&json!({ "ok": passed && chosen.is_ok(), "devices": devices, key: verdicts }), lines.join("\n"))?;
    ensure!(passed, Failure("a check failed".into()));
    chosen.map(drop)
}

fn case_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))?;
    let mut files = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "safetensors"));
    files.sort();
    ensure!(!files.is_empty(), "{} holds no .safetensors file", folder.display());
    Ok(files)
}
