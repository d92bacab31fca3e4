//! The optimizer's step on each of this rank's shards, one chunk at a time.

use std::collections::VecDeque;

use rankwise_engine::compute::{Kernels, Tensor, Update, ViewMut};

use super::param::within;
use super::publish::Publisher;
use super::sharding::Sharding;
use super::tiered::{Open, Opening, Tiered};
use super::{ParamStore, StepOf};
use crate::{Error, Result};

/// A variable, and one of its chunks.
type Task = (usize, usize);

/// A task's state on its way out of its tiers.
struct Arriving {
    master: Option<Opening>,
    moments: Opening,
    /// With a variable's first chunk, the weights that it has in place of a master.
    weights: Option<Opening>,
    /// With its first chunk under ZeRO. A replica's stays in its bucket.
    gradient: Option<Opening>,
    /// The room that it has taken on the device.
    words: usize,
}

/// What the chunks of the variable at work share.
#[derive(Default)]
struct Shared {
    /// This rank's shard of the working copy. With no master, these are the weights that are updated.
    working: Option<Open>,
    gradient: Option<Open>,
    assembled: Option<Assembled>,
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
    /// Updates every variable that has a gradient, which is first multiplied by `scale`. The next chunks
    /// are read, and the last ones written, while one is updated. A gather that fails only fails the store.
    pub(super) fn update(&mut self, lr: f64, scale: f64) -> Result<()> {
        let variables = self.plan.order.iter().rev().filter(|&&it| self.reducer.has_result(it));
        let tasks = variables
            .flat_map(|&it| (0..self.params[it].chunks.len()).map(move |chunk| (it, chunk)));
        let tasks = Vec::from_iter(tasks);
        let (mut ahead, mut publisher) = (VecDeque::new(), Publisher::default());
        // No prefetch may take the room for what is made of the tasks before it.
        let reserve = tasks.iter().map(|&(it, _)| self.words_to_publish(it)).max().unwrap_or(0);
        let mut shared = Shared::default();
        for (place, &task) in tasks.iter().enumerate() {
            let arriving = match ahead.pop_front() {
                Some(arriving) => arriving,
                None => {
                    self.make_room(&mut publisher, self.words_to_open(task), 0)?;
                    self.open(task)?
                }
            };
            while let Some(&next) = tasks.get(place + 1 + ahead.len())
                && self.may_open(next, &ahead, reserve, &mut publisher)?
            {
                ahead.push_back(self.open(next)?);
            }
            self.update_chunk(task, arriving, lr, scale, &mut shared, &mut publisher)?;
        }
        self.finish_publishing(publisher)
    }

    /// Whether a task's state may start on its way, behind those that are `ahead`.
    fn may_open(
        &mut self,
        task: Task,
        ahead: &VecDeque<Arriving>,
        reserve: usize,
        publisher: &mut Publisher,
    ) -> Result<bool> {
        if !self.compute().has_streams {
            return Ok(ahead.is_empty());
        }
        let words = self.words_to_open(task);
        let all = ahead.iter().fold(words, |sum, it| sum + it.words);
        if !ahead.is_empty() && (words == 0 || all > self.windows.update) {
            return Ok(false);
        }
        // The newest download goes on beside this upload.
        self.make_room(publisher, words + reserve, 1)?;
        Ok(self.memory.room() >= words + reserve)
    }

    fn words_to_open(&self, (variable, chunk): Task) -> usize {
        let param = &self.params[variable];
        let own = &param.chunks[chunk];
        let shared = [own.master.is_none().then_some(&param.working), self.reducer.shard(variable)];
        let all = [own.master.as_ref(), Some(&own.moments)].into_iter();
        let all = all.chain(shared.into_iter().filter(|_| chunk == 0)).flatten();
        if self.compute().has_streams { all.map(|it| it.words_to_take()).sum() } else { 0 }
    }

    fn open(&mut self, task @ (variable, chunk): Task) -> Result<Arriving> {
        let (words, on_host, is_first) =
            (self.words_to_open(task), self.updates_on_host, chunk == 0);
        let (param, memory) = (&mut self.params[variable], &self.memory);
        let own = &mut param.chunks[chunk];
        let weights =
            (is_first && own.master.is_none()).then(|| param.working.take(memory, on_host));
        Ok(Arriving {
            weights: weights.transpose()?,
            master: own.master.as_mut().map(|it| it.take(memory, on_host)).transpose()?,
            gradient: if is_first { self.reducer.take_shard(variable, on_host)? } else { None },
            moments: own.moments.take(memory, on_host)?,
            words,
        })
    }

    fn update_chunk(
        &mut self,
        (variable, chunk): Task,
        arriving: Arriving,
        lr: f64,
        scale: f64,
        shared: &mut Shared,
        publisher: &mut Publisher,
    ) -> Result<()> {
        let offload = self.memory.offload.clone();
        let arrive = |values: Option<Opening>| values.map(|it| it.wait(&offload)).transpose();
        let (mut master, sharding) = (arrive(arriving.master)?, self.params[variable].sharding);
        if chunk == 0 {
            self.params[variable].steps += 1;
            let is_resident = |place: Option<&Tiered>| matches!(place, Some(Tiered::Device(..)));
            let moments = &self.params[variable].chunks[0].moments;
            if self.compute().has_streams
                && is_resident(Some(moments))
                && is_resident(self.reducer.shard(variable))
            {
                publisher.freed += sharding.shard;
            }
            let working = match &master {
                Some(master) => Some(self.new_working(variable, master, publisher)?),
                None => arrive(arriving.weights)?,
            };
            *shared = Shared {
                working,
                gradient: arrive(arriving.gradient)?,
                assembled: self.assembled(variable)?,
            };
        }
        let (mut moments, param) = (arriving.moments.wait(&offload)?, &self.params[variable]);
        let (range, Shared { working, gradient, assembled }) =
            (param.chunks[chunk].range.clone(), &mut *shared);
        let working = working.as_mut().ok_or(Error::Closed)?;
        let kernels = self.memory.kernels_for(working);
        let (weights, working) = match &mut master {
            Some(master) => {
                (master.view_mut(), Some(shard_of(working, sharding)?.columns(range.clone())))
            }
            None => (working.view_mut().columns(range.clone()), None),
        };
        let in_place = gradient.as_ref().map(Open::view).or(self.reducer.result_in_place(variable));
        let gradient = in_place
            .map(|it| it.columns(range.clone()))
            .or(assembled.as_ref().map(|it| it.values.view()));
        let rows = assembled.as_ref().and_then(|it| it.rows.as_deref());
        let update = Update {
            weights: weights
                .reshape(rows.map_or([1, range.len()], |_| self.variables[variable].matrix()))?,
            gradient: gradient.ok_or(Error::Closed)?,
            rows,
            moments: moments.view_mut(),
            working,
        };
        let step = StepOf { variable: &self.variables[variable], number: param.steps, lr };
        self.optimizer.apply(kernels, self.compute(), step, scale, update)?;

        let finished =
            (chunk + 1 == param.chunks.len()).then(|| std::mem::take(shared).working).flatten();
        self.trim(publisher)?;
        let own = &mut self.params[variable].chunks[chunk];
        for (place, values) in
            own.master.iter_mut().zip(master).chain([(&mut own.moments, moments)])
        {
            publisher.put(&self.memory, place, values)?;
        }
        finished.map_or(Ok(()), |working| self.publish(variable, working, publisher))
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

    /// Room beside `master` for this rank's shard of a working copy.
    fn new_working(
        &mut self,
        variable: usize,
        master: &Open,
        publisher: &mut Publisher,
    ) -> Result<Open> {
        let words = self.params[variable].sharding.shard_words();
        if self.compute().has_streams {
            self.params[variable].working.vacate();
            self.make_room(publisher, words, 0)?;
        }
        Open::beside(master, &self.memory, words)
    }

    /// Replaces this rank's shard of a variable. Ranks that divide it must do so together.
    pub(crate) fn set_weights(&mut self, variable: usize, values: Vec<f32>) -> Result<()> {
        self.place_weights(variable, values).and_then(|()| self.check_health())
    }

    /// Does as [`set_weights`](Self::set_weights), but a gather that fails only fails the store.
    pub(super) fn place_weights(&mut self, variable: usize, mut values: Vec<f32>) -> Result<()> {
        let (param, mut publisher) = (&mut self.params[variable], Publisher::default());
        let (sharding, chunks) = (param.sharding, param.chunks.len());
        param.pulled.take();
        param.weights_mut().vacate();
        param.working.vacate();
        let mut working = None;
        for index in (0..chunks).filter(|_| sharding.has_master()) {
            let chunk = &self.params[variable].chunks[index];
            let own = if chunks == 1 {
                std::mem::take(&mut values)
            } else {
                within(&values, &chunk.range).to_vec()
            };
            let (range, place) = (chunk.range.clone(), chunk.master.as_ref().ok_or(Error::Closed)?);
            let master = place.stage(&self.memory, own, range.len())?;
            let mut shard =
                working.map_or_else(|| self.new_working(variable, &master, &mut publisher), Ok)?;
            let rounded = shard_of(&mut shard, sharding)?.columns(range);
            self.memory.kernels_for(&master).copy(master.view(), rounded)?;
            let place = self.params[variable].chunks[index].master.as_mut().ok_or(Error::Closed)?;
            publisher.put(&self.memory, place, master)?;
            working = Some(shard);
        }
        if sharding.is_only_narrow() {
            values.resize(sharding.shard, 0.0);
            let narrow = self.compute().host.cast(values[..].into(), sharding.dtype)?;
            values = narrow.into_words().into_vec()?;
        }
        let words = if sharding.is_only_narrow() { sharding.shard_words() } else { sharding.shard };
        let stage = || self.params[variable].working.stage(&self.memory, values, words);
        self.publish(variable, working.map_or_else(stage, Ok)?, &mut publisher)?;
        self.finish_publishing(publisher)
    }
}
