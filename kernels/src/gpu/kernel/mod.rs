//! The `#[cube]` kernels.
//!
//! A kernel takes nothing but matrices, and every size is compiled in, so a launch is a list of addresses. A thread
//! handles a *line* of a row: eight elements in 16-byte accesses where all its matrices allow that, and otherwise two.

#![allow(clippy::too_many_arguments, reason = "a kernel takes each of its buffers as an argument")]

mod attention;
mod gather;
mod group_norm;
mod loss;
mod map;
mod matrix;
mod norm;
mod optimizer;
mod product;
mod ptx;
mod softmax;
mod sums;
mod sweep;

use cubecl::prelude::*;

use super::gemm::Gemm;
pub use gather::{Gather, Heads};
pub use map::Formula;
use matrix::{MatrixExpand, Words};
pub use matrix::{Shape, WIDE_LINE};
pub use norm::Styling;
pub use ptx::assemble;
use sums::SUM_THREADS;
pub use sums::{Runs, Term};
pub use sweep::{Course, Part, Side};

/// The most that a cube may have, on any device.
pub const MAX_THREADS: usize = 1024;

/// What a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Chip {
    /// The threads that run in lockstep.
    pub plane: usize,
    /// Of an NVIDIA GPU: 90 for sm_90.
    pub capability: Option<u32>,
}

impl Chip {
    /// Its products by four warps at once exist on no other generation.
    pub fn is_hopper(self) -> bool {
        self.capability == Some(90)
    }
}

/// Each kernel's own comment names its matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Map { formula: Formula, add: bool },
    Gather(Gather),
    Sum { runs: Runs, term: Term, add: bool },
    Norm(Styling),
    NormBackward { styling: Styling, add: bool },
    Attention(Course),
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
            Op::Norm(_) => "norm",
            Op::NormBackward { .. } => "norm_backward",
            Op::Attention(Course { part: Part::Forward, .. }) => "attend",
            Op::Attention(Course { part: Part::QueryGradient, .. }) => "query_gradient",
            Op::Attention(Course { part: Part::KeyGradient, .. }) => "key_gradient",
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

    /// In each cube.
    pub(super) fn threads(&self, chip: Chip) -> usize {
        match self.op {
            Op::Norm(_) | Op::NormBackward { .. } => {
                self.shapes[0].cols.div_ceil(self.line).next_multiple_of(chip.plane)
            }
            Op::Sum { .. } => SUM_THREADS,
            Op::Attention(course) => course.threads(),
            _ => 128,
        }
    }

    /// The cubes that one multiprocessor must have registers for, if that is not left to the compiler.
    pub(super) fn residents(&self, chip: Chip) -> Option<usize> {
        match self.op {
            Op::Attention(course) => Some(course.residents(chip)),
            _ => None,
        }
    }

    pub(super) fn cubes(&self, chip: Chip) -> usize {
        let last = self.shapes[self.shapes.len() - 1];
        let threads = match self.op {
            Op::Norm(styling) | Op::NormBackward { styling, .. } => {
                return last.rows / styling.tokens * styling.bands();
            }
            Op::Attention(course) => return course.cubes(),
            // A plane takes a row, or a sample.
            Op::Softmax { .. } | Op::SoftmaxBackward { .. } => last.rows * chip.plane,
            Op::Loss { .. } => self.shapes[3].rows * chip.plane,
            Op::Sum { runs, .. } => last.lines(self.line) * runs.sharers(),
            Op::Product(gemm) => Shape { rows: gemm.batch * gemm.bands(), ..last }.lines(self.line),
            Op::Optimize => self.shapes[0].lines(self.line),
            _ => last.lines(self.line),
        };
        threads.div_ceil(self.threads(chip))
    }

    pub(super) fn define(&self, chip: Chip) -> KernelDefinition {
        let (threads, plane) = (CubeDim::new_1d(self.threads(chip) as u32), chip.plane);
        let settings = KernelSettings::default().cube_dim(threads).kernel_name(self.entry_point());
        let (mut builder, line) = (KernelBuilder::default(), self.line);
        settings.address_type.register(&mut builder.scope);
        builder.scope.register_size::<Words>(line / 2);
        let bind = |&shape| {
            let words =
                Array::<Vector<u32, Words>>::expand_output(&ArrayCompilationArg { inplace: None }, &mut builder);
            MatrixExpand { words, shape, line, chip }
        };
        let mut matrices = self.shapes.iter().map(bind).collect::<Vec<_>>().into_iter();
        let (scope, mut m) = (&mut builder.scope, || matrices.next().expect("the kernel was given all its matrices"));
        match self.op {
            Op::Map { formula, add } => map::map::expand(scope, m(), m(), m(), m(), formula, add),
            Op::Gather(gather) => gather::gather::expand(scope, m(), m(), m(), gather),
            Op::Sum { runs, term, add } => sums::sum::expand(scope, m(), m(), m(), m(), m(), runs, term, add),
            Op::Norm(styling) => norm::norm::expand(scope, m(), m(), m(), m(), m(), m(), m(), m(), styling),
            Op::NormBackward { styling, add } => norm::norm_backward::expand(
                scope,
                m(),
                m(),
                m(),
                m(),
                m(),
                m(),
                m(),
                m(),
                m(),
                m(),
                m(),
                m(),
                styling,
                add,
            ),
            Op::Attention(course @ Course { part: Part::Forward, .. }) => {
                attention::attend::expand(scope, m(), m(), m(), m(), m(), m(), m(), course, chip)
            }
            Op::Attention(course @ Course { part: Part::QueryGradient, .. }) => {
                attention::query_gradient::expand(scope, m(), m(), m(), m(), m(), m(), m(), m(), m(), m(), course, chip)
            }
            Op::Attention(course @ Course { part: Part::KeyGradient, .. }) => attention::key_gradient::expand(
                scope,
                m(),
                m(),
                m(),
                m(),
                m(),
                m(),
                m(),
                m(),
                m(),
                m(),
                m(),
                course,
                chip,
            ),
            Op::GroupAffine { size, pixels } => {
                group_norm::group_affine::expand(scope, m(), m(), m(), m(), m(), m(), size, pixels)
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
