//! What comes before the first step: the inputs, the ranks' places, and the memory plan.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rankwise_actors::rank::Carrier;

use super::data::{Position, Stream};
use super::device::{self, Gpu};
use super::elastic::{Elastic, layout};
use super::inputs::{Inputs, order_seed};
use super::models::stages::Stages;
use super::output::{Claim, Leadership};
use super::simulated::Simulated;
use super::source::Source;
use super::{Error, MemoryPlan, Result, Row, Trainer, launcher, memory};
use crate::config::{Resume, TrainConfig};
use crate::group::agreement::agree_on_each;
use crate::mesh::Sizes;
use crate::sync::Strategy;
use crate::{Axis, Config, Group, Mesh, Session};

/// When neither `train.steps` nor `train.epochs` is set.
pub(super) const STEPS: usize = 100;

/// A training run whose settings and data have been checked, but whose model is not loaded yet. Use it to inspect the
/// [memory plan](Self::plan) or the [first rows](Self::first_rows) of data before you [`start`](Self::start) the
/// [`Trainer`].
pub struct Setup {
    pub(super) session: Session,
    /// The ranks that train. In an elastic run they are those of the last view in which this one did.
    pub(super) world: Group,
    pub(super) mesh: Mesh,
    /// Whether this rank writes the output, and speaks for all.
    pub(super) is_leader: bool,
    pub(super) config: Config,
    pub(super) inputs: Inputs,
    pub(super) stages: Stages,
    /// Counted only if `train.epochs` is set.
    pub(super) rows_of_an_epoch: u64,
    plan: MemoryPlan,
    device: memory::Device,
    pub(super) gpu: Option<Gpu>,
    /// The bytes that it takes of that GPU before the first step.
    pub(super) reservation: u64,
    /// That of this rank's data group. Shards follow none.
    pub(super) strategy: Option<Strategy>,
    /// Whether the checkpoints in the output folder are this run's, so that its last step adds one.
    pub(super) has_checkpoints: bool,
    /// The leader has one if there is an output.
    pub(super) claim: Option<Claim>,
    /// That of an elastic run's present view.
    pub(super) epoch: Option<u64>,
    /// Until the run starts.
    elastic: Option<Elastic>,
}

impl Setup {
    /// Reads the model's config and the data, and checks that the run fits in memory. This is a blocking collective on
    /// all ranks. In an elastic run it instead starts the session's [`Membership`](crate::membership::Membership), and
    /// waits for no other rank.
    pub fn new(session: &Session, config: &Config) -> Result<Self> {
        if config.elastic.is_on() {
            return Self::elastic(session, config, None);
        }
        if session.epoch() > 0 || launcher::is_elastic() {
            let problem = "training needs it for cluster.join and for `rankwise run --elastic`";
            return Err(Error::setting("elastic.min_ranks", problem));
        }
        let (world, mesh) = (session.world(), Mesh::new(session, config)?);
        let read = Self::read(
            session,
            config,
            (world.clone(), mesh),
            &[(world.hosts(), world.rank())],
            None,
        );
        let mut setup = read.inspect_err(|error| world.abort(error))?;
        let ready = setup.inputs.terms(config, setup.gpu.is_some()).and_then(|terms| {
            let terms = terms.iter().map(|(key, value)| (key.as_str(), value.clone())).collect();
            // One rank may take much longer than another to download or read.
            agree_on_each(
                &world.with_timeout(None).named("inputs are read"),
                "this run",
                Ok(terms),
            )?;
            setup.fit().and_then(|()| setup.count_rows())
        });
        setup.tell_others(ready).map(|()| setup)
    }

    /// Sets up a process that joins a running elastic job. It reads the model and the data first, so that the job does
    /// not wait for that, and then starts a [`session`](Self::session) that asks the members in `cluster.join` to admit
    /// it. It fails unless `cluster.join` and `elastic.min_ranks` are set.
    pub fn join(config: &Config) -> Result<Self> {
        config.validate()?;
        if !config.elastic.is_on() || config.cluster.join.is_empty() {
            return Err(Error::setting("cluster.join", "joining needs it, and elastic.min_ranks"));
        }
        let inputs = Inputs::read(open_source(config)?, config)?;
        Self::elastic(&Session::start(config)?, config, Some(inputs))
    }

    /// Returns the session that the run uses.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// Registers the flag of [`Trainer::stop_when`] early, so that this rank can also leave an elastic run during
    /// [`start`](Self::start). It fails if the run is not elastic.
    pub fn leave_when(&mut self, flag: Arc<AtomicBool>) -> Result<()> {
        let missing =
            || Error::setting("elastic.min_ranks", "a rank can only leave an elastic run");
        self.elastic.as_mut().ok_or_else(missing)?.is_asked = flag;
        Ok(())
    }

    fn elastic(session: &Session, config: &Config, inputs: Option<Inputs>) -> Result<Self> {
        config.validate()?;
        if session.config().elastic != config.elastic {
            return Err(Error::setting("elastic", "the session must be started with it"));
        }
        let (mut elastic, members) = (Elastic::new(session)?, session.world());
        let alone = members.of_job_ranks(&[session.rank()], Carrier::OwnLinks)?;
        // It must fit with as many ranks as there are, and with the fewest that may be left.
        let fewest =
            config.elastic.min_ranks.unwrap_or(1).next_multiple_of(config.ranks_of_a_replica());
        let layouts = [layout::usable(config, members.size()).max(fewest), fewest].map(|count| {
            let (mut hosts, own) = (members.hosts(), members.rank().min(count - 1));
            hosts[own] = hosts[members.rank()];
            hosts.resize(count, usize::MAX);
            (hosts, own)
        });
        let mut setup =
            Self::read(session, config, (alone.clone(), (&alone).into()), &layouts, inputs)?;
        elastic.terms = setup.inputs.terms(config, setup.gpu.is_some())?;
        (setup.elastic, setup.is_leader) = (Some(elastic), false);
        Ok(setup)
    }

    /// Each of `layouts` must fit in memory, and the plan is for the first. It has the host of each rank, and
    /// this rank's place.
    fn read(
        session: &Session,
        config: &Config,
        (world, mesh): (Group, Mesh),
        layouts: &[(Vec<usize>, usize)],
        inputs: Option<Inputs>,
    ) -> Result<Self> {
        let (gpu, train) = (device::open_gpu(session, config)?, &config.train);
        let device = memory::Device {
            gpu_free: gpu.as_ref().map(Gpu::free_memory).transpose()?,
            has_streams: gpu.is_some() || Simulated::is_wanted(session, config),
        };
        let plan = |source: &Source, mean_len, row_lens| -> Result<_> {
            let stages = Stages::new(&source.architecture, &config.pipeline_parallel, mean_len)?;
            let checked = layouts.iter().map(|(hosts, own)| {
                let ranks = (hosts.len(), &strategies((source, &stages), config, hosts)?[..]);
                let plan = MemoryPlan::new((source, &stages), config, ranks, row_lens, device)?;
                let local = Vec::from_iter((0..hosts.len()).filter(|&it| hosts[it] == hosts[*own]));
                plan.check(config, &local, *own).map(|()| plan)
            });
            Ok((checked.collect::<Result<Vec<_>>>()?.swap_remove(0), stages))
        };
        let read = || {
            let source = open_source(config)?;
            // The data may take long to read. Until then, the stages may be those of any length of row.
            let fits = plan(&source, train.seq_len, [0; 2]).or_else(|_| plan(&source, 0, [0; 2]));
            fits.and_then(|_| Inputs::read(source, config))
        };
        let inputs = inputs.map_or_else(read, Ok)?;
        if session.rank() == 0 {
            inputs.log_warnings(config);
            let (rows, ranks) = (train.global_batch, Sizes::of(config, layouts[0].0.len())?.data);
            if rows < ranks {
                tracing::warn!(
                    "train.global_batch = {rows} leaves some of the {ranks} data-parallel ranks with no rows"
                );
            }
        }
        let (plan, stages) = plan(&inputs.source, row_lens(&inputs)[0], row_lens(&inputs))?;
        Ok(Self {
            session: session.clone(),
            is_leader: world.rank() == 0,
            config: config.clone(),
            rows_of_an_epoch: 0,
            plan,
            stages,
            reservation: 0,
            strategy: None,
            // A requeued job must find that it is done.
            has_checkpoints: train.checkpoint_every.is_some() || train.resume == Some(Resume::Auto),
            claim: None,
            epoch: None,
            elastic: None,
            world,
            mesh,
            inputs,
            device,
            gpu,
        })
    }

    /// Has an elastic run train on these ranks. This is a collective on them.
    pub(super) fn arrange(&mut self, world: Group) -> Result<()> {
        (self.mesh, self.world) = (Mesh::built_on(&world, &self.config)?, world);
        self.fit()
    }

    /// Works out all that depends on the ranks. This is a collective.
    fn fit(&mut self) -> Result<()> {
        let Self { world, mesh, config, inputs, stages, device, .. } = self;
        let model = (&inputs.source, &*stages);
        let strategies = strategies(model, config, &world.hosts())?;
        let plan = |row_lens| {
            MemoryPlan::new(model, config, (world.size(), &strategies), row_lens, *device)
        };
        self.plan = plan(row_lens(inputs))?;
        if let Some(gpu) = &self.gpu {
            // Any micro-batch may consist of the longest rows.
            let (most, sharers) = (plan([row_lens(inputs)[1]; 2])?, device::ranks_on(gpu, world)?);
            self.reservation = self.plan.gpu_reservation(&most, config, &sharers, world.rank())?;
        }
        self.strategy = strategies
            .into_iter()
            .nth(mesh.tp_rank() * mesh.size(Axis::Pipeline) + mesh.rank(Axis::Pipeline));
        Ok(())
    }

    /// This is a collective.
    pub(super) fn count_rows(&mut self) -> Result<()> {
        if self.config.train.epochs.is_some() {
            self.rows_of_an_epoch =
                self.inputs.data.count_rows(&self.inputs.source, &self.world)?;
        }
        Ok(())
    }

    /// Returns the estimate of the memory that each rank will need.
    pub fn plan(&self) -> &MemoryPlan {
        &self.plan
    }

    /// Returns the first `count` rows (training sequences) of a run that starts from the beginning, or all rows if one
    /// epoch has fewer.
    pub fn first_rows(&self, count: usize) -> Result<Vec<Row>> {
        let Inputs { source, data, .. } = &self.inputs;
        let mut stream = Stream::new(order_seed(&self.config), Position::default());
        data.rows(&stream.batch(data, source, count, true)?, source)
    }

    /// Decodes a row into spans of text, each with a flag that says whether its tokens count toward the loss. It fails
    /// if the model has no tokenizer.
    pub fn text_of(&self, row: &Row) -> Result<Vec<(String, bool)>> {
        let missing =
            || Error::setting("model.tokenizer", "the model has none, so its rows have no text");
        let tokenizer = self.inputs.source.tokenizer.as_ref().ok_or_else(missing)?;
        let (mut decoder, mut stretches) = (tokenizer.decoder(&[])?, Vec::<(String, bool)>::new());
        for (place, (&token, &is_target)) in row.tokens.iter().zip(&row.is_target).enumerate() {
            let (mut text, has_loss) = (decoder.step(token)?, is_target && place > 0);
            if place + 1 == row.tokens.len() {
                text += &decoder.flush()?;
            }
            match stretches.last_mut().filter(|last| last.1 == has_loss) {
                Some(last) => last.0 += &text,
                None if text.is_empty() => {}
                None => stretches.push((text, has_loss)),
            }
        }
        Ok(stretches)
    }

    /// The steps of a run that has come to `position` in `done` steps.
    pub(super) fn steps(&self, done: u64, position: Position) -> usize {
        match (self.config.train.steps, self.steps_of_epochs(done, position)) {
            (Some(limit), Some(steps)) => limit.min(steps),
            (limit, steps) => limit.or(steps).unwrap_or(STEPS),
        }
    }

    /// Those that `train.epochs` asks for.
    fn steps_of_epochs(&self, done: u64, Position { epoch, rows, .. }: Position) -> Option<usize> {
        let TrainConfig { epochs, global_batch, .. } = self.config.train;
        let batches =
            |used: u64| self.rows_of_an_epoch.saturating_sub(used).div_ceil(global_batch as u64);
        let later = (epochs? as u64).checked_sub(epoch + 1);
        let left =
            later.map_or(0, |later| later.saturating_mul(batches(0)).saturating_add(batches(rows)));
        Some(done.saturating_add(left) as usize)
    }

    pub(super) fn warn_if_steps_end_early(&self, done: u64, position: Position) {
        let (steps, needed) = (self.steps(done, position), self.steps_of_epochs(done, position));
        if let Some(needed) = needed.filter(|&it| steps < it && self.is_leader) {
            tracing::warn!(
                "train.steps = {steps} ends the run early, since train.epochs needs {needed} steps"
            );
        }
    }

    /// Checks that the output can be saved, loads the model or the checkpoint, and returns the [`Trainer`]. This is a
    /// blocking collective on all ranks. A rank that joins an elastic run gets its state from the other ranks.
    pub fn start(mut self) -> Result<Trainer> {
        match self.elastic.take() {
            Some(elastic) => Trainer::elastic(self, elastic),
            None => Trainer::fixed(self),
        }
    }

    /// What this rank would lead under, if the run is elastic.
    pub(super) fn leadership(&self) -> Option<Leadership> {
        self.epoch.map(|epoch| Leadership { job: self.session.job(), epoch })
    }

    /// Gives the ranks of the world and of the mesh the cause of a failure that only this one may have met.
    /// An elastic run first decides whether they are to outlive it.
    pub(super) fn tell_others<T>(&self, outcome: Result<T>) -> Result<T> {
        if let (Err(error), false) = (&outcome, self.config.elastic.is_on()) {
            self.world.abort(error);
            self.mesh.abort(error);
        }
        outcome
    }
}

fn open_source(config: &Config) -> Result<Source> {
    let (source, adapter) = (Source::open(config)?.with_weights()?, config.lora.path.as_deref());
    config.train.output.iter().try_for_each(|output| source.check_output(output, adapter))?;
    Ok(source)
}

/// The strategy of the ranks that hold each part of the model, or none for shards. The stages of the first
/// tensor-parallel place come first.
fn strategies(
    (model, stages): (&Source, &Stages),
    config: &Config,
    hosts: &[usize],
) -> Result<Vec<Strategy>> {
    let (sizes, mut all) = (Sizes::of(config, hosts.len())?, Vec::new());
    for place in (0..sizes.tensor).filter(|_| !config.is_sharded()) {
        let firsts = sizes.along(Axis::Pipeline).through(place);
        for (first, variables) in
            firsts.zip(stages.by_rank(&model.variables((sizes.tensor, place))?))
        {
            let hosts =
                Vec::from_iter(sizes.data_and_context().through(first).map(|rank| hosts[rank]));
            all.push(Strategy::for_hosts(&config.sync, &variables, &hosts)?);
        }
    }
    Ok(all)
}

/// The mean and the most tokens that a row predicts.
fn row_lens(inputs: &Inputs) -> [usize; 2] {
    let all = || [&inputs.data].into_iter().chain(&inputs.evaluation);
    [0, 1].map(|which| all().map(|it| it.row_lens()[which].saturating_sub(1)).max().unwrap_or(0))
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Setup").field("plan", &self.plan).finish_non_exhaustive()
    }
}
