//! The training loop.

use std::fmt;
use std::path::Path;

use rankwise_engine::call::digest;
use rankwise_engine::error;
use serde::Serialize;

use super::batches::RowOrder;
use super::data::Rows;
use super::learner::{Learner, is_resident};
use super::llama::Llama;
use super::source::Source;
use super::{Error, Result, export, memory, weights};
use crate::config::TrainConfig;
use crate::nn::Parameters;
use crate::sync::{Replica, Strategy};
use crate::{Config, Group, Session};

/// What one optimizer step did. All but the timing is the same on every rank, unless the strategy is
/// stale or asynchronous: then the loss is over each rank's latest rows, and the norm is this rank's.
/// The loss is 0 while no rank has had a token to predict.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Step {
    /// Its number, counted from 1.
    pub step: usize,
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
}

/// One rank's part in training the model that a [`Config`] describes. Its methods are collectives
/// on the world, and they block.
pub struct Trainer {
    session: Session,
    config: Config,
    source: Source,
    rows: Rows,
    order: RowOrder,
    parameters: Parameters,
    model: Llama,
    learner: Learner,
    steps_done: usize,
}

impl Trainer {
    /// Reads the model and the data, and checks that the run fits in memory and can be saved.
    pub fn new(session: &Session, config: &Config) -> Result<Self> {
        let world = session.world();
        let (source, rows, values) = tell_others(world, read_inputs(session, config))?;
        agree_on_inputs(world, config, &source, &rows)?;

        let strategy = Strategy::for_group(&config.sync, &source.architecture.variables(), world)?;
        let values = values.into_iter().chain(std::iter::repeat_with(Vec::new));
        let variables = source.architecture.trained_variables(&config.sync).into_iter().zip(values);
        let replica = Replica::new(world, variables, &strategy, &config.optimizer)?;
        let replica = replica.with_threads(config.train.threads.unwrap_or(session.cores()))?;
        let parameters = Parameters::new(replica);
        Ok(Self {
            session: session.clone(),
            config: config.clone(),
            order: RowOrder::new(rows.len(), config.data.shuffle.then_some(config.train.seed)),
            model: Llama::new(&source.architecture, &parameters)?,
            learner: Learner::new(session, config, &parameters)?,
            steps_done: 0,
            source,
            rows,
            parameters,
        })
    }

    /// The model's parameters. On a GPU their values are those of the last [`save`](Self::save).
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// The number of rows in the data.
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// Takes one step, or gives `None` once `train.steps` are done. The data starts again when it
    /// runs out. The last step ends once all ranks have taken theirs.
    pub fn step(&mut self) -> Result<Option<Step>> {
        if self.steps_done == self.config.train.steps {
            return Ok(None);
        }
        let (start, step) = (self.session.elapsed(), self.steps_done + 1);
        let _span = tracing::debug_span!("step", step, rank = self.session.rank()).entered();
        let numbers = self.order.by_ref().take(self.config.train.global_batch);
        let batch: Vec<_> = numbers.map(|row| self.rows.get(row)).collect();
        let tokens = batch.iter().map(|row| row.len()).sum::<usize>();
        let predicted = batch.iter().map(|row| row.len().saturating_sub(1)).sum::<usize>();

        let own = backward(
            &self.session,
            &self.config,
            (&self.model, &mut self.learner),
            &batch,
            predicted,
        );
        // On a GPU, the others wait for the loss first.
        let own =
            tell_others(self.session.world(), own.inspect_err(|error| self.learner.abort(error)))?;
        let lr = self.config.optimizer.lr_at(step, self.config.train.steps);
        let span = self.session.span("optimizer");
        let [loss, grad_norm] = self.learner.step(lr, own)?;
        drop(span);
        if !(loss.is_finite() && grad_norm.is_finite()) {
            return Err(Error::Diverged { step, loss, grad_norm });
        }
        self.steps_done = step;
        // A simulated rank that is alone takes no time at all.
        let seconds = (self.session.elapsed() - start).as_secs_f64().max(1e-9);
        let tokens_per_s = tokens as f64 / seconds;
        if step == self.config.train.steps {
            self.learner.leave()?;
        }
        Ok(Some(Step { step, loss, grad_norm, lr, tokens, tokens_per_s }))
    }

    /// Waits for all ranks to make a call of this name, however long that takes. Asynchronous
    /// training outlives any rank but 0, and after such a loss this does not wait.
    pub fn barrier(&self, name: &str) -> Result<()> {
        let is_asynchronous = self.parameters.replica().is_asynchronous();
        match self.session.world().with_timeout(None).named(name).blocking().barrier() {
            Err(crate::Error::RankLost { rank: 1.., .. }) if is_asynchronous => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    /// Has rank 0 save the model in `train.output`, if that is set, and waits for it.
    pub fn save(&self) -> Result<()> {
        let Some(folder) = self.output() else { return Ok(()) };
        if self.session.rank() == 0 {
            let saved = self
                .learner
                .store()
                .and_then(|()| export::save(folder, &self.source, &self.parameters));
            tell_others(self.session.world(), saved)?;
        }
        self.barrier("model is saved")
    }

    /// Where [`save`](Self::save) puts the model.
    pub fn output(&self) -> Option<&Path> {
        self.config.train.output.as_deref()
    }
}

/// Computes this rank's share of the batch's gradient, and returns its summed loss and the number of
/// tokens that it predicted.
fn backward(
    session: &Session,
    config: &Config,
    (model, learner): (&Llama, &mut Learner),
    batch: &[&[u32]],
    predicted: usize,
) -> Result<[f64; 2]> {
    // Rounded up, so that rank 0, which reports, has a loss of its own if it waits for no other's.
    let [start, end] =
        [0, 1].map(|edge| ((session.rank() + edge) * batch.len()).div_ceil(session.world_size()));
    let own: Vec<_> = batch[start..end].iter().copied().filter(|row| row.len() > 1).collect();
    let mut micro_batches = own.chunks(config.train.micro_batch.unwrap_or(usize::MAX));
    let mut total = 0.0;
    while let Some(rows) = micro_batches.next() {
        let forward = session.span("forward");
        let pass = learner.pass()?;
        let loss = model.loss(&pass, rows)?;
        total += f64::from(loss.to_scalar::<f32>()?);
        // The mean of the ranks' shares is the mean over all tokens.
        let share = (loss * (session.world_size() as f64 / predicted as f64))?;
        drop(forward);
        let _backward = session.span("backward");
        learner.add_gradients(pass, &share, micro_batches.len() == 0)?;
    }
    learner.finish_gradients()?;
    Ok([total, own.iter().map(|row| row.len() - 1).sum::<usize>() as f64])
}

/// The weights are empty on all ranks but 0, which will send them.
fn read_inputs(session: &Session, config: &Config) -> Result<(Source, Rows, Vec<Vec<f32>>)> {
    config.validate()?;
    let (train, ranks) = (&config.train, session.local_ranks());
    let source = Source::open(config)?;
    let is_on_gpu = is_resident(session, config);
    memory::check(&source.architecture, config, ranks, 0, is_on_gpu)?;
    let rows = Rows::read(&config.data.path, &source, train.seq_len)?;
    let rows_at_once = train.micro_batch.map_or(usize::MAX, |rows| rows * ranks);
    let rows_at_once = rows_at_once.min(train.global_batch * ranks / session.world_size());
    memory::check(&source.architecture, config, ranks, rows_at_once * rows.mean_len(), is_on_gpu)?;
    if session.rank() != 0 {
        return Ok((source, rows, Vec::new()));
    }
    if rows.cut > 0 {
        tracing::warn!(
            "{} of {} rows were cut to train.seq_len = {}",
            rows.cut,
            rows.len(),
            train.seq_len
        );
    }
    let values = match &source.folder {
        Some(folder) => weights::load(&source.architecture, folder)?,
        None => weights::fresh(&source.architecture, train.seed),
    };
    train.output.iter().try_for_each(|folder| export::check(folder, train.overwrite))?;
    Ok((source, rows, values))
}

/// Each rank has read its own settings and data. If those differ, the copies would drift apart.
fn agree_on_inputs(world: &Group, config: &Config, source: &Source, rows: &Rows) -> Result<()> {
    let TrainConfig { steps, global_batch, seq_len, seed, .. } = config.train;
    let digests = [
        ("model's config", digest(&format!("{:?}", source.architecture))),
        ("[train] settings", digest(&(steps, global_batch, seq_len, seed, config.data.shuffle))),
        ("[optimizer] settings", digest(&format!("{:?}", config.optimizer))),
        ("data", digest(rows)),
    ];
    let mut all = vec![0; digests.len() * world.size()];
    // One rank may take much longer than another to download or read.
    let patient = world.with_timeout(None).named("inputs are read");
    patient.blocking().all_gather(&digests.map(|(_, digest)| digest), &mut all)?;
    let Some(index) = (0..all.len()).find(|&index| all[index] != all[index % digests.len()]) else {
        return Ok(());
    };
    let side = |index: usize| (index / digests.len(), format!("digest {:016x}", all[index]));
    let field = index % digests.len();
    Err(error::mismatch("this run", digests[field].0, [side(field), side(index)]).into())
}

/// Gives the other ranks the cause of a failure that only this one may have met.
fn tell_others<T>(world: &Group, outcome: Result<T>) -> Result<T> {
    outcome.inspect_err(|error| world.abort(error))
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer").field("steps_done", &self.steps_done).finish_non_exhaustive()
    }
}
