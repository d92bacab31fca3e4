//! What `[elastic]` adds to a store, so that a step is applied by all ranks or by none and no shard is lost
//! with one rank.
//!
//! Where shards have no replicas, each rank keeps a backup of one other's in the host's memory. It gets that
//! rank's reduced gradients and repeats its update. No rank updates anything before all could.

use std::borrow::Cow;

use rankwise_engine::compute::{Tensor, Update};

use super::shard::{Extent, Shard};
use super::{ParamStore, StepOf};
use crate::group::agreement::private_group;
use crate::{Axis, Error, Group, ReduceOp, Result};

pub(super) struct Backups {
    /// All ranks of the mesh.
    pub(super) group: Group,
    /// `None` if every shard has replicas.
    ring: Option<Ring>,
    /// Those of the ring's extents, unless they are being replaced.
    pub(super) shards: Vec<Shard>,
}

struct Ring {
    /// The rank that keeps this one's backup.
    next: usize,
    /// The rank whose backup this one keeps.
    previous: usize,
    extents: Vec<Extent>,
    /// For each of those, whether this step has a gradient, and room for it.
    gradients: Vec<(bool, Vec<f32>)>,
}

/// The ranks before and after `rank` in a ring that leaves each host as often as it can.
fn neighbours(hosts: &[usize], rank: usize) -> [usize; 2] {
    let (mut order, ranks) = (Vec::from_iter(0..hosts.len()), hosts.len());
    order.sort_by_key(|&it| hosts[it]);
    let fullest = order.chunk_by(|&one, &other| hosts[one] == hosts[other]).map(<[_]>::len).max();
    let shift = fullest.filter(|&count| count < ranks).unwrap_or(1);
    let place = order.iter().position(|&it| it == rank).unwrap_or(0);
    [ranks - shift, shift].map(|by| order[(place + by) % ranks])
}

/// Whether a mesh with so many ranks that hold the same variables has only one copy of each shard.
#[cfg(feature = "train")]
pub(crate) fn needs_backups(config: &crate::Config, data_ranks: usize) -> Result<bool> {
    let is_alone = data_ranks == 1 && config.ranks_of_a_replica() == 1;
    Ok(config.elastic.is_on() && !is_alone && config.zero.shards(data_ranks)? == data_ranks)
}

impl Backups {
    pub(super) fn extents(&self) -> &[Extent] {
        self.ring.as_ref().map_or(&[], |ring| &ring.extents)
    }
}

impl Ring {
    /// Sends `values` to the next rank, and fills `room` from the previous one.
    fn shift<T: crate::Element>(
        &self,
        group: &Group,
        values: Option<&[T]>,
        room: Option<Vec<T>>,
    ) -> Result<Option<Vec<T>>> {
        let received = room.map(|room| group.receive(room, self.previous, 0));
        values.map_or(Ok(()), |values| group.blocking().send(values, self.next, 0))?;
        received.map(crate::Pending::wait).transpose()
    }
}

impl ParamStore {
    /// Has its steps commit on all ranks of the mesh, and its shards backed up. This is a collective.
    pub(super) fn make_elastic(mut self) -> Result<Self> {
        let mesh = &self.slicing.mesh;
        let everyone = mesh.everyone().unwrap_or(mesh.data());
        if everyone.size() > 1 && !self.has_servers() {
            let backups = private_group(everyone, "backups").and_then(|group| {
                let ring = self.ring(&group).inspect_err(|error| group.pass_on(error))?;
                Ok(Backups { group: group.between_hosts(), ring, shards: Vec::new() })
            });
            self.backups = Some(self.or_fail(backups)?);
        }
        Ok(self)
    }

    fn ring(&self, group: &Group) -> Result<Option<Ring>> {
        let mut is_needed =
            [self.params.first().is_some_and(|it| it.sharding.parts == self.group().size())];
        // A stage with no variables is in the ring of the others.
        if let Some(pipeline) = self.slicing.mesh.group(Axis::Pipeline) {
            pipeline.between_hosts().blocking().all_reduce(&mut is_needed, ReduceOp::Or)?;
        }
        if !is_needed[0] {
            return Ok(None);
        }
        if let Some(sparse) = self.plan.variables.iter().find(|it| it.is_sparse) {
            let problem = format!("{:?} is sparse, and no other rank has a replica", sparse.name);
            return Err(self.reducer.refuse("[elastic]", problem));
        }
        let [previous, next] = neighbours(&group.hosts(), group.rank());
        let sent = group.send_object(&self.extents(0), next, 0);
        let extents = group.receive_object::<Vec<Extent>>(previous, 0).wait()?;
        let gradients = vec![(false, Vec::new()); extents.len()];
        sent.wait().map(|()| Some(Ring { next, previous, extents, gradients }))
    }

    /// Replaces the backups with the state that has just been loaded. This is a collective.
    pub(super) fn renew_backups(&mut self) -> Result<()> {
        let Some(mut backups) = self.backups.take() else { return Ok(()) };
        backups.shards.clear();
        let group = backups.group.clone();
        let copied = backups.ring.as_ref().map(|ring| self.copy_around(&group, ring)).transpose();
        let outcome = copied.map(|shards| backups.shards = shards.unwrap_or_default());
        self.backups = Some(backups);
        outcome
    }

    fn copy_around(&mut self, group: &Group, ring: &Ring) -> Result<Vec<Shard>> {
        let (variables, mut shards) = (self.movable(), Vec::new());
        // Ranks of different stages have different numbers of variables.
        for place in 0..variables.len().max(ring.extents.len()) {
            let own = variables
                .get(place)
                .map(|&it| Ok::<_, Error>((self.extent(it), self.state_dict(it)?)));
            let (own, theirs) = (own.transpose()?, ring.extents.get(place));
            let steps = own.as_ref().map(|(_, state)| std::slice::from_ref(&state.steps));
            let updates = ring.shift(group, steps, theirs.map(|_| vec![0]))?.unwrap_or_default();
            let room = theirs.map(|it| vec![0.0; it.range.len()]);
            let weights = ring.shift(group, own.as_ref().map(|(_, it)| &it.weights[..]), room)?;
            let own = own.map(|(extent, state)| state.moments[..extent.moments()].concat());
            let room = theirs.map(|it| vec![0.0; it.range.len() * it.moments()]);
            let moments = ring.shift(group, own.as_deref(), room)?;
            shards.extend(theirs.map(|extent| Shard {
                extent: extent.clone(),
                updates: updates[0],
                weights: weights.unwrap_or_default(),
                moments: moments.unwrap_or_default(),
            }));
        }
        Ok(shards)
    }

    /// Gives the next rank this step's reduced gradients, and takes those of the previous one.
    pub(super) fn back_up_gradients(&mut self) -> Result<()> {
        let Some(mut ring) = self.backups.as_mut().and_then(|it| it.ring.take()) else {
            return Ok(());
        };
        let shifted = self.shift_gradients(&mut ring);
        self.backups.as_mut().ok_or(Error::Closed)?.ring = Some(ring);
        shifted
    }

    fn shift_gradients(&self, ring: &mut Ring) -> Result<()> {
        let (group, variables) =
            (&self.backups.as_ref().ok_or(Error::Closed)?.group, self.movable());
        let own = Vec::from_iter(variables.iter().map(|&it| self.reducer.has_result(it)));
        let room = vec![false; ring.extents.len()];
        let theirs = ring.shift(group, Some(&own), Some(room))?.unwrap_or_default();
        for place in 0..own.len().max(theirs.len()) {
            let variable = variables.get(place).copied().filter(|&it| self.reducer.has_result(it));
            let gradient = variable.map(|variable| match self.reducer.shard(variable) {
                Some(shard) => shard.read(&self.memory),
                None => self.reducer.assemble(variable, None).map(Cow::Owned),
            });
            let (gradient, len) =
                (gradient.transpose()?, variable.map_or(0, |it| self.own_range(it).len()));
            let room = (theirs.get(place) == Some(&true)).then(|| {
                let mut room = std::mem::take(&mut ring.gradients[place].1);
                room.resize(ring.extents[place].range.len(), 0.0);
                room
            });
            let received = ring.shift(group, gradient.as_ref().map(|it| &it[..len]), room)?;
            if let Some(kept) = ring.gradients.get_mut(place) {
                *kept = (received.is_some(), received.unwrap_or_default());
            }
        }
        Ok(())
    }

    /// Repeats the previous rank's update with the kernels that it has, and so to the same bits.
    pub(super) fn update_backups(&mut self, lr: f64, scale: f64) -> Result<()> {
        let Some(Backups { ring: Some(ring), shards, .. }) = &mut self.backups else {
            return Ok(());
        };
        let compute = &self.memory.compute;
        let kernels = if self.updates_on_host { &*compute.host } else { &*compute.kernels };
        for (shard, (_, gradient)) in shards.iter_mut().zip(&ring.gradients).filter(|it| it.1.0) {
            shard.updates += 1;
            if gradient.is_empty() {
                continue;
            }
            let [weights, moments] = [&mut shard.weights, &mut shard.moments]
                .map(|values| kernels.upload(Tensor::from(std::mem::take(values))));
            let (mut weights, mut moments) = (weights?, moments?);
            let uploaded = kernels.gpu().map(|_| kernels.upload(gradient.clone().into()));
            let uploaded = uploaded.transpose()?;
            let update = Update {
                weights: weights.view_mut(),
                gradient: uploaded.as_ref().map_or(gradient[..].into(), Tensor::view),
                rows: None,
                moments: moments.view_mut(),
                working: None,
            };
            let step = StepOf { variable: &shard.extent.variable, number: shard.updates, lr };
            self.optimizer.apply(kernels, compute, step, scale, update)?;
            shard.weights = kernels.to_host(weights)?.into_vec()?;
            shard.moments = kernels.to_host(moments)?.into_vec()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::neighbours;

    #[test]
    fn a_backup_is_on_another_host_wherever_the_hosts_allow_it() {
        let cases: [(&[usize], usize); 5] = [
            (&[0, 0, 0], 3),
            (&[0, 0, 1, 1], 0),
            (&[0, 1, 2, 0, 1, 0], 0),
            (&[0, 1, 1, 2, 2], 0),
            (&[0, 0, 0, 1], 2),
        ];
        for (hosts, at_home) in cases {
            let next = Vec::from_iter((0..hosts.len()).map(|rank| neighbours(hosts, rank)[1]));
            for (rank, &next) in next.iter().enumerate() {
                assert!(next != rank && neighbours(hosts, next)[0] == rank);
            }
            let is_at_home = |&rank: &usize| hosts[next[rank]] == hosts[rank];
            assert_eq!((0..hosts.len()).filter(is_at_home).count(), at_home, "{hosts:?}");
        }
    }
}
