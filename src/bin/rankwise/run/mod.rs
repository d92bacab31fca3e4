//! `rankwise run`: starts the ranks of a job as processes, and ends them together.

mod placement;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use crossbeam_channel::{Receiver, Sender};
use rustix::process::{Pid, Signal, kill_process_group};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

/// After a failure the other ranks get this long to report it and exit by themselves, and then
/// the second time to obey SIGTERM before they are killed.
const GRACES: [(Duration, Signal); 2] =
    [(Duration::from_millis(500), Signal::TERM), (Duration::from_secs(5), Signal::KILL)];

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// How many ranks to start
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u16).range(1..=1024))]
    ranks: u16,
    /// Do not bind each rank to cores of its own
    #[arg(long)]
    no_bind: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

enum Event {
    Exited(usize, std::io::Result<ExitStatus>),
    Signalled(Signal),
}

/// Each rank leads a process group, so that a signal also reaches what it has started.
struct Job {
    running: Vec<Option<Pid>>,
}

pub(crate) fn main(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let (sender, events) = crossbeam_channel::unbounded();
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2])?;
    let signal_sender = sender.clone();
    std::thread::Builder::new().spawn(move || {
        let mut known = signals.forever().filter_map(Signal::from_named_raw);
        known.try_for_each(|signal| signal_sender.send(Event::Signalled(signal)))
    })?;
    let mut job = Job { running: Vec::new() };
    job.start(arguments, &sender)?;
    job.supervise(&events).map(ExitCode::from)
}

impl Job {
    fn start(&mut self, arguments: &Arguments, events: &Sender<Event>) -> anyhow::Result<()> {
        let ranks = usize::from(arguments.ranks);
        let name = format!("{:016x}", rand::random::<u64>());
        let shares = placement::core_shares(ranks).filter(|_| !arguments.no_bind);
        for rank in 0..ranks {
            let mut command = Command::new(&arguments.command[0]);
            command
                .args(&arguments.command[1..])
                .env("RANKWISE_RANK", rank.to_string())
                .env("RANKWISE_WORLD_SIZE", ranks.to_string())
                .env("RANKWISE_JOB", &name)
                .env("RANKWISE_LAUNCHER_PID", std::process::id().to_string())
                .process_group(0);
            // A terminal stops a process of another group that reads from it.
            if rank > 0 || std::io::stdin().is_terminal() {
                command.stdin(Stdio::null());
            }
            placement::prepare(&mut command, shares.as_ref().map(|shares| shares[rank].as_slice()));
            let program = arguments.command[0].display();
            let mut child =
                command.spawn().with_context(|| format!("could not start {program}"))?;
            self.running.push(Some(Pid::from_child(&child)));
            let events = events.clone();
            std::thread::Builder::new()
                .spawn(move || events.send(Event::Exited(rank, child.wait())))?;
        }
        Ok(())
    }

    /// Returns the status of the first rank that fails, or 0.
    fn supervise(&mut self, events: &Receiver<Event>) -> anyhow::Result<u8> {
        let (mut first_failure, mut graces) = (None, GRACES.into_iter());
        let mut next_grace =
            || graces.next().map(|(grace, signal)| (Instant::now() + grace, signal));
        let mut due: Option<(Instant, Signal)> = None;
        while self.running.iter().any(Option::is_some) {
            let event = match due {
                Some((deadline, signal)) => events.recv_deadline(deadline).unwrap_or_else(|_| {
                    due = next_grace();
                    Event::Signalled(signal)
                }),
                None => events.recv()?,
            };
            match event {
                Event::Signalled(signal) => self.signal(signal),
                Event::Exited(rank, status) => {
                    let (leader, status) = (self.running[rank].take(), status?);
                    if !status.success() {
                        // What a failed rank has started must not outlive it.
                        leader.into_iter().for_each(|pid| signal_group(pid, Signal::KILL));
                    }
                    if !status.success() && first_failure.is_none() {
                        tracing::error!("rank {rank} ended with {status}");
                        first_failure =
                            status.code().or(status.signal().map(|signal| 128 + signal));
                        due = next_grace();
                    }
                }
            }
        }
        Ok(first_failure.unwrap_or(0) as u8)
    }

    fn signal(&self, signal: Signal) {
        self.running.iter().flatten().for_each(|&leader| signal_group(leader, signal));
    }
}

fn signal_group(leader: Pid, signal: Signal) {
    // It fails only if the group has just ended.
    let _ = kill_process_group(leader, signal);
}

impl Drop for Job {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}
