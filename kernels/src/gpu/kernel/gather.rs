//! Copies that rearrange: attention's heads, and a convolution's patches.

use cubecl::prelude::*;
use nwm_graph::Window;

use super::matrix::{Matrix, Shape, WIDE_LINE, put};

/// Between `[samples·tokens, heads·size]` and `[samples·heads·slots, size and padding]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    pub heads: usize,
    pub size: usize,
    pub tokens: usize,
    pub slots: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gather {
    /// If `extra` is set, the slot after the tokens takes the extra row.
    Split {
        heads: Heads,
        extra: bool,
    },
    /// From slot `first` on.
    Join {
        heads: Heads,
        first: usize,
    },
    Patches(Window),
}

impl Gather {
    /// Elements that stay together.
    pub fn run(self, x: Shape) -> usize {
        match self {
            Gather::Split { heads, .. } | Gather::Join { heads, .. } => heads.size,
            Gather::Patches(_) => x.cols,
        }
    }
}

/// Where an element comes from. With neither flag, it is zero.
#[derive(CubeType)]
struct Origin {
    row: usize,
    col: usize,
    in_x: bool,
    in_extra: bool,
}

#[cube]
pub fn gather(x: &Matrix, extra: &Matrix, out: &mut Matrix, #[comptime] gather: Gather) {
    let at = out.spot();
    if at.row < comptime![out.shape.rows] {
        let mut values = out.zeros();
        // A wide line has one origin; the elements of a narrow one may each have their own.
        let run = comptime![if out.line == WIDE_LINE { WIDE_LINE } else { 1 }];
        #[unroll]
        for part in 0..comptime![out.line / run] {
            let from = origin(at.row, at.col + part, gather, comptime![x.shape.cols]);
            if at.col + part < comptime![out.shape.cols] {
                if from.in_x {
                    put(&mut values, part, &x.read(from.row, from.col), run);
                } else if from.in_extra {
                    put(&mut values, part, &extra.read(0, from.col), run);
                }
            }
        }
        out.write(at.row, at.col, &values);
    }
}

#[cube]
fn origin(row: usize, col: usize, #[comptime] gather: Gather, #[comptime] channels: usize) -> Origin {
    #[comptime]
    match gather {
        Gather::Split { heads, extra } => split(row, col, heads, extra),
        Gather::Join { heads, first } => join(row, col, heads, first),
        Gather::Patches(window) => patch(row, col, window, channels),
    }
}

#[cube]
fn split(row: usize, col: usize, #[comptime] layout: Heads, #[comptime] extra: bool) -> Origin {
    let (head, slot) = (row / layout.slots, row % layout.slots);
    Origin {
        row: head / layout.heads * layout.tokens + slot,
        col: head % layout.heads * layout.size + col,
        in_x: col < layout.size && slot < layout.tokens,
        in_extra: col < layout.size && slot < comptime![layout.tokens + usize::from(extra)],
    }
}

#[cube]
fn join(row: usize, col: usize, #[comptime] layout: Heads, #[comptime] first: usize) -> Origin {
    let head = row / layout.tokens * layout.heads + col / layout.size;
    let row = head * layout.slots + row % layout.tokens + first;
    Origin { row, col: col % layout.size, in_x: true.runtime(), in_extra: false.runtime() }
}

#[cube]
fn patch(row: usize, col: usize, #[comptime] window: Window, #[comptime] channels: usize) -> Origin {
    let side = comptime![window.input_side()];
    let out_side = comptime![window.output_side()];
    let tap = col / channels;
    let y = under_tap(row / out_side % out_side, tap / 3, window);
    let x = under_tap(row % out_side, tap % 3, window);
    let image = row / out_side / out_side;
    Origin {
        row: (image * side + y) * side + x,
        col: col % channels,
        in_x: y < side && x < side,
        in_extra: false.runtime(),
    }
}

/// The input coordinate that a tap reads. Before the first, it wraps round to far beyond the last.
#[cube]
fn under_tap(at: usize, tap: usize, #[comptime] window: Window) -> usize {
    if comptime![matches!(window, Window::Halve(_))] {
        2 * at + tap
    } else if comptime![matches!(window, Window::Double(_))] {
        (at + tap - 1) / 2
    } else {
        at + tap - 1
    }
}
