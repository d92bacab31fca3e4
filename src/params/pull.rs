//! Weights that parameter servers hold, and copies of weights on the host.

use std::sync::OnceLock;

use rankwise_engine::compute::Tensor;

use super::servers::Wanted;
use super::tiered::Open;
use super::{ParamStore, Unsharded};
use crate::Result;

impl ParamStore {
    /// Whether a variable's values stay on servers, so that a use should ask only for its rows.
    #[cfg(feature = "candle")]
    pub(crate) fn is_remote(&self, variable: usize) -> bool {
        self.plan.is_remote(variable)
    }

    /// Whether any server holds anything.
    pub(crate) fn has_servers(&self) -> bool {
        self.plan.pieces.iter().any(|piece| piece.serving().is_some())
    }

    /// Pulls the dense variables that servers hold, as new as they must be after `step`.
    pub(super) fn refresh(&mut self, step: Option<u64>) -> Result<()> {
        let pulls = self.servers.refresh(step);
        let fresh = self.servers.refreshed(pulls)?;
        self.take_fresh(fresh)
    }

    /// Takes the new values of served pieces, and forgets the copies on the host.
    pub(super) fn take_fresh(&mut self, mut fresh: Vec<(usize, Vec<f32>)>) -> Result<()> {
        self.params.iter_mut().for_each(|param| param.pulled = OnceLock::new());
        let plan = self.plan.clone();
        fresh.sort_unstable_by_key(|&(number, _)| number);
        for own in fresh
            .chunk_by_mut(|one, other| plan.pieces[one.0].variable == plan.pieces[other.0].variable)
        {
            let first = &plan.pieces[own[0].0];
            let mut whole =
                if first.cut.is_whole { Vec::new() } else { self.take_weights(first.variable)? };
            for (number, values) in own {
                plan.pieces[*number].cut.place(
                    std::mem::take(values),
                    &mut whole,
                    plan.variables[first.variable].size(),
                );
            }
            self.set_weights(first.variable, whole)?;
        }
        Ok(())
    }

    /// Moves a replicated variable's weights to the host.
    fn take_weights(&mut self, variable: usize) -> Result<Vec<f32>> {
        let taken = self.params[variable].weights_mut().take(&self.memory, false)?;
        match taken.wait(&self.memory.offload)? {
            Open::Host(values) => Ok(values.to_vec()),
            Open::Device(mut values) => {
                let tensor = std::mem::take(rankwise_actors::offload::tensor_mut(&mut values));
                self.memory.kernels().to_host(tensor)?.into_vec()
            }
        }
    }

    /// A replicated variable's `f32` weights on the host. A sparse one that a server holds is pulled for
    /// this, which blocks.
    pub(crate) fn host_values(&self, variable: usize) -> Result<&[f32]> {
        self.reducer.variable(variable, "a pull")?;
        let own = self.params[variable].weights().view().filter(|_| !self.plan.is_remote(variable));
        let is_narrow = self.params[variable].sharding.is_only_narrow();
        match own.filter(|values| !values.is_on_gpu() && !is_narrow) {
            Some(values) => values.host(),
            None => self.pulled(variable)?.view()?.host(),
        }
    }

    pub(super) fn pulled(&self, variable: usize) -> Result<&Unsharded> {
        let (param, found) = (&self.params[variable], &self.variables[variable]);
        if let Some(pulled) = param.pulled.get() {
            return Ok(pulled);
        }
        let is_remote = self.plan.is_remote(variable);
        let is_here = !is_remote || self.plan.is_local(variable);
        let mut whole = if is_here { param.read_weights(&self.memory)? } else { Vec::new() };
        if is_remote {
            let wanted =
                Vec::from_iter(self.plan.served(variable).map(|(number, _)| (number, None)));
            for ((number, _), values) in wanted.iter().zip(self.pull(variable, &wanted)?) {
                self.plan.pieces[*number].cut.place(values, &mut whole, found.size());
            }
        }
        let whole = Tensor::from(whole).reshape(found.matrix())?;
        Ok(param.pulled.get_or_init(|| whole.into()))
    }

    /// Some rows of a replicated variable, which may repeat, end to end. Of a sparse variable that a
    /// server holds, only these are pulled, which blocks.
    pub(crate) fn host_rows(&self, variable: usize, rows: &[usize]) -> Result<Vec<f32>> {
        let found = self.reducer.check_rows(variable, rows, "a pull")?;
        let (param, width) = (&self.params[variable], found.width());
        if !self.plan.is_remote(variable) || param.pulled.get().is_some() {
            return Ok(found.take_rows(self.host_values(variable)?, rows));
        }
        let mut matrix = match param.weights().view() {
            Some(own) if own.is_on_gpu() => found.take_rows(&self.compute().to_vec(own)?, rows),
            Some(own) => found.take_rows(own.host()?, rows),
            None => vec![0.0; rows.len() * width],
        };
        let wanted = Vec::from_iter(self.plan.served(variable).filter_map(|(number, piece)| {
            let mut own = Vec::from_iter(rows.iter().filter_map(|&row| piece.cut.own_row(row)));
            own.sort_unstable();
            own.dedup();
            (!own.is_empty()).then_some((number, Some(own)))
        }));
        for ((number, own), values) in wanted.iter().zip(self.pull(variable, &wanted)?) {
            let (cut, own) = (&self.plan.pieces[*number].cut, own.as_deref().unwrap_or_default());
            for (index, row) in rows.iter().enumerate() {
                if let Some(place) = cut.own_row(*row).and_then(|row| own.binary_search(&row).ok())
                {
                    cut.scatter_row(&values[place * cut.width..], &mut matrix[index * width..]);
                }
            }
        }
        Ok(matrix)
    }

    fn pull(&self, variable: usize, wanted: &[Wanted]) -> Result<Vec<Vec<f32>>> {
        self.check_health()?;
        if self.progress.has_left {
            let name = &self.variables[variable].name;
            return Err(self
                .reducer
                .refuse("a pull", format!("it has left without keeping {name:?}")));
        }
        self.or_fail(self.servers.pull(wanted))
    }
}
