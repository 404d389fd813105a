//! What a GPU is asked to do, in order.

use nwm_graph::Buffer;

use super::gemm::Product;
use super::kernel::{Kernel, Op, Shape, WIDE_LINE};
use crate::Precision;
use crate::ranks::Exchange;

/// Kernels are handed addresses that are multiples of this, which every API accepts. The rest is compiled in.
pub const BINDING_ALIGNMENT: usize = 256;

/// One allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// Activations and temporaries. All networks share it, since none needs it between calls.
    Arena,
    State(Buffer),
    RoundedWeights,
    /// A network's running loss, its optimizer's settings and its reports.
    Tally,
}

/// A row-major matrix in device memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Operand {
    pub space: Space,
    /// In bytes.
    pub start: usize,
    pub precision: Precision,
    pub rows: usize,
    pub cols: usize,
    /// In elements.
    pub stride: usize,
}

impl Operand {
    /// Float32, with no gap between rows.
    pub(super) const fn dense(space: Space, start: usize, [rows, cols]: [usize; 2]) -> Self {
        Self { space, start, precision: Precision::F32, rows, cols, stride: cols }
    }

    pub(super) fn shape(self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    pub(super) fn columns(self, first: usize, cols: usize) -> Self {
        Self { start: self.start + first * self.precision.bytes(), cols, ..self }
    }

    /// With the padding of its rows.
    pub(super) fn padded(self) -> Self {
        Self { cols: self.stride, ..self }
    }

    /// The same numbers in bf16, if they are at hand.
    pub(super) fn rounded(self) -> Option<Self> {
        let copy = Self { space: Space::RoundedWeights, start: self.start / 2, precision: Precision::Bf16, ..self };
        match self.space {
            Space::State(Buffer::Weights) => Some(copy),
            _ => Some(self).filter(|_| self.precision == Precision::Bf16),
        }
    }

    /// Whether it can be read and written 16 bytes at a time.
    pub(super) fn is_wide(self) -> bool {
        let offset = self.start / self.precision.bytes();
        [offset, self.cols, self.stride].iter().all(|elements| elements.is_multiple_of(WIDE_LINE))
    }

    /// The address to bind, and what a kernel needs to know beyond it.
    pub(super) fn binding(self) -> ((Space, usize), Shape) {
        let Self { space, start, precision, rows, cols, stride } = self;
        let (beyond, rounded) = (start % BINDING_ALIGNMENT, precision == Precision::Bf16);
        ((space, start - beyond), Shape { rounded, offset: beyond / precision.bytes(), rows, cols, stride })
    }
}

pub struct Launch {
    pub kernel: Kernel,
    /// One for each of the kernel's matrices.
    pub addresses: Vec<(Space, usize)>,
}

impl Launch {
    pub(super) fn new(op: Op, operands: &[Operand]) -> Self {
        let (addresses, shapes) = operands.iter().map(|operand| operand.binding()).unzip();
        Self { kernel: Kernel::new(op, shapes, operands.iter().all(|operand| operand.is_wide())), addresses }
    }
}

pub enum Action {
    Launch(Launch),
    Multiply(Product),
    /// Starts on a dense span, behind the calls that follow.
    Exchange(Exchange, Operand),
    AwaitExchanges,
}

pub struct Call {
    /// For errors and profiles.
    pub name: String,
    pub action: Action,
}

pub struct Program {
    pub calls: Vec<Call>,
    /// Where the inputs are to be put and where the output is left, all dense.
    pub(super) inputs: Vec<Operand>,
    pub(super) output: Option<Operand>,
    pub arena_bytes: usize,
}

impl Program {
    pub fn kernels(&self) -> impl Iterator<Item = &Kernel> {
        self.calls.iter().filter_map(|call| match &call.action {
            Action::Launch(launch) => Some(&launch.kernel),
            _ => None,
        })
    }
}
