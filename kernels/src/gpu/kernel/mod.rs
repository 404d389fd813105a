//! The `#[cube]` kernels.
//!
//! A kernel takes nothing but matrices, and every size is compiled in, so a launch is a list of addresses. A thread
//! handles a *line* of a row: eight elements in 16-byte accesses where all its matrices allow that, and otherwise two.

#![allow(clippy::too_many_arguments, reason = "a kernel takes each of its buffers as an argument")]

mod gather;
mod loss;
mod map;
mod matrix;
mod norm;
mod optimizer;
mod product;
mod softmax;
mod sums;

use cubecl::prelude::*;

use super::gemm::Gemm;
pub use gather::{Gather, Heads};
pub use map::Formula;
use matrix::{MatrixExpand, Words};
pub use matrix::{Shape, WIDE_LINE};
pub use norm::Styling;
pub use sums::Runs;

pub const CUBE_THREADS: usize = 128;

/// Each kernel's own comment names its matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Map { formula: Formula, add: bool },
    Gather(Gather),
    Sum { runs: Runs, squared: bool, add: bool },
    GateBackward { runs: Runs, add: bool },
    Norm(Styling),
    NormBackward { styling: Styling, add: bool },
    StyleBackward { styling: Styling, runs: Runs },
    GroupAffine { size: usize, pixels: usize },
    Softmax { keys: usize, size: usize },
    SoftmaxBackward { size: usize },
    Loss { channels: usize, differentiate: bool },
    Optimize,
    Product(Gemm),
}

impl Op {
    pub fn name(self) -> &'static str {
        match self {
            Op::Map { .. } => "map",
            Op::Gather(_) => "gather",
            Op::Sum { .. } => "sum",
            Op::GateBackward { .. } => "gate_backward",
            Op::Norm(_) => "norm",
            Op::NormBackward { .. } => "norm_backward",
            Op::StyleBackward { .. } => "style_backward",
            Op::GroupAffine { .. } => "group_affine",
            Op::Softmax { .. } => "softmax",
            Op::SoftmaxBackward { .. } => "softmax_backward",
            Op::Loss { .. } => "loss",
            Op::Optimize => "optimize",
            Op::Product(_) => "product",
        }
    }
}

/// An operation at one set of shapes: what is compiled.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    op: Op,
    shapes: Vec<Shape>,
    line: usize,
}

impl Kernel {
    pub(super) fn new(op: Op, shapes: Vec<Shape>, all_wide: bool) -> Self {
        let by_element = match op {
            Op::GroupAffine { .. } | Op::Loss { .. } | Op::Product(_) => true,
            Op::Gather(gather) => !gather.run(shapes[0]).is_multiple_of(WIDE_LINE),
            _ => false,
        };
        Self { op, shapes, line: if all_wide && !by_element { WIDE_LINE } else { 2 } }
    }

    /// Prefixed, because CUDA has functions called `norm` and the like.
    pub fn entry_point(&self) -> String {
        format!("nwm_{}", self.op.name())
    }

    /// `plane` is the number of threads that the device runs in lockstep.
    pub(super) fn cubes(&self, plane: usize) -> usize {
        let last = self.shapes[self.shapes.len() - 1];
        let threads = match self.op {
            // A plane takes a row, or a sample.
            Op::Norm(_) | Op::NormBackward { .. } | Op::Softmax { .. } | Op::SoftmaxBackward { .. } => {
                last.rows * plane
            }
            Op::Loss { .. } => self.shapes[3].rows * plane,
            Op::Optimize => self.shapes[0].lines(self.line),
            _ => last.lines(self.line),
        };
        threads.div_ceil(CUBE_THREADS)
    }

    pub(super) fn define(&self, plane: usize) -> KernelDefinition {
        let settings =
            KernelSettings::default().cube_dim(CubeDim::new_1d(CUBE_THREADS as u32)).kernel_name(self.entry_point());
        let (mut builder, line) = (KernelBuilder::default(), self.line);
        settings.address_type.register(&mut builder.scope);
        builder.scope.register_size::<Words>(line / 2);
        let bind = |&shape| {
            let words =
                Array::<Vector<u32, Words>>::expand_output(&ArrayCompilationArg { inplace: None }, &mut builder);
            MatrixExpand { words, shape, line }
        };
        let mut matrices = self.shapes.iter().map(bind).collect::<Vec<_>>().into_iter();
        let (scope, mut m) = (&mut builder.scope, || matrices.next().expect("the kernel was given all its matrices"));
        match self.op {
            Op::Map { formula, add } => map::map::expand(scope, m(), m(), m(), m(), formula, add),
            Op::Gather(gather) => gather::gather::expand(scope, m(), m(), m(), gather),
            Op::Sum { runs, squared, add } => sums::sum::expand(scope, m(), m(), runs, squared, add),
            Op::GateBackward { runs, add } => sums::gate_backward::expand(scope, m(), m(), m(), m(), m(), runs, add),
            Op::Norm(styling) => norm::norm::expand(scope, m(), m(), m(), m(), m(), styling, plane),
            Op::NormBackward { styling, add } => {
                norm::norm_backward::expand(scope, m(), m(), m(), m(), m(), m(), styling, add, plane)
            }
            Op::StyleBackward { styling, runs } => {
                norm::style_backward::expand(scope, m(), m(), m(), m(), m(), m(), styling, runs)
            }
            Op::GroupAffine { size, pixels } => {
                norm::group_affine::expand(scope, m(), m(), m(), m(), m(), m(), size, pixels)
            }
            Op::Softmax { keys, size } => softmax::softmax::expand(scope, m(), m(), keys, size, plane),
            Op::SoftmaxBackward { size } => softmax::softmax_backward::expand(scope, m(), m(), size, plane),
            Op::Loss { channels, differentiate } => {
                loss::loss::expand(scope, m(), m(), m(), m(), m(), m(), channels, differentiate, plane)
            }
            Op::Optimize => optimizer::optimize::expand(scope, m(), m(), m(), m(), m(), m(), m(), m()),
            Op::Product(gemm) => product::product::expand(scope, m(), m(), m(), m(), gemm),
        }
        assert!(matrices.next().is_none(), "{:?} was given too many matrices", self.op);
        builder.build(settings)
    }
}
