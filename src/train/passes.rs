//! This rank's share of a batch, one micro-batch after another.

use rankwise_engine::mix::mix;

use super::batch::Batch;
use super::llama::{Llama, MicroBatch};
use super::{Result, Row, Setup};
use crate::ReduceOp;
use crate::ops::{self, Context, Tape, Tensor};

/// A summed loss, and the number of tokens that it is of.
#[derive(Clone, Copy, Default)]
pub(super) struct Loss {
    pub(super) sum: f64,
    pub(super) tokens: f64,
}

/// Computes this rank's share of the gradient of the batch of this `step`.
pub(super) fn backward(setup: &Setup, model: &Llama, batch: &Batch, step: u64) -> Result<Loss> {
    let (data, train) = (setup.mesh.data(), &setup.config.train);
    // The mean of the ranks' shares is the mean over all tokens. Ordered sums are not averaged.
    let share =
        if train.reproducible { 1 } else { data.size() } as f64 / batch.global.predicted as f64;
    // Masks follow from the step, so a resumed run draws those that an unbroken one would.
    let rank = if train.reproducible { 0 } else { data.rank() };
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
    let (Setup { session, mesh, config, .. }, params) = (setup, &model.params);
    let passes =
        if params.store().reduces_each_pass() { batch.most_passes } else { batch.own.len() };
    // With `train.reproducible`, that of a micro-batch among all ranks'.
    let place = |pass| match config.train.reproducible {
        true => pass * mesh.data().size() + mesh.data().rank(),
        false => pass,
    };
    // A rank that has fewer micro-batches than another may have to run as many passes.
    let filler = [Row { is_target: vec![false; 2], ..Row::of_targets(vec![0; 2]) }];
    let mut losses = Vec::new();
    for pass in 0..passes {
        let rows = batch.own.get(pass).filter(|rows| !rows.is_empty()).map_or(&filler[..], |it| it);
        let span = session.span(if upstream.is_some() { "forward" } else { "evaluation" });
        let rows = MicroBatch::new(rows, mesh);
        let mut context = Context::new(params.clone(), Some(rows.inputs.len()));
        context.dropout_key = dropout_key.map(|key| mix(key, place(pass) as u64 + 1));
        let mut tape = Tape::new(&context, Tensor::default(), upstream.is_some());
        model.loss(&mut tape, &rows, upstream)?;
        losses.push(tape.value().clone());
        drop(span);
        if upstream.is_none() {
            params.store().forget_pass()?;
            continue;
        }
        let _span = session.span("backward");
        // The loss has been given its gradient already.
        context.backward::<ops::Error>(pass + 1 == passes, || {
            tape.backward(Tensor::default()).map(drop)
        })?;
    }
    let tokens = batch.own.iter().flatten().map(Row::predicted).sum::<usize>() as f64;
    // Only now does the host wait for a GPU.
    let (kernels, data) = (&params.compute.kernels, mesh.data());
    if !config.train.reproducible {
        let sum = kernels.total(&Vec::from_iter(losses.iter().map(|loss| &**loss)))?;
        return Ok(Loss { sum, tokens });
    }
    let mut all = vec![0.0; passes * data.size()];
    for (pass, loss) in losses.iter().enumerate() {
        all[place(pass)] = kernels.total(&[loss])?;
    }
    data.between_hosts().named("the losses").blocking().all_reduce(&mut all, ReduceOp::Sum)?;
    // One rank has the whole sum, so that adding the ranks' rounds nothing.
    let counted = all.iter().filter(|_| data.rank() == 0);
    Ok(Loss { sum: counted.fold(0.0, |sum, loss| sum + loss), tokens })
}
