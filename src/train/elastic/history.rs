//! All that the ranks of an elastic run agree on beside the model's state.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::Elastic;
use crate::Group;
use crate::group::agreement::all_gather_in_time;
use crate::stats::ElasticStats;
use crate::train::Result;
use crate::train::origin::Origin;
use crate::train::start::{Past, Start};
use crate::train::trainer::Worker;

/// What only an elastic run keeps track of.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) start: Start,
    /// The steps that were done then.
    pub(super) first_step: u64,
    /// The newest checkpoint that was in the output then, which may be another run's.
    pub(super) earlier_checkpoint: Option<OsString>,
    /// How often the state has been read from files.
    pub(super) loads: u64,
    /// The last step whose evaluation, record and checkpoint all ranks are through with.
    pub(super) ended_step: u64,
    /// The step of the last checkpoint that was saved for want of ranks.
    pub(super) saved_step: Option<u64>,
    /// That of the model in the output.
    pub(super) exported_step: Option<u64>,
    /// What the last evaluation that was asked for gave.
    pub(super) eval_loss: Option<f64>,
    /// The members that the stats know of, and those of them that have asked to leave.
    pub(super) members: Vec<usize>,
    pub(super) leaving: Vec<usize>,
    pub(super) stats: ElasticStats,
}

impl Record {
    /// Counts the changes that have led to these members.
    pub(super) fn count_changes(&mut self, members: &[usize]) {
        for gone in self.members.iter().filter(|rank| !members.contains(rank)) {
            let has_left = self.leaving.contains(gone);
            *if has_left { &mut self.stats.leaves } else { &mut self.stats.losses } += 1;
        }
        self.stats.joins += members.iter().filter(|it| !self.members.contains(it)).count() as u64;
        self.leaving.retain(|rank| members.contains(rank));
        self.members = members.to_vec();
    }
}

#[derive(Serialize, Deserialize)]
struct History {
    record: Record,
    past: Past,
    steps: usize,
    is_stopped: bool,
    /// What the ranks that began the run found out then.
    rows_of_an_epoch: u64,
    has_checkpoints: bool,
    is_fresh: bool,
    first_model: Option<(String, Option<Origin>)>,
}

impl History {
    /// It grows with all that happens.
    fn age(&self) -> impl Ord + use<> {
        let Record { loads, ended_step, exported_step, saved_step, stats, leaving, .. } =
            &self.record;
        let changes = (stats.losses + stats.leaves + stats.joins, stats.lost_time, leaving.len());
        (*loads, self.past.step, *ended_step, *exported_step, self.is_stopped, *saved_step, changes)
    }
}

impl Elastic {
    /// Gives every rank the latest history of the ranks that `speak`. This is a collective.
    pub(super) fn share_history(
        &mut self,
        worker: &mut Worker,
        (group, call): (&Group, &str),
        speaks: bool,
    ) -> Result<()> {
        let setup = &worker.setup;
        let own = self.record.clone().filter(|_| speaks).map(|record| History {
            record,
            past: worker.past.clone(),
            steps: worker.steps,
            is_stopped: worker.is_stopped,
            rows_of_an_epoch: setup.rows_of_an_epoch,
            has_checkpoints: setup.has_checkpoints,
            is_fresh: setup.inputs.source.origin.is_none(),
            first_model: setup.inputs.first_model.clone(),
        });
        let all = all_gather_in_time::<Option<History>>(group, call, Ok(own))?;
        let Some(latest) = all.into_iter().flatten().max_by_key(History::age) else {
            return Ok(());
        };
        let setup = &mut worker.setup;
        if latest.is_fresh && setup.inputs.source.origin.is_some() {
            setup.inputs.count_as_fresh();
        }
        setup.inputs.first_model = latest.first_model;
        setup.rows_of_an_epoch = latest.rows_of_an_epoch;
        setup.has_checkpoints = latest.has_checkpoints;
        setup.session.runtime().ledger().set_elastic(latest.record.stats);
        (worker.past, worker.steps, worker.is_stopped) =
            (latest.past, latest.steps, latest.is_stopped);
        self.record = Some(latest.record);
        Ok(())
    }
}
