//! Weights on a GPU, and the programs that have been run over them.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nwm_graph::{Buffer, EngineFailure, Graph, Layout, Network, StepReport, Update, Weights};

use super::backend::{Backend, Gpu, Shared};
use super::lower::{CONTROLS, MAX_REPORTS, REPORTS, TALLY_BYTES, controls, flat, read_report};
use super::program::{Action, Program, Space};
use crate::plan::Pass;
use crate::profile;

pub struct GpuNetwork<B: Backend> {
    gpu: &'static Shared<B>,
    layout: Arc<Layout>,
    /// Indexed by [`Buffer`]; all but the weights appear when first used.
    buffers: [Option<B::Memory>; 5],
    rounded_weights: B::Memory,
    tally: B::Memory,
    programs: HashMap<(u64, Pass), Arc<Program>>,
    /// Whether a pass has run since the last update.
    accumulating: bool,
    /// Those that are still on the device follow those that have been collected.
    reports: Vec<StepReport>,
    reports_on_device: usize,
}

impl<B: Backend> GpuNetwork<B> {
    pub fn new(weights: Weights) -> Result<Self> {
        let (gpu, layout) = (B::shared()?, weights.layout().clone());
        ensure!(u32::try_from(layout.padded_len()).is_ok(), "on a GPU a model may have at most 2³² parameters");
        let allocate = |bytes| gpu.lock()?.backend.allocate(bytes);
        let (rounded_weights, tally) = (allocate(2 * layout.padded_len())?, allocate(TALLY_BYTES)?);
        let (buffers, programs, accumulating, reports, reports_on_device) = Default::default();
        let mut network =
            Self { gpu, layout, buffers, rounded_weights, tally, programs, accumulating, reports, reports_on_device };
        network.write(Buffer::Weights, weights)?;
        Ok(network)
    }

    fn allocate(&mut self, buffer: Buffer) -> Result<()> {
        if self.buffers[buffer as usize].is_none() {
            self.buffers[buffer as usize] = Some(self.gpu.lock()?.backend.allocate(4 * self.layout.padded_len())?);
            if buffer == Buffer::Ema {
                self.copy_weights(Space::State(buffer))?;
            }
        }
        Ok(())
    }

    fn copy_weights(&self, to: Space) -> Result<()> {
        let program = Program::copy(flat(Space::State(Buffer::Weights), &self.layout), flat(to, &self.layout));
        self.prepare(&program)?;
        self.run(&program, &[]).map(drop)
    }

    fn prepare(&self, program: &Program) -> Result<()> {
        let mut gpu = self.gpu.lock()?;
        gpu.grow_arena(program.arena_bytes)?;
        gpu.backend.compile(program.kernels().collect())
    }

    fn program(&mut self, graph: &Graph, pass: Pass) -> Result<Arc<Program>> {
        if !self.programs.contains_key(&(graph.id(), pass)) {
            let program = Program::new(graph, &self.layout, pass)?;
            self.prepare(&program)?;
            self.programs.insert((graph.id(), pass), Arc::new(program));
        }
        Ok(self.programs[&(graph.id(), pass)].clone())
    }

    /// Waits only if the program has an output.
    fn run(&self, program: &Program, inputs: &[&[f32]]) -> Result<Vec<f32>> {
        let Gpu { backend, arena, .. } = &mut *self.gpu.lock()?;
        let memory = |space| match space {
            Space::Arena => arena.as_ref().expect("the program was prepared"),
            Space::State(buffer) => self.buffers[buffer as usize].as_ref().expect("the buffer was allocated"),
            Space::RoundedWeights => &self.rounded_weights,
            Space::Tally => &self.tally,
        };
        assert_eq!(inputs.len(), program.inputs.len());
        for (to, values) in program.inputs.iter().zip(inputs) {
            assert_eq!(values.len(), to.rows * to.cols);
            backend.upload(memory(to.space), to.start, values)?;
        }
        let one_by_one = profile::recording();
        for call in &program.calls {
            let make = || {
                match &call.action {
                    Action::Launch(launch) => backend.launch(launch, memory)?,
                    Action::Multiply(product) => backend.multiply(product, memory)?,
                }
                if one_by_one { backend.wait() } else { Ok(()) }
            };
            profile::timed(|| call.name.clone(), make)
                .with_context(|| EngineFailure(format!("the GPU failed in `{}`", call.name)))?;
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
        let program = self.program(graph, Pass::Forward)?;
        self.run(&program, inputs)
    }

    fn reserve(&mut self, graph: &Graph) -> Result<()> {
        Buffer::ALL.into_iter().try_for_each(|buffer| self.allocate(buffer))?;
        self.program(graph, Pass::Training { accumulate: false })?;
        self.prepare(&Program::update(&self.layout, 0))
    }

    fn accumulate(&mut self, graph: &Graph, inputs: &[&[f32]]) -> Result<()> {
        self.allocate(Buffer::Gradients)?;
        let program = self.program(graph, Pass::Training { accumulate: self.accumulating })?;
        self.accumulating = true;
        self.run(&program, inputs).map(drop)
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        Buffer::ALL.into_iter().try_for_each(|buffer| self.allocate(buffer))?;
        if self.reports_on_device == MAX_REPORTS {
            self.collect_reports()?;
        }
        let program = Program { inputs: vec![CONTROLS], ..Program::update(&self.layout, self.reports_on_device) };
        (self.accumulating, self.reports_on_device) = (false, self.reports_on_device + 1);
        self.prepare(&program)?;
        self.run(&program, &[&controls(update)]).map(drop)
    }

    fn reports(&mut self) -> Result<Vec<StepReport>> {
        self.collect_reports()?;
        Ok(std::mem::take(&mut self.reports))
    }

    fn read(&mut self, buffer: Buffer) -> Result<Weights> {
        let mut values = Weights::zeroed(&self.layout)?;
        match &self.buffers[buffer as usize] {
            Some(memory) => self.gpu.lock()?.backend.download(memory, 0, values.flat_mut())?,
            None if buffer == Buffer::Ema => return self.read(Buffer::Weights),
            None => {}
        }
        Ok(values)
    }

    fn write(&mut self, buffer: Buffer, values: Weights) -> Result<()> {
        assert_eq!(*values.layout(), self.layout);
        self.allocate(buffer)?;
        let memory = self.buffers[buffer as usize].as_ref().expect("it was just allocated");
        self.gpu.lock()?.backend.upload(memory, 0, values.flat())?;
        if buffer == Buffer::Weights { self.copy_weights(Space::RoundedWeights) } else { Ok(()) }
    }
}
