//! The quick suite: one prediction for each of a seeded set of held-out goals, beside two baselines.
//!
//! Copying the last frame shows what ignoring the future scores, and shuffled actions what ignoring the move does.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use image::RgbImage;
use nwm_datasets::cache::Posterior;
use nwm_datasets::draws::{self, Purpose};
use nwm_datasets::{checksum, progress};
use nwm_kernels::ranks::Ranks;
use nwm_kernels::{Device, Engine, EngineFailure, Weights};
use nwm_models::cdit::Cdit;
use nwm_models::denoiser::{Conditions, Denoiser, Move};
use nwm_models::sampler::Sampler;
use serde::{Deserialize, Serialize};

use super::cases::{Case, Cases, TestSet};
use super::sample::Sample;
use super::{Protocol, Report, Suite, hash};
use crate::dreamer::{Conventions, Dream, Dreamer};
use crate::metrics::{Described, Metric, Scorer, WeightFiles};
use crate::pictures;
use crate::tokenizer::Tokenizer;

const CASES_AT_ONCE: usize = 8;
const CASES_PICTURED: usize = 12;

pub struct QuickSettings {
    pub samples: usize,
    pub seed: u64,
    pub sampler: Sampler,
    pub metrics: Vec<Metric>,
    pub weight_files: WeightFiles,
}

pub struct QuickSuite {
    settings: QuickSettings,
    engine: Engine,
    tokenizer: Tokenizer,
    scorer: Scorer,
    cases: Cases,
    /// By frame. These do not depend on the model, so only the first evaluation works them out.
    latents: Vec<Option<Posterior>>,
    described: Vec<Option<Described>>,
}

impl QuickSuite {
    /// Reads every frame and opens every weight file that the suite will need.
    pub fn new(sets: &[TestSet], settings: QuickSettings, tokenizer: Tokenizer, engine: Engine) -> Result<Self> {
        settings
            .metrics
            .iter()
            .try_for_each(|metric| metric.check(tokenizer.image_size, settings.samples / sets.len()))?;
        let cases = Cases::draw(sets, settings.samples, settings.seed, tokenizer.image_size)?;
        let scorer = Scorer::load(&settings.metrics, &settings.weight_files, engine)?;
        let (latents, described) = cases.frames.iter().map(|_| (None, None)).unzip();
        Ok(Self { settings, engine, tokenizer, scorer, cases, latents, described })
    }

    /// Takes one picture through every network, with a copy of the weights as an evaluation makes, so that whatever
    /// would fail one fails now.
    pub fn rehearse(&mut self, model: Cdit, weights: Weights) -> Result<()> {
        // A GPU's memory may run out with a whole batch. On the CPU that would only be slow.
        let on_cpu = self.engine.device() == Device::Cpu;
        let cases = if on_cpu { 1 } else { CASES_AT_ONCE.min(self.settings.samples) };
        let latent = self.tokenizer.encode(&self.cases.frames[..1])?.remove(0).mean;
        let samples = (0..2 * cases).map(|sample| (sample, self.cases.cases[0].moves[0])).collect();
        let conditions =
            Conditions { contexts: latent.repeat(2 * cases * model.context), samples, ..Default::default() };
        Denoiser::new(model, self.engine, weights)?.estimate(
            &conditions,
            &latent.repeat(2 * cases),
            &vec![0.0; 2 * cases],
        )?;
        let described = self.scorer.describe(self.tokenizer.decode(&latent)?)?;
        self.scorer.score(&described[0], &described[0]).map(drop)
    }

    /// The ranks take turns by case, and rank 0 gets the report, unless a signal has cut it short. Whatever goes wrong
    /// on a rank, getting the `weights` included, is rank 0's error, so that the ranks stay in step.
    pub fn run(
        &mut self,
        model: Cdit,
        weights: Result<Weights>,
        step: Option<u64>,
        ranks: &Ranks,
    ) -> Result<Option<Report>> {
        let weights_hash = weights.as_ref().ok().filter(|_| ranks.leads()).map(hash).unwrap_or_default();
        let mut rollouts = None;
        let own = weights.and_then(|weights| {
            let denoiser = &mut Denoiser::new(model, self.engine, weights)?;
            let answers = self.score_share(denoiser, ranks)?;
            rollouts = if ranks.leads() { self.roll_out(denoiser, ranks)? } else { None };
            Ok(answers)
        });
        let message = match own {
            Err(_) if ranks.signal().is_some() => Ok(None),
            Err(error) if ranks.count() == 1 => return Err(error),
            own => own.map(Some).map_err(|error| format!("rank {}: {error:#}", ranks.rank())),
        };
        let Some(shares) = ranks.gather(message)? else { return Ok(None) };
        let shares = shares.into_iter().collect::<Result<Option<Vec<_>>, _>>().map_err(EngineFailure)?;
        let report =
            shares.map(|shares| self.report(shares.into_iter().flatten().collect(), step, weights_hash)).transpose()?;
        Ok(report.map(|report| report.with_rollouts(rollouts)))
    }

    fn report(&self, answers: BTreeMap<usize, Answer>, step: Option<u64>, weights_hash: String) -> Result<Report> {
        let (QuickSettings { sampler, seed, .. }, Cases { cases, frames }) = (&self.settings, &self.cases);
        assert_eq!(answers.len(), cases.len());
        let labels: Vec<_> = cases.iter().map(|case| (&case.label, case.moves)).collect();
        let index_hash = checksum::of_bytes(&serde_json::to_vec(&labels)?);
        let protocol = Protocol {
            name: Suite::Quick.name(),
            suite: Suite::Quick,
            sampler: *sampler,
            seed: *seed,
            weights_hash,
            index_hash,
            search: None,
        };

        let (mut scored, mut rows) = (Vec::new(), Vec::new());
        for (case, Answer { sample, pixels }) in cases.iter().zip(answers.into_values()) {
            let [last, truth] = case.shown().map(|frame| &frames[frame]);
            let prediction = pixels.and_then(|pixels| RgbImage::from_raw(truth.width(), truth.height(), pixels));
            rows.extend(prediction.map(|prediction| vec![last.clone(), truth.clone(), prediction]));
            scored.push(sample);
        }
        Report::new(step, protocol, scored, pictures::sheet(&rows))
    }

    /// By case.
    fn score_share(&mut self, denoiser: &mut Denoiser, ranks: &Ranks) -> Result<Vec<(usize, Answer)>> {
        let own = Vec::from_iter((ranks.rank()..self.settings.samples).step_by(ranks.count()));
        let (bar, mut answers) = (progress::bar_if(ranks.leads(), "Evaluating", own.len()), Vec::new());
        for batch in own.chunks(CASES_AT_ONCE) {
            self.prepare(batch)?;
            for (&case, pair) in batch.iter().zip(self.predict(denoiser, batch, ranks)?.chunks_exact(2)) {
                let shown = self.cases.cases[case].shown();
                let [last, truth] = shown.map(|frame| self.described[frame].as_ref().expect("it was prepared"));
                let label = self.cases.cases[case].label.clone();
                let sample = Sample::of_pictures(label, &self.scorer, truth, [&pair[0], last, &pair[1]])?;
                answers
                    .push((case, Answer { sample, pixels: (case < CASES_PICTURED).then(|| pair[0].image.to_vec()) }));
                bar.inc(1);
            }
        }
        Ok(answers)
    }

    fn prepare(&mut self, batch: &[usize]) -> Result<()> {
        let (cases, frames) = (batch.iter().map(|&case| &self.cases.cases[case]), &self.cases.frames);
        let contexts = cases.clone().flat_map(|case| case.context.iter().copied());
        fill(&mut self.latents, contexts, frames, |images| self.tokenizer.encode(&images))?;
        fill(&mut self.described, cases.flat_map(Case::shown), frames, |images| self.scorer.describe(images))
    }

    /// For each case, what its own move leads to, and then what the wrong one does from the same noise.
    fn predict(&mut self, denoiser: &mut Denoiser, batch: &[usize], ranks: &Ranks) -> Result<Vec<Described>> {
        let dreams = batch.iter().flat_map(|&case| self.cases.cases[case].moves.map(|action| (case, vec![action])));
        let pictures = self.dream(denoiser, dreams.collect(), ranks)?.concat();
        self.scorer.describe(pictures)
    }

    /// An animation of the cases that have a sequel, with the truth above the model's. One that ends early stays.
    fn roll_out(&mut self, denoiser: &mut Denoiser, ranks: &Ranks) -> Result<Option<Vec<u8>>> {
        let cases =
            Vec::from_iter((0..self.settings.samples).filter(|&case| !self.cases.cases[case].sequel.is_empty()));
        self.prepare(&cases)?;
        let dreams =
            cases.iter().map(|&case| (case, self.cases.cases[case].sequel.iter().map(|step| step.1).collect()));
        let (seen, Cases { cases: all, frames }) = (self.dream(denoiser, dreams.collect(), ranks)?, &self.cases);
        let moment = |steps: usize| {
            let pair = |(&case, seen): (&usize, &Vec<RgbImage>)| match steps.min(seen.len()).checked_sub(1) {
                Some(step) => (frames[all[case].sequel[step].0].clone(), seen[step].clone()),
                None => (frames[all[case].shown()[0]].clone(), frames[all[case].shown()[0]].clone()),
            };
            let (truths, predictions) = cases.iter().zip(&seen).map(pair).unzip();
            (pictures::sheet(&[truths, predictions]), if steps == 0 { 0.8 } else { 0.3 })
        };
        seen.iter().map(Vec::len).max().map(|longest| pictures::animation((0..=longest).map(moment))).transpose()
    }

    /// The pictures along each list of moves, from the context of its case.
    fn dream(
        &mut self,
        denoiser: &mut Denoiser,
        dreams: Vec<(usize, Vec<Move>)>,
        ranks: &Ranks,
    ) -> Result<Vec<Vec<RgbImage>>> {
        let context = |case: usize| {
            Vec::from_iter(self.cases.cases[case].context.iter().flat_map(|&at| self.latents[at].clone()))
        };
        let contexts = Vec::from_iter(dreams.iter().map(|dream| context(dream.0)));
        let dreams = dreams.into_iter().zip(&contexts).map(|((case, moves), context)| Dream {
            context,
            moves,
            noise: draws::stream(self.settings.seed, Purpose::EvaluationNoise, case as u64),
        });
        let (dreams, cancelled) = (dreams.collect(), &|| ranks.signal().is_some());
        let mut dreamer =
            Dreamer { denoiser, tokenizer: &mut self.tokenizer, conventions: Conventions::Default, cancelled };
        let seen = dreamer.roll(self.settings.sampler, dreams)?;
        let mut pictures = dreamer.pictures(&seen.concat())?.into_iter();
        Ok(seen.iter().map(|latents| pictures.by_ref().take(latents.len()).collect()).collect())
    }
}

/// One case's scores, and its prediction if it is pictured.
#[derive(Serialize, Deserialize)]
struct Answer {
    sample: Sample,
    pixels: Option<Vec<u8>>,
}

impl Case {
    /// The last frame of the context, and the truth.
    fn shown(&self) -> [usize; 2] {
        [self.context[self.context.len() - 1], self.truth]
    }
}

/// Works out, in one go, those of the `wanted` slots that are empty.
fn fill<T>(
    slots: &mut [Option<T>],
    wanted: impl Iterator<Item = usize>,
    frames: &[RgbImage],
    work: impl FnOnce(Vec<RgbImage>) -> Result<Vec<T>>,
) -> Result<()> {
    let empty: BTreeSet<usize> = wanted.filter(|&frame| slots[frame].is_none()).collect();
    let results = work(empty.iter().map(|&frame| frames[frame].clone()).collect())?;
    empty.into_iter().zip(results).for_each(|(frame, result)| slots[frame] = Some(result));
    Ok(())
}
