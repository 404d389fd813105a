//! The little that differs between one GPU API and another.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;

use super::gemm::Product;
use super::kernel::Kernel;
use super::program::{Launch, Space};
use crate::ranks::{Collective, Ranks};

/// Work is queued, and done in order. Only `download` and `wait` wait for it.
pub trait Backend: Send + Sized + 'static {
    /// Freed when dropped, once the queued work is done with it.
    type Memory: Send;
    type Recording: Send;
    const TENSOR_CORES: bool;

    /// The process's one device, opened when first asked for.
    fn shared() -> Result<&'static Shared<Self>>;

    /// Makes the calls that follow valid on this thread.
    fn enter(&mut self) -> Result<()> {
        Ok(())
    }

    /// Zeroed.
    fn allocate(&mut self, bytes: usize) -> Result<Self::Memory>;

    /// For memory that is always written before it is read.
    fn allocate_scratch(&mut self, bytes: usize) -> Result<Self::Memory> {
        self.allocate(bytes)
    }

    /// `start` counts bytes, and is a multiple of the binding alignment.
    fn upload(&mut self, to: &Self::Memory, start: usize, values: &[f32]) -> Result<()>;

    fn download(&mut self, from: &Self::Memory, start: usize, values: &mut [f32]) -> Result<()>;

    /// Must come before their launches.
    fn compile(&mut self, kernels: Vec<&Kernel>) -> Result<()>;

    fn launch<'m>(&mut self, launch: &Launch, memory: impl Fn(Space) -> &'m Self::Memory) -> Result<()>;

    fn multiply<'m>(&mut self, product: &Product, memory: impl Fn(Space) -> &'m Self::Memory) -> Result<()>;

    /// Notes the launches and products of `work` without making them. None if they are to be made one by one.
    fn record(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Option<Self::Recording>>;

    fn replay(&mut self, recording: &Self::Recording) -> Result<()>;

    fn wait(&mut self) -> Result<()>;

    /// Returns once every rank has called it.
    fn collective(&mut self, ranks: &Ranks) -> Result<Box<dyn Collective>>;

    /// As its collective takes it.
    fn address(memory: &Self::Memory, start: usize) -> usize;
}

pub struct Shared<B: Backend>(Mutex<Gpu<B>>);

pub struct Gpu<B: Backend> {
    pub backend: B,
    /// As large as the largest program so far has needed.
    pub arena: Option<B::Memory>,
    arena_bytes: usize,
    /// How often the arena has been made anew.
    pub moves: usize,
}

impl<B: Backend> Shared<B> {
    pub fn new(backend: B) -> Self {
        Self(Mutex::new(Gpu { backend, arena: None, arena_bytes: 0, moves: 0 }))
    }

    pub fn lock(&self) -> Result<MutexGuard<'_, Gpu<B>>> {
        let mut gpu = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        gpu.backend.enter()?;
        Ok(gpu)
    }
}

impl<B: Backend> Gpu<B> {
    pub fn grow_arena(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.arena_bytes {
            // The old one goes first: there may be no room for both.
            (self.arena, self.arena_bytes, self.moves) = (None, 0, self.moves + 1);
            (self.arena, self.arena_bytes) = (Some(self.backend.allocate_scratch(bytes)?), bytes);
        }
        Ok(())
    }
}
