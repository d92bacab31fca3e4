//! `rankwise run`: starts the ranks of a job as processes, and ends them together.

mod elastic;
mod placement;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use crossbeam_channel::{Receiver, Sender};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use signal_hook::consts::{SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::PREEMPTED;
use crate::signals::hangup;

/// After a failure the other ranks get this long to report it and exit by themselves, and then
/// the second time to obey SIGTERM before they are killed.
const GRACES: [(Duration, Signal); 2] =
    [(Duration::from_millis(500), Signal::TERM), (Duration::from_secs(5), Signal::KILL)];

/// How long the others get after a rank has been preempted, since they may still be flushing files.
const GRACE_AFTER_PREEMPTION: Duration = Duration::from_secs(60);

/// With `--keep-going`, a rank from before a restart that fails within this time has only followed the one
/// that failed first, and costs no further restart.
const SAME_FAULT: Duration = Duration::from_secs(60);
/// With `--keep-going`, a rank that has been stopped for this long is replaced. Its peers have given it up by
/// then, at the default heartbeat time-out.
const STOPPED_LIMIT: Duration = Duration::from_secs(15);
const STOPPED_POLL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// How many ranks to start on this host
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u16).range(1..=1024))]
    ranks: u16,
    /// How many hosts the job has, each with as many ranks
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    nodes: u16,
    /// This host's number among them, from 0
    #[arg(long)]
    node_rank: Option<u16>,
    /// Where the first host meets the others; by default, cluster.address
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    address: Option<String>,
    /// How often a failed job is started again
    #[arg(long, default_value_t = 0)]
    max_restarts: u32,
    /// Leave the other ranks running when one fails; --max-restarts then restarts that rank alone
    #[arg(long)]
    keep_going: bool,
    /// For an [elastic] job: keep the survivors running, stop any rank that they have dropped, and start up to
    /// --max-restarts replacements that join them
    #[arg(long, conflicts_with = "keep_going")]
    elastic: bool,
    /// Do not bind ranks to cores
    #[arg(long)]
    no_bind: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn parse_address(text: &str) -> Result<String, &'static str> {
    let is_valid = text.parse::<rankwise_engine::transport::mesh::Address>().is_ok();
    is_valid.then(|| text.to_owned()).ok_or("expected a host and a port, as in node-1:29500")
}

impl Arguments {
    /// The variables that all of this host's ranks get, in one start of the job. An empty one hides what
    /// an outer launcher has set.
    fn variables(&self) -> [(&'static str, String); 5] {
        // Other hosts could not be told of a name or a token that is made here.
        let random = || match self.nodes {
            1 => format!("{:032x}", rand::random::<u128>()),
            _ => String::new(),
        };
        [
            (
                "RANKWISE_WORLD_SIZE",
                (usize::from(self.ranks) * usize::from(self.nodes)).to_string(),
            ),
            ("RANKWISE_JOB", random()),
            ("RANKWISE_TOKEN", random()),
            ("RANKWISE_ADDRESS", self.address.clone().unwrap_or_default()),
            ("RANKWISE_LAUNCHER_PID", std::process::id().to_string()),
        ]
    }

    fn first_rank(&self) -> anyhow::Result<usize> {
        let node =
            self.node_rank.or((self.nodes == 1).then_some(0)).filter(|&node| node < self.nodes);
        let node =
            node.with_context(|| format!("--node-rank must be from 0 to {}", self.nodes - 1))?;
        Ok(usize::from(node) * usize::from(self.ranks))
    }
}

enum Event {
    Exited(usize, std::io::Result<ExitStatus>),
    Signalled(Signal),
    GraceEnded(Signal),
    /// It is time to look for ranks that are stopped.
    Poll,
}

#[derive(Clone, Copy)]
struct Rank {
    leader: Pid,
    /// How many restarts the job had had when it was started.
    restarts: u32,
    stopped_since: Option<Instant>,
}

impl Rank {
    fn is_stopped(&self) -> bool {
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(self.leader), options).is_ok_and(|status| status.is_some())
    }
}

/// One start of this host's ranks. Each leads a process group, so that a signal also reaches what
/// it has started.
struct Job<'a> {
    arguments: &'a Arguments,
    events: &'a Sender<Event>,
    variables: [(&'static str, String); 5],
    running: Vec<Option<Rank>>,
    /// It stays the same through restarts.
    run_name: String,
    restarts: u32,
    last_restart: Option<Instant>,
    /// Whether someone has asked the launcher to end the job, or a rank was preempted.
    was_told_to_end: bool,
}

pub(crate) fn main(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let (sender, events) = crossbeam_channel::unbounded();
    let mut signals =
        Signals::new([SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2].into_iter().chain(hangup()))?;
    let signal_sender = sender.clone();
    std::thread::Builder::new().spawn(move || {
        let mut known = signals.forever().filter_map(Signal::from_named_raw);
        known.try_for_each(|signal| signal_sender.send(Event::Signalled(signal)))
    })?;
    let running = vec![None; arguments.ranks.into()];
    let mut job = Job {
        arguments,
        events: &sender,
        variables: arguments.variables(),
        running,
        run_name: format!("{:032x}", rand::random::<u128>()),
        restarts: 0,
        last_restart: None,
        was_told_to_end: false,
    };
    loop {
        let status =
            if arguments.elastic { elastic::run(&mut job, &events) } else { job.run(&events) }?;
        if status == 0 || !job.take_restart() {
            return Ok(status.into());
        }
        job.variables = arguments.variables();
    }
}

impl Job<'_> {
    /// `rank` counts within this host.
    fn start(&mut self, rank: usize, variables: &[(&str, OsString)]) -> anyhow::Result<()> {
        let Arguments { command: words, no_bind, .. } = self.arguments;
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).envs(self.variables.clone()).process_group(0);
        command.envs(variables.iter().cloned());
        command.env("RANKWISE_RANK", (self.arguments.first_rank()? + rank).to_string());
        command
            .env("RANKWISE_RESTARTS", self.restarts.to_string())
            .env("RANKWISE_RUN", &self.run_name);
        // A terminal stops a process of another group that reads from it.
        if rank > 0 || std::io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        let shares = placement::core_shares(self.running.len()).filter(|_| !no_bind);
        placement::prepare(&mut command, shares.as_ref().map(|shares| shares[rank].as_slice()));
        let mut child =
            command.spawn().with_context(|| format!("could not start {}", words[0].display()))?;
        self.running[rank] = Some(Rank {
            leader: Pid::from_child(&child),
            restarts: self.restarts,
            stopped_since: None,
        });
        let events = self.events.clone();
        std::thread::Builder::new()
            .spawn(move || events.send(Event::Exited(rank, child.wait())))?;
        Ok(())
    }

    fn take_restart(&mut self) -> bool {
        let is_allowed = !self.was_told_to_end && self.restarts < self.arguments.max_restarts;
        if is_allowed {
            (self.restarts, self.last_restart) = (self.restarts + 1, Some(Instant::now()));
            tracing::warn!("restart {} of {}", self.restarts, self.arguments.max_restarts);
        }
        is_allowed
    }

    fn is_recovering(&self) -> bool {
        !self.was_told_to_end && self.last_restart.is_some_and(|it| it.elapsed() < SAME_FAULT)
    }

    /// Whether all that run have just been restarted, and so can only be waiting for the job to form.
    fn is_forming(&self) -> bool {
        self.is_recovering() && self.running.iter().flatten().all(|it| it.restarts == self.restarts)
    }

    /// Kills the stopped ranks that the job would otherwise wait for. That is all of them once a rank
    /// `has_failed`, and otherwise, after a while, those that can be replaced or are all that is left. A job
    /// that is paused as a whole is left alone.
    fn end_stopped_ranks(&mut self, has_failed: bool) {
        let (now, has_ended) = (Instant::now(), self.running.iter().any(Option::is_none));
        let are_stopped = Vec::from_iter(self.running.iter().flatten().map(Rank::is_stopped));
        let is_paused = are_stopped.iter().all(|&is_stopped| is_stopped);
        let can_replace = self.restarts < self.arguments.max_restarts;
        for (rank, is_stopped) in self.running.iter_mut().flatten().zip(are_stopped) {
            let is_timed = is_stopped && (!is_paused || has_ended);
            rank.stopped_since = rank.stopped_since.or(Some(now)).filter(|_| is_timed);
            let is_overdue = rank.stopped_since.is_some_and(|since| now - since >= STOPPED_LIMIT);
            if is_stopped && has_failed || is_overdue && (can_replace || is_paused) {
                tracing::error!(
                    "process {} is stopped, and is killed",
                    rank.leader.as_raw_nonzero()
                );
                signal_group(rank.leader, Signal::KILL);
            }
        }
    }

    /// Starts this host's ranks. It returns the status of the first that fails and is not restarted, or 0.
    fn run(&mut self, events: &Receiver<Event>) -> anyhow::Result<u8> {
        (0..self.running.len()).try_for_each(|rank| self.start(rank, &[]))?;
        let (mut first_failure, mut graces) = (None, GRACES.into_iter());
        let mut next_grace =
            || graces.next().map(|(grace, signal)| (Instant::now() + grace, signal));
        let mut due: Option<(Instant, Signal)> = None;
        while self.running.iter().any(Option::is_some) {
            let event = match due {
                Some((deadline, signal)) => {
                    events.recv_deadline(deadline).unwrap_or(Event::GraceEnded(signal))
                }
                None if self.arguments.keep_going => {
                    events.recv_timeout(STOPPED_POLL).unwrap_or(Event::Poll)
                }
                None => events.recv()?,
            };
            match event {
                Event::Poll => self.end_stopped_ranks(false),
                Event::GraceEnded(signal) => {
                    due = next_grace();
                    self.signal(signal);
                }
                Event::Signalled(signal) => self.pass_on(signal),
                Event::Exited(rank, status) => {
                    let (ended, status) = (self.running[rank].take(), status?);
                    if status.success() {
                        continue;
                    }
                    if status.code() == Some(PREEMPTED.into()) {
                        // After a failure, it has only obeyed our own SIGTERM.
                        if first_failure.is_none() {
                            self.was_told_to_end = true;
                            first_failure = Some(PREEMPTED);
                            due = next_grace()
                                .map(|(at, signal)| (at + GRACE_AFTER_PREEMPTION, signal));
                        }
                        continue;
                    }
                    // What a failed rank has started must not outlive it.
                    ended.iter().for_each(|it| signal_group(it.leader, Signal::KILL));
                    let keeps_going = self.arguments.keep_going;
                    if keeps_going || first_failure.is_none() {
                        tracing::error!(
                            "rank {} ended with {status}",
                            self.arguments.first_rank()? + rank
                        );
                    }
                    if keeps_going {
                        self.end_stopped_ranks(true);
                    }
                    let has_followed =
                        self.is_recovering() && ended.is_some_and(|it| it.restarts < self.restarts);
                    if keeps_going
                        && first_failure.is_none()
                        && (has_followed || self.take_restart())
                    {
                        self.start(rank, &[])?;
                        continue;
                    }
                    if due.is_none() && (!keeps_going || self.is_forming()) {
                        due = next_grace();
                    }
                    first_failure = first_failure.or(Some(exit_code(status)));
                }
            }
        }
        Ok(first_failure.unwrap_or(0))
    }

    /// Gives the ranks a signal that the launcher has got.
    fn pass_on(&mut self, signal: Signal) {
        self.was_told_to_end |= ![Signal::USR1, Signal::USR2].contains(&signal);
        self.signal(signal);
    }

    fn signal(&self, signal: Signal) {
        self.running.iter().flatten().for_each(|it| signal_group(it.leader, signal));
    }
}

/// As a shell gives it.
fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

fn signal_group(leader: Pid, signal: Signal) {
    // It fails only if the group has just ended.
    let _ = kill_process_group(leader, signal);
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}
