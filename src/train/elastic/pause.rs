//! What the members of an elastic run do when they cannot train: leave, save, or wait for more ranks.

use std::time::Duration;

use rankwise_engine::error;

use super::formation::whole_extents;
use super::{Call, Elastic, Outcome};
use crate::Group;
use crate::elastic::Inventory;
use crate::params::{ParamState, Shard, Variable};
use crate::train::Result;
use crate::train::trainer::Worker;

/// How often ranks that wait tell each other of a later view or a signal.
const POLL: Duration = Duration::from_millis(200);

/// All of a variable's state, from that of each of its slices.
fn join_slices<'a>(
    whole: &Variable,
    slices: impl Iterator<Item = &'a Shard>,
    moments: usize,
) -> ParamState {
    let zeros = vec![0.0; whole.size()];
    let mut state = ParamState { steps: 0, moments: vec![zeros.clone(); moments], weights: zeros };
    for shard @ Shard { extent, updates, .. } in slices {
        let arrays = [&mut state.weights].into_iter().chain(&mut state.moments);
        for (values, whole) in shard.arrays(&extent.range).zip(arrays) {
            extent.variable.window().place(values, whole);
        }
        state.steps = state.steps.max(*updates);
    }
    state
}

impl Elastic {
    /// Lets the members go that want to stop. If that is all of them, they save. Once the run has begun, `state`
    /// lists the model's state or says what is missing.
    pub(super) fn part(
        &mut self,
        worker: &mut Worker,
        group: &Group,
        state: Option<crate::Result<&Inventory>>,
        is_asked: &[bool],
    ) -> Result<Outcome> {
        if !is_asked.contains(&false) {
            match state.transpose()? {
                Some(inventory) => self.save_shards(worker, group, inventory)?,
                None => self.end = Some(Ok(())),
            }
            worker.is_stopped = self.fault.is_none();
            return self.end_with_fault(worker);
        }
        let leaving = group.members().iter().zip(is_asked).filter(|it| *it.1).map(|it| *it.0);
        if let Some(record) = &mut self.record {
            record.leaving = leaving.collect();
        }
        let is_leaving = is_asked[group.rank()];
        self.snapshot.hand_over(group, is_leaving)?;
        if !is_leaving {
            return Ok(Outcome::NextView);
        }
        worker.give_up_duties();
        (worker.is_stopped, self.snapshot, self.end) = (true, Default::default(), Some(Ok(())));
        self.view.abandon();
        self.end_with_fault(worker)
    }

    fn end_with_fault(&mut self, worker: &mut Worker) -> Result<Outcome> {
        let Some(fault) = self.fault.clone() else { return Ok(Outcome::Done) };
        worker.give_up_duties();
        (worker.is_stopped, self.end) = (false, Some(Err(fault)));
        Ok(Outcome::Again)
    }

    /// Saves, and waits for a later view. Only `usable` of the members could train.
    pub(super) fn wait_for_ranks(
        &mut self,
        worker: &mut Worker,
        group: &Group,
        state: Option<&Inventory>,
        usable: usize,
    ) -> Result<Outcome> {
        state.map_or(Ok(()), |inventory| self.save_shards(worker, group, inventory))?;
        let (config, step) = (&worker.setup.config, worker.past.step);
        let (least, limit) = (config.elastic.min_ranks.unwrap_or(1), config.cluster.join_timeout);
        let saved = match self.record.as_ref().and_then(|it| it.saved_step) == Some(step) {
            true => format!("step {step} has a checkpoint"),
            false => "no checkpoint was saved for this".to_owned(),
        };
        let replica = match config.ranks_of_a_replica() {
            ranks if ranks > group.size() => format!(", since one copy of the model takes {ranks}"),
            _ => String::new(),
        };
        let problem = format!(
            "{usable} of the job's {} ranks could train{replica}, and elastic.min_ranks is {least}",
            group.size()
        );
        if group.rank() == 0 {
            let address = self.membership.address().map(|it| format!(" at cluster.join = {it:?}"));
            let address = address.unwrap_or_default();
            tracing::warn!("{problem}; {saved}, and they wait up to {limit:?} for more{address}");
        }
        let since = *self.short_since.get_or_insert(self.session.elapsed());
        loop {
            let vote = self.vote(group, Call::Barrier, self.session.elapsed() >= since + limit)?;
            match () {
                () if vote.is_over => return Ok(Outcome::NextView),
                () if vote.is_asked[0] => return Ok(Outcome::Again),
                () if vote.has_timed_out => {
                    let reason =
                        format!("{problem}; no more came within cluster.join_timeout, and {saved}");
                    return Err(error::regroup(reason).into());
                }
                () => self.session.sleep(POLL).wait()?,
            }
        }
    }

    /// Saves a checkpoint with no store, for which the ranks may be too few. They take turns at the variables.
    fn save_shards(
        &mut self,
        worker: &mut Worker,
        group: &Group,
        inventory: &Inventory,
    ) -> Result<()> {
        let step = worker.past.step;
        let has_output = worker.setup.config.train.output.is_some();
        let Some(record) =
            self.record.as_mut().filter(|it| it.saved_step != Some(step) && has_output)
        else {
            return Ok(());
        };
        worker.assign_duties(group.rank() == 0, true)?;
        let all = whole_extents(&worker.setup, step)?;
        let own = Vec::from_iter(all.iter().skip(group.rank()).step_by(group.size()));
        let wanted = Vec::from_iter(own.iter().flat_map(|(_, slices)| slices).cloned());
        let shards = &mut self.snapshot.shards;
        let before = shards.len();
        let mut places = inventory.fetch(group, shards, &wanted)?.into_iter();

        let (method, variables) =
            (worker.setup.config.optimizer.method(), all.iter().map(|it| &it.0));
        let state = |variable: usize| {
            let (whole, slices) = &all[variable];
            let slices = places.by_ref().take(slices.len()).map(|place| &shards[place]);
            join_slices(whole, slices, method.moments())
        };
        let saved = worker.checkpoint_with(|checkpoints, progress| {
            let model = ((method.name(), method.moments()), &Vec::from_iter(variables)[..]);
            checkpoints.save_in_turns(group, model, state, progress)
        });
        shards.truncate(before);
        saved.map(|()| record.saved_step = Some(step))
    }
}
