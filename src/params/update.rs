//! The optimizer's step on each of this rank's shards, and the new working copies.

use rankwise_actors::offload::OnDevice;
use rankwise_engine::compute::{Tensor, Update, ViewMut};

use super::sharding::Sharding;
use super::tiered::{Open, Opening};
use super::{ParamStore, StepOf};
use crate::{Error, Pending, Result};

/// What is still running after a variable's update, while the next is computed.
#[derive(Default)]
struct Tail {
    gather: Option<(usize, Pending<OnDevice>)>,
    transfers: Vec<Pending<()>>,
}

/// A variable's state on its way out of its tiers.
struct Arriving {
    weights: Opening,
    /// Under ZeRO. A replica's stays in its bucket.
    gradient: Option<Opening>,
    moments: Opening,
}

struct Assembled {
    values: Tensor,
    /// Those that it has, if it is sparse.
    rows: Option<Vec<usize>>,
}

/// This rank's shard of a working copy, within its words.
fn shard_of(working: &mut Open, sharding: Sharding) -> Result<ViewMut<'_>> {
    working.view_mut().prefix_as(sharding.dtype, [1, sharding.shard])
}

impl ParamStore {
    /// Updates every variable that has a gradient, which is first multiplied by `scale`. The next one's
    /// state is read, and the last one's written, while one is updated.
    pub(super) fn update(&mut self, lr: f64, scale: f64) -> Result<()> {
        let order = self.plan.order.iter().rev().copied();
        let variables = Vec::from_iter(order.filter(|&it| self.reducer.has_result(it)));
        let (mut next, mut tail) = (None, Tail::default());
        for (place, &variable) in variables.iter().enumerate() {
            let arriving = next.take().map_or_else(|| self.open(variable), Ok)?;
            next = variables.get(place + 1).map(|&next| self.open(next)).transpose()?;
            let offload = &self.memory.offload;
            let mut weights = self.arrive(arriving.weights)?;
            let gradient = arriving.gradient.map(|it| self.arrive(it)).transpose()?;
            let mut moments = arriving.moments.wait(offload)?;
            let mut working = self.new_working(variable, &weights)?;
            self.params[variable].steps += 1;
            let (param, kernels) = (&self.params[variable], self.memory.kernels_for(&weights));
            let assembled = self.assembled(variable)?;
            let in_place =
                gradient.as_ref().map(Open::view).or(self.reducer.result_in_place(variable));
            let rows = assembled.as_ref().and_then(|it| it.rows.as_deref());
            let shape =
                rows.map_or([1, param.sharding.shard], |_| self.variables[variable].matrix());
            let update = Update {
                weights: weights.view_mut().reshape(shape)?,
                gradient: in_place
                    .or(assembled.as_ref().map(|it| it.values.view()))
                    .ok_or(Error::Closed)?,
                rows,
                moments: moments.view_mut(),
                working: working.as_mut().map(|it| shard_of(it, param.sharding)).transpose()?,
            };
            let step = StepOf { variable: &self.variables[variable], number: param.steps, lr };
            self.optimizer.apply(kernels, self.compute(), step, scale, update)?;
            drop(gradient);
            self.finish(tail)?;
            tail = self.publish(variable, weights, working)?;
            tail.transfers
                .extend(self.params[variable].moments.put(&self.memory.offload, moments)?);
        }
        self.finish(tail)
    }

    /// The gradient of a variable that is sparse or in several pieces, on the device.
    fn assembled(&self, variable: usize) -> Result<Option<Assembled>> {
        if self.reducer.home(variable).is_some() {
            return Ok(None);
        }
        let rows = self.reducer.touched_rows(variable);
        let mut values = Tensor::from(self.reducer.assemble(variable, rows.as_deref())?);
        if let Some(rows) = &rows {
            values = values.reshape([rows.len(), self.variables[variable].width()])?;
        }
        Ok(Some(Assembled { values: self.memory.kernels().upload(values)?, rows }))
    }

    /// Offloaded values arrive on the host, from where a GPU that holds the optimizer's state must fetch them.
    fn arrive(&self, values: Opening) -> Result<Open> {
        let (offload, has_gpu) = (&self.memory.offload, self.memory.kernels().gpu().is_some());
        let values = values.wait(offload)?;
        if has_gpu && !self.updates_on_host {
            values.on_device(offload).map(Open::Device)
        } else {
            Ok(values)
        }
    }

    fn open(&mut self, variable: usize) -> Result<Arriving> {
        let (param, on_host) = (&mut self.params[variable], self.updates_on_host);
        Ok(Arriving {
            weights: param.weights_mut().take(&self.memory, on_host)?,
            gradient: self.reducer.take_shard(variable, on_host)?,
            moments: param.moments.take(&self.memory, on_host)?,
        })
    }

    /// Room for this rank's shard of a working copy that is apart from the `f32` one.
    fn new_working(&self, variable: usize, weights: &Open) -> Result<Option<Open>> {
        let sharding = self.params[variable].sharding;
        sharding
            .has_master()
            .then(|| Open::beside(weights, &self.memory, sharding.shard_words()))
            .transpose()
    }

    /// Puts a variable's new `f32` shard in its place, and its `working` one if that is apart.
    fn publish(&mut self, variable: usize, weights: Open, working: Option<Open>) -> Result<Tail> {
        let (param, offload) = (&mut self.params[variable], &self.memory.offload);
        let mut tail = Tail::default();
        let own = match param.master.as_mut().zip(working) {
            Some((master, working)) => {
                tail.transfers.extend(master.put(offload, weights)?);
                working
            }
            None => weights,
        };
        if param.sharding.is_regathered() {
            param.working.vacate();
            let own = own.on_device(offload)?;
            tail.gather = Some((variable, self.all_gather(variable, self.ready_now(own))?));
        } else {
            tail.transfers.extend(param.working.put(offload, own)?);
        }
        Ok(tail)
    }

    fn finish(&mut self, Tail { gather, mut transfers }: Tail) -> Result<()> {
        let offload = &self.memory.offload;
        if let Some((variable, whole)) = gather {
            transfers
                .extend(self.params[variable].working.put(offload, Open::Device(whole.wait()?))?);
        }
        transfers.into_iter().try_for_each(|transfer| offload.wait(transfer))
    }

    /// Replaces this rank's shard of a variable. Ranks that divide it must do so together.
    pub(crate) fn set_weights(&mut self, variable: usize, values: Vec<f32>) -> Result<()> {
        let param = &mut self.params[variable];
        let sharding = param.sharding;
        param.pulled.take();
        param.weights_mut().vacate();
        param.working.vacate();
        let weights = param.weights().stage(&self.memory, values, sharding.shard)?;
        let mut working = self.new_working(variable, &weights)?;
        if let Some(working) = &mut working {
            self.memory.kernels_for(&weights).copy(weights.view(), shard_of(working, sharding)?)?;
        }
        let tail = self.publish(variable, weights, working)?;
        self.finish(tail)
    }
}
