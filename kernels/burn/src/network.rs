//! Weights and optimizer state as Burn tensors, one for each parameter.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::Result;
use burn_autodiff::Autodiff;
use burn_tensor::backend::Backend;
use burn_tensor::{Tensor, TensorData};
use nwm_graph::{Buffer, EngineFailure, Graph, Layout, Network, Op, StepReport, Update, Weights};

use crate::ops::{Matrix, apply, window};
use crate::products::Products;

type Tensors<B> = Vec<Tensor<B, 1>>;

pub struct BurnNetwork<B: Backend> {
    device: B::Device,
    products: Products,
    layout: Arc<Layout>,
    /// Indexed by [`Buffer`]; all but the weights appear when first used.
    buffers: [Option<Tensors<B>>; 5],
    /// Present once a pass has run since the last update.
    loss: Option<f32>,
    reports: Vec<StepReport>,
}

impl<B: Backend> BurnNetwork<B> {
    pub fn new(weights: Weights, device: B::Device, products: Products) -> Result<Self> {
        let layout = weights.layout().clone();
        let mut network =
            Self { device, products, layout, buffers: Default::default(), loss: None, reports: Vec::new() };
        network.write(Buffer::Weights, weights)?;
        Ok(network)
    }

    fn buffer(&self, buffer: Buffer) -> Tensors<B> {
        self.buffers[buffer as usize].clone().unwrap_or_else(|| match buffer {
            Buffer::Ema => self.buffer(Buffer::Weights),
            _ => self.buffer(Buffer::Weights).iter().map(Tensor::zeros_like).collect(),
        })
    }

    fn run(&self, graph: &Graph, inputs: &[&[f32]], weights: &Tensors<Autodiff<B>>) -> Matrix<B> {
        nwm_graph::pulse::beat();
        let mut last_use = vec![0; graph.nodes().len()];
        for node in graph.nodes() {
            node.op.operands().iter().for_each(|operand| last_use[operand.node] = node.value.node);
        }
        last_use[graph.output().node] = usize::MAX;

        let mut results = Vec::new();
        for node in graph.nodes() {
            let shape = node.value.shape();
            results.push(Some(match &node.op {
                Op::Input(n) => Tensor::from_data(TensorData::new(inputs[*n].to_vec(), shape), &self.device),
                Op::Parameter { name, shape: full } => weights[self.layout.position(name, full)].clone().reshape(shape),
                op => apply(op, self.products, |value| window(&results, value)),
            }));
            for operand in node.op.operands() {
                results[operand.node].take_if(|_| last_use[operand.node] == node.value.node);
            }
        }
        window(&results, graph.output())
    }

    fn step(&mut self, update: &Update, clip: f32) {
        let [blend_first, blend_second, blend_ema] = update.blends();
        let toward = |from: &Tensor<B, 1>, to: Tensor<B, 1>, blend: f32| from.clone() + (to - from.clone()) * blend;
        let moved = [Buffer::Weights, Buffer::FirstMoment, Buffer::SecondMoment, Buffer::Ema];
        let [mut weights, mut first, mut second, mut ema] = moved.map(|buffer| self.buffer(buffer));
        // Each old tensor is freed as it is replaced.
        moved.iter().for_each(|&buffer| self.buffers[buffer as usize] = None);
        for (i, gradient) in self.buffer(Buffer::Gradients).into_iter().enumerate() {
            let gradient = gradient * clip;
            first[i] = toward(&first[i], gradient.clone(), blend_first);
            second[i] = toward(&second[i], gradient.clone() * gradient, blend_second);
            let root = second[i].clone().sqrt() * update.root_correction() + update.epsilon;
            weights[i] = weights[i].clone() * update.shrink() - first[i].clone() / root * update.step_size();
            ema[i] = toward(&ema[i], weights[i].clone(), blend_ema);
        }
        for (buffer, tensors) in moved.into_iter().zip([weights, first, second, ema]) {
            self.buffers[buffer as usize] = Some(tensors);
        }
    }
}

impl<B: Backend> Network for BurnNetwork<B> {
    fn forward(&mut self, graph: &Graph, inputs: &[&[f32]]) -> Result<Vec<f32>> {
        guarded("a forward pass", || {
            let weights = self.buffer(Buffer::Weights).into_iter().map(Tensor::from_inner).collect();
            to_host(self.run(graph, inputs, &weights).inner().flatten(0, 1))
        })
    }

    fn accumulate(&mut self, graph: &Graph, inputs: &[&[f32]], _ends_step: bool) -> Result<()> {
        guarded("a training pass", || {
            let track = |weight| Tensor::from_inner(weight).require_grad();
            let weights: Tensors<Autodiff<B>> = self.buffer(Buffer::Weights).into_iter().map(track).collect();
            let loss = self.run(graph, inputs, &weights).narrow(1, 2, 1).sum();
            let mut found = loss.backward();
            let fresh = weights.iter().map(|weight| weight.grad_remove(&mut found).expect("every parameter is used"));
            let earlier = self.buffers[Buffer::Gradients as usize].take().filter(|_| self.loss.is_some());
            self.buffers[Buffer::Gradients as usize] = Some(match earlier {
                Some(earlier) => fresh.zip(earlier).map(|(fresh, earlier)| fresh + earlier).collect(),
                None => fresh.collect(),
            });
            *self.loss.get_or_insert(0.0) += to_host(loss.inner())[0];
        })
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        guarded("the optimizer step", || {
            let squares = self.buffer(Buffer::Gradients).into_iter().map(|g| (g.clone() * g).sum()).collect();
            let gradient_norm = to_host(Tensor::cat(squares, 0)).iter().sum::<f32>().sqrt();
            self.reports.push(StepReport { loss: self.loss.take().unwrap_or(0.0), gradient_norm });
            if gradient_norm.is_finite() {
                self.step(update, update.clip_factor(gradient_norm));
            }
        })
    }

    fn reports(&mut self) -> Result<Vec<StepReport>> {
        Ok(std::mem::take(&mut self.reports))
    }

    fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    fn read_into(&mut self, buffer: Buffer, values: &mut Weights) -> Result<()> {
        guarded("reading weights", || {
            for (parameter, tensor) in self.layout.parameters().iter().zip(self.buffer(buffer)) {
                values.flat_mut()[parameter.range.clone()].copy_from_slice(&to_host(tensor));
            }
        })
    }

    fn write(&mut self, buffer: Buffer, values: Weights) -> Result<()> {
        assert_eq!(*values.layout(), self.layout);
        guarded("loading weights", || {
            let upload = |parameter| Tensor::from_data(TensorData::from(values.get(parameter)), &self.device);
            self.buffers[buffer as usize] = Some(self.layout.parameters().iter().map(upload).collect());
        })
    }
}

fn to_host<B: Backend>(tensor: Tensor<B, 1>) -> Vec<f32> {
    tensor.into_data().into_vec().expect("tensors are float32")
}

/// Burn reports a device's failures by panicking.
fn guarded<T>(job: &str, work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| EngineFailure(format!("the burn engine failed in {job}")).into())
}
