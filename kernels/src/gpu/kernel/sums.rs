//! Sums down columns. A thread adds up one line over one chunk of a group's rows.

use cubecl::prelude::*;

use super::matrix::Matrix;

const CHUNK_ROWS: usize = 32;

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

    /// In each group.
    pub fn chunks(self) -> usize {
        self.count.div_ceil(CHUNK_ROWS)
    }
}

/// The rows of a group that make one row of partial sums.
#[derive(CubeType)]
pub struct Chunk {
    pub group: usize,
    pub first: usize,
    pub end: usize,
}

#[cube]
pub fn chunk(index: usize, #[comptime] runs: Runs) -> Chunk {
    let chunks = comptime![runs.chunks()];
    let first = index % chunks * CHUNK_ROWS;
    let end = first + CHUNK_ROWS;
    Chunk { group: index / chunks, first, end: select(end < runs.count, end, runs.count.runtime()) }
}

#[cube]
pub fn sum(x: &Matrix, out: &mut Matrix, #[comptime] runs: Runs, #[comptime] squared: bool, #[comptime] add: bool) {
    let at = out.spot();
    if at.row < comptime![out.shape.rows] {
        let chunk = chunk(at.row, runs);
        let mut totals = out.zeros();
        for item in chunk.first..chunk.end {
            let values = x.read(chunk.group * runs.group_step + item * runs.row_step, at.col);
            #[unroll]
            for i in 0..out.line {
                totals[i] += if squared { values[i] * values[i] } else { values[i] };
            }
        }
        out.store(at.row, at.col, &mut totals, add);
    }
}

#[cube]
pub fn gate_backward(
    d_out: &Matrix,
    gate: &Matrix,
    branch: &Matrix,
    d_branch: &mut Matrix,
    d_gate_parts: &mut Matrix,
    #[comptime] runs: Runs,
    #[comptime] add: bool,
) {
    let at = d_gate_parts.spot();
    if at.row < comptime![d_gate_parts.shape.rows] {
        let chunk = chunk(at.row, runs);
        let gates = gate.read(chunk.group, at.col);
        let mut totals = gate.zeros();
        for token in chunk.first..chunk.end {
            let row = chunk.group * runs.group_step + token;
            let mut d = d_out.read(row, at.col);
            let branches = branch.read(row, at.col);
            #[unroll]
            for i in 0..gate.line {
                totals[i] += d[i] * branches[i];
                d[i] *= gates[i];
            }
            d_branch.store(row, at.col, &mut d, add);
        }
        d_gate_parts.write(at.row, at.col, &totals);
    }
}
