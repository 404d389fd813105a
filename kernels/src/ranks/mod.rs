//! The processes of one run, each linked to every other by TCP.
//!
//! The links carry small agreements, the gradients of CPU ranks, and heartbeats. When one breaks or falls silent the
//! run cannot go on, so its thread ends the process: the main thread may be deep in a wait that nothing else ends.

mod collective;
mod link;
mod replicated;
mod shards;

use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use anyhow::Result;
use nwm_graph::pulse;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use collective::Exchange;
pub(crate) use collective::{Collective, OverTcp};
use link::{Kind, Link};
pub(crate) use replicated::Replicated;
pub use shards::{Shards, Slice};

/// Why a run ends early.
#[derive(Clone, Serialize, Deserialize)]
pub struct Fault {
    pub message: String,
    /// The exit status.
    pub status: u8,
    /// The rank that found it.
    pub reporter: usize,
}

struct Shared {
    rank: usize,
    /// By rank, with none for this one.
    links: Vec<Option<Link>>,
    /// The signal that any rank has had, or 0.
    signal: Arc<AtomicUsize>,
    /// Seconds that a link may carry nothing.
    silence: u64,
    failing: Once,
    end_process: fn(&Fault) -> !,
}

#[derive(Clone)]
pub struct Ranks(Arc<Shared>);

impl Ranks {
    /// `streams` has one for each other rank. `end_process` is called, from any thread, when one of them fails.
    pub fn new(
        rank: usize,
        streams: Vec<Option<TcpStream>>,
        silence: u64,
        end_process: fn(&Fault) -> !,
    ) -> Result<Self> {
        let (links, ends): (_, Vec<_>) =
            streams.iter().map(|stream| stream.as_ref().map(|_| Link::new()).unzip()).unzip();
        let signal = Arc::default();
        let ranks = Ranks(Arc::new(Shared { rank, links, signal, silence, failing: Once::new(), end_process }));
        for (peer, (stream, ends)) in streams.into_iter().zip(ends).enumerate() {
            stream.zip(ends).map(|(stream, ends)| ends.serve(stream, peer, &ranks)).transpose()?;
        }
        Ok(ranks)
    }

    pub fn alone() -> Self {
        Self::new(0, vec![None], 1, |fault| panic!("{}", fault.message)).expect("there is no link to fail")
    }

    pub fn rank(&self) -> usize {
        self.0.rank
    }

    pub fn count(&self) -> usize {
        self.0.links.len()
    }

    /// Rank 0 logs, and writes to the run's folder.
    pub fn leads(&self) -> bool {
        self.rank() == 0
    }

    /// For a signal handler to store its number in. Heartbeats spread it to the other ranks within a second.
    pub fn signal_slot(&self) -> Arc<AtomicUsize> {
        self.0.signal.clone()
    }

    pub fn signal(&self) -> Option<u8> {
        Some(self.0.signal.load(Relaxed) as u8).filter(|&signal| signal != 0)
    }

    fn peers(&self) -> impl Iterator<Item = (usize, &Link)> {
        self.0.links.iter().enumerate().filter_map(|(peer, link)| Some((peer, link.as_ref()?)))
    }

    /// Every rank's value, by rank. All ranks must call this, and the functions below, in the same order.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        let bytes = serde_json::to_vec(&own)?;
        self.peers().for_each(|(_, link)| link.send(Kind::Agreement, bytes.clone()));
        self.receive_all(own)
    }

    /// As [`Ranks::exchange`], for large values that only rank 0 needs.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Option<Vec<T>>> {
        let Some(leader) = &self.0.links[0] else { return self.receive_all(own).map(Some) };
        leader.send(Kind::Agreement, serde_json::to_vec(&own)?);
        Ok(None)
    }

    fn receive_all<T: DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        let receive =
            |(_, link): (_, &Link)| Ok(serde_json::from_slice(&pulse::patiently(|| link.receive(Kind::Agreement))?)?);
        let mut all = self.peers().map(receive).collect::<Result<Vec<T>>>()?;
        all.insert(self.rank(), own);
        Ok(all)
    }

    /// Rank 0 does `work` while the others wait, and all get its result.
    pub fn by_leader<T: Serialize + DeserializeOwned>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let own = self.leads().then(work).transpose()?;
        // In a list, since JSON could not tell an absent result from an empty one.
        Ok(self.exchange(Vec::from_iter(own))?.swap_remove(0).swap_remove(0))
    }

    /// Returns once every rank has got here.
    pub fn meet(&self) -> Result<()> {
        self.exchange(()).map(drop)
    }

    /// Tells the others, and ends the process. Of several faults, the first wins.
    pub fn fail(&self, message: String, status: u8) -> ! {
        self.relay(&Fault { message, status, reporter: self.rank() })
    }

    fn relay(&self, fault: &Fault) -> ! {
        self.0.failing.call_once(|| {
            self.farewell(Kind::Fault, &serde_json::to_vec(fault).unwrap_or_default());
            (self.0.end_process)(fault)
        });
        unreachable!("the first fault ends the process")
    }

    /// After this, the process may end without alarming the others.
    pub fn leave(&self) -> Result<()> {
        self.meet().map(|()| self.farewell(Kind::Goodbye, &[]))
    }

    /// Waits a moment for the message to get out. A link that is cut never takes it.
    fn farewell(&self, kind: Kind, message: &[u8]) {
        self.peers().for_each(|(_, link)| link.send(kind, message.into()));
        let deadline = Instant::now() + Duration::from_secs(1);
        while self.peers().any(|(_, link)| !link.is_closed()) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
