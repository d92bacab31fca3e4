//! One rank's work in a run: its steps, and its part in the export.

use std::time::Duration;

use super::saving::Saving;
use super::{Error, Result, Setup, Step};
use crate::DType;
use crate::nn::{Parameters, Store};
use crate::params::{ParamStore, Update};
use crate::train::batch::{Batch, Counts};
use crate::train::data::Stream;
use crate::train::inputs::{Inputs, order_seed};
use crate::train::metrics::Metrics;
use crate::train::models::llama::Llama;
use crate::train::output::Claim;
use crate::train::start::{Past, Start};
use crate::train::stop::Stop;
use crate::train::{best, export, passes, resume};

pub(in crate::train) struct Worker {
    pub(in crate::train) setup: Setup,
    pub(in crate::train) past: Past,
    pub(in crate::train) steps: usize,
    pub(in crate::train) is_stopped: bool,
    pub(super) parameters: Parameters,
    /// `None` while this rank of an elastic run does not train.
    pub(super) model: Option<Llama>,
    stream: Stream,
    begun: Option<Begun>,
    /// If there is an output to save in, and the ranks are fixed.
    pub(super) stop: Option<Stop>,
    /// Whether no rank can be a step ahead of another.
    pub(super) is_lockstep: bool,
    pub(super) saving: Option<Saving>,
    /// The leader has them if there is an output, until they cannot be written.
    pub(super) metrics: Option<Metrics>,
}

/// A step whose gradients are with the store.
struct Begun {
    start: Duration,
    rows: usize,
    counts: Counts,
    lr: f64,
}

impl Worker {
    fn new(setup: Setup, store: Store) -> Self {
        Self {
            stream: Stream::new(None, Default::default()),
            parameters: Parameters::new(store),
            past: Past::default(),
            steps: 0,
            is_stopped: false,
            model: None,
            begun: None,
            stop: None,
            is_lockstep: true,
            saving: None,
            metrics: None,
            setup,
        }
    }

    /// For fixed ranks. This is a collective.
    pub(super) fn start(mut setup: Setup) -> Result<Self> {
        let start = setup.choose_start()?;
        let (mut store, past, metrics) = setup.load(&start)?;
        let (lead, Setup { session, world, config, .. }) = (store.inner().most_lead(), &setup);
        let stop =
            config.train.output.as_ref().map(|_| session.group(world.members())).transpose()?;
        let mut worker = Self::new(setup, store);
        (worker.stop, worker.is_lockstep) = (stop.map(|it| Stop::new(it, lead)), lead == Some(0));
        worker.begin(past, metrics);
        worker.build_model().and_then(|()| worker.leave_if_done()).map(|()| worker)
    }

    /// For a rank of an elastic run, which has yet to learn its place.
    pub(super) fn idle(setup: Setup) -> Result<Self> {
        let store = ParamStore::empty(&setup.world, "this rank has not trained")?;
        Ok(Self::new(setup, store.into()))
    }

    /// Replaces its state with that in some files. This is a collective.
    pub(in crate::train) fn load(&mut self, start: &Start) -> Result<()> {
        let (store, past, metrics) = self.setup.load(start)?;
        self.begin(past, metrics);
        self.install(store)
    }

    fn begin(&mut self, past: Past, metrics: Option<Metrics>) {
        self.setup.warn_if_steps_end_early(past.step, past.position);
        self.steps = self.setup.steps(past.step, past.position);
        (self.past, self.metrics) = (past, metrics);
    }

    /// Has it go on from its past with this state.
    pub(in crate::train) fn install(&mut self, store: Store) -> Result<()> {
        self.parameters = Parameters::new(store);
        self.build_model()
    }

    fn build_model(&mut self) -> Result<()> {
        let Setup { config, inputs, stages, .. } = &self.setup;
        self.stream = Stream::new(order_seed(config), self.past.position);
        self.model = Some(Llama::new(&inputs.source, stages, &self.parameters.params)?);
        Ok(())
    }

    pub(super) fn model(&self) -> Result<&Llama> {
        Ok(self.model.as_ref().ok_or(crate::Error::Closed)?)
    }

    pub(in crate::train) fn step(&mut self) -> Result<Step> {
        let (step, rank) = (self.past.step + 1, self.setup.session.rank());
        let span = tracing::debug_span!("step", step, rank).entered();
        let update = self.update()?;
        self.finish_step(&update)?;
        drop(span);
        self.end_step()
    }

    fn update(&mut self) -> Result<Update> {
        let Setup { session, config, inputs: Inputs { source, data, .. }, .. } = &self.setup;
        let (step, start, train) = (self.past.step + 1, session.elapsed(), &config.train);
        let drawn = self.stream.batch(data, source, train.global_batch, train.epochs.is_some())?;
        let batch = Batch::read(&self.setup, data, &drawn, self.is_lockstep)?;
        let own = passes::backward(&self.setup, self.model()?, &batch, step)?;
        let mut store = self.parameters.params.store();
        if store.stage.is_none() {
            // The optimizer's span is not to count the wait for the all-reduces.
            store.finish_gradients()?;
        }
        let (lr, _span) =
            (config.optimizer.lr_at(step as usize, self.steps), session.span("optimizer"));
        store.add_loss(own.sum, own.tokens);
        if batch.global.predicted == 0 {
            store.skip_update();
        }
        self.begun = Some(Begun { start, rows: drawn.len(), counts: batch.global, lr });
        Ok(store.step(lr)?)
    }

    /// Takes note that the store has applied the step that was begun.
    pub(in crate::train) fn finish_step(&mut self, update: &Update) -> Result<()> {
        let Begun { start, rows, counts, lr } = self.begun.take().ok_or(crate::Error::Closed)?;
        let Setup { session, world, config, is_leader, .. } = &self.setup;
        let (step, has_labels) = (self.past.step as usize + 1, counts.predicted > 0);
        let (loss, grad_norm) = (update.loss.unwrap_or(0.0), update.grad_norm);
        if !loss.is_finite() || !grad_norm.is_finite() && config.zero.param_dtype == DType::F32 {
            return Err(Error::Diverged { step, loss, grad_norm });
        }
        let skipped = !has_labels || !grad_norm.is_finite();
        if skipped && *is_leader {
            let cause =
                if has_labels { "its gradient is not finite" } else { "its rows have no labels" };
            tracing::warn!("step {step} was skipped, since {cause}");
        }
        let (tokens, past) = (counts.tokens as usize, &mut self.past);
        past.last = Some(Step {
            step,
            epoch: past.position.epoch + 1,
            loss,
            grad_norm,
            lr,
            tokens,
            // A simulated rank that is alone takes no time at all.
            tokens_per_s: tokens as f64 / (session.elapsed() - start).as_secs_f64().max(1e-9),
            skipped,
            cut_rows: counts.cut_rows as usize,
            world_size: world.size(),
            eval_loss: None,
        });
        (past.step, past.rows) = (past.step + 1, past.rows + rows as u64);
        past.position = self.stream.position();
        Ok(())
    }

    /// The others may be waiting in any of the run's groups. They find a divergence themselves, unless
    /// they go at their own pace.
    pub(super) fn tell_others<T>(&mut self, outcome: Result<T>) -> Result<T> {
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
        self.parameters.params.store().abort(&error);
        self.stop.iter().for_each(|stop| stop.abort(&error));
        self.setup.tell_others(Err(error))
    }

    /// Asynchronous training goes on without any rank but 0, and then without the calls that need all.
    pub(super) fn unless_outlived<T>(&self, outcome: crate::Result<T>) -> Result<Option<T>> {
        let is_asynchronous = || self.parameters.params.store().is_asynchronous();
        match outcome {
            Err(crate::Error::RankLost { rank: 1.., .. }) if is_asynchronous() => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }

    /// The claim, unless this rank has been stopped for so long that another has taken over.
    pub(super) fn claim(&self) -> Option<&Claim> {
        self.setup.claim.as_ref().filter(|claim| !claim.is_superseded())
    }

    /// A run is worth more than its record, so that ends with a warning if it cannot be written.
    pub(super) fn record(&mut self, write: impl FnOnce(&mut Metrics) -> std::io::Result<()>) {
        let is_own = self.claim().is_some();
        if let Some(Err(cause)) = self.metrics.as_mut().filter(|_| is_own).map(write) {
            tracing::warn!("the run's figures are no longer recorded: {cause}");
            self.metrics = None;
        }
    }

    pub(in crate::train) fn is_done(&self) -> bool {
        self.is_stopped || self.past.step >= self.steps as u64
    }

    /// An elastic run has no servers to leave, and may yet have to repeat its last checkpoint.
    pub(super) fn leave_if_done(&self) -> Result<()> {
        let leaves = self.is_done() && !self.setup.config.elastic.is_on();
        let mut store = self.parameters.store();
        Ok(store.replica().filter(|_| leaves).map_or(Ok(()), |replica| replica.leave())?)
    }

    pub(super) fn barrier(&self, name: &str) -> Result<()> {
        let patient = self.setup.world.with_timeout(None).named(name);
        self.unless_outlived(patient.blocking().barrier()).map(drop)
    }

    /// The leader writes the model, and the others give it their parts.
    pub(in crate::train) fn export(&mut self) -> Result<()> {
        let Setup { mesh, config, inputs, claim, .. } = &self.setup;
        let Some(claim) = claim else { return export::assist(mesh, &self.parameters) };
        export::lead(claim, &inputs.source, &self.parameters, config.train.export_dtype)?;
        self.record(Metrics::sync);
        if let Some(claim) =
            self.claim().filter(|_| !self.setup.has_checkpoints && !self.is_stopped)
        {
            // They are of the model that has just been replaced.
            resume::checkpoints(claim.folder()).clear()?;
            best::link(&claim.folder().join(resume::FOLDER), None);
        }
        Ok(())
    }
}
