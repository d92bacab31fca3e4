//! One seed's run of the mix, and how it is shown.

use std::fmt;

use rankwise::sim::{Outcome, Report, Simulation};
use rankwise::{Config, Error};
use rankwise_engine::error::Ranks;
use serde::Serialize;

use super::history::History;
use super::mix::{self, Log};
use super::{checks, service};

#[derive(Clone, Copy)]
pub(super) enum Workload {
    Mix,
    Service,
}

#[derive(Serialize)]
pub(super) struct Trial {
    pub(super) seed: u64,
    pub(super) ranks: usize,
    virtual_seconds: f64,
    pub(super) digest: String,
    pub(super) faults: Vec<String>,
    missed_faults: Vec<String>,
    pub(super) outcomes: Vec<RankOutcome>,
    /// The promises that were broken.
    pub(super) broken: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Ending {
    Finished,
    GaveUp,
    Crashed,
    Paused,
}

#[derive(Serialize)]
pub(super) struct RankOutcome {
    rank: usize,
    #[serde(flatten)]
    pub(super) log: RankLog,
}

#[derive(PartialEq, Serialize)]
pub(super) struct RankLog {
    pub(super) outcome: Ending,
    pub(super) steps: Option<usize>,
    /// The members after each regroup.
    pub(super) regroups: Vec<Vec<usize>>,
    errors: Vec<String>,
}

impl Trial {
    /// A panic or a hang is a broken promise like any other, and has no report.
    pub(super) fn run(
        config: &Config,
        (workload, steps): (Workload, usize),
    ) -> rankwise::Result<(Self, Option<Report<Log>>)> {
        let seed = config.sim.seed;
        let mut trial = Self {
            seed,
            ranks: config.cluster.world_size,
            virtual_seconds: 0.0,
            digest: String::new(),
            faults: Vec::new(),
            missed_faults: Vec::new(),
            outcomes: Vec::new(),
            broken: Vec::new(),
        };
        let history = History::default();
        let body = async |session| match workload {
            Workload::Mix => mix::run(session, seed, steps).await,
            Workload::Service => service::run(session, seed, steps, &history).await,
        };
        let report = match Simulation::from_config(config).run(body) {
            Err(Error::Simulation { reason, .. }) => {
                return Ok((Self { broken: vec![reason], ..trial }, None));
            }
            report => report?,
        };
        trial.virtual_seconds = report.time.as_secs_f64();
        trial.digest = format!("{:016x}", report.digest);
        trial.faults = report.faults.iter().map(ToString::to_string).collect();
        trial.missed_faults = report.missed_faults.iter().map(ToString::to_string).collect();
        let outcome = |(rank, outcome)| RankOutcome { rank, log: RankLog::of(outcome) };
        trial.outcomes = report.outcomes.iter().enumerate().map(outcome).collect();
        trial.broken = match workload {
            Workload::Mix => checks::broken_promises(&report, config, steps),
            Workload::Service => history.broken_promises(&report),
        };
        Ok((trial, Some(report)))
    }
}

impl RankLog {
    fn of(outcome: &Outcome<Log>) -> Self {
        let log = outcome.returned();
        let errors = log.into_iter().flat_map(|log| log.errors.iter().chain(&log.gave_up));
        let errors = errors.chain(if let Outcome::NotAdmitted(error) = outcome {
            Some(error)
        } else {
            None
        });
        Self {
            outcome: match outcome {
                Outcome::Returned(Log { gave_up: None, .. }) => Ending::Finished,
                Outcome::Returned(_) | Outcome::NotAdmitted(_) => Ending::GaveUp,
                Outcome::Crashed => Ending::Crashed,
                _ => Ending::Paused,
            },
            steps: log.map(|log| log.steps),
            regroups: log
                .into_iter()
                .flat_map(|log| &log.agreed)
                .map(|a| a.members.clone())
                .collect(),
            errors: errors.map(ToString::to_string).collect(),
        }
    }
}

impl fmt::Display for RankLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = self.steps.unwrap_or(0);
        match self.outcome {
            Ending::Finished => write!(f, "finished {steps} steps"),
            Ending::GaveUp => write!(f, "gave up after {steps} steps"),
            Ending::Crashed => f.write_str("crashed"),
            Ending::Paused => f.write_str("paused for good"),
        }?;
        for index in 0..self.errors.len().max(self.regroups.len()) {
            self.errors.get(index).iter().try_for_each(|error| write!(f, "\n  {error}"))?;
            self.regroups
                .get(index)
                .iter()
                .try_for_each(|to| write!(f, "\n  regrouped as {}", Ranks(to)))?;
        }
        Ok(())
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {}, world size {}", self.seed, self.ranks)?;
        self.faults.iter().try_for_each(|fault| write!(f, "\n{fault}"))?;
        self.missed_faults.iter().try_for_each(|fault| write!(f, "\nnever came: {fault}"))?;
        for alike in self.outcomes.chunk_by(|one, next| one.log == next.log) {
            match alike {
                [first, .., last] => {
                    write!(f, "\nranks {} to {}: {}", first.rank, last.rank, first.log)
                }
                _ => write!(f, "\nrank {}: {}", alike[0].rank, alike[0].log),
            }?;
        }
        if !self.outcomes.is_empty() {
            write!(f, "\nvirtual time {:.6} s\ndigest {}", self.virtual_seconds, self.digest)?;
        }
        self.broken.iter().try_for_each(|promise| write!(f, "\nBROKEN: {promise}"))
    }
}
