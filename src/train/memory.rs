//! Refuses a run that cannot fit in memory, before anything large is allocated.

use bytesize::ByteSize;
use rankwise_engine::host;

use super::architecture::Architecture;
use super::{Error, Result};
use crate::Config;

/// `ranks` share this machine, and compute on `tokens` at once between them. The estimate is a
/// lower bound, so a run that fits is never refused. With a GPU, the host holds only the weights.
pub(super) fn check(
    model: &Architecture,
    config: &Config,
    ranks: usize,
    tokens: usize,
    is_on_gpu: bool,
) -> Result<()> {
    let Some(limit) = host::memory_limit() else { return Ok(()) };
    // A server may keep the optimizer's state, and on another machine.
    let may_serve =
        config.sync.strategy.is_some() || config.sync.builder.is_some_and(|it| it.serves());
    let moments = if may_serve { 0 } else { config.optimizer.method().moments() };
    let state = model.parameter_count() as f64
        * if is_on_gpu { 1 } else { 2 + moments } as f64
        * ranks as f64;
    let tokens = if is_on_gpu { 0 } else { tokens };
    let heads = (2 * model.heads + 2 * model.key_value_heads) * model.head_width;
    let kept_by_layer = 6 * model.hidden + heads + 3 * model.intermediate;
    let activations = tokens as f64 * (model.layers * kept_by_layer + model.vocabulary) as f64;

    let refuse_over = |values: f64, key: &str, advice: &str| {
        let bytes = values * size_of::<f32>() as f64;
        if bytes <= limit as f64 {
            return Ok(());
        }
        let (needed, limit) = (ByteSize(bytes as u64), ByteSize(limit));
        let problem =
            format!("{ranks} ranks need at least {needed}, and there are {limit}; {advice}");
        Err(Error::setting(key, problem))
    };
    refuse_over(state, "model", "choose a smaller model or fewer ranks")?;
    refuse_over(state + activations, "train.micro_batch", "lower it or train.seq_len")
}
