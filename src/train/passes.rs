//! This rank's share of a batch: its micro-batches, through its stages, in the order of the pipeline's schedule.

use std::collections::HashMap;

use rankwise_engine::mix::mix;

use super::batch::Batch;
use super::models::llama::{Llama, MicroBatch};
use super::{Error, Result, Row, Setup};
use crate::mesh::Pair;
use crate::ops::{self, Context, Tape, Tensor};
use crate::pipeline::Work;
use crate::pipeline::executor::{Stages, execute};
use crate::pipeline::schedule::{Action, Schedule};
use crate::{Axis, Pending, ReduceOp, Route};

/// A summed loss, and the number of tokens that it is of. Only the last stage of a pipeline has one.
#[derive(Clone, Copy, Default)]
pub(super) struct Loss {
    pub(super) sum: f64,
    pub(super) tokens: f64,
}

/// Computes this rank's share of the gradient of the batch of this `step`.
pub(super) fn backward(setup: &Setup, model: &Llama, batch: &Batch, step: u64) -> Result<Loss> {
    let (peers, train) = (setup.mesh.data_and_context(), &setup.config.train);
    // The mean of the ranks' shares is the mean over all tokens. Ordered sums are not averaged.
    let share =
        if train.reproducible { 1 } else { peers.size() } as f64 / batch.global.predicted as f64;
    // Masks follow from the step, so a resumed run draws those that an unbroken one would.
    let rank = if train.reproducible { setup.mesh.rank(Axis::Context) } else { peers.rank() };
    let key = [train.seed, step, rank as u64].into_iter().fold(0, mix);
    run(setup, model, batch, Some(share as f32), Some(key))
}

pub(super) fn evaluate(setup: &Setup, model: &Llama, batch: &Batch) -> Result<Loss> {
    run(setup, model, batch, None, None)
}

/// With an `upstream`, each micro-batch also runs backward, from that gradient of its loss.
fn run(
    setup: &Setup,
    model: &Llama,
    batch: &Batch,
    upstream: Option<f32>,
    dropout_key: Option<u64>,
) -> Result<Loss> {
    let (Setup { mesh, config, stages, .. }, params) = (setup, &model.params);
    // Pipelines with different schedules could make their calls in different orders.
    let are_in_step = params.store().reduces_each_pass() || mesh.size(Axis::Pipeline) > 1;
    let passes = if are_in_step { batch.most_passes } else { batch.own.len() };
    // A rank that has fewer micro-batches than another may have to run as many passes.
    let filler = [Row { is_target: vec![false; 2], ..Row::of_targets(vec![0; 2]) }];
    let rows = |pass| {
        batch.own.get(pass).filter(|it: &&Vec<_>| !it.is_empty()).map_or(&filler[..], |it| it)
    };
    let micro_batches = Vec::from_iter((0..passes).map(|pass| MicroBatch::new(rows(pass), mesh)));

    let mut contexts = HashMap::new();
    for (micro_batch, rows) in micro_batches.iter().enumerate() {
        // With `train.reproducible`, its place among all ranks' micro-batches.
        let place = match config.train.reproducible {
            true => micro_batch * mesh.data().size() + mesh.data().rank(),
            false => micro_batch,
        };
        for stage in stages.of_rank(mesh.rank(Axis::Pipeline)) {
            let mut context = Context::new(params.clone(), Some(rows.inputs.len()));
            context.dropout_key = dropout_key.map(|key| mix(key, place as u64 + 1));
            contexts.insert(Work { stage, micro_batch }, context);
        }
    }
    let schedule = Schedule::new(&config.pipeline_parallel, passes);
    let schedule = if upstream.is_some() { schedule } else { schedule.forward_only() };
    let mut own = Passes {
        setup,
        model,
        upstream,
        micro_batches: &micro_batches,
        contexts: &contexts,
        tapes: HashMap::new(),
        backward_left: contexts.len(),
        losses: Vec::new(),
    };
    execute(mesh, &schedule, &mut own)?;
    if own.losses.is_empty() {
        return Ok(Loss::default());
    }
    let tokens = micro_batches.iter().map(MicroBatch::predicted).sum::<usize>() as f64;
    Ok(Loss { sum: own.sum_of_losses()?, tokens })
}

struct Passes<'a> {
    setup: &'a Setup,
    model: &'a Llama,
    upstream: Option<f32>,
    micro_batches: &'a [MicroBatch],
    contexts: &'a HashMap<Work, Context>,
    /// Those that are yet to run backward.
    tapes: HashMap<Work, Tape<'a>>,
    backward_left: usize,
    /// Each micro-batch's, on the device.
    losses: Vec<Tensor>,
}

impl Passes<'_> {
    fn forward(&mut self, work: Work, input: Tensor) -> Result<Option<Tensor>> {
        let span =
            self.setup.session.span(if self.upstream.is_some() { "forward" } else { "evaluation" });
        let mut tape = Tape::new(&self.contexts[&work], input, self.upstream.is_some());
        self.model.forward(
            &mut tape,
            work.stage,
            &self.micro_batches[work.micro_batch],
            self.upstream,
        )?;
        let output = tape.take_value()?;
        drop(span);
        match self.upstream {
            Some(_) => _ = self.tapes.insert(work, tape),
            None => tape.context.discard()?,
        }
        if work.stage < self.setup.stages.last() {
            return Ok(Some(output));
        }
        self.losses.push(output);
        Ok(None)
    }

    /// The last stage needs no `gradient`, since its loss has been given that already.
    fn backward(&mut self, work: Work, gradient: Tensor) -> Result<Option<Tensor>> {
        let _span = self.setup.session.span("backward");
        let (tape, mut of_input) = (self.tapes.remove(&work).ok_or(crate::Error::Closed)?, None);
        let is_last = work.micro_batch + 1 == self.micro_batches.len();
        tape.context.backward_of::<ops::Error>(
            self.model.variables_of(work.stage),
            is_last,
            || {
                of_input = Some(tape.backward(gradient)?);
                Ok(())
            },
        )?;
        self.backward_left -= 1;
        if self.backward_left > 0 {
            self.model.params.store().next_micro_batch()?;
        }
        Ok(of_input.filter(|_| work.stage > 0))
    }

    /// Only here does the host wait for a GPU.
    fn sum_of_losses(&self) -> Result<f64> {
        let (kernels, peers) =
            (&self.model.params.compute.kernels, self.setup.mesh.data_and_context());
        if !self.setup.config.train.reproducible {
            return Ok(kernels.total(&Vec::from_iter(&self.losses))?);
        }
        let mut all = vec![0.0; self.losses.len() * peers.size()];
        for (pass, loss) in self.losses.iter().enumerate() {
            all[pass * peers.size() + peers.rank()] = kernels.total(&[loss])?;
        }
        peers.between_hosts().named("the losses").blocking().all_reduce(&mut all, ReduceOp::Sum)?;
        // One rank has the whole sum, so that adding the ranks' rounds nothing.
        Ok(all.iter().filter(|_| peers.rank() == 0).fold(0.0, |sum, loss| sum + loss))
    }
}

impl Stages for Passes<'_> {
    type Value = Tensor;
    type Error = Error;

    fn is_in_program_order(&self) -> bool {
        self.model.params.compute.has_streams && self.setup.world.library() == Some(Route::Nccl)
    }

    fn run(&mut self, action: Action, input: Option<Tensor>) -> Result<Option<Tensor>> {
        match action {
            Action::Forward(work) => self.forward(work, input.unwrap_or_default()),
            Action::Backward(work) => self.backward(work, input.unwrap_or_default()),
        }
    }

    fn send(&self, pair: &Pair, values: Tensor) -> Result<Pending<Tensor>> {
        values.mark_ready()?;
        let group = self.model.params.compute.next_call(&pair.group);
        let broadcast = async move || Ok(group.broadcast(values.typed::<u8>(), 0).await?.tensor());
        Ok(pair.lane.run(broadcast))
    }

    fn receive(&self, pair: &Pair, action: Action) -> Result<Pending<Tensor>> {
        let (Setup { mesh, inputs, .. }, compute) = (self.setup, &self.model.params.compute);
        let tokens = self.micro_batches[action.work().micro_batch].inputs.len();
        let rows = if mesh.divides_tokens() { mesh.share(tokens).len() } else { tokens };
        self.send(
            pair,
            compute.kernels.empty(compute.precision, [rows, inputs.source.architecture.hidden])?,
        )
    }
}
