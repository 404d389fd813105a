//! Commands that run beside a test.

use std::fs::File;
use std::net::TcpListener;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

use crate::support::{Lab, succeed};

/// Only so that a broken test ends.
const PATIENCE: Duration = Duration::from_secs(240);

#[track_caller]
pub fn wait_until(mut ready: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !ready() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub fn signal(name: &str, process: u32) {
    succeed(Command::new("sh").args(["-c", &format!("kill -s {name} {process}")]));
}

/// Killed when dropped.
pub struct Running {
    child: Child,
    output: NamedTempFile,
}

impl Running {
    pub fn start(command: &mut Command) -> Running {
        let output = NamedTempFile::new().unwrap();
        let sink = || File::options().append(true).open(output.path()).unwrap();
        Running { child: command.stdout(sink()).stderr(sink()).spawn().unwrap(), output }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Both of its streams so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.output.path()).unwrap()).into()
    }

    /// Returns once `ready` holds, which must be before the command ends.
    #[track_caller]
    pub fn until(&mut self, ready: impl Fn(&Running) -> bool) {
        wait_until(|| {
            let ended = self.child.try_wait().unwrap().is_some();
            let ready = ready(self);
            assert!(ready || !ended, "it ended first:\n{}", self.output());
            ready
        });
    }

    #[track_caller]
    pub fn until_it_says(&mut self, words: &str) {
        self.until(|running| running.output().contains(words));
    }

    /// Waits for the end, and expects this exit status and each of `words`.
    #[track_caller]
    pub fn ends(&mut self, status: i32, words: &[&str]) -> String {
        wait_until(|| self.child.try_wait().unwrap().is_some());
        let output = self.output();
        assert_eq!(self.child.wait().unwrap().code(), Some(status), "{output}");
        words.iter().for_each(|word| assert!(output.contains(word), "`{word}` is not in\n{output}"));
        output
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

impl Lab {
    /// Starts a command, and returns once `ready` holds.
    pub fn start(&self, line: &str, ready: impl Fn() -> bool) -> Running {
        let mut running = Running::start(&mut self.command(line));
        running.until(|_| ready());
        running
    }

    /// With the variables set by hand.
    pub fn rank(&self, line: &str, [rank, count]: [usize; 2], port: u16) -> Command {
        let mut command = self.command(line);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", count.to_string());
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
        command
    }

    /// `adjust` may change each rank's command.
    pub fn ranks<const N: usize>(&self, line: &str, adjust: impl Fn(usize, &mut Command)) -> [Running; N] {
        let port = free_port();
        std::array::from_fn(|rank| {
            let mut command = self.rank(line, [rank, N], port);
            adjust(rank, &mut command);
            Running::start(&mut command)
        })
    }
}
