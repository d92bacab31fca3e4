//! What each simulated rank does: it makes the steps, regroups when one fails, and keeps a log.

use std::time::Duration;

use futures_util::future::join_all;
use rankwise::{Error, Group, Regroup, Session};
use rankwise_engine::sim::Random;

use super::step::Step;

/// The most steps that are queued at once.
const DEEPEST_QUEUE: usize = 3;
const LONGEST_COMPUTE: Duration = Duration::from_micros(100);
/// The simulator's own streams are the lowest.
pub(super) const FIRST_STREAM: u64 = 1 << 32;
/// A link that is too slow for the time-out fails every group, however often it is formed anew.
const TRIES_AT_A_STEP: usize = 16;

/// When something was asked for, and when it was answered.
#[derive(Clone, Copy)]
pub(super) struct Interval {
    pub(super) from: Duration,
    pub(super) to: Duration,
}

/// A regroup that succeeded.
pub(super) struct Agreed {
    pub(super) members: Vec<usize>,
    /// The steps that all of them had done, and those that this rank had.
    pub(super) steps: usize,
    pub(super) own_steps: usize,
}

#[derive(Default)]
pub(super) struct Log {
    /// How many steps it has done.
    pub(super) steps: usize,
    pub(super) calls: Vec<Interval>,
    pub(super) regroups: Vec<Interval>,
    pub(super) agreed: Vec<Agreed>,
    /// The calls that gave wrong values.
    pub(super) wrong: Vec<String>,
    /// What failed each of its groups.
    pub(super) errors: Vec<Error>,
    /// Why it did not do all steps, or could not go on after the last.
    pub(super) gave_up: Option<Error>,
}

/// Makes `steps` collectives. The survivors of a failure go on from the last that all completed.
pub(super) async fn run(session: Session, seed: u64, steps: usize) -> Log {
    let (mut log, mut group) = (Log::default(), session.world().clone());
    let (mut first_of_group, mut tries) = (0, 0);
    while log.steps < steps {
        let Err(error) = batch(&session, &group, seed, steps, &mut log).await else { continue };
        log.errors.push(error.clone());
        let from = session.elapsed();
        let regrouped = group.regroup(Regroup::default()).await;
        log.regroups.push(Interval { from, to: session.elapsed() });
        let regrouped = match regrouped {
            Ok(regrouped) => regrouped,
            Err(error) => return Log { gave_up: Some(error), ..log },
        };
        (group, first_of_group) =
            (regrouped.group, first_of_group + regrouped.completed_calls as usize);
        let own_steps = std::mem::replace(&mut log.steps, first_of_group);
        log.agreed.push(Agreed { members: group.members().to_vec(), steps: log.steps, own_steps });
        tries = if regrouped.completed_calls == 0 { tries + 1 } else { 0 };
        if tries == TRIES_AT_A_STEP {
            return Log { gave_up: Some(error), ..log };
        }
    }
    log
}

/// Computes a little, queues a few steps, and waits for them all.
async fn batch(
    session: &Session,
    group: &Group,
    seed: u64,
    steps: usize,
    log: &mut Log,
) -> rankwise::Result<()> {
    // A new group draws anew, so that an old group's values could not pass for its own.
    let stream = FIRST_STREAM * (1 + log.agreed.len() as u64) + log.steps as u64;
    let mut random = Random::new(seed, stream);
    let compute =
        Random::new(random.word(), group.rank() as u64).below(LONGEST_COMPUTE.as_nanos() as u64);
    session.charge(Duration::from_nanos(compute)).await?;

    let (from, mut calls) = (session.elapsed(), Vec::new());
    for number in (log.steps..steps).take(1 + random.index(DEEPEST_QUEUE)) {
        let step = Step::draw(&mut random, group.size());
        calls.push((number, Some(step.kind), step.call(group)));
        calls.extend(step.passes_on.then(|| (number, None, step.pass_on(group))));
    }
    let timed = calls
        .into_iter()
        .map(async |(number, kind, call)| (number, kind, call.await, session.elapsed()));
    let mut outcome = Ok(());
    for (number, kind, verdict, to) in join_all(timed).await {
        log.calls.push(Interval { from, to });
        log.steps += usize::from(kind.is_some() && verdict.is_ok());
        if verdict == Ok(false) {
            log.wrong.push(format!(
                "the {} of step {number}",
                kind.map_or("receive", |kind| kind.name())
            ));
        }
        outcome = outcome.and(verdict.map(drop));
    }
    outcome
}
