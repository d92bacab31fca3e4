//! A store's state as plain values on the host, which outlive its groups.

use std::ops::Range;

use rankwise_actors::rank::Carrier;
use serde::{Deserialize, Serialize};

use super::param::Param;
use super::tiered::Tiered;
use super::{Compute, ParamStore, Strategy, Variable};
use crate::{Group, Result};

/// Which part of a model's state a [`Shard`] is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Extent {
    /// The steps that the store had taken.
    pub(crate) step: u64,
    /// The optimizer's name, and its number of moments.
    pub(crate) optimizer: (String, usize),
    pub(crate) range: Range<usize>,
    /// It is never marked as sparse, which is no matter of its state.
    pub(crate) variable: Variable,
}

impl Extent {
    /// Whether the two are ranges of the same values.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        (self.step, &self.optimizer, &self.variable)
            == (other.step, &other.optimizer, &other.variable)
    }

    /// A frozen variable has none.
    pub(crate) fn moments(&self) -> usize {
        if self.variable.is_frozen { 0 } else { self.optimizer.1 }
    }
}

#[derive(Clone)]
pub(crate) struct Shard {
    pub(crate) extent: Extent,
    /// How often its variable has been updated.
    pub(crate) updates: u64,
    pub(crate) weights: Vec<f32>,
    /// One after another.
    pub(crate) moments: Vec<f32>,
}

impl Shard {
    pub(crate) fn zeros(extent: Extent, updates: u64) -> Self {
        let len = extent.range.len();
        Self {
            weights: vec![0.0; len],
            moments: vec![0.0; len * extent.moments()],
            extent,
            updates,
        }
    }

    /// A range of the variable in the weights, and then in each moment. It must lie within the extent.
    pub(crate) fn arrays(&self, range: &Range<usize>) -> impl Iterator<Item = &[f32]> {
        let (start, len) = (range.start - self.extent.range.start, range.len());
        let moments = self.moments.chunks(self.weights.len().max(1));
        [&self.weights[..]].into_iter().chain(moments).map(move |it| &it[start..][..len])
    }

    /// Does as [`arrays`](Self::arrays), to change them.
    pub(crate) fn arrays_mut(&mut self, range: &Range<usize>) -> impl Iterator<Item = &mut [f32]> {
        let (start, len) = (range.start - self.extent.range.start, range.len());
        let moments = self.moments.chunks_mut(self.weights.len().max(1));
        [&mut self.weights[..]].into_iter().chain(moments).map(move |it| &mut it[start..][..len])
    }
}

impl ParamStore {
    /// One with no variables and no other ranks, which refuses all calls with `reason`.
    pub(crate) fn empty(beside: &Group, reason: &str) -> Result<Self> {
        let alone = beside.of_job_ranks(&[beside.job_rank()], Carrier::OwnLinks)?;
        let (strategy, compute) = (Strategy::default(), Compute::on_host(1)?);
        let store =
            Self::replicated((&alone).into(), &[], &strategy, &Default::default(), compute)?;
        store.refuse_from_now(reason);
        Ok(store)
    }

    /// The variables whose state moves. Pretrained ones are in their model's files.
    pub(super) fn movable(&self) -> Vec<usize> {
        Vec::from_iter(self.order().filter(|&it| self.variables[it].pretrained.is_none()))
    }

    pub(super) fn extent(&self, variable: usize) -> Extent {
        let (name, moments) = self.optimizer();
        let mut listed = self.variables[variable].clone();
        listed.is_sparse = false;
        Extent {
            step: self.steps(),
            optimizer: (name.to_owned(), moments),
            range: self.own_range(variable),
            variable: listed,
        }
    }

    /// What this rank holds after `step`: its own shards, and then its backups of another rank's.
    pub(crate) fn extents(&self, step: u64) -> Vec<Extent> {
        let own = self.movable().into_iter().map(|variable| self.extent(variable));
        let backups = self.backups.iter().flat_map(|it| it.extents().iter().cloned());
        own.chain(backups).map(|extent| Extent { step, ..extent }).collect()
    }

    /// Moves its state to `shards`, but for what those have already. It has none if an update was cut short.
    pub(crate) fn into_shards(mut self, shards: &mut Vec<Shard>) -> Result<()> {
        if self.progress.is_torn {
            return Ok(());
        }
        self.reducer.buckets.all.clear();
        let (step, held) = (self.steps(), shards.len());
        for variable in self.movable() {
            let extent = self.extent(variable);
            if shards[..held].iter().any(|it| it.extent == extent) {
                continue;
            }
            let (param, len) = (&mut self.params[variable], extent.range.len());
            let moments = param.take_moments(&self.memory, extent.moments(), len)?;
            let (updates, weights) = (param.steps, param.take_weights(&self.memory)?);
            let mut weights = self.own_part(variable, weights);
            weights.truncate(len);
            shards.push(Shard { extent, updates, weights, moments });
        }
        for mut backup in self.backups.iter_mut().flat_map(|it| std::mem::take(&mut it.shards)) {
            backup.extent.step = step;
            shards.push(backup);
        }
        Ok(())
    }

    /// Whether putting values in place needs nothing that may be refused: no GPU, no other tier and no budget.
    fn is_plain(&self) -> bool {
        let is_here = |it: &Tiered| matches!(it, Tiered::Device(..));
        let is_plain = |it: &Param| is_here(&it.working) && is_here(&it.chunks[0].moments);
        self.compute().kernels.gpu().is_none()
            && !self.memory.offload.has_budget()
            && self.params.iter().all(is_plain)
    }

    /// Takes the `shards` of its [`extents`](Self::extents), in their order. This is a collective. After a failure,
    /// [`into_shards`](Self::into_shards) gives back all that has left `shards`.
    pub(crate) fn load_shards(&mut self, step: u64, shards: &mut Vec<Shard>) -> Result<()> {
        let (variables, is_plain) = (self.movable(), self.is_plain());
        self.progress.restart_at(step);
        self.progress.is_torn = true;
        let own = Vec::from_iter(shards.drain(..variables.len().min(shards.len())));
        let (backups, mut placed) = (shards.len(), Ok(()));
        for (variable, shard) in variables.into_iter().zip(own) {
            // Frozen weights may be nowhere but in a gathered copy, which a failure leaves out.
            shards.extend((!is_plain || shard.extent.variable.is_frozen).then(|| shard.clone()));
            placed = placed.and_then(|()| self.place(variable, shard));
        }
        placed?;
        self.progress.is_torn = false;
        self.backups.iter_mut().for_each(|it| it.shards = shards.drain(..backups).collect());
        self.check_health().and_then(|()| self.confirm())
    }

    fn place(&mut self, variable: usize, shard: Shard) -> Result<()> {
        let param = &mut self.params[variable];
        param.steps = shard.updates;
        param.put_moments(&self.memory, shard.moments, shard.extent.moments())?;
        self.place_weights(variable, shard.weights)
    }
}
