//! Becoming one of a run's ranks, and ending as one.

pub mod agreement;
mod environment;
mod join;
mod store;

use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use nwm_datasets::atomic;
use nwm_kernels::gpu::cuda;
use nwm_kernels::pulse;
use nwm_kernels::ranks::{Fault, Ranks};
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};

use crate::config::Timeouts;
use crate::{Signalled, checkpoint, exit, host, log};
use environment::Placement;

static OWN_RANK: AtomicUsize = AtomicUsize::new(0);

/// The run's ranks, as one of them sees it.
pub struct Team {
    pub ranks: Ranks,
    /// Those on this machine, this one among them.
    pub neighbours: usize,
}

/// Runs `work` as the rank that the environment names, or as the first of `nproc` that it starts itself.
pub fn with_team<T>(timeouts: Timeouts, nproc: Option<usize>, work: impl FnOnce(&Team) -> Result<T>) -> Result<T> {
    let (placement, children) = match (Placement::from_environment()?, nproc.filter(|&count| count > 1)) {
        (placement, None) => (placement, Vec::new()),
        (placement, Some(count)) => {
            ensure!(placement.count == 1, "--nproc starts ranks itself, so it cannot run under torchrun or srun");
            start_others(count)?
        }
    };
    OWN_RANK.store(placement.rank, Ordering::Relaxed);
    let streams = join::connect(&placement, Duration::from_secs(timeouts.join))?;
    let ranks = Ranks::new(placement.rank, streams, timeouts.silence, end_process)?;
    match share_machine(&ranks).and_then(|neighbours| work(&Team { ranks: ranks.clone(), neighbours })) {
        Err(error) if ranks.count() > 1 && !error.is::<Signalled>() => abandon(&ranks, &error),
        outcome => {
            ranks.leave()?;
            children.into_iter().try_for_each(|mut child| child.wait().map(drop))?;
            outcome
        }
    }
}

/// Ends every rank now. Unwinding first could wait for ever, on a GPU that is inside an exchange.
pub fn abandon(ranks: &Ranks, error: &anyhow::Error) -> ! {
    ranks.fail(format!("rank {}: {error:#}", ranks.rank()), exit::status(error))
}

/// The others run this same command. They end when this process does, since their links to it close.
fn start_others(count: usize) -> Result<(Placement, Vec<Child>)> {
    let placement = Placement::local(count)?;
    let mut arguments = Vec::from_iter(env::args_os().skip(1));
    arguments.push("--nproc=1".into());
    let start = |rank| {
        let mut command = Command::new(env::current_exe()?);
        command.args(&arguments).envs(placement.variables_for(rank)).stdin(Stdio::null()).spawn()
    };
    let children = (1..count).map(start).collect::<Result<_, _>>().context("cannot start the other ranks")?;
    Ok((placement, children))
}

/// Takes this rank's share of its machine's GPUs and cores, and returns how many ranks are on the machine.
fn share_machine(ranks: &Ranks) -> Result<usize> {
    let machine = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let own = (machine, host::own_status("Cpus_allowed_list"));
    let all = ranks.exchange(own.clone())?;
    let on_this_machine = |some: &[(String, _)]| some.iter().filter(|other| other.0 == own.0).count();
    cuda::choose_card(environment::local_rank()?.unwrap_or(on_this_machine(&all[..ranks.rank()])));
    if ranks.count() > 1 && env::var_os("RAYON_NUM_THREADS").is_none() {
        // A launcher that binds each rank to its own cores has divided them already.
        let (cores, rivals) =
            (thread::available_parallelism()?.get(), all.iter().filter(|&other| *other == own).count());
        rayon::ThreadPoolBuilder::new().num_threads((cores / rivals).max(1)).build_global()?;
    }
    Ok(on_this_machine(&all))
}

/// From here on a signal is only noted in `slot`, instead of ending the process.
pub fn catch_signals(slot: &Arc<AtomicUsize>) -> Result<()> {
    let ignored = host::own_status("SigIgn").and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0);
    // `nohup` must keep its meaning.
    let hang_up = Some(SIGHUP).filter(|signal| ignored & (1 << (signal - 1)) == 0);
    for signal in [SIGTERM, SIGINT, SIGUSR1].into_iter().chain(hang_up) {
        signal_hook::flag::register_usize(signal, slot.clone(), signal as usize)?;
    }
    Ok(())
}

impl Team {
    /// The signal that any rank has had. All get the same answer.
    pub fn agreed_signal(&self) -> Result<Option<u8>> {
        Ok(self.ranks.exchange(self.ranks.signal())?.into_iter().flatten().next())
    }

    /// From here on, ends the run if this rank does no work for `seconds` while it waits for nobody. Heartbeats
    /// cannot show that, since their thread goes on beside one that is stuck.
    pub fn watch_for_stalls(&self, seconds: u64) {
        let ranks = self.ranks.clone();
        let watch = move || {
            let (mut seen, mut idle) = (pulse::count(), 0);
            while idle < seconds {
                thread::sleep(Duration::from_secs(1));
                let before = std::mem::replace(&mut seen, pulse::count());
                idle = if seen == before { idle + 1 } else { 0 };
            }
            let rank = ranks.rank();
            ranks.fail(format!("rank {rank} hangs: it has made no progress for {seconds} s (timeouts.stall)"), 1)
        };
        if self.ranks.count() > 1 {
            thread::spawn(watch);
        }
    }
}

fn end_process(fault: &Fault) -> ! {
    if [0, fault.reporter].contains(&OWN_RANK.load(Ordering::Relaxed)) {
        log::to_stderr(&format!("error: {}", fault.message));
    }
    tell_torchrun(&fault.message);
    checkpoint::await_writes(Duration::from_secs(10));
    // Without the handlers that run at exit: CUDA's would wait for an exchange that will never end.
    signal_hook::low_level::exit(fault.status.into())
}

/// torchrun shows this file of the rank that failed first.
pub fn tell_torchrun(message: &str) {
    if let Some(path) = env::var_os("TORCHELASTIC_ERROR_FILE").filter(|path| !path.is_empty()) {
        let timestamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().to_string();
        let report = json!({ "message": { "message": message, "extraInfo": { "py_callstack": message, "timestamp": timestamp } } });
        let _ = atomic::write_file(path.as_ref(), report.to_string().as_bytes());
    }
}
