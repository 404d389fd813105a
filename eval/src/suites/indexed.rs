//! The suites that follow an index: time, rollout and plan. They may take days, so each case is kept as it is done.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nwm_datasets::{atomic, checksum, progress};
use nwm_kernels::ranks::Ranks;
use nwm_models::sampler::Sampler;
use serde::Serialize;
use serde_json::{Value, json};

use super::sample::Sample;
use super::track::{TestData, Track};
use super::{Protocol, Report, Suite, plan, prediction};
use crate::dreamer::{Conventions, Dreamer};
use crate::metrics::{Metric, Scorer};
use crate::pictures;
use crate::planning::{Planner, Settled};

const CASES_PICTURED: usize = 4;

#[derive(Serialize)]
pub struct Settings {
    pub suite: Suite,
    pub conventions: Conventions,
    pub sampler: Sampler,
    pub seed: u64,
    pub metrics: Vec<Metric>,
    /// For the plan suite.
    pub search: Option<Settled>,
    /// The horizons that were asked for.
    pub seconds: Vec<f64>,
    /// The most frames that a default horizon may take.
    pub reach: Option<usize>,
    /// Frames between the moments that an index is drawn from.
    pub stride: usize,
    /// The model's.
    pub context: usize,
    pub image_size: usize,
    /// Cases from each dataset, and how many a rank takes at once. Neither changes a case's scores.
    #[serde(skip)]
    pub samples: Option<usize>,
    #[serde(skip)]
    pub batch_size: usize,
}

pub enum Judge {
    Pictures(Scorer),
    Plans(Planner),
}

pub struct IndexedSuite {
    settings: Settings,
    tracks: Vec<Track>,
}

impl IndexedSuite {
    /// Reads or draws each index, and looks for every frame.
    pub fn open(datasets: Vec<TestData>, settings: Settings) -> Result<Self> {
        let open = |data: TestData| {
            let name = data.name.clone();
            let track = Track::open(data, &settings).with_context(|| format!("cannot evaluate on {name}"))?;
            settings.metrics.iter().try_for_each(|metric| metric.check(settings.image_size, track.cases))?;
            Ok(track)
        };
        Ok(Self { tracks: datasets.into_iter().map(open).collect::<Result<_>>()?, settings })
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.tracks
            .iter()
            .flat_map(|track| track.notes.iter().map(|note| format!("Left out of {}: {note}", track.name)))
    }

    pub fn protocol(&self, weights_hash: String) -> Protocol {
        let Settings { suite, conventions, sampler, seed, ref search, .. } = self.settings;
        let indexes = Vec::from_iter(self.tracks.iter().map(|track| track.index.to_pickle())).concat();
        let name = if conventions == Conventions::Paper { "paper".into() } else { suite.name() };
        let (sampler, search) = (search.as_ref().map_or(sampler, |search| search.sampler), search.clone());
        Protocol { name, suite, sampler, seed, weights_hash, index_hash: checksum::of_bytes(&indexes), search }
    }

    /// All that the suite itself knows to decide a case's scores.
    pub fn identity(&self, protocol: &Protocol) -> Value {
        let tracks = self.tracks.iter().map(|it| {
            let poses = nwm_datasets::trajectory::fingerprint(&it.index.trajectories);
            json!([it.name, it.robot, it.series, poses])
        });
        let data = checksum::of_bytes(Value::from_iter(tracks).to_string().as_bytes());
        json!({ "protocol": protocol, "settings": self.settings, "data": data })
    }

    /// The suite's own files. Its pictures lie beside this folder, where upstream has them.
    pub fn folder(&self, out: &Path) -> PathBuf {
        out.join(self.settings.suite.name())
    }

    /// Takes `out` for the evaluation that `identity` describes, for as long as the returned file is open.
    pub fn claim(&self, out: &Path, identity: &Value) -> Result<File> {
        let (folder, suite) = (self.folder(out), self.settings.suite.name());
        atomic::try_folder(&folder).context("choose another folder with --out")?;
        let (lock, path) = (File::create(folder.join(".lock"))?, folder.join("settings.json"));
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("another evaluation is writing to {}; stop it, or choose another --out", folder.display());
        }
        let json = serde_json::to_vec_pretty(identity)?;
        ensure!(
            fs::read(&path).ok().is_none_or(|earlier| earlier == json),
            "{} holds a {suite} evaluation of other weights, data or settings (see {}); choose another --out",
            out.display(),
            path.display()
        );
        atomic::write_file(&path, &json)?;
        for track in &self.tracks {
            let save = |file| atomic::write_file(&out.join(&track.name).join(file), &track.index.to_pickle());
            track.drawn.map(save).transpose()?;
        }
        Ok(lock)
    }

    fn case_path(&self, out: &Path, track: &Track, id: usize) -> PathBuf {
        self.folder(out).join("cases").join(&track.name).join(format!("{id}.json"))
    }

    fn finished(&self, out: &Path, track: &Track, id: usize) -> Result<Vec<Sample>> {
        let path = self.case_path(out, track, id);
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// For each dataset, the cases that `out` lacks.
    pub fn unfinished(&self, out: &Path) -> Vec<Vec<usize>> {
        let lacking = |track: &Track| (0..track.cases).filter(|&id| self.finished(out, track, id).is_err()).collect();
        self.tracks.iter().map(lacking).collect()
    }

    /// The ranks take turns by case. `out` must be the same folder for all.
    pub fn run(
        &self,
        cases: &[Vec<usize>],
        dreamer: &mut Dreamer,
        judge: &mut Judge,
        out: &Path,
        ranks: &Ranks,
    ) -> Result<()> {
        let own = |ids: &Vec<usize>| Vec::from_iter(ids.iter().copied().skip(ranks.rank()).step_by(ranks.count()));
        let bar = progress::bar_if(ranks.leads(), "Evaluating", cases.iter().map(|ids| own(ids).len()).sum());
        let at_once = if self.settings.suite == Suite::Plan { 1 } else { self.settings.batch_size };
        for (track, ids) in self.tracks.iter().zip(cases) {
            for ids in own(ids).chunks(at_once) {
                let scored = match judge {
                    Judge::Pictures(scorer) => prediction::score(track, ids, &self.settings, (dreamer, scorer), out)?,
                    Judge::Plans(planner) => {
                        vec![vec![plan::score(track, ids[0], &self.settings, (dreamer, planner), out)?]]
                    }
                };
                for (&id, samples) in ids.iter().zip(scored) {
                    atomic::write_file(&self.case_path(out, track, id), &serde_json::to_vec(&samples)?)?;
                    bar.inc(1);
                }
            }
        }
        Ok(())
    }

    /// Sums up the finished cases, and saves that too.
    pub fn report(&self, step: Option<u64>, protocol: Protocol, out: &Path) -> Result<Report> {
        let (mut samples, mut rows) = (Vec::new(), Vec::new());
        for (track, id) in self.tracks.iter().flat_map(|track| (0..track.cases).map(move |id| (track, id))) {
            samples.extend(self.finished(out, track, id)?);
            match self.settings.suite {
                _ if id >= CASES_PICTURED => {}
                Suite::Plan => rows.push(plan::row(track, id, &self.settings, out)?),
                _ => rows.extend(prediction::rows(track, id, &self.settings, out)?),
            }
        }
        let report = Report::new(step, protocol, samples, pictures::sheet(&rows))?;
        for (name, scores) in report.upstream_files() {
            atomic::write_file(&out.join(name), &serde_json::to_vec_pretty(&scores)?)?;
        }
        report.save(&self.folder(out)).map(|()| report)
    }
}
