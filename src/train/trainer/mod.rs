//! The training loop.

mod between_steps;
mod handover;
mod saving;
mod worker;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
pub(super) use worker::Worker;

use super::elastic::{Call, Elastic};
use super::{Error, GpuMemory, MemoryPlan, Result, Setup};
use crate::nn::Parameters;
use crate::{Config, Session};

/// The metrics of one optimizer step. All but the timing are the same on every rank, except with stale or asynchronous
/// parameter servers: then the loss covers each rank's latest batch, and the gradient norm is this rank's own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// The step's number, counted from 1.
    pub step: usize,
    /// The epoch that the step's first row (training sequence) belongs to, counted from 1.
    pub epoch: u64,
    /// The mean loss over all predicted tokens of the global batch, before the update. It is 0 while no rank has had a
    /// token to predict.
    pub loss: f64,
    /// The norm of the gradient, before clipping.
    pub grad_norm: f64,
    /// The learning rate.
    pub lr: f64,
    /// The number of tokens in the global batch.
    pub tokens: usize,
    /// The throughput of all ranks together: [`tokens`](Self::tokens) divided by the step's time in seconds.
    pub tokens_per_s: f64,
    /// Whether the update was skipped, because the batch had no labels, or because the gradient was not finite under a
    /// 16-bit `zero.param_dtype`.
    pub skipped: bool,
    /// How many rows of the global batch were truncated to `train.seq_len`.
    pub cut_rows: usize,
    /// The number of ranks that took the step.
    pub world_size: usize,
    /// The evaluation loss after the update, as [`Trainer::evaluate`] computes it, or `None` if no evaluation was due.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub eval_loss: Option<f64>,
}

/// The training loop on one rank, for the model, data and parallelism that a [`Config`] describes. The methods that
/// start, step, evaluate and save are blocking collectives, which all ranks must call.
///
/// With `elastic.min_ranks`, training survives the loss of ranks. A process that joins runs the same loop, from the
/// step that the others have reached.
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
    run: Mutex<Run>,
    layout: Layout,
    output: Option<PathBuf>,
}

struct Run {
    /// It is dropped first, since its last checkpoint needs the other ranks.
    worker: Worker,
    elastic: Option<Elastic>,
}

/// What a trainer lends out, and a change of ranks replaces.
struct Layout {
    parameters: Parameters,
    plan: MemoryPlan,
    /// A call that shares the trainer can only add to what is lent.
    next: OnceLock<Box<Self>>,
}

impl Layout {
    fn of(Worker { parameters, setup, .. }: &Worker) -> Self {
        Self { parameters: parameters.clone(), plan: setup.plan().clone(), next: OnceLock::new() }
    }

    fn latest(&self) -> &Self {
        self.next.get().map_or(self, |next| next.latest())
    }
}

impl Trainer {
    /// Reads the data and loads the model or a checkpoint, by calling [`Setup::new`] and then [`Setup::start`]. This is
    /// a blocking collective.
    pub fn new(session: &Session, config: &Config) -> Result<Self> {
        Setup::new(session, config)?.start()
    }

    pub(super) fn fixed(setup: Setup) -> Result<Self> {
        Ok(Self::of(Run { worker: Worker::start(setup)?, elastic: None }))
    }

    pub(super) fn elastic(setup: Setup, mut elastic: Elastic) -> Result<Self> {
        let mut worker = Worker::idle(setup)?;
        elastic.start(&mut worker)?;
        Ok(Self::of(Run { worker, elastic: Some(elastic) }))
    }

    fn of(run: Run) -> Self {
        let output = run.worker.setup.config.train.output.clone();
        Self { layout: Layout::of(&run.worker), output, run: Mutex::new(run) }
    }

    /// Makes a call in the form for `elastic` runs, or else in that for `fixed` ranks.
    fn call<T>(
        &self,
        elastic: impl FnOnce(&mut Elastic, &mut Worker) -> Result<T>,
        fixed: impl FnOnce(&mut Worker) -> Result<T>,
    ) -> Result<T> {
        let Run { worker, elastic: member } = &mut *self.run.lock();
        let Some(member) = member else { return fixed(worker) };
        let (outcome, latest) = (elastic(member, worker), self.layout.latest());
        if !Arc::ptr_eq(&latest.parameters.params, &worker.parameters.params) {
            let _ = latest.next.set(Box::new(Layout::of(worker)));
        }
        outcome
    }

    /// Registers a flag that stops training early, for example from a signal handler. Once `flag` is set on any rank,
    /// all ranks save a checkpoint after the same step and take no more steps. This call fails without `train.output`,
    /// unless the run is elastic.
    ///
    /// An elastic run stops only if the flag is set on all ranks. If it is set on only some, those ranks hand their
    /// state to the others and [leave](Self::has_left).
    pub fn stop_when(&mut self, flag: Arc<AtomicBool>) -> Result<()> {
        let Run { worker, elastic } = self.run.get_mut();
        let missing = || Error::setting("train.output", "a run that is to be stopped needs it");
        let of_worker = worker.stop.as_mut().map(|stop| &mut stop.is_asked);
        *elastic.as_mut().map(|it| &mut it.is_asked).or(of_worker).ok_or_else(missing)? = flag;
        Ok(())
    }

    /// Returns whether the flag of [`stop_when`](Self::stop_when) has stopped the run before its last step.
    pub fn is_stopped(&self) -> bool {
        self.run.lock().worker.is_stopped
    }

    /// Returns whether this rank has left an elastic run that continues without it. Its calls then do nothing.
    pub fn has_left(&self) -> bool {
        self.run.lock().elastic.as_ref().is_some_and(Elastic::has_left)
    }

    /// Returns whether this rank is the leader, which writes the output and should do any logging. The leader is rank
    /// 0, until an elastic run loses that rank.
    pub fn is_leader(&self) -> bool {
        self.run.lock().worker.setup.is_leader
    }

    /// Returns the total number of steps in the run, as `train.steps` and `train.epochs` limit it.
    pub fn steps(&self) -> usize {
        self.run.lock().worker.steps
    }

    /// Returns the estimate of each rank's memory that was made before the model was loaded.
    pub fn plan(&self) -> &MemoryPlan {
        &self.layout.latest().plan
    }

    /// Returns the number of completed steps, including those before the checkpoint that the run resumed from.
    pub fn steps_done(&self) -> usize {
        self.run.lock().worker.past.step as usize
    }

    /// Returns this rank's peak GPU memory so far, or `None` if it does not train on a GPU.
    pub fn gpu_memory(&self) -> Option<GpuMemory> {
        self.run.lock().worker.setup.gpu.as_ref().map(|gpu| gpu.peak())
    }

    /// Returns the model's parameters. An elastic run replaces them whenever its ranks change, and a rank that waits as
    /// a spare has none.
    pub fn parameters(&self) -> &Parameters {
        &self.layout.latest().parameters
    }

    /// Runs one optimizer step, and any evaluation or checkpoint that is due after it. Returns `None` once all steps
    /// are done or the run [is stopped](Self::stop_when).
    ///
    /// The data repeats when it runs out. The last step returns only once all ranks have taken theirs.
    pub fn step(&mut self) -> Result<Option<Step>> {
        let step = self.call(Elastic::step, |worker| {
            let step = (!worker.is_done()).then(|| worker.step()).transpose();
            worker.tell_others(step)
        });
        while let Some(next) = self.layout.next.take() {
            self.layout = *next;
        }
        step
    }

    /// Returns the mean loss over all predicted tokens of the evaluation data, or `None` if there is no such data. This
    /// is a blocking collective.
    ///
    /// In asynchronous training that can be [stopped](Self::stop_when), call it only before the first step, and use
    /// `train.eval_every` after that.
    pub fn evaluate(&mut self) -> Result<Option<f64>> {
        self.call(Elastic::evaluate, |worker| {
            let loss = worker.evaluate();
            worker.tell_others(loss)
        })
    }

    /// Waits, with no timeout, until all ranks have called `barrier` with the same `name`.
    ///
    /// Asynchronous training survives the loss of any rank but 0, and after such a loss this does not wait. In an
    /// elastic run the names are not compared, and a rank that is waiting in [`step`](Self::step) counts as having
    /// arrived.
    pub fn barrier(&self, name: &str) -> Result<()> {
        self.call(|elastic, worker| elastic.call(worker, Call::Barrier), |it| it.barrier(name))
    }

    /// Saves the model, or its LoRA adapters, in `train.output`, and does nothing if that is not set. All ranks must
    /// call this, and they wait while the [leader](Self::is_leader) writes the files.
    pub fn save(&self) -> Result<()> {
        if self.output.is_none() {
            return Ok(());
        }
        self.call(Elastic::save, |worker| {
            let exported = worker.export();
            worker.tell_others(exported).and_then(|()| worker.barrier("model is saved"))
        })
    }

    /// Returns `train.output`, the folder in which [`save`](Self::save) puts the model.
    pub fn output(&self) -> Option<&Path> {
        self.output.as_deref()
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer").field("steps_done", &self.steps_done()).finish_non_exhaustive()
    }
}
