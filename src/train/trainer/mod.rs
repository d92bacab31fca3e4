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

/// What one optimizer step did. All but the timing is the same on every rank, unless the strategy is
/// stale or asynchronous: then the loss is over each rank's latest rows, and the norm is this rank's.
/// The loss is 0 while no rank has had a token to predict.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    /// The ranks that took it.
    pub world_size: usize,
    /// What [`Trainer::evaluate`] gave after the update, if it was due.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub eval_loss: Option<f64>,
}

/// One rank's part in training the model that a [`Config`] describes. Its methods are collectives
/// on the world, and they block. With `elastic.min_ranks` they outlive lost ranks, and a process that joins
/// runs the same loop from the step that the others are at.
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
    /// Makes a [`Setup`] and starts it.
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

    /// Once `flag` is set on any rank, as a signal's handler may do, all ranks save a checkpoint after
    /// the same step and take no more. It needs `train.output`.
    ///
    /// Under `[elastic]` that takes the flags of all ranks. If only some are set, those ranks hand their
    /// state over and [leave](Self::has_left), which needs no output.
    pub fn stop_when(&mut self, flag: Arc<AtomicBool>) -> Result<()> {
        let Run { worker, elastic } = self.run.get_mut();
        let missing = || Error::setting("train.output", "a run that is to be stopped needs it");
        let of_worker = worker.stop.as_mut().map(|stop| &mut stop.is_asked);
        *elastic.as_mut().map(|it| &mut it.is_asked).or(of_worker).ok_or_else(missing)? = flag;
        Ok(())
    }

    /// Whether that has happened before the last step.
    pub fn is_stopped(&self) -> bool {
        self.run.lock().worker.is_stopped
    }

    /// Whether this rank has left an elastic run that goes on without it. Its calls then do nothing.
    pub fn has_left(&self) -> bool {
        self.run.lock().elastic.as_ref().is_some_and(Elastic::has_left)
    }

    /// Whether this rank writes the output, and so is the one to report. That is rank 0, until an elastic
    /// run loses it.
    pub fn is_leader(&self) -> bool {
        self.run.lock().worker.setup.is_leader
    }

    /// The steps of the whole run, as `train.steps` and `train.epochs` limit them.
    pub fn steps(&self) -> usize {
        self.run.lock().worker.steps
    }

    /// The memory that the run was expected to need.
    pub fn plan(&self) -> &MemoryPlan {
        &self.layout.latest().plan
    }

    /// The steps that are done, with those before a checkpoint that it went on from.
    pub fn steps_done(&self) -> usize {
        self.run.lock().worker.past.step as usize
    }

    /// The most memory that this rank has needed of its GPU so far, if it trains on one.
    pub fn gpu_memory(&self) -> Option<GpuMemory> {
        self.run.lock().worker.setup.gpu.as_ref().map(|gpu| gpu.peak())
    }

    /// The model's parameters. An elastic run replaces them whenever its ranks change, and a spare has none.
    pub fn parameters(&self) -> &Parameters {
        &self.layout.latest().parameters
    }

    /// Takes one step, or gives `None` once all are done or the run [is stopped](Self::stop_when). The
    /// data starts again when it runs out. The last step ends once all ranks have taken theirs.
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

    /// The mean loss over all predicted tokens of the evaluation data, if there is any. Asynchronous ranks that
    /// may be stopped must leave it to `train.eval_every` once they have taken a step.
    pub fn evaluate(&mut self) -> Result<Option<f64>> {
        self.call(Elastic::evaluate, |worker| {
            let loss = worker.evaluate();
            worker.tell_others(loss)
        })
    }

    /// Waits for all ranks to make a call of this name, however long that takes. Asynchronous
    /// training outlives any rank but 0, and after such a loss this does not wait. Under `[elastic]` the
    /// names are not compared, and a rank that waits in [`step`](Self::step) counts as there.
    pub fn barrier(&self, name: &str) -> Result<()> {
        self.call(|elastic, worker| elastic.call(worker, Call::Barrier), |it| it.barrier(name))
    }

    /// Has the [leader](Self::is_leader) save the model or its adapters in `train.output`, if that is set, and
    /// waits for it.
    pub fn save(&self) -> Result<()> {
        if self.output.is_none() {
            return Ok(());
        }
        self.call(Elastic::save, |worker| {
            let exported = worker.export();
            worker.tell_others(exported).and_then(|()| worker.barrier("model is saved"))
        })
    }

    /// Where [`save`](Self::save) puts the model.
    pub fn output(&self) -> Option<&Path> {
        self.output.as_deref()
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer").field("steps_done", &self.steps_done()).finish_non_exhaustive()
    }
}
