//! Finds a plan's views in host memory, and calls the kernel of each step.

use super::matrix::Matrix;
use super::{attention, convolution, elementwise, loss, norm, product, tasks};
use crate::plan::{Place, Plan, Step, View};
use crate::profile;

/// Each buffer as one row.
pub struct Memory<'a> {
    pub arena: Matrix<'a>,
    pub weights: Matrix<'a>,
    pub rounded_weights: Option<Matrix<'a>>,
    pub gradients: Matrix<'a>,
}

impl<'a> Memory<'a> {
    fn find(&self, plan: &Plan, view: View) -> Matrix<'a> {
        let (buffer, start) = match view.place {
            Place::Scratch(buffer) => (self.arena, plan.offsets[buffer]),
            Place::Weights => (self.weights, 0),
            Place::RoundedWeights => (self.rounded_weights.expect("a bf16 engine rounds its weights"), 0),
            Place::Gradients => (self.gradients, 0),
        };
        buffer.carve(start + view.offset * view.precision.bytes(), view.precision, [view.rows, view.cols], view.stride)
    }

    /// `after` is told the number of each step that is done.
    pub fn run(&self, plan: &Plan, inputs: &[&[f32]], mut after: impl FnMut(usize) + Send) -> Vec<f32> {
        assert_eq!(inputs.len(), plan.inputs.len());
        for (&view, values) in plan.inputs.iter().zip(inputs) {
            assert_eq!(values.len(), view.rows * view.cols);
            let input = self.find(plan, view);
            values.chunks_exact(view.cols).enumerate().for_each(|(row, values)| input.write(row, 0, values));
        }
        tasks::with_threads_awake(|| {
            for (number, step) in plan.steps.iter().enumerate() {
                profile::timed(|| describe(step), || execute(step.map(|view| self.find(plan, view))));
                nwm_graph::pulse::beat();
                after(number);
            }
        });
        let output = self.find(plan, plan.output);
        let mut values = vec![0.0; output.rows * output.cols];
        values.chunks_exact_mut(output.cols).enumerate().for_each(|(row, values)| output.read_into(row, 0, values));
        values
    }
}

fn describe(step: &Step) -> String {
    let first = step.views()[0];
    match step {
        Step::Product { finish, .. } | Step::Convolution { finish, .. } => {
            format!(
                "{}: [{}, {}] to [{}, {}]",
                step.name(),
                first.rows,
                first.cols,
                finish.out.to.rows,
                finish.out.to.cols
            )
        }
        _ => format!("{}: [{}, {}]", step.name(), first.rows, first.cols),
    }
}

fn execute(step: Step<Matrix>) {
    match step {
        Step::Product { left, right, bias, finish } => product::product(left, right, bias, &finish),
        Step::Convolution { x, weight, bias, window, finish } => {
            convolution::convolution(x, weight, bias, window, &finish)
        }
        Step::GroupNorm { x, scale, shift, grouping, finish } => norm::group_norm(x, scale, shift, grouping, &finish),
        Step::Map { x, finish } => elementwise::map(x, &finish),
        Step::Sum { x, out } => elementwise::sum(x, out),
        Step::GateBackward { d_out, gate, branch, d_gate, d_branch } => {
            elementwise::gate_backward(d_out, gate, branch, d_gate, d_branch)
        }
        Step::Norm { op, out } => norm::forward(op, out),
        Step::NormBackward { op, d_out, d_x, d_shift, d_scale } => norm::backward(op, d_out, [d_x, d_shift, d_scale]),
        Step::Attention(attended) => attention::forward(attended),
        Step::AttentionBackward { forward, d_out, d_qkv, d_extra } => {
            attention::backward(forward, d_out, d_qkv, d_extra)
        }
        Step::Loss { op, out, d_prediction } => loss::loss(op, out, d_prediction),
    }
}
