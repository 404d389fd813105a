//! One function for each command: it reads the flags, does the job and prints the result.

mod bench;
mod data;
mod doctor;
mod eval;
mod imagine;
mod import;
mod setup;
mod train;

use anyhow::Result;

use crate::cli::{Command, DataCommand};
use crate::serve;

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Train(args) => train::train(args),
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
        Command::Report(args) => train::report(args),
        Command::Init(args) => setup::init(args),
        Command::Schema => setup::schema(),
        Command::Completions { shell } => setup::completions(shell),
        Command::Fetch(args) => setup::fetch(args),
        Command::Doctor(args) => doctor::doctor(args),
        Command::Bench(args) => bench::bench(args),
    }
}
