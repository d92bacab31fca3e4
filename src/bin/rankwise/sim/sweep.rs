//! Runs many seeds on all cores, and adds up what happened.

use std::fmt;

use indicatif::ProgressBar;
use rankwise::Config;
use rankwise_engine::call::digest;
use rayon::prelude::*;
use serde::Serialize;

use super::trial::{Ending, Trial, Workload};

/// How many failed seeds are listed.
const LISTED: usize = 20;

#[derive(Default, Serialize)]
pub(super) struct Sweep {
    seeds: u64,
    faults: usize,
    /// Those that some rank came out of.
    regroups: usize,
    /// Processes that were admitted to a running job, and did not crash or stop.
    joined: usize,
    /// Ranks, by how they ended.
    finished: usize,
    gave_up: usize,
    crashed: usize,
    paused: usize,
    #[serde(serialize_with = "as_hex")]
    digest: u64,
    pub(super) failed_seeds: u64,
    /// The lowest of those.
    pub(super) failures: Vec<Failure>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) struct Failure {
    pub(super) seed: u64,
    broken: String,
}

fn as_hex<S: serde::Serializer>(digest: &u64, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&format_args!("{digest:016x}"))
}

impl Sweep {
    /// `config_of` gives the settings of each of `count` runs.
    pub(super) fn run(
        count: u64,
        work: (Workload, usize),
        config_of: impl Fn(u64) -> Config + Sync,
    ) -> rankwise::Result<Self> {
        let bar = ProgressBar::new(count);
        let trial = |index| {
            bar.inc(1);
            Trial::run(&config_of(index), work).map(|(trial, _)| Self::of(trial))
        };
        let sweep =
            (0..count).into_par_iter().map(trial).try_reduce(Self::default, |a, b| Ok(a.add(b)));
        bar.finish_and_clear();
        sweep
    }

    fn of(Trial { seed, ranks, digest: events, faults, outcomes, broken, .. }: Trial) -> Self {
        let count = |outcome| outcomes.iter().filter(|rank| rank.log.outcome == outcome).count();
        let failures =
            Vec::from_iter(broken.into_iter().take(1).map(|broken| Failure { seed, broken }));
        Self {
            seeds: 1,
            faults: faults.len(),
            regroups: outcomes.iter().map(|rank| rank.log.regroups.len()).max().unwrap_or(0),
            joined: outcomes.iter().skip(ranks).filter(|it| it.log.steps.is_some()).count(),
            finished: count(Ending::Finished),
            gave_up: count(Ending::GaveUp),
            crashed: count(Ending::Crashed),
            paused: count(Ending::Paused),
            digest: digest(&(seed, events)),
            failed_seeds: failures.len() as u64,
            failures,
        }
    }

    /// The order of adding does not matter, so the number of cores does not.
    fn add(mut self, other: Self) -> Self {
        self.failures.extend(other.failures);
        self.failures.sort();
        self.failures.truncate(LISTED);
        Self {
            seeds: self.seeds + other.seeds,
            faults: self.faults + other.faults,
            regroups: self.regroups + other.regroups,
            joined: self.joined + other.joined,
            finished: self.finished + other.finished,
            gave_up: self.gave_up + other.gave_up,
            crashed: self.crashed + other.crashed,
            paused: self.paused + other.paused,
            digest: self.digest.wrapping_add(other.digest),
            failed_seeds: self.failed_seeds + other.failed_seeds,
            failures: self.failures,
        }
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seeds, faults, regroups, finished, gave_up, crashed, paused, digest, .. } = self;
        writeln!(f, "{seeds} seeds, {faults} faults, {regroups} regroups, {} joins", self.joined)?;
        writeln!(
            f,
            "ranks: {finished} finished, {gave_up} gave up, {crashed} crashed, {paused} paused for good"
        )?;
        write!(f, "digest {digest:016x}")?;
        self.failures
            .iter()
            .try_for_each(|Failure { seed, broken }| write!(f, "\nBROKEN by seed {seed}: {broken}"))
    }
}
