//! What checkpoints and exports take from a store, and give back.

use std::ops::Range;

use super::sharding::Sharding;
use super::{ParamStore, Residuals};
use crate::Result;

/// A range of one variable's state.
pub(crate) struct ParamState {
    /// How often it has been updated.
    pub(crate) steps: u64,
    pub(crate) weights: Vec<f32>,
    pub(crate) moments: Vec<Vec<f32>>,
}

impl ParamStore {
    /// Checks that no step has begun, for a `call` that reads or replaces all state.
    pub(crate) fn pause(&mut self, call: &str) -> Result<()> {
        self.check_turn(call)?;
        if self.reducer.is_begun() {
            return self.or_fail(Err(self.reducer.refuse(call, "a step has begun")));
        }
        // Prefetches for an evaluation would bring the weights from before a load.
        let ended = self.end_pass().and_then(|()| self.reducer.buckets.make_room(usize::MAX));
        let ended = ended.and_then(|()| self.confirm());
        self.or_fail(ended)
    }

    /// The variables' indices in the order of rank 0.
    pub(crate) fn order(&self) -> impl Iterator<Item = usize> {
        self.plan.order.iter().rev().copied()
    }

    /// The optimizer's name, and its number of moments.
    pub(crate) fn optimizer(&self) -> (&'static str, usize) {
        (self.optimizer.name(), self.optimizer.moments())
    }

    /// The ranks that hold the same part of a variable take turns at saving it, and at sending it back to
    /// its servers.
    fn is_in_charge_of(&self, variable: usize) -> bool {
        let (group, parts) = (self.group(), self.params[variable].sharding.parts);
        self.plan.spans[variable].start % (group.size() / parts) == group.rank() / parts
    }

    pub(super) fn own_range(&self, variable: usize) -> Range<usize> {
        self.params[variable].sharding.range(self.group().rank())
    }

    /// What this rank saves. The ranks' ranges make up the variable.
    pub(crate) fn saved_range(&self, variable: usize) -> Option<Range<usize>> {
        self.is_in_charge_of(variable).then(|| self.own_range(variable))
    }

    pub(crate) fn loaded_range(&self, variable: usize) -> Range<usize> {
        let is_needed = self.is_in_charge_of(variable) || self.plan.is_local(variable);
        if is_needed { self.own_range(variable) } else { 0..0 }
    }

    /// This rank's `f32` shard of a variable, with its padding.
    fn own_weights(&self, variable: usize) -> Result<Vec<f32>> {
        Ok(self.own_part(variable, self.params[variable].read_weights(&self.memory)?))
    }

    /// A frozen variable has no shard beside its whole working copy.
    pub(super) fn own_part(&self, variable: usize, weights: Vec<f32>) -> Vec<f32> {
        let Sharding { shard, parts, .. } = self.params[variable].sharding;
        match weights.len() > shard {
            true => weights[self.group().rank() % parts * shard..][..shard].to_vec(),
            false => weights,
        }
    }

    /// The state of a variable's [`saved_range`](Self::saved_range).
    pub(crate) fn state_dict(&mut self, variable: usize) -> Result<ParamState> {
        let (param, len) = (&self.params[variable], self.own_range(variable).len());
        let mut state = ParamState {
            steps: param.steps,
            weights: Vec::new(),
            moments: vec![Vec::new(); self.optimizer.moments()],
        };
        if self.plan.is_local(variable) {
            state.weights = self.own_weights(variable)?;
            param.read_moments(&self.memory, &mut state.moments)?;
        }
        for (number, piece) in self.plan.served(variable) {
            let (steps, arrays) = self.servers.save(number)?;
            state.steps = state.steps.max(steps);
            for (whole, array) in
                [&mut state.weights].into_iter().chain(&mut state.moments).zip(arrays)
            {
                piece.cut.place(array, whole, len);
            }
        }
        // This drops the padding, and gives a frozen variable moments of zero.
        [&mut state.weights]
            .into_iter()
            .chain(&mut state.moments)
            .for_each(|it| it.resize(len, 0.0));
        Ok(state)
    }

    /// Takes the state of a variable's [`loaded_range`](Self::loaded_range). All ranks load each variable,
    /// in [`order`](Self::order).
    pub(crate) fn load_state_dict(&mut self, variable: usize, state: ParamState) -> Result<()> {
        let ParamState { steps, weights, moments } = state;
        self.progress.is_torn = true;
        let is_in_charge = self.is_in_charge_of(variable);
        for (number, piece) in self.plan.served(variable).filter(|_| is_in_charge) {
            let arrays =
                [&weights].into_iter().chain(&moments).map(|whole| piece.cut.gathered(whole));
            self.servers.restore(number, steps, arrays.collect())?;
        }
        if self.plan.is_local(variable) {
            self.set_weights(variable, weights)?;
        }
        // A frozen variable has no room for moments, and a count of steps without them would mislead.
        if !self.plan.is_reduced(variable) {
            return Ok(());
        }
        self.params[variable].steps = steps;
        self.params[variable].write_moments(&self.memory, &moments)
    }

    /// Takes what the servers now hold, once all ranks have loaded everything that was saved after `step`.
    pub(crate) fn finish_loading(&mut self, step: u64) -> Result<()> {
        let fresh = self.servers.reload()?;
        self.take_fresh(fresh).and_then(|()| self.confirm())?;
        // Servers go on with their own count.
        if !self.has_servers() {
            self.progress.restart_at(step);
        }
        self.renew_backups().map(|()| self.progress.is_torn = false)
    }

    pub(crate) fn set_residuals(&mut self, variable: usize, residuals: &Residuals) -> Result<()> {
        self.reducer.set_residuals(variable, residuals)
    }

    /// Gives the first tensor-parallel rank the [`master_weights`](Self::master_weights) of all slices, put
    /// together. This is a collective of those ranks too.
    #[cfg(feature = "candle")]
    pub(crate) fn whole_weights(&self, variable: usize) -> Result<Option<Vec<f32>>> {
        let own = self.master_weights(variable)?;
        self.slicing.gather(variable, &self.variables[variable], own)
    }

    /// All of a variable's `f32` weights on the host. If ranks divide it, this is a collective for between
    /// steps. It has no deadline, since one rank may be writing the last result to a slow disk.
    pub(crate) fn master_weights(&self, variable: usize) -> Result<Vec<f32>> {
        let name = self.reducer.variable(variable, "a gather")?.name.as_str();
        if self.plan.is_remote(variable) {
            return Ok(self.host_values(variable)?.to_vec());
        }
        let sharding = self.params[variable].sharding;
        let whole = self.own_weights(variable).and_then(|own| {
            if sharding.parts == 1 {
                return Ok(own);
            }
            let (group, whole) =
                (self.gathers.group.with_timeout(None).named(name), vec![0.0; sharding.padded()]);
            let bytes = size_of_val(&own[..]) + size_of_val(&whole[..]);
            let gather = async move || Ok(group.room(bytes).await.all_gather(own, whole).await?.1);
            self.gathers.lane.run(gather).wait()
        });
        let mut whole = self.or_fail(whole)?;
        whole.truncate(sharding.size);
        Ok(whole)
    }
}
