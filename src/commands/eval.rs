//! `nwm eval` and `nwm compare`.

use std::path::Path;

use anyhow::{Result, ensure};
use nwm_eval::compare::{self, Comparison};
use nwm_eval::metrics::{Metric, Scorer};
use nwm_eval::suites::{PICTURES_FILE, Report};
use serde_json::json;

use crate::cli::{CompareArgs, EvalArgs, Evaluation};
use crate::config::Auto;
use crate::{Evaluated, evaluate, hub};

pub fn eval(EvalArgs { evaluation, model, search }: EvalArgs) -> Result<()> {
    let evaluation = Evaluation { search: search.with(&model.options.sampling), ..evaluation };
    let Some(Evaluated { report, folder }) = evaluate(&model.checkpoint, &model.options, &evaluation)? else {
        return Ok(());
    };
    model.output.print(&report, summary(&report, &folder.join(PICTURES_FILE)))
}

pub fn summary(report: &Report, pictures: &Path) -> String {
    format!("{report}\nPictures ({}): {}", report.protocol.suite.picture_layout(), pictures.display())
}

pub fn compare(args: CompareArgs) -> Result<()> {
    let pairs = compare::pairs(&args.a, &args.b)?;
    ensure!(pairs.len() > 1 || !args.metrics.contains(&Metric::Fid), "fid compares two folders of 2 pictures or more");
    let (files, engine) = (hub::weight_files(args.metric_weights.as_deref()), args.hardware.engine(Auto(None), None)?);
    let Comparison { overall, by_name } = compare::score(&pairs, &mut Scorer::load(&args.metrics, &files, engine)?)?;
    let (mut json, mut text) = (json!({ "pairs": pairs.len() }), format!("pairs: {}", pairs.len()));
    for (metric, score) in overall {
        text += &format!("\n{metric}: {score:.5}");
        json[metric] = score.into();
    }
    for (name, scores) in &by_name {
        text += &format!(
            "\n{name}.png:{}",
            String::from_iter(scores.iter().map(|(metric, score)| format!(" {metric} {score:.5}")))
        );
        json["by_name"][name] = json!(scores);
    }
    args.output.print(&json, text)
}
