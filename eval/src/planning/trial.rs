//! Imagining routes, and measuring how near the goal they end.

use anyhow::Result;
use nwm_datasets::draws::{self, Purpose, Stream};
use rand::{RngExt, SeedableRng};

use super::{Candidate, Cost, Plan, Planner, Question, Route, Settled};
use crate::dreamer::{Conventions, Dream, Dreamer, Latent};
use crate::metrics::{Described, squared_distance};

enum Goal {
    Latent(Latent),
    Picture(Described),
}

/// One question being answered.
pub(super) struct Trial<'a, 'b> {
    planner: &'a mut Planner,
    dreamer: &'a mut Dreamer<'b>,
    pub question: &'a Question<'a>,
    goal: Goal,
    pub rng: Stream,
    /// Every candidate meets the same noise, so that their costs differ only by their moves.
    shared_noise: u64,
    tried: Vec<Candidate>,
}

impl<'a, 'b> Trial<'a, 'b> {
    pub fn new(planner: &'a mut Planner, dreamer: &'a mut Dreamer<'b>, question: &'a Question) -> Result<Self> {
        let goal = match planner.search.cost {
            Cost::Latent => Goal::Latent(dreamer.tokenizer.encode(std::slice::from_ref(question.goal))?.remove(0).mean),
            Cost::Metric(_) => Goal::Picture(planner.scorer.describe(vec![question.goal.clone()])?.remove(0)),
        };
        let mut rng = draws::stream(question.seed, Purpose::Candidates, question.number);
        Ok(Self { planner, dreamer, question, goal, shared_noise: rng.random(), rng, tried: Vec::new() })
    }

    fn dream(&mut self, route: &Route, repeat: usize) -> Dream<'a> {
        let noise = match self.dreamer.conventions {
            Conventions::Default => draws::stream(self.shared_noise, Purpose::EvaluationNoise, repeat as u64),
            Conventions::Paper => Stream::from_rng(&mut self.rng),
        };
        Dream { context: self.question.context, moves: route.moves.clone(), noise }
    }

    fn costs(&mut self, routes: &[Route]) -> Result<Vec<f64>> {
        let (Settled { repeats, sampler, .. }, mut costs) = (self.planner.search.clone(), Vec::new());
        let attempts = Vec::from_iter(routes.iter().flat_map(|route| (0..repeats).map(move |repeat| (route, repeat))));
        for attempts in attempts.chunks(self.dreamer.samples_at_once()) {
            let dreams = attempts.iter().map(|&(route, repeat)| self.dream(route, repeat)).collect();
            let ends =
                Vec::from_iter(self.dreamer.roll(sampler, dreams)?.into_iter().filter_map(|mut seen| seen.pop()));
            costs.extend(self.distances(&ends)?);
        }
        Ok(costs.chunks_exact(repeats).map(|costs| costs.iter().sum::<f64>() / repeats as f64).collect())
    }

    fn distances(&mut self, ends: &[Latent]) -> Result<Vec<f64>> {
        let Planner { search, scorer } = self.planner;
        let sign = if search.cost.metric().is_some_and(|metric| metric.higher_is_better()) { -1.0 } else { 1.0 };
        match &self.goal {
            Goal::Latent(goal) => Ok(ends.iter().map(|end| squared_distance(end, goal) / goal.len() as f64).collect()),
            Goal::Picture(goal) => {
                let ends = scorer.describe(self.dreamer.pictures(ends)?)?;
                ends.iter().map(|end| Ok(sign * scorer.score(end, goal)?.values().sum::<f64>())).collect()
            }
        }
    }

    /// Tries `routes`, and returns their places from the best to the worst.
    pub fn order(&mut self, routes: &[Route]) -> Result<Vec<usize>> {
        let (costs, mut order) = (self.costs(routes)?, Vec::from_iter(0..routes.len()));
        order.sort_by(|&a, &b| costs[a].total_cmp(&costs[b]));
        self.tried.extend(
            routes.iter().zip(costs).map(|(route, cost)| Candidate { waypoints: route.waypoints.clone(), cost }),
        );
        Ok(order)
    }

    pub fn conclude(mut self, best: Route) -> Result<Plan> {
        // Scored again, alone, it would round differently and so disagree with the ranking.
        let known = self.tried.iter().filter(|it| it.waypoints == best.waypoints).map(|it| it.cost).reduce(f64::min);
        let cost = known.map_or_else(|| self.costs(std::slice::from_ref(&best)).map(|costs| costs[0]), Ok)?;
        let dream = self.dream(&best, 0);
        let seen = self.dreamer.roll(self.planner.search.picture_sampler, vec![dream])?.remove(0);
        let Question { present, goal, .. } = *self.question;
        let frames = [vec![present.clone()], self.dreamer.pictures(&seen)?, vec![goal.clone()]].concat();
        Ok(Plan { best: Candidate { waypoints: best.waypoints, cost }, candidates: self.tried, frames })
    }
}
