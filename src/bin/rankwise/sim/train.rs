//! Predicts a training step's time on a simulated cluster.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, ensure};
use rankwise::Config;
use rankwise::sim::{Report, Simulation};
use rankwise::train::{self, Step, Trainer};
use serde::Serialize;

/// The first step opens links and has no pass to prefetch by, and its update runs into the second.
const STEPS: usize = 3;

/// The last step of rank 0.
#[derive(Serialize)]
pub(super) struct Prediction {
    ranks: usize,
    tokens: usize,
    step_seconds: f64,
    tokens_per_s: f64,
}

/// Trains for a few steps, and saves nothing.
pub(super) fn predict(
    config: &Config,
) -> anyhow::Result<(Prediction, Report<train::Result<Option<Step>>>)> {
    ensure!(config.sim.flops.is_some(), "--train needs sim.flops, or else computing takes no time");
    let mut config = config.clone();
    let train = &mut config.train;
    (train.steps, train.epochs, train.eval_every) = (Some(STEPS), None, None);
    (train.output, train.resume, train.checkpoint_every) = (None, None, None);
    train.async_save = false;
    (config.data.eval_path, config.data.eval_fraction) = (Vec::new(), None);
    let report = Simulation::from_config(&config).run_blocking(|session| {
        let mut trainer = Trainer::new(&session, &config)?;
        (0..STEPS).try_fold(None, |_, _| trainer.step())
    })?;
    let last = match report.outcomes[0].returned().context("rank 0 has not returned")? {
        Ok(step) => step.as_ref().context("the run has no steps")?,
        Err(error) => anyhow::bail!("{error}"),
    };
    let (tokens, tokens_per_s) = (last.tokens, last.tokens_per_s);
    let (ranks, step_seconds) = (config.cluster.world_size, tokens as f64 / tokens_per_s);
    Ok((Prediction { ranks, tokens, step_seconds, tokens_per_s }, report))
}

impl fmt::Display for Prediction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ranks, tokens, step_seconds, tokens_per_s } = self;
        let time = Duration::from_secs_f64(*step_seconds);
        write!(
            f,
            "a step of {tokens} tokens on {ranks} ranks takes {time:.2?}: {tokens_per_s:.0} tokens/s"
        )
    }
}
