//! One function for each command: it reads the flags, does the job and prints the result.

mod bench;
mod data;
mod doctor;
mod eval;
mod imagine;
mod import;
mod setup;

use anyhow::Result;
use nwm_eval::metrics::Scorer;
use nwm_eval::suites::PICTURES_FILE;
use nwm_kernels::{Device, Engine};
use nwm_models::tensor_file::TensorFile;
use nwm_models::vae::{VaeConfig, WEIGHTS_FILE};
use serde_json::json;

use crate::cli::{Command, ConfigArgs, DataCommand, ReportArgs, TrainArgs};
use crate::config::Config;
use crate::train::{Finished, start};
use crate::{hub, launch, report, serve};

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Train(args) => train(args),
        Command::Eval(args) => eval::eval(args),
        Command::Predict(args) => imagine::predict(args),
        Command::Plan(args) => imagine::plan(args),
        Command::Export(args) => imagine::export(args),
        Command::Compare(args) => eval::compare(args),
        Command::Data(DataCommand::Import(args)) => import::import(args),
        Command::Data(DataCommand::Check(args)) => data::check(args),
        Command::Data(DataCommand::Encode(args)) => data::encode(args),
        Command::Data(DataCommand::Synth(args)) => data::synth(args),
        Command::Serve(args) => serve::serve(args),
        Command::Report(args) => report(args),
        Command::Init(args) => setup::init(args),
        Command::Schema => setup::schema(),
        Command::Completions { shell } => setup::completions(shell),
        Command::Fetch(args) => fetch(args),
        Command::Doctor(args) => doctor::doctor(args),
        Command::Bench(args) => bench::bench(args),
    }
}

fn train(args: TrainArgs) -> Result<()> {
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

fn report(ReportArgs { runs, out, output }: ReportArgs) -> Result<()> {
    let out = out.unwrap_or_else(|| {
        if let [run] = &runs[..] { run.join(report::REPORT_FILE) } else { report::REPORT_FILE.into() }
    });
    report::write(&runs, &out)?;
    output.print(&json!({ "report": out }), format!("Wrote {}", out.display()))
}

fn fetch(args: ConfigArgs) -> Result<()> {
    let config = Config::read(&args.config, &args.overrides.set)?;
    let files = hub::weight_files(config.eval.weights_dir.as_deref());
    Scorer::load(&config.eval.metrics, &files, Engine::choose(None, Some(Device::Cpu), None)?)?;
    let Some(folder) = hub::vae_folder(&config.tokenizer)? else {
        return args
            .output
            .print(&json!({ "tokenizer": null }), "This config needs no VAE, and its metrics have their weights");
    };
    VaeConfig::read(&folder)?;
    TensorFile::open(&folder.join(WEIGHTS_FILE))?;
    args.output.print(&json!({ "tokenizer": folder }), format!("The VAE is in {}", folder.display()))
}
