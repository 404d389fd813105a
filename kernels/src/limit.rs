//! How much arithmetic a graph is, and how fast a device does it at best.

use std::time::Instant;

use anyhow::Result;
use nwm_graph::{Graph, Layout, Op, Recorder, Weights};

use crate::{Device, Engine};

/// Multiplications and additions in the products of a forward pass. A training pass has three times as many.
pub fn flops(graph: &Graph) -> f64 {
    let terms = graph.nodes().iter().map(|node| match node.op {
        Op::Linear { weight, .. } | Op::Convolution { weight, .. } => node.value.rows * weight.rows * weight.cols,
        Op::Attention(op) => 2 * op.queries.rows * op.queries.cols * (op.keys.rows / op.samples),
        _ => 0,
    });
    2.0 * terms.map(|terms| terms as f64).sum::<f64>()
}

/// The FLOP/s of nothing but large products, measured in a fraction of a second.
pub fn measure(engine: Engine) -> Result<f64> {
    let (rows, width, layers) = match engine.device() {
        Device::Cuda => (4096, 4096, 64),
        _ => (768 * rayon::current_num_threads(), 384, 16),
    };
    let graph = Graph::record(|g: &mut Recorder| {
        // A narrow start and end keep the transfers out of it.
        let (input, bias) = (g.input(rows, 8), g.table("bias", &[width]));
        let [first, weight] = [("first", 8), ("weight", width)].map(|(name, cols)| g.weight(name, &[width, cols]));
        let x = g.linear(input, first, bias);
        (0..layers).fold(x, |x, _| g.linear(x, weight, bias)).split_columns(8)[0]
    });
    let wave = |len: usize, scale: f32| (0..len).map(move |at| scale * ((at % 1009) as f32).sin());
    let weights = Weights::build(&Layout::of(&graph), |_, values| {
        values.iter_mut().zip(wave(usize::MAX, 1.0 / width as f32)).for_each(|(value, wave)| *value = wave);
        Ok(())
    })?;
    let (mut network, input, mut least) = (engine.load(weights)?, Vec::from_iter(wave(8 * rows, 1.0)), f64::MAX);
    for _ in 0..6 {
        let started = Instant::now();
        network.forward(&graph, &[&input])?;
        least = least.min(started.elapsed().as_secs_f64());
    }
    Ok(flops(&graph) / least)
}
