//! What all processes of a simulated service have seen, those that crashed too, and the promises about that.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use rankwise::sim::{FaultKind, Outcome, Report};
use rankwise::{Error, Result};
use serde::{Deserialize, Serialize};

use super::mix::Log;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) submitter: usize,
    pub(super) number: usize,
    pub(super) lane: usize,
}

#[derive(Default)]
pub(super) struct History(Mutex<Seen>);

/// The requests, and how many of them each rank has run.
type Order = (Vec<Request>, BTreeMap<usize, usize>);

#[derive(Default)]
struct Seen {
    ranks: BTreeSet<usize>,
    /// The address of each rank that has been given to a joiner.
    invited: BTreeMap<usize, String>,
    /// By epoch.
    views: BTreeMap<u64, Vec<usize>>,
    /// By epoch and lane.
    orders: BTreeMap<(u64, usize), Order>,
    run: BTreeSet<Request>,
    /// Those whose error says that they have not run.
    not_run: Vec<Request>,
    interrupted: usize,
    broken: Vec<String>,
}

impl History {
    pub(super) fn started(&self, rank: usize) {
        let seen = &mut *self.0.lock();
        if !seen.ranks.insert(rank) {
            seen.broken.push(format!("two processes are rank {rank}"));
        }
    }

    pub(super) fn invited(&self, rank: usize, address: &str) {
        let Seen { invited, views, broken, .. } = &mut *self.0.lock();
        let is_founder = views.get(&0).is_some_and(|founders| founders.contains(&rank));
        if is_founder || invited.entry(rank).or_insert_with(|| address.to_owned()) != address {
            broken.push(format!("rank {rank} was given out again, to {address}"));
        }
    }

    pub(super) fn agreed(&self, rank: usize, epoch: u64, members: &[usize]) {
        let Seen { views, broken, .. } = &mut *self.0.lock();
        let first = views.entry(epoch).or_insert_with(|| members.to_vec());
        if first != members || !members.contains(&rank) {
            broken.push(format!(
                "rank {rank} has {members:?} in view {epoch}, and the first to have it {first:?}"
            ));
        }
    }

    pub(super) fn ran(&self, rank: usize, epoch: u64, request: Request) {
        let Seen { orders, run, broken, .. } = &mut *self.0.lock();
        let (order, places) = orders.entry((epoch, request.lane)).or_default();
        let place = places.entry(rank).or_default();
        match order.get(*place) {
            Some(&other) if other == request => {}
            Some(other) => {
                broken.push(format!("rank {rank} ran {request:?} where another ran {other:?}"))
            }
            None if run.insert(request) => order.push(request),
            None => broken.push(format!("rank {rank} ran {request:?} a second time")),
        }
        *place += 1;
    }

    pub(super) fn answered(&self, request: Request, outcome: Result<Request>) {
        let seen = &mut *self.0.lock();
        seen.interrupted += usize::from(outcome.is_err());
        match outcome {
            Ok(answer) if answer == request && seen.run.contains(&request) => {}
            Err(Error::Interrupted { may_have_run, .. }) => {
                seen.not_run.extend((!may_have_run).then_some(request))
            }
            other => seen.broken.push(format!("{request:?} was answered with {other:?}")),
        }
    }

    /// Each promise that was broken, as a sentence.
    pub(super) fn broken_promises(self, report: &Report<Log>) -> Vec<String> {
        let Seen { views, run, not_run, interrupted, mut broken, .. } = self.0.into_inner();
        let denied = not_run.iter().filter(|request| run.contains(request));
        broken.extend(
            denied.map(|request| format!("{request:?} has run, although its error denies that")),
        );
        let wrong = report.results().flat_map(|(_, log)| &log.wrong);
        broken.extend(wrong.map(|call| format!("a rank got wrong values from {call}")));

        // If two sides of a cut went on, a rank would come back after a view without it.
        let (mut last, mut ever) = (&[][..], BTreeSet::<usize>::new());
        for (epoch, members) in &views {
            let returned = members.iter().find(|&rank| ever.contains(rank) && !last.contains(rank));
            broken.extend(returned.map(|rank| format!("rank {rank} is back in view {epoch}")));
            ever.extend(members);
            last = members;
        }

        // Joins, leaves and the deaths of processes that never became members are no failures.
        let is_harmless =
            |kind| matches!(kind, FaultKind::Join | FaultKind::Crash | FaultKind::Restart);
        let finished =
            report.outcomes.iter().filter(|it| matches!(it, Outcome::Returned(_))).count();
        if report.faults.iter().all(|fired| is_harmless(fired.fault.kind)) && finished == ever.len()
        {
            let errors = report.results().filter_map(|(_, log)| log.gave_up.as_ref());
            broken.extend(
                errors.map(|error| format!("a rank gave up, although no member failed: {error}")),
            );
            if interrupted > 0 {
                broken.push(format!(
                    "{interrupted} requests were interrupted, although no member failed"
                ));
            }
        }
        broken
    }
}
