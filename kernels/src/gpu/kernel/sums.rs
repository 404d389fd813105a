//! Sums down columns. A few threads share one line of one chunk of a group's rows.

use cubecl::prelude::*;
use nwm_graph::Activation;

use super::map::slope;
use super::matrix::{Matrix, put, take};

pub const SUM_THREADS: usize = 256;
/// Rows that a thread has on their way at once.
const AT_ONCE: usize = 8;

/// Groups of `count` rows. Row `i` of group `g` is `g·group_step + i·row_step`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Runs {
    pub groups: usize,
    count: usize,
    group_step: usize,
    row_step: usize,
}

impl Runs {
    pub fn consecutive(rows: usize, groups: usize) -> Self {
        Self { groups, count: rows / groups, group_step: rows / groups, row_step: 1 }
    }

    pub fn interleaved(rows: usize, groups: usize) -> Self {
        Self { groups, count: rows / groups, group_step: 1, row_step: groups }
    }

    /// A short group is one chunk, which spares a launch. A long one has enough to fill the GPU.
    fn chunk_rows(self) -> usize {
        if self.count <= 512 { self.count } else { 128 }
    }

    /// In each group.
    pub fn chunks(self) -> usize {
        self.count.div_ceil(self.chunk_rows())
    }

    /// The threads that share a line.
    pub fn sharers(self) -> usize {
        self.chunk_rows().div_ceil(AT_ONCE).next_power_of_two().min(16)
    }
}

/// What is added up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    Plain,
    Square,
    /// `x` times the slope at `a`, which also goes to `passed`.
    Sloped(Activation),
    /// `x · a`, while `x` times the group's row of `gate` goes to `passed`, or is added to it.
    Gated {
        add: bool,
    },
}

impl Term {
    fn activation(self) -> Option<Activation> {
        if let Term::Sloped(activation) = self { Some(activation) } else { None }
    }

    fn passes(self) -> bool {
        matches!(self, Term::Sloped(_) | Term::Gated { .. })
    }
}

/// A row of `out` for each chunk.
#[cube]
pub fn sum(
    x: &Matrix,
    a: &Matrix,
    gate: &Matrix,
    passed: &mut Matrix,
    out: &mut Matrix,
    #[comptime] runs: Runs,
    #[comptime] term: Term,
    #[comptime] add: bool,
) {
    let (line, sharers) = (comptime![out.line], comptime![runs.sharers()]);
    let across = comptime![SUM_THREADS / sharers];
    let at_once = comptime![runs.chunk_rows().div_ceil(sharers).min(if term.passes() { AT_ONCE / 2 } else { AT_ONCE })];
    let (at, sharer) = (out.spot_of(CUBE_POS * across + UNIT_POS as usize % across), UNIT_POS as usize / across);
    let mut totals = out.zeros();
    if at.row < comptime![out.shape.rows] {
        let (group, start) =
            (at.row / comptime![runs.chunks()], at.row % comptime![runs.chunks()] * comptime![runs.chunk_rows()]);
        let end = usize::min(start + comptime![runs.chunk_rows()], comptime![runs.count].runtime());
        for first in range_stepped(start + sharer, end, comptime![sharers * at_once].runtime()) {
            let mut xs = Array::<f32>::new(comptime![at_once * line]);
            let mut others = Array::<f32>::new(comptime![at_once * line]);
            #[unroll]
            for n in 0..at_once {
                let row = group * runs.group_step + usize::min(first + n * sharers, end - 1) * runs.row_step;
                put(&mut xs, n, &x.read(row, at.col), line);
                if comptime![term.passes()] {
                    put(&mut others, n, &a.read(row, at.col), line);
                }
            }
            #[unroll]
            for n in 0..at_once {
                let mut values = take(&xs, n, line);
                let counts = first + n * sharers < end;
                #[unroll]
                for i in 0..line {
                    if comptime![term == Term::Square] {
                        values[i] *= values[i];
                    } else if comptime![term.activation().is_some()] {
                        values[i] *= slope(others[n * line + i], comptime![term.activation()]);
                    } else if comptime![term.passes()] {
                        values[i] *= others[n * line + i];
                    }
                    totals[i] += select(counts, values[i], 0.0);
                }
                if comptime![matches!(term, Term::Gated { .. })] {
                    let gates = gate.read(group, at.col);
                    #[unroll]
                    for i in 0..line {
                        values[i] = xs[n * line + i] * gates[i];
                    }
                }
                if comptime![term.passes()] {
                    let row = group * runs.group_step + (first + n * sharers) * runs.row_step;
                    if counts {
                        passed.store(row, at.col, &mut values, comptime![term == Term::Gated { add: true }]);
                    }
                }
            }
        }
    }
    if comptime![sharers > 1] {
        gather_shares(&mut totals, line, sharers);
    }
    if at.row < comptime![out.shape.rows] && sharer == 0 {
        out.store(at.row, at.col, &mut totals, add);
    }
}

/// Into the totals of each line's first sharer.
#[cube]
fn gather_shares(totals: &mut Array<f32>, #[comptime] line: usize, #[comptime] sharers: usize) {
    let (thread, across) = (UNIT_POS as usize, comptime![SUM_THREADS / sharers]);
    let mut shares = SharedMemory::<f32>::new(comptime![SUM_THREADS * line]);
    #[unroll]
    for i in 0..line {
        shares[i * SUM_THREADS + thread] = totals[i];
    }
    sync_cube();
    if thread < across {
        for sharer in 1..sharers {
            #[unroll]
            for i in 0..line {
                totals[i] += shares[i * SUM_THREADS + sharer * across + thread];
            }
        }
    }
}
