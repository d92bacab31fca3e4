//! The promises that a run of the mix must keep, whatever its faults.

use std::collections::BTreeSet;
use std::time::Duration;

use rankwise::sim::{FaultKind, Report};
use rankwise::{Config, Departure, Error};

use super::mix::{Interval, Log};

/// A late call asks who has not made it, for at most this long.
const ROLL_CALL: Duration = Duration::from_millis(250);
/// How long a regroup waits for the living when calls have no time-out.
const DEFAULT_WAIT: Duration = Duration::from_secs(600);

/// Each promise that was broken, as a sentence.
pub(super) fn broken_promises(report: &Report<Log>, config: &Config, steps: usize) -> Vec<String> {
    let mut broken = Vec::new();
    for (rank, log) in report.results() {
        let wrong = log.wrong.iter().map(|call| format!("got wrong values from {call}"));
        let all = wrong
            .chain(unexpected_errors(log))
            .chain(lateness(report, config, rank, log))
            .chain(disagreement(report, log))
            .chain(needless_end(report, steps, log));
        broken.extend(all.map(|problem| format!("rank {rank} {problem}")));
    }
    broken
}

/// All ranks make the same valid calls, so only a loss or a time-out may fail one.
fn unexpected_errors(log: &Log) -> impl Iterator<Item = String> {
    let is_expected = |error: &&Error| {
        matches!(
            error,
            Error::RankLost { .. }
                | Error::Timeout { .. }
                | Error::Regroup { .. }
                | Error::QueueFull { .. }
        )
    };
    let errors = log.errors.iter().chain(&log.gave_up).filter(move |error| !is_expected(error));
    errors.map(|error| format!("got an error that no fault explains: {error}"))
}

fn lateness(report: &Report<Log>, config: &Config, rank: usize, log: &Log) -> Option<String> {
    let pauses = report
        .faults
        .iter()
        .filter(|fired| fired.fault.kind == FaultKind::Pause && fired.fault.ranks.contains(&rank));
    // A rank cannot answer while it is paused.
    let awake = |&Interval { from, to }: &Interval| {
        let overlaps = pauses.clone().map(|fired| {
            let end = fired.time.saturating_add(fired.fault.duration.unwrap_or(Duration::MAX));
            end.min(to).saturating_sub(fired.time.max(from))
        });
        (to - from).saturating_sub(overlaps.sum())
    };
    let (timeout, heartbeat) = (config.cluster.timeout, config.cluster.heartbeat_timeout);
    let limits = [
        ("call", &log.calls, timeout.map(|timeout| timeout + ROLL_CALL)),
        (
            "regroup",
            &log.regroups,
            Some(timeout.unwrap_or(DEFAULT_WAIT) + 3 * heartbeat + heartbeat / 10),
        ),
    ];
    limits.into_iter().find_map(|(what, intervals, limit)| {
        let (longest, limit) = (intervals.iter().map(awake).max()?, limit?);
        (longest > limit)
            .then(|| format!("waited {longest:?} for a {what}, whose limit is {limit:?}"))
    })
}

/// Regroups need a majority, so all ranks must have the same history, as far as each took part.
fn disagreement(report: &Report<Log>, log: &Log) -> Option<String> {
    let (other, longest) = report.results().max_by_key(|(_, log)| log.agreed.len())?;
    log.agreed.iter().zip(&longest.agreed).find_map(|(own, theirs)| {
        if (&own.members, own.steps) != (&theirs.members, theirs.steps) {
            return Some(format!(
                "regrouped with {:?} after {} steps, but rank {other} with {:?} after {}",
                own.members, own.steps, theirs.members, theirs.steps
            ));
        }
        (!(own.steps..=own.steps + 1).contains(&own.own_steps)).then(|| {
            format!(
                "had done {} steps, and was told that all had done {}",
                own.own_steps, own.steps
            )
        })
    })
}

/// If crashes are the only faults and leave a majority, the survivors must reach the last step.
/// There they may fail, since those that are done leave.
fn needless_end(report: &Report<Log>, steps: usize, log: &Log) -> Option<String> {
    let error = log
        .gave_up
        .as_ref()
        .filter(|e| log.steps + 1 < steps && matches!(e, Error::Regroup { .. }))?;
    let faults = || report.faults.iter().map(|fired| &fired.fault);
    let crashed = BTreeSet::from_iter(faults().flat_map(|fault| &fault.ranks));
    // On a network that is too slow for the time-outs, the living are left behind too.
    let mut errors = report.results().flat_map(|(_, log)| &log.errors);
    let is_too_slow = errors.any(|e| {
        matches!(e, Error::Timeout { .. } | Error::RankLost { cause: Departure::Silent(_), .. })
    });
    let must_go_on = !is_too_slow
        && faults().all(|fault| fault.kind == FaultKind::Crash)
        && 2 * crashed.len() < report.outcomes.len();
    must_go_on.then(|| {
        format!("gave up after {} steps, although a majority was alive: {error}", log.steps)
    })
}
