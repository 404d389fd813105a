//! `nwm train` and `nwm report`.

use anyhow::Result;
use nwm_eval::suites::PICTURES_FILE;
use serde_json::json;

use super::eval;
use crate::cli::{ReportArgs, TrainArgs};
use crate::config::Config;
use crate::train::{Finished, start};
use crate::{launch, report};

pub fn train(args: TrainArgs) -> Result<()> {
    let config = Config::read(args.config(), &args.overrides())?;
    let finished = launch::with_team(config.timeouts, args.nproc, |team| {
        let engine = args.hardware.engine(config.precision, Some(&team.ranks))?;
        let (run, learner) = start(config, engine, team, args.allow_changes)?;
        Ok(Some(run.train(learner)?).filter(|_| team.ranks.leads()))
    });
    let Some(Finished { step, checkpoint, report: page, evaluation }) = finished? else { return Ok(()) };

    let (report, pictures) = evaluation.map(|(report, folder)| (report, folder.join(PICTURES_FILE))).unzip();
    let mut text = format!("Trained to step {step}: {}", checkpoint.display());
    if let (Some(report), Some(pictures)) = (&report, &pictures) {
        text += &format!("\n{}", eval::summary(report, pictures));
    }
    text += &format!("\nReport: {}", page.display());
    args.output.print(
        &json!({ "step": step, "checkpoint": checkpoint, "report": page, "pictures": pictures, "eval": report }),
        text,
    )
}

pub fn report(ReportArgs { runs, out, output }: ReportArgs) -> Result<()> {
    let out = out.unwrap_or_else(|| {
        if let [run] = &runs[..] { run.join(report::REPORT_FILE) } else { report::REPORT_FILE.into() }
    });
    report::write(&runs, &out)?;
    output.print(&json!({ "report": out }), format!("Wrote {}", out.display()))
}
