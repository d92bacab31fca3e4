//! The training loop.

mod between_steps;
mod saving;

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use serde::Serialize;

use self::saving::Saving;
use super::batch::Batch;
use super::best::{self, Best};
use super::data::{Position, Stream};
use super::inputs::{Inputs, order_seed};
use super::llama::Llama;
use super::metrics::Metrics;
use super::output::Claim;
use super::setup::Past;
use super::stop::Stop;
use super::{Error, GpuMemory, MemoryPlan, Result, Setup, export, passes, resume};
use crate::checkpoint::Progress;
use crate::nn::{Keeper, Parameters};
use crate::{Config, DType, Session};

/// What one optimizer step did. All but the timing is the same on every rank, unless the strategy is
/// stale or asynchronous: then the loss is over each rank's latest rows, and the norm is this rank's.
/// The loss is 0 while no rank has had a token to predict.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Step {
    /// Its number, counted from 1.
    pub step: usize,
    /// The pass over the data that its first row is of, counted from 1.
    pub epoch: u64,
    /// The mean over all predicted tokens of the global batch, before the update.
    pub loss: f64,
    /// The norm of the gradient, before clipping.
    pub grad_norm: f64,
    /// The learning rate.
    pub lr: f64,
    /// The tokens of the global batch.
    pub tokens: usize,
    /// Those tokens over the step's time.
    pub tokens_per_s: f64,
    /// Whether it updated nothing, because it had no labels, or narrow weights gave a gradient that is not finite.
    pub skipped: bool,
    /// The rows of the global batch that were longer than `train.seq_len`.
    pub cut_rows: usize,
    /// What [`Trainer::evaluate`] gave after the update, if it was due.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_loss: Option<f64>,
}

/// One rank's part in training the model that a [`Config`] describes. Its methods are collectives
/// on the world, and they block.
///
/// ```
/// use rankwise::train::{Result, Trainer};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let text = folder.path().join("text.txt");
/// std::fs::write(&text, "to be or not to be ".repeat(20)).unwrap();
/// let mut config = rankwise::Config::with_ranks(2); // Or `Config::from_file`.
/// config.data.path = vec![text];
/// config.model.hidden_size = Some(16);
/// config.model.num_hidden_layers = Some(1);
/// config.model.num_attention_heads = Some(2);
/// (config.train.steps, config.train.seq_len, config.optimizer.lr) = (Some(5), 16, 0.01);
/// config.train.output = Some(folder.path().join("model"));
///
/// rankwise::run(&config, |session| -> Result<()> {
///     let (mut trainer, mut losses) = (Trainer::new(&session, &config)?, Vec::new());
///     while let Some(step) = trainer.step()? {
///         losses.push(step.loss);
///     }
///     assert!(losses[4] < losses[0]);
///     trainer.save()
/// })?;
/// assert!(folder.path().join("model/model.safetensors").exists());
/// # Ok::<_, rankwise::train::Error>(())
/// ```
pub struct Trainer {
    setup: Setup,
    stream: Stream,
    parameters: Parameters,
    model: Llama,
    /// Its data position counts rows.
    progress: Progress,
    steps: usize,
    /// If there is an output to save in.
    stop: Option<Stop>,
    is_stopped: bool,
    /// Whether no rank can be a step ahead of another.
    is_lockstep: bool,
    best: Mutex<Option<Best>>,
    saving: Mutex<Option<Saving>>,
    /// Rank 0 has them if there is an output, until they cannot be written.
    metrics: Mutex<Option<Metrics>>,
}

impl Trainer {
    /// Makes a [`Setup`] and starts it.
    pub fn new(session: &Session, config: &Config) -> Result<Self> {
        Setup::new(session, config)?.start()
    }

    pub(super) fn start(
        setup: Setup,
        mut keeper: Keeper,
        Past { progress, position, best, .. }: Past,
        metrics: Option<Metrics>,
    ) -> Result<Self> {
        let Setup { session, config, inputs, .. } = &setup;
        let lead = keeper.store().most_lead();
        let stop = config.train.output.as_ref().map(|_| session.group(session.world().members()));
        setup.warn_if_steps_end_early(progress.step, position);
        let parameters = Parameters::new(keeper);
        let trainer = Self {
            stream: Stream::new(order_seed(config), position),
            model: Llama::new(
                &inputs.source.architecture,
                inputs.source.lora.as_ref(),
                &parameters.params,
            )?,
            steps: setup.steps(progress.step, position),
            stop: stop.transpose()?.map(|group| Stop::new(group, lead)),
            is_stopped: false,
            is_lockstep: lead == Some(0),
            best: Mutex::new(best),
            saving: Mutex::default(),
            metrics: Mutex::new(metrics),
            progress,
            parameters,
            setup,
        };
        trainer.leave_if_done().map(|()| trainer)
    }

    /// Once `flag` is set on any rank, as a signal's handler may do, all ranks save a checkpoint after
    /// the same step and take no more. It needs `train.output`.
    pub fn stop_when(&mut self, flag: Arc<AtomicBool>) -> Result<()> {
        let missing = || Error::setting("train.output", "a run that is to be stopped needs it");
        self.stop.as_mut().ok_or_else(missing)?.is_asked = flag;
        Ok(())
    }

    /// Whether that has happened before the last step.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// The steps of the whole run, as `train.steps` and `train.epochs` limit them.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// The memory that the run was expected to need.
    pub fn plan(&self) -> &MemoryPlan {
        self.setup.plan()
    }

    /// The steps that are done, with those before a checkpoint that it went on from.
    pub fn steps_done(&self) -> usize {
        self.progress.step as usize
    }

    /// The most memory that this rank has needed of its GPU so far, if it trains on one.
    pub fn gpu_memory(&self) -> Option<GpuMemory> {
        self.setup.gpu.as_ref().map(|gpu| gpu.peak())
    }

    /// The model's parameters.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// Takes one step, or gives `None` once all are done or the run [is stopped](Self::stop_when). The
    /// data starts again when it runs out. The last step ends once all ranks have taken theirs.
    pub fn step(&mut self) -> Result<Option<Step>> {
        if self.is_done() {
            return Ok(None);
        }
        let step = self.take_step().and_then(|step| self.end_step(step));
        self.tell_others(step).map(Some)
    }

    fn take_step(&mut self) -> Result<Step> {
        let Setup { session, config, inputs: Inputs { source, data, .. }, .. } = &self.setup;
        let (step, epoch, start) =
            (self.steps_done() + 1, self.stream.position().epoch + 1, session.elapsed());
        let _span = tracing::debug_span!("step", step, rank = session.rank()).entered();
        let drawn = self.stream.batch(
            data,
            source,
            config.train.global_batch,
            config.train.epochs.is_some(),
        )?;
        let batch = Batch::read(&self.setup, data, &drawn, self.is_lockstep)?;
        let own = passes::backward(&self.setup, &self.model, &batch, step as u64)?;
        let mut store = self.model.params.store();
        if store.stage.is_none() {
            // The optimizer's span is not to count the wait for the all-reduces.
            store.finish_gradients()?;
        }
        let (lr, span) = (config.optimizer.lr_at(step, self.steps), session.span("optimizer"));
        store.add_loss(own.sum, own.tokens);
        let has_labels = batch.global.predicted > 0;
        if !has_labels {
            store.skip_update();
        }
        let update = store.step(lr)?;
        let (loss, grad_norm) = (update.loss.unwrap_or(0.0), update.grad_norm);
        drop(span);
        if !loss.is_finite() || !grad_norm.is_finite() && config.zero.param_dtype == DType::F32 {
            return Err(Error::Diverged { step, loss, grad_norm });
        }
        let skipped = !has_labels || !grad_norm.is_finite();
        if skipped && session.rank() == 0 {
            let cause =
                if has_labels { "its gradient is not finite" } else { "its rows have no labels" };
            tracing::warn!("step {step} was skipped, since {cause}");
        }
        self.progress.step += 1;
        self.progress.data_position += drawn.len() as u64;
        let tokens = batch.global.tokens as usize;
        // A simulated rank that is alone takes no time at all.
        let tokens_per_s = tokens as f64 / (session.elapsed() - start).as_secs_f64().max(1e-9);
        let cut_rows = batch.global.cut_rows as usize;
        Ok(Step {
            step,
            epoch,
            loss,
            grad_norm,
            lr,
            tokens,
            tokens_per_s,
            skipped,
            cut_rows,
            eval_loss: None,
        })
    }

    /// The others may be waiting in any of the run's groups. They find a divergence themselves, unless
    /// they go at their own pace.
    fn tell_others<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.is_err() {
            // An abort would end the checkpoint that is being written too.
            self.finish_saving_or_warn();
        }
        let error = match outcome {
            Err(Error::Diverged { .. }) if self.is_lockstep => return outcome,
            Err(error) => error,
            Ok(value) => return Ok(value),
        };
        if let (Error::Diverged { .. }, Some(stop)) = (&error, &self.stop) {
            stop.veto(&error);
        }
        self.model.params.store().abort(&error);
        self.stop.iter().for_each(|stop| stop.abort(&error));
        self.setup.tell_others(Err(error))
    }

    /// Asynchronous training goes on without any rank but 0, and then without the calls that need all.
    fn unless_outlived<T>(&self, outcome: crate::Result<T>) -> Result<Option<T>> {
        let is_asynchronous = || self.model.params.store().is_asynchronous();
        match outcome {
            Err(crate::Error::RankLost { rank: 1.., .. }) if is_asynchronous() => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }

    /// A run is worth more than its record, so that ends with a warning if it cannot be written.
    fn record(&self, write: impl FnOnce(&mut Metrics) -> std::io::Result<()>) {
        let mut metrics = self.metrics.lock();
        if let Some(Err(cause)) = metrics.as_mut().map(write) {
            tracing::warn!("the run's figures are no longer recorded: {cause}");
            *metrics = None;
        }
    }

    fn is_done(&self) -> bool {
        self.is_stopped || self.steps_done() >= self.steps
    }

    fn leave_if_done(&self) -> Result<()> {
        let is_done = self.is_done();
        let mut keeper = self.parameters.keeper();
        Ok(keeper.replica().filter(|_| is_done).map_or(Ok(()), |replica| replica.leave())?)
    }

    /// Waits for all ranks to make a call of this name, however long that takes. Asynchronous
    /// training outlives any rank but 0, and after such a loss this does not wait.
    pub fn barrier(&self, name: &str) -> Result<()> {
        let patient = self.setup.session.world().with_timeout(None).named(name);
        self.unless_outlived(patient.blocking().barrier()).map(drop)
    }

    /// Has rank 0 save the model or its adapters in `train.output`, if that is set, and waits for it.
    pub fn save(&self) -> Result<()> {
        if self.output().is_none() {
            return Ok(());
        }
        let Setup { mesh, config, inputs, claim, .. } = &self.setup;
        let save = |claim: &Claim| {
            export::lead(claim, &inputs.source, &self.parameters, config.train.export_dtype)?;
            self.record(Metrics::sync);
            if !self.setup.has_checkpoints && !self.is_stopped {
                // They are of the model that has just been replaced.
                resume::checkpoints(claim.folder()).clear()?;
                best::link(&claim.folder().join(resume::FOLDER), None);
            }
            Ok(())
        };
        self.tell_others(
            claim.as_ref().map_or_else(|| export::assist(mesh, &self.parameters), save),
        )?;
        self.barrier("model is saved")
    }

    /// Where [`save`](Self::save) puts the model.
    pub fn output(&self) -> Option<&Path> {
        self.setup.config.train.output.as_deref()
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer").field("steps_done", &self.steps_done()).finish_non_exhaustive()
    }
}
