//! Linking every rank to every other.
//!
//! Each tells rank 0 where it listens, gets the list of all, and calls those below it. A port is open only on the
//! interface that leads to the launch's host, and only until its callers have come.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::ops::Range;
use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::environment::Placement;
use super::store::Store;
use crate::Failure;

const STORE_KEY: &str = "/nwm/rank0";
const GREETING_TIME: Duration = Duration::from_secs(5);
const MAX_MESSAGE_BYTES: usize = 1 << 16;
const PAUSE: Duration = Duration::from_millis(20);

/// Where a rank listens, and the token that tells this attempt's callers from an earlier one's and from strangers.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Door {
    address: SocketAddr,
    token: u64,
}

#[derive(Serialize, Deserialize)]
struct Greeting {
    token: u64,
    rank: usize,
    count: usize,
    own: Door,
}

fn send(mut stream: &TcpStream, message: &impl Serialize) -> Result<()> {
    let bytes = serde_json::to_vec(message)?;
    Ok(stream.write_all(&[&(bytes.len() as u32).to_le_bytes(), &bytes[..]].concat())?)
}

fn receive<T: DeserializeOwned>(mut stream: &TcpStream, patience: Duration, most: usize) -> Result<T> {
    let mut len = [0; 4];
    stream.set_read_timeout(Some(patience.max(PAUSE))).and_then(|()| stream.read_exact(&mut len))?;
    ensure!(u32::from_le_bytes(len) as usize <= most, "something other than nwm answers there");
    let mut bytes = vec![0; u32::from_le_bytes(len) as usize];
    stream.read_exact(&mut bytes)?;
    Ok(serde_json::from_slice(&bytes)?)
}

fn until<T>(deadline: Instant, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => thread::sleep(5 * PAUSE),
            outcome => return outcome,
        }
    }
}

/// A stream to each other rank, by rank.
pub fn connect(placement: &Placement, patience: Duration) -> Result<Vec<Option<TcpStream>>> {
    if placement.count == 1 {
        return Ok(vec![None]);
    }
    let Placement { rank, count, host, port, .. } = placement;
    let problem = format!(
        "rank {rank} of {count} could not join the others at {host}:{port} within {} s (timeouts.join)",
        patience.as_secs()
    );
    Joiner::new(placement, Instant::now() + patience).and_then(Joiner::join).context(Failure(problem))
}

struct Joiner<'a> {
    placement: &'a Placement,
    deadline: Instant,
    /// The launch's host and port.
    master: SocketAddr,
    listener: TcpListener,
    own: Door,
}

impl<'a> Joiner<'a> {
    fn new(placement: &'a Placement, deadline: Instant) -> Result<Self> {
        let Placement { rank, ref host, port, has_store, is_local, .. } = *placement;
        let master = match is_local && !has_store {
            true => (Ipv4Addr::LOCALHOST, port).into(),
            false => (host.as_str(), port)
                .to_socket_addrs()?
                .min_by_key(SocketAddr::is_ipv6)
                .context("the host has no address")?,
        };
        let any: IpAddr = if master.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        // Without a store, the others can call rank 0 only at the launch's own address, and know no token.
        let is_known = rank == 0 && !has_store;
        let interface = match master.ip() {
            _ if is_local => Ipv4Addr::LOCALHOST.into(),
            // Some systems resolve their own name to loopback, which hides the address that other nodes will use.
            ip if ip.is_loopback() && host != "localhost" && host.parse::<IpAddr>().is_err() => any,
            ip if is_known => ip,
            // Connecting a datagram socket sends nothing, and shows the route.
            _ => UdpSocket::bind((any, 0))
                .and_then(|probe| probe.connect(master).and_then(|()| probe.local_addr()))?
                .ip(),
        };
        let wanted = SocketAddr::new(interface, if is_known { port } else { 0 });
        let listener = TcpListener::bind(wanted).with_context(|| format!("cannot listen on {wanted}"))?;
        let own = Door { address: listener.local_addr()?, token: if is_known { 0 } else { rand::random() } };
        Ok(Self { placement, deadline, master, listener, own })
    }

    fn join(self) -> Result<Vec<Option<TcpStream>>> {
        let Placement { rank, count, has_store, .. } = *self.placement;
        let mut streams = Vec::new();
        if rank > 0 {
            let (leader, doors) = until(self.deadline, || self.call_leader())?;
            streams.push(Some(leader));
            for (lower, &door) in doors.iter().enumerate().take(rank).skip(1) {
                streams.push(Some(
                    self.call(door).with_context(|| format!("rank {lower} does not answer at {}", door.address))?,
                ));
            }
        } else if has_store {
            // The key outlives a restart. A caller that reads the old value is turned away, and reads again.
            until(self.deadline, || Ok(self.store()?.set(STORE_KEY, &serde_json::to_vec(&self.own)?)?))?;
        }
        streams.push(None);
        let (callers, doors): (Vec<_>, Vec<_>) = self.admit(rank + 1..count)?.into_iter().unzip();
        if rank == 0 {
            let doors = [vec![self.own], doors].concat();
            callers.iter().try_for_each(|caller| send(caller, &doors))?;
        }
        streams.extend(callers.into_iter().map(Some));
        Ok(streams)
    }

    fn store(&self) -> io::Result<Store> {
        Store::connect(self.master, GREETING_TIME)
    }

    /// Rank 0 answers, with everyone's door, once all have called.
    fn call_leader(&self) -> Result<(TcpStream, Vec<Door>)> {
        let door = match self.placement.has_store {
            true => serde_json::from_slice(&self.store()?.get(STORE_KEY)?)?,
            false => Door { address: self.master, token: 0 },
        };
        let (leader, patience) = (self.call(door)?, self.deadline.saturating_duration_since(Instant::now()));
        let doors = receive(&leader, patience, MAX_MESSAGE_BYTES * self.placement.count);
        Ok((leader, doors.context("rank 0 answered, but not all the others came, or its WORLD_SIZE differs")?))
    }

    fn call(&self, Door { mut address, token }: Door) -> Result<TcpStream> {
        if address.ip().is_unspecified() {
            address.set_ip(self.master.ip());
        }
        let Placement { rank, count, .. } = *self.placement;
        let stream = TcpStream::connect_timeout(&address, GREETING_TIME)?;
        send(&stream, &Greeting { token, rank, count, own: self.own }).map(|()| stream)
    }

    /// Each caller is heard on a thread of its own, so that a silent stranger holds up nobody.
    fn admit(&self, ranks: Range<usize>) -> Result<Vec<(TcpStream, Door)>> {
        let (mut admitted, (heard, greetings)) = (Vec::from_iter(ranks.clone().map(|_| None)), channel());
        self.listener.set_nonblocking(true)?;
        while admitted.iter().any(Option::is_none) {
            if Instant::now() > self.deadline {
                let missing = ranks.zip(admitted).filter(|(_, caller)| caller.is_none()).map(|(rank, _)| rank);
                bail!("these ranks never came: {:?}", Vec::from_iter(missing));
            }
            if let Ok((stream, _)) = self.listener.accept() {
                let heard = heard.clone();
                let hear =
                    move || heard.send((receive::<Greeting>(&stream, GREETING_TIME, MAX_MESSAGE_BYTES), stream)).ok();
                let _ = thread::Builder::new().spawn(hear);
            } else if let Ok((Ok(Greeting { token, rank, count, own }), stream)) = greetings.recv_timeout(PAUSE)
                && (token, count) == (self.own.token, self.placement.count)
                && ranks.contains(&rank)
            {
                admitted[rank - ranks.start] = Some((stream, own));
            }
        }
        Ok(admitted.into_iter().flatten().collect())
    }
}
