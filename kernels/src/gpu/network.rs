//! Weights on a GPU, and the programs that have been run over them.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nwm_graph::{Buffer, EngineFailure, Graph, Layout, Network, StepReport, Update, Weights, pulse};

use super::backend::{Backend, Gpu, Shared};
use super::lower::{MAX_REPORTS, REPORTS, TALLY_BYTES, controls, read_report};
use super::program::{Action, Program, Space};
use crate::plan::Pass;
use crate::profile;
use crate::ranks::{Collective, Ranks, Shards};

/// A graph, a pass, and whether it sends its gradients.
type Key = (u64, Pass, bool);

pub struct GpuNetwork<B: Backend> {
    gpu: &'static Shared<B>,
    layout: Arc<Layout>,
    shards: Shards,
    /// None if this rank is alone.
    collective: Option<Box<dyn Collective>>,
    /// Indexed by [`Buffer`]; all but the weights appear when first used.
    buffers: [Option<B::Memory>; 5],
    rounded_weights: B::Memory,
    tally: B::Memory,
    programs: HashMap<Key, Arc<Program>>,
    /// Each with the arena's moves until then, since it holds addresses.
    recordings: HashMap<Key, (usize, Option<B::Recording>)>,
    /// Whether a pass has run since the last update.
    accumulating: bool,
    /// Those that are still on the device follow those that have been collected.
    reports: Vec<StepReport>,
    reports_on_device: usize,
}

impl<B: Backend> GpuNetwork<B> {
    pub fn new(weights: Weights, ranks: Option<&Ranks>) -> Result<Self> {
        let (gpu, layout) = (B::shared()?, weights.layout().clone());
        let shards = ranks.map_or(Shards::alone(&layout), |ranks| Shards::new(&layout, ranks.rank(), ranks.count()));
        ensure!(u32::try_from(shards.len).is_ok(), "on a GPU a model may have at most 2³² parameters");
        let allocate = |bytes| gpu.lock()?.backend.allocate(bytes);
        let mut network = Self {
            gpu,
            layout,
            shards,
            collective: ranks.map(|ranks| gpu.lock()?.backend.collective(ranks)).transpose()?,
            buffers: Default::default(),
            rounded_weights: allocate(2 * shards.len)?,
            tally: allocate(TALLY_BYTES)?,
            programs: HashMap::new(),
            recordings: HashMap::new(),
            accumulating: false,
            reports: Vec::new(),
            reports_on_device: 0,
        };
        network.write(Buffer::Weights, weights)?;
        Ok(network)
    }

    fn allocate(&mut self, buffer: Buffer) -> Result<()> {
        if self.buffers[buffer as usize].is_none() {
            let len = if buffer.is_sharded() { self.shards.own_len() } else { self.shards.len };
            self.buffers[buffer as usize] = Some(self.gpu.lock()?.backend.allocate(4 * len)?);
            if buffer == Buffer::Ema {
                self.run_once(Program::copy_slices(self.shards, Buffer::Weights, buffer), &[])?;
            }
        }
        Ok(())
    }

    fn memory(&self, buffer: Buffer) -> &B::Memory {
        self.buffers[buffer as usize].as_ref().expect("the buffer was allocated")
    }

    fn run_once(&mut self, program: Program, inputs: &[&[f32]]) -> Result<()> {
        self.prepare(&program)?;
        self.run(&program, None, inputs).map(drop)
    }

    fn prepare(&self, program: &Program) -> Result<()> {
        let mut gpu = self.gpu.lock()?;
        gpu.grow_arena(program.arena_bytes)?;
        gpu.backend.compile(program.kernels().collect())
    }

    fn program(&mut self, graph: &Graph, pass: Pass, ends_step: bool) -> Result<Key> {
        let sending = Some(self.shards).filter(|shards| ends_step && shards.ranks > 1);
        let key = (graph.id(), pass, sending.is_some());
        if !self.programs.contains_key(&key) {
            let program = Program::new(graph, &self.layout, pass, sending, B::TENSOR_CORES)?;
            self.prepare(&program)?;
            self.programs.insert(key, Arc::new(program));
        }
        Ok(key)
    }

    fn run_pass(&mut self, graph: &Graph, pass: Pass, ends_step: bool, inputs: &[&[f32]]) -> Result<Vec<f32>> {
        let key @ (.., sends) = self.program(graph, pass, ends_step)?;
        self.run(&self.programs[&key].clone(), Some(key).filter(|_| !sends), inputs)
    }

    /// Waits only if the program has an output. With a key, it is recorded after its first run, and then replayed.
    fn run(&mut self, program: &Program, key: Option<Key>, inputs: &[&[f32]]) -> Result<Vec<f32>> {
        let mut gpu = self.gpu.lock()?;
        // A larger program may have failed to get its memory, and left none.
        gpu.grow_arena(program.arena_bytes)?;
        let Gpu { backend, arena, moves, .. } = &mut *gpu;
        let memory = |space| match space {
            Space::Arena => arena.as_ref().expect("the program was prepared"),
            Space::State(buffer) => self.buffers[buffer as usize].as_ref().expect("the buffer was allocated"),
            Space::RoundedWeights => &self.rounded_weights,
            Space::Tally => &self.tally,
        };
        pulse::beat();
        assert_eq!(inputs.len(), program.inputs.len());
        for (to, values) in program.inputs.iter().zip(inputs) {
            assert_eq!(values.len(), to.rows * to.cols);
            backend.upload(memory(to.space), to.start, values)?;
        }
        let one_by_one = profile::recording();
        let mut make_calls = |backend: &mut B| {
            program.calls.iter().try_for_each(|call| {
                let make = || {
                    match &call.action {
                        Action::Launch(launch) => backend.launch(launch, memory)?,
                        Action::Multiply(product) => backend.multiply(product, memory)?,
                        Action::Exchange(exchange, span) => {
                            let collective = self.collective.as_mut().expect("only several ranks exchange");
                            // SAFETY: a program awaits its exchanges, or the update's does, before the span is used again.
                            unsafe {
                                collective.start(
                                    *exchange,
                                    B::address(memory(span.space), span.start),
                                    span.rows * span.cols,
                                )?
                            }
                        }
                        Action::AwaitExchanges => {
                            self.collective.as_mut().map_or(Ok(()), |collective| collective.finish())?
                        }
                    }
                    if one_by_one { backend.wait() } else { Ok(()) }
                };
                profile::timed(|| call.name.clone(), make)
                    .with_context(|| EngineFailure(format!("the GPU failed in `{}`", call.name)))
            })
        };
        let key = key.filter(|_| !one_by_one);
        match key.and_then(|key| self.recordings.get(&key)).filter(|(then, _)| then == moves) {
            Some((_, Some(recording))) => backend.replay(recording)?,
            Some((_, None)) => make_calls(backend)?,
            None => {
                make_calls(backend)?;
                if let Some(key) = key {
                    self.recordings.insert(key, (*moves, backend.record(make_calls)?));
                }
            }
        }
        let Some(from) = program.output else { return Ok(Vec::new()) };
        let mut output = vec![0.0; from.rows * from.cols];
        backend.download(memory(from.space), from.start, &mut output)?;
        Ok(output)
    }

    fn collect_reports(&mut self) -> Result<()> {
        let mut rows = vec![0.0; std::mem::take(&mut self.reports_on_device) * REPORTS.cols];
        if !rows.is_empty() {
            self.gpu.lock()?.backend.download(&self.tally, REPORTS.start, &mut rows)?;
        }
        self.reports.extend(rows.chunks_exact(REPORTS.cols).map(read_report));
        Ok(())
    }
}

impl<B: Backend> Network for GpuNetwork<B> {
    fn forward(&mut self, graph: &Graph, inputs: &[&[f32]]) -> Result<Vec<f32>> {
        self.run_pass(graph, Pass::Forward, false, inputs)
    }

    fn reserve(&mut self, graph: &Graph) -> Result<()> {
        Buffer::ALL.into_iter().try_for_each(|buffer| self.allocate(buffer))?;
        self.program(graph, Pass::Training { accumulate: false }, true)?;
        self.prepare(&Program::update(self.shards, 0))
    }

    fn accumulate(&mut self, graph: &Graph, inputs: &[&[f32]], ends_step: bool) -> Result<()> {
        self.allocate(Buffer::Gradients)?;
        let pass = Pass::Training { accumulate: std::mem::replace(&mut self.accumulating, true) };
        self.run_pass(graph, pass, ends_step, inputs).map(drop)
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        Buffer::ALL.into_iter().try_for_each(|buffer| self.allocate(buffer))?;
        if self.reports_on_device == MAX_REPORTS {
            self.collect_reports()?;
        }
        let program = Program::update(self.shards, self.reports_on_device);
        (self.accumulating, self.reports_on_device) = (false, self.reports_on_device + 1);
        self.run_once(program, &[&controls(update)])
    }

    fn reports(&mut self) -> Result<Vec<StepReport>> {
        self.collect_reports()?;
        Ok(std::mem::take(&mut self.reports))
    }

    fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    fn read_into(&mut self, mut buffer: Buffer, values: &mut Weights) -> Result<()> {
        self.allocate(buffer)?;
        if buffer.is_sharded() && self.shards.ranks > 1 {
            // Between steps the gradients are free to gather into.
            self.allocate(Buffer::Gradients)?;
            self.run_once(Program::copy_slices(self.shards, buffer, Buffer::Gradients), &[])?;
            buffer = Buffer::Gradients;
        }
        self.gpu.lock()?.backend.download(self.memory(buffer), 0, values.flat_mut())
    }

    fn write(&mut self, buffer: Buffer, values: Weights) -> Result<()> {
        assert_eq!(*values.layout(), self.layout);
        self.allocate(buffer)?;
        let (shards, values) = (self.shards, values.padded(self.shards.len));
        let upload = |start: usize, values| self.gpu.lock()?.backend.upload(self.memory(buffer), 4 * start, values);
        match buffer {
            Buffer::Gradients => upload(0, values),
            Buffer::Weights => upload(0, values).and_then(|()| self.run_once(Program::round_weights(shards), &[])),
            _ => shards.slices().try_for_each(|slice| upload(slice.own.start, &values[slice.whole])),
        }
    }
}
