//! Moving float32 buffers between ranks, behind the computation.

use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Result, ensure};
use nwm_graph::pulse;

use super::Ranks;
use super::link::Kind;

/// Done in place, on a span that has an equal slice for each rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exchange {
    /// Each rank's own slice becomes the sum of that slice over all ranks.
    ReduceScatter,
    /// Each rank's own slice is copied to all.
    AllGather,
}

/// Every rank starts the same exchanges in the same order.
pub trait Collective: Send {
    /// Starts once the computation that was asked for so far is done.
    ///
    /// # Safety
    /// `len` floats at `address`, in the collective's kind of memory, must be valid and unused until `finish`.
    unsafe fn start(&mut self, exchange: Exchange, address: usize, len: usize) -> Result<()>;

    /// Makes the computation that follows wait for everything that has been started.
    fn finish(&mut self) -> Result<()>;
}

/// For host memory. A thread works through the exchanges.
pub struct OverTcp {
    jobs: Sender<(Exchange, usize, usize)>,
    outcomes: Receiver<Result<()>>,
    under_way: usize,
}

impl OverTcp {
    pub fn new(ranks: Ranks) -> Self {
        let ((jobs, waiting), (done, outcomes)) = (channel(), channel());
        std::thread::spawn(move || {
            for (exchange, address, len) in waiting {
                // SAFETY: the caller of `start` vouched for it.
                let span = unsafe { std::slice::from_raw_parts_mut(address as *mut f32, len) };
                let _ = done.send(perform(&ranks, exchange, span));
            }
        });
        Self { jobs, outcomes, under_way: 0 }
    }
}

impl Collective for OverTcp {
    unsafe fn start(&mut self, exchange: Exchange, address: usize, len: usize) -> Result<()> {
        self.under_way += 1;
        Ok(self.jobs.send((exchange, address, len))?)
    }

    fn finish(&mut self) -> Result<()> {
        let all: Vec<_> = pulse::patiently(|| self.outcomes.iter().take(std::mem::take(&mut self.under_way)).collect());
        all.into_iter().collect()
    }
}

/// Sums are taken in the order of the ranks, so that runs repeat exactly.
pub(super) fn perform(ranks: &Ranks, exchange: Exchange, span: &mut [f32]) -> Result<()> {
    let (len, reducing) = (span.len() / ranks.count(), exchange == Exchange::ReduceScatter);
    let slice = |rank: usize| rank * len..(rank + 1) * len;
    for (peer, link) in ranks.peers() {
        link.send(
            Kind::Tensor,
            bytemuck::cast_slice(&span[slice(if reducing { peer } else { ranks.rank() })]).to_vec(),
        );
    }
    for (peer, link) in ranks.peers() {
        let bytes = link.receive(Kind::Tensor)?;
        ensure!(bytes.len() == 4 * len, "rank {peer} is out of step");
        if reducing {
            let terms = bytes.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes));
            span[slice(ranks.rank())].iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        } else {
            bytemuck::cast_slice_mut(&mut span[slice(peer)]).copy_from_slice(&bytes);
        }
    }
    Ok(())
}
