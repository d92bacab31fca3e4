//! A store's first values.

use std::fmt;
use std::ops::Range;

use super::ParamStore;
use crate::{Axis, Error, Group, Result};

impl ParamStore {
    /// Gives the variables their first values. `read` gives a range of one, and is asked for a shard only
    /// on the first rank that holds it. This is a collective, and it blocks.
    pub(crate) fn load<E: From<Error> + fmt::Display>(
        self,
        read: impl FnMut(usize, Range<usize>) -> Result<Vec<f32>, E>,
    ) -> Result<Self, E> {
        let group = self.group().clone();
        self.load_on(&group, read)
    }

    /// Does as [`load`](Self::load) with no deadline, for a `read` that may wait for a slow disk.
    #[cfg(feature = "train")]
    pub(crate) fn load_patiently<E: From<Error> + fmt::Display>(
        self,
        read: impl FnMut(usize, Range<usize>) -> Result<Vec<f32>, E>,
    ) -> Result<Self, E> {
        let group = self.group().with_timeout(None);
        self.load_on(&group, read)
    }

    /// Reads only the pretrained variables, for a store that a snapshot gives its others.
    #[cfg(feature = "train")]
    pub(crate) fn load_pretrained<E: From<Error> + fmt::Display>(
        mut self,
        read: impl FnMut(usize, Range<usize>) -> Result<Vec<f32>, E>,
    ) -> Result<Self, E> {
        let pretrained = self.order().filter(|&it| self.variables[it].pretrained.is_some());
        let (pretrained, group) = (pretrained.collect(), self.group().with_timeout(None));
        self.load_each(&group, pretrained, read).map(|()| self)
    }

    fn load_each<E: From<Error> + fmt::Display>(
        &mut self,
        group: &Group,
        mut variables: Vec<usize>,
        mut read: impl FnMut(usize, Range<usize>) -> Result<Vec<f32>, E>,
    ) -> Result<(), E> {
        // Stages wait for each other at a tied variable, so those come first, in one order.
        let tied = &self.slicing.stages.tied;
        variables.sort_by_key(|&index| tied.iter().take_while(|it| it.0 != index).count());
        for index in variables {
            let sharding = self.params[index].sharding;
            let reads = group.rank() < sharding.parts;
            let values = reads.then(|| read(index, sharding.range(group.rank()))).transpose();
            let loaded =
                self.load_one(group, index, values.inspect_err(|error| self.abort(error))?);
            self.or_fail(loaded)?;
        }
        // Another stage may have more to read.
        let Some(pipeline) = self.slicing.mesh.group(Axis::Pipeline) else { return Ok(()) };
        let stages =
            pipeline.between_hosts().with_timeout(group.timeout()).named("weights are read");
        Ok(self.or_fail(group.blocking().barrier().and_then(|()| stages.blocking().barrier()))?)
    }

    fn load_on<E: From<Error> + fmt::Display>(
        mut self,
        group: &Group,
        read: impl FnMut(usize, Range<usize>) -> Result<Vec<f32>, E>,
    ) -> Result<Self, E> {
        self.load_each(group, self.order().collect(), read)?;
        let pulled = group
            .blocking()
            .barrier()
            .and_then(|()| self.confirm())
            .and_then(|()| self.refresh(Some(0)))
            .and_then(|()| self.renew_backups());
        // No worker may change the values before all have them.
        self.or_fail(pulled.and_then(|()| group.blocking().barrier()))?;
        Ok(self)
    }

    fn load_one(&mut self, group: &Group, variable: usize, read: Option<Vec<f32>>) -> Result<()> {
        let (name, sharding) = (&self.variables[variable].name, self.params[variable].sharding);
        let (group, is_local) = (group.named(name.as_str()), self.plan.is_local(variable));
        let range = sharding.range(group.rank());
        let mut values = match read {
            Some(values) if values.len() != range.len() => {
                let problem = format!("{} are not {range:?} of {name:?}", values.len());
                return Err(self.reducer.refuse("the first values", problem));
            }
            Some(mut values) => {
                self.slicing.copy_first_values(variable, &mut values)?;
                for (number, piece) in self.plan.served(variable) {
                    let own = if piece.cut.is_whole {
                        std::mem::take(&mut values)
                    } else {
                        piece.cut.gathered(&values)
                    };
                    self.servers.load(number, own)?;
                }
                values
            }
            None => vec![0.0; if is_local { range.len() } else { 0 }],
        };
        if !is_local {
            return Ok(());
        }
        if let Some(hybrid) = &self.reducer.buckets.hybrid {
            hybrid
                .replicas
                .with_timeout(group.timeout())
                .named(name.as_str())
                .blocking()
                .broadcast(&mut values, 0)?;
        } else if sharding.parts < group.size() {
            group.blocking().broadcast(&mut values, 0)?;
        }
        self.set_weights(variable, values)
    }
}
