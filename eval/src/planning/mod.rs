//! Finding the path to a goal picture by imagining where candidates lead.

mod constraint;
mod cross_entropy;
mod errors;
mod paper;
mod paths;
mod search;
mod trial;

use anyhow::{Context, Result, ensure};
use image::RgbImage;
use nwm_datasets::cache::Posterior;
use nwm_datasets::plot::{BLUE, GREY, Plot};
use nwm_datasets::pose::{Pose, follow, motions_along};
use nwm_kernels::Engine;
use nwm_models::denoiser::Move;

use crate::dreamer::{Conventions, Dreamer};
use crate::metrics::{Scorer, WeightFiles};
use crate::pictures;
use crate::robot::Robot;
pub use constraint::Constraint;
pub use errors::path_errors;
pub use paper::PaperPrior;
pub use paths::read_paths;
pub use search::{Cost, Search, Settled};
use trial::Trial;

pub struct Question<'a> {
    pub robot: &'a Robot,
    pub context: &'a [Posterior],
    /// These two are at the model's size.
    pub present: &'a RgbImage,
    pub goal: &'a RgbImage,
    pub seed: u64,
    /// Among those of one seed.
    pub number: u64,
}

/// A path, and how far its imagined end is from the goal.
#[derive(Clone)]
pub struct Candidate {
    /// One for each frame, as seen from the start: x is forward and y left, in metres.
    pub waypoints: Vec<Pose>,
    pub cost: f64,
}

pub struct Plan {
    pub best: Candidate,
    /// All that were tried, in order.
    pub candidates: Vec<Candidate>,
    /// The present, what the model imagines along the best path, and the goal.
    pub frames: Vec<RgbImage>,
}

impl Plan {
    /// The candidates in grey and the best in blue, seen from above, over the frames. Also the metres of its grid.
    pub fn picture(&self) -> (RgbImage, f64) {
        let points =
            |it: &Candidate| Vec::from_iter([[0.0; 2]].into_iter().chain(it.waypoints.iter().map(|at| [at.x, at.y])));
        let mut plot = Plot::around(self.candidates.iter().chain([&self.best]).flat_map(points), 392);
        self.candidates.iter().for_each(|candidate| plot.path(points(candidate), GREY, 1));
        plot.path(points(&self.best), BLUE, 3);
        (pictures::sheet(&[vec![plot.image], self.frames.clone()]), plot.grid)
    }
}

/// A path, and the moves that take the model along it.
struct Route {
    waypoints: Vec<Pose>,
    moves: Vec<Move>,
}

impl Route {
    /// In as few moves of at most `stride` frames as may be, and as equal.
    fn along(waypoints: Vec<Pose>, robot: &Robot, stride: Option<usize>) -> Result<Route> {
        let longest = stride.unwrap_or((*robot.offsets.end()).max(1) as usize);
        let (frames, legs) = (waypoints.len(), waypoints.len().div_ceil(longest));
        let pose = |frame: usize| frame.checked_sub(1).map_or(Pose::default(), |at| waypoints[at]);
        let leg = |leg: usize| {
            let [start, end] = [leg, leg + 1].map(|leg| leg * frames / legs);
            robot.check_horizon((end - start) as i64).context("choose another --stride")?;
            Ok(robot.scale.to_model(pose(start).motion_to(pose(end)), (end - start) as i64))
        };
        Ok(Route { moves: (0..legs).map(leg).collect::<Result<_>>()?, waypoints })
    }
}

pub struct Planner {
    pub search: Settled,
    /// Of the cost, if that is a metric.
    scorer: Scorer,
}

impl Planner {
    pub fn new(search: Settled, image_size: usize, files: &WeightFiles, engine: Engine) -> Result<Self> {
        let metric = search.cost.metric();
        metric.map(|metric| metric.check(image_size, 1)).transpose().context("choose another --cost")?;
        Ok(Self { scorer: Scorer::load(metric.as_slice(), files, engine)?, search })
    }

    /// Whether the model can take the search's strides.
    pub fn check(&self, robot: &Robot) -> Result<()> {
        Route::along(vec![Pose::default(); self.search.frames], robot, self.search.stride).map(drop)
    }

    pub fn plan(&mut self, dreamer: &mut Dreamer, question: &Question) -> Result<Plan> {
        self.check(question.robot)?;
        let (search, conventions) = (self.search.clone(), dreamer.conventions);
        let mut trial = Trial::new(self, dreamer, question)?;
        let best = match conventions {
            Conventions::Default => cross_entropy::search(&mut trial, &search)?,
            Conventions::Paper => paper::search(&mut trial, &search)?,
        };
        trial.conclude(best)
    }

    /// The plan's candidates are `paths`, in their order.
    pub fn rank(&mut self, dreamer: &mut Dreamer, question: &Question, paths: &[Vec<Pose>]) -> Result<Plan> {
        ensure!(
            (1..=search::MAX_POPULATION).contains(&paths.len()),
            "there must be 1 to {} candidates",
            search::MAX_POPULATION
        );
        let route = |(number, path): (usize, &Vec<Pose>)| {
            let finite = path.iter().all(|pose| pose.is_finite());
            let fits = (1..=search::MAX_FRAMES).contains(&path.len());
            ensure!(finite && fits, "candidate {number} must have 1 to {} finite waypoints", search::MAX_FRAMES);
            let longest = motions_along(path).iter().map(|step| step.forward.hypot(step.left)).fold(0.0, f64::max);
            question.robot.check_reach(longest).with_context(|| format!("candidate {number}, in metres"))?;
            Route::along(path.clone(), question.robot, self.search.stride)
        };
        let mut routes = paths.iter().enumerate().map(route).collect::<Result<Vec<_>>>()?;
        let mut trial = Trial::new(self, dreamer, question)?;
        let best = trial.order(&routes)?[0];
        trial.conclude(routes.swap_remove(best))
    }

    /// What the search starts from, and so what it has to beat.
    pub fn prior_mean(&self, robot: &Robot, conventions: Conventions) -> Vec<Pose> {
        match conventions {
            Conventions::Default => follow(&robot.prior.mean_drive(self.search.frames)),
            Conventions::Paper => paper::route(PaperPrior::of(robot).mu, robot, self.search.frames).waypoints,
        }
    }
}
