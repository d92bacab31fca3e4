//! `--elastic`: the ranks decide who belongs to the job, and the launcher follows their reports.

use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use rustix::process::Signal;
use serde::Deserialize;

use super::{Event, GRACE_AFTER_PREEMPTION, Job, Rank, exit_code, signal_group};
use crate::PREEMPTED;

const POLL: Duration = Duration::from_millis(100);
/// An error of the whole job ends all its ranks within this time, and is not to cost a replacement for each.
const BEFORE_REPLACING: Duration = Duration::from_millis(500);
/// A rank that is no longer a member gets this long to say why and exit, unless it is stopped.
const GRACE_OUTSIDE: Duration = Duration::from_secs(5);

/// What a rank's membership has last written.
#[derive(Deserialize)]
struct Report {
    rank: usize,
    epoch: u64,
    members: Vec<usize>,
    addresses: Vec<String>,
}

/// What is known of the latest process in one of this host's places.
#[derive(Default)]
struct Slot {
    report: PathBuf,
    /// Its rank and its view's number, unless it is a joiner that has not been admitted.
    member: Option<(usize, u64)>,
    outside_since: Option<Instant>,
    failed_at: Option<Instant>,
    is_killed: bool,
}

struct Supervisor<'a, 'b> {
    job: &'a mut Job<'b>,
    folder: tempfile::TempDir,
    slots: Vec<Slot>,
    /// That of the latest view.
    latest: Option<Report>,
    finished_at: Option<Instant>,
    /// Whether a replacement has found nobody to admit it, while this host had no member.
    is_shut_out: bool,
    /// That of the last process that ended by itself.
    status: u8,
}

/// Starts this host's ranks, and returns once all have ended: with 0 if any has finished its work.
pub(super) fn run(job: &mut Job<'_>, events: &Receiver<Event>) -> anyhow::Result<u8> {
    let slots = Vec::from_iter(job.running.iter().map(|_| Slot::default()));
    let folder = tempfile::Builder::new().prefix("rankwise-run-").tempdir()?;
    let mut this = Supervisor {
        job,
        folder,
        slots,
        latest: None,
        finished_at: None,
        is_shut_out: false,
        status: 1,
    };
    (0..this.slots.len()).try_for_each(|place| this.start(place))?;
    while this.job.running.iter().any(Option::is_some) || this.awaits_a_replacement() {
        match events.recv_timeout(POLL) {
            Ok(Event::Signalled(signal)) => this.job.pass_on(signal),
            Ok(Event::Exited(place, status)) => this.note_exit(place, status?),
            _ => {}
        }
        this.read_reports();
        this.end_outsiders();
        this.replace()?;
    }
    this.job.was_told_to_end |= this.status == PREEMPTED;
    Ok(if this.finished_at.is_some() { 0 } else { this.status })
}

impl Supervisor<'_, '_> {
    /// Until the job has formed, a process takes the rank of its place. Later it joins.
    fn start(&mut self, place: usize) -> anyhow::Result<()> {
        let report = self.folder.path().join(format!("{place}-{}.json", self.job.restarts));
        let mut variables = vec![("RANKWISE_REPORT", report.clone().into_os_string())];
        if let Some(Report { addresses, .. }) = &self.latest {
            variables.push(("RANKWISE_REPLACES", place.to_string().into()));
            // A JSON list of strings is one in TOML too.
            variables.push(("RANKWISE_CLUSTER__JOIN", serde_json::to_string(addresses)?.into()));
        }
        let member = self.latest.is_none().then_some((self.job.arguments.first_rank()? + place, 0));
        self.slots[place] = Slot { report, member, ..Slot::default() };
        self.job.start(place, &variables)
    }

    fn running(&self) -> impl Iterator<Item = (&Rank, &Slot)> {
        self.job.running.iter().zip(&self.slots).filter_map(|(it, slot)| Some((it.as_ref()?, slot)))
    }

    fn has_local_members(&self) -> bool {
        self.running().any(|(_, slot)| slot.member.is_some())
    }

    /// Whether anyone could admit a replacement. Of other hosts' ranks only a try can tell.
    fn has_members(&self) -> bool {
        self.has_local_members() || self.job.arguments.nodes > 1 && !self.is_shut_out
    }

    fn awaits_a_replacement(&self) -> bool {
        self.has_members() && self.slots.iter().any(|slot| slot.failed_at.is_some())
    }

    fn note_exit(&mut self, place: usize, status: ExitStatus) {
        let (ended, slot) = (self.job.running[place].take(), &mut self.slots[place]);
        if !slot.is_killed {
            self.status = exit_code(status);
        }
        if status.success() {
            self.finished_at.get_or_insert_with(Instant::now);
        } else if status.code() != Some(PREEMPTED.into()) {
            // What a failed rank has started must not outlive it.
            ended.iter().for_each(|it| signal_group(it.leader, Signal::KILL));
            match slot.member {
                Some((rank, _)) => tracing::error!("rank {rank} ended with {status}"),
                None if slot.is_killed => {}
                None => tracing::error!("a replacement ended with {status} before it had joined"),
            }
            slot.failed_at = Some(Instant::now());
            self.is_shut_out |= slot.member.is_none() && !self.has_local_members();
        }
        // Nobody is left to declare these lost.
        if self.running().all(|(rank, slot)| slot.member.is_none() || rank.is_stopped()) {
            self.kill(|rank, slot| slot.member.is_some() && rank.is_stopped());
        }
    }

    fn read_reports(&mut self) {
        for slot in &mut self.slots {
            let text = std::fs::read(&slot.report).unwrap_or_default();
            let Ok(report) = serde_json::from_slice::<Report>(&text) else { continue };
            slot.member = Some((report.rank, report.epoch));
            if self.latest.as_ref().is_none_or(|latest| latest.epoch < report.epoch) {
                self.latest = Some(report);
            }
        }
    }

    fn kill(&mut self, is_due: impl Fn(&Rank, &Slot) -> bool) {
        for (rank, slot) in self.job.running.iter().zip(&mut self.slots) {
            if let Some(rank) = rank.filter(|rank| !slot.is_killed && is_due(rank, slot)) {
                slot.is_killed = true;
                signal_group(rank.leader, Signal::KILL);
            }
        }
    }

    /// Ends the processes that the job has gone on without, and those that wait to join one that is over.
    fn end_outsiders(&mut self) {
        for slot in &mut self.slots {
            let is_outside = |((rank, epoch), latest): ((usize, u64), &Report)| {
                epoch < latest.epoch && !latest.members.contains(&rank)
            };
            if slot.member.zip(self.latest.as_ref()).is_some_and(is_outside) {
                slot.outside_since.get_or_insert_with(Instant::now);
            }
        }
        let (finished_at, has_members) = (self.finished_at, self.has_members());
        self.kill(|rank, slot| match (slot.member, finished_at, slot.outside_since) {
            (None, ..) => finished_at.is_some() || !has_members,
            // At the end all leave, and the leader still has to report.
            (_, Some(since), _) => rank.is_stopped() || since.elapsed() > GRACE_AFTER_PREEMPTION,
            (_, None, Some(since)) => rank.is_stopped() || since.elapsed() > GRACE_OUTSIDE,
            (_, None, None) => false,
        });
        // Their reports may all be on other hosts.
        if self.job.arguments.nodes > 1 {
            self.job.end_stopped_ranks(false);
        }
    }

    fn replace(&mut self) -> anyhow::Result<()> {
        for place in 0..self.slots.len() {
            // With no member here, one try shows whether the job still runs.
            if !self.has_local_members() && self.running().next().is_some() {
                break;
            }
            let is_due = self.slots[place].failed_at.take_if(|at| at.elapsed() >= BEFORE_REPLACING);
            let is_needed = is_due.is_some() && self.finished_at.is_none() && self.has_members();
            if is_needed && self.job.take_restart() {
                self.start(place)?;
            }
        }
        Ok(())
    }
}
