//! This rank's share of a batch, one micro-batch after another.

use rankwise_engine::mix::mix;

use super::batch::Batch;
use super::llama::{Llama, MicroBatch};
use super::{Result, Row, Setup};
use crate::ops::{self, Context, Tape, Tensor};

/// A summed loss, and the number of tokens that it is of.
#[derive(Clone, Copy, Default)]
pub(super) struct Loss {
    pub(super) sum: f64,
    pub(super) tokens: f64,
}

/// Computes this rank's share of the gradient of the batch of this `step`.
pub(super) fn backward(setup: &Setup, model: &Llama, batch: &Batch, step: u64) -> Result<Loss> {
    // The mean of the ranks' shares is the mean over all tokens.
    let share = setup.mesh.data().size() as f64 / batch.global.predicted as f64;
    // Masks follow from the step, so a resumed run draws those that an unbroken one would.
    let key =
        [setup.config.train.seed, step, setup.mesh.data().rank() as u64].into_iter().fold(0, mix);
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
    let at_once = config.train.micro_batch.unwrap_or(usize::MAX);
    let own = Vec::from_iter(&batch.own);
    let rows = match params.store().reduces_each_pass() {
        true => batch.global.most_rows as usize,
        false => own.len(),
    };
    // A rank that has fewer micro-batches than another may have to run as many passes.
    let filler = Row { is_target: vec![false; 2], ..Row::of_targets(vec![0; 2]) };
    let (filler, passes, mut losses) = ([&filler], rows.div_ceil(at_once), Vec::new());
    for (number, rows) in
        (1..=passes).zip(own.chunks(at_once).chain(std::iter::repeat(&filler[..])))
    {
        let span = session.span(if upstream.is_some() { "forward" } else { "evaluation" });
        let rows = MicroBatch::new(rows, mesh);
        let mut context = Context::new(params.clone(), Some(rows.inputs.len()));
        context.dropout_key = dropout_key.map(|key| mix(key, number as u64));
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
        context.backward::<ops::Error>(number == passes, || {
            tape.backward(Tensor::default()).map(drop)
        })?;
    }
    // Only now does the host wait for a GPU.
    let sum = params.compute.kernels.total(&Vec::from_iter(losses.iter().map(|loss| &**loss)))?;
    Ok(Loss { sum, tokens: own.iter().map(|row| row.predicted()).sum::<usize>() as f64 })
}
