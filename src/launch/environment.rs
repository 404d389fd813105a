//! What torchrun, srun or a person says of this process in its environment.

use std::env;
use std::net::TcpListener;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use nwm_kernels::MAX_RANKS;

pub struct Placement {
    pub rank: usize,
    pub count: usize,
    /// Where the ranks find each other.
    pub host: String,
    pub port: u16,
    /// Whether torchrun's store listens there. Otherwise rank 0 does.
    pub has_store: bool,
    /// Whether all ranks are known to be on this machine.
    pub is_local: bool,
}

fn variable<T: FromStr>(name: &str) -> Result<Option<T>> {
    let text = env::var(name).ok().filter(|text| !text.is_empty());
    text.map(|text| text.trim().parse().ok().with_context(|| format!("the variable {name} cannot be `{text}`")))
        .transpose()
}

fn required<T: FromStr>(name: &str) -> Result<T> {
    variable(name)?.with_context(|| {
        format!("the variable {name} is missing; ranks need RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT")
    })
}

pub fn local_rank() -> Result<Option<usize>> {
    // Under `srun torchrun`, Slurm's number is torchrun's own.
    variable(if env::var_os("RANK").is_some() { "LOCAL_RANK" } else { "SLURM_LOCALID" })
}

impl Placement {
    pub fn from_environment() -> Result<Self> {
        let mut placement = Self { rank: 0, count: 1, host: String::new(), port: 0, has_store: false, is_local: true };
        if variable::<usize>("RANK")?.is_some() {
            (placement.rank, placement.count) = (required("RANK")?, required("WORLD_SIZE")?);
            if placement.count > 1 {
                (placement.host, placement.port) = (required("MASTER_ADDR")?, required("MASTER_PORT")?);
                placement.has_store = env::var("TORCHELASTIC_USE_AGENT_STORE").is_ok_and(|flag| flag == "True");
                placement.is_local = variable("LOCAL_WORLD_SIZE")? == Some(placement.count);
            }
        // A batch script has the job's task count too, but is no step, and so has no step's node list.
        } else if let Some(nodes) = variable::<String>("SLURM_STEP_NODELIST")? {
            let tasks = variable("SLURM_STEP_NUM_TASKS")?.or(variable("SLURM_NTASKS")?);
            (placement.rank, placement.count) = (variable("SLURM_PROCID")?.unwrap_or(0), tasks.unwrap_or(1));
            placement.host = variable("MASTER_ADDR")?.unwrap_or_else(|| first_node(&nodes));
            // Steps that share a node get different ports, below those that the system hands out.
            let [job, step] =
                [variable::<u64>("SLURM_JOB_ID")?, variable("SLURM_STEP_ID")?].map(Option::unwrap_or_default);
            placement.port = variable("MASTER_PORT")?.unwrap_or(20_000 + ((job * 31 + step) % 12_000) as u16);
            placement.is_local = first_node(&nodes) == nodes;
        } else {
            ensure!(
                variable::<usize>("WORLD_SIZE")?.is_none_or(|count| count == 1),
                "WORLD_SIZE is set, but RANK is not"
            );
        }
        let Self { rank, count, .. } = placement;
        ensure!(
            rank < count && count <= MAX_RANKS,
            "there can be no rank {rank} of {count}; the most is {MAX_RANKS} ranks"
        );
        Ok(placement)
    }

    /// Rank 0 of `count` on this machine, at a port that is free.
    pub fn local(count: usize) -> Result<Self> {
        let (host, port) = ("127.0.0.1".into(), TcpListener::bind("127.0.0.1:0")?.local_addr()?.port());
        Ok(Self { rank: 0, count, host, port, has_store: false, is_local: true })
    }

    /// For another rank on this machine.
    pub fn variables_for(&self, rank: usize) -> impl Iterator<Item = (&'static str, String)> {
        let numbers =
            [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", self.count), ("LOCAL_WORLD_SIZE", self.count)];
        let place = [("MASTER_ADDR", self.host.clone()), ("MASTER_PORT", self.port.to_string())];
        let no_store = ("TORCHELASTIC_USE_AGENT_STORE", "False".into());
        numbers.map(|(name, number)| (name, number.to_string())).into_iter().chain(place).chain([no_store])
    }
}

/// Of a list in Slurm's notation.
fn first_node(mut nodes: &str) -> String {
    let mut name = String::new();
    while let Some((before, rest)) = nodes.split_once('[').filter(|(before, _)| !before.contains(',')) {
        let (numbers, after) = rest.split_once(']').unwrap_or((rest, ""));
        name.extend([before, numbers.split([',', '-']).next().unwrap_or_default()]);
        nodes = after;
    }
    name + nodes.split(',').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_of_slurms_nodes_is_found() {
        for (nodes, first) in [
            ("gpu-1", "gpu-1"),
            ("a,b[1-2]", "a"),
            ("h100-[007-010,12],other", "h100-007"),
            ("rack[3,5]-n[01-04].ib", "rack3-n01.ib"),
        ] {
            assert_eq!(super::first_node(nodes), first);
        }
    }
}
