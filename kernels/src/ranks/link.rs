//! One connection to another rank, with a thread for each direction so that neither side ever waits to send.
//!
//! A frame is its kind in one byte, its length in eight, and its bytes.

use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nwm_graph::EngineFailure;

use super::Ranks;

const TICK: Duration = Duration::from_secs(1);
const HEARTBEAT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Agreement,
    Tensor,
    /// Holds the signal that the sender knows of, if any.
    Heartbeat,
    Fault,
    Goodbye,
}

const KINDS: [Kind; 5] = [Kind::Agreement, Kind::Tensor, Kind::Heartbeat, Kind::Fault, Kind::Goodbye];

pub struct Link {
    outbox: Sender<(Kind, Vec<u8>)>,
    /// For agreements and for tensors, which different threads wait for.
    inboxes: [Mutex<Receiver<Vec<u8>>>; 2],
    closed: Arc<AtomicBool>,
}

/// The threads' side of a link.
pub struct Ends {
    outbox: Receiver<(Kind, Vec<u8>)>,
    inboxes: [Sender<Vec<u8>>; 2],
    closed: Arc<AtomicBool>,
}

impl Link {
    pub fn new() -> (Link, Ends) {
        let ((outbox, outgoing), agreements, tensors, closed) = (channel(), channel(), channel(), Arc::default());
        let ends = Ends { outbox: outgoing, inboxes: [agreements.0, tensors.0], closed: Arc::clone(&closed) };
        (Link { outbox, inboxes: [agreements.1, tensors.1].map(Mutex::new), closed }, ends)
    }

    /// A link that is broken is reported by its reading thread.
    pub fn send(&self, kind: Kind, bytes: Vec<u8>) {
        let _ = self.outbox.send((kind, bytes));
    }

    pub fn receive(&self, kind: Kind) -> Result<Vec<u8>> {
        let inbox = self.inboxes[kind as usize].lock().expect("nothing panics under this lock");
        inbox.recv().context(EngineFailure("a rank left before the others were done".into()))
    }

    /// Whether the last frame has been written, or none can be.
    pub fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }
}

impl Ends {
    pub fn serve(self, stream: TcpStream, peer: usize, ranks: &Ranks) -> Result<()> {
        let Ends { outbox, inboxes, closed } = self;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TICK))?;
        let (writing, reading, for_writing) = (ranks.clone(), ranks.clone(), stream.try_clone()?);
        thread::Builder::new().spawn(move || {
            let _ = write_frames(for_writing, &outbox, &writing);
            closed.store(true, Relaxed);
        })?;
        thread::Builder::new().spawn(move || {
            if let Err(error) = read_frames(stream, &inboxes, &reading) {
                let (rank, silence) = (reading.rank(), reading.0.silence);
                let message = match error.kind() {
                    ErrorKind::TimedOut => format!(
                        "rank {rank} has heard nothing from rank {peer} for {silence} s: it hangs, or the link is cut"
                    ),
                    _ => format!("rank {peer} has died: its link to rank {rank} closed"),
                };
                reading.fail(message, 1);
            }
        })?;
        Ok(())
    }
}

fn write_frames(stream: TcpStream, outbox: &Receiver<(Kind, Vec<u8>)>, ranks: &Ranks) -> io::Result<()> {
    let mut stream = BufWriter::new(stream);
    loop {
        let (kind, bytes) =
            outbox.recv_timeout(HEARTBEAT).unwrap_or_else(|_| (Kind::Heartbeat, Vec::from_iter(ranks.signal())));
        for part in [&[kind as u8], &(bytes.len() as u64).to_le_bytes()[..], &bytes] {
            stream.write_all(part)?;
        }
        stream.flush()?;
        if matches!(kind, Kind::Fault | Kind::Goodbye) {
            return Ok(());
        }
    }
}

fn read_frames(stream: TcpStream, inboxes: &[Sender<Vec<u8>>; 2], ranks: &Ranks) -> io::Result<()> {
    let mut stream = Watched { stream, silence: ranks.0.silence };
    loop {
        let (mut kind, mut len) = ([0], [0; 8]);
        stream.read_exact(&mut kind).and_then(|()| stream.read_exact(&mut len))?;
        let mut bytes = vec![0; u64::from_le_bytes(len) as usize];
        stream.read_exact(&mut bytes)?;
        match *KINDS.get(usize::from(kind[0])).ok_or(ErrorKind::InvalidData)? {
            Kind::Goodbye => return Ok(()),
            Kind::Fault => ranks.relay(&serde_json::from_slice(&bytes)?),
            Kind::Heartbeat => bytes.iter().for_each(|&signal| ranks.0.signal.store(signal.into(), Relaxed)),
            kind => drop(inboxes[kind as usize].send(bytes)),
        }
    }
}

/// Counts silent ticks rather than reading a clock, so that a job that is suspended as a whole survives.
struct Watched {
    stream: TcpStream,
    silence: u64,
}

impl Read for Watched {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut attempts = (0..self.silence).map(|_| self.stream.read(buffer));
        let heard =
            attempts.find(|attempt| !attempt.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock));
        heard.unwrap_or(Err(ErrorKind::TimedOut.into()))
    }
}
