//! What comes before the first step: the inputs, the memory plan, and the first weights.

use std::fmt;
use std::path::{Path, PathBuf};

use super::best::{self, Best};
use super::bookmark::Bookmark;
use super::data::{Position, Stream};
use super::device::{self, Gpu};
use super::inputs::{Inputs, order_seed};
use super::metrics::Metrics;
use super::origin::Origin;
use super::output::Claim;
use super::simulated::Simulated;
use super::source::Source;
use super::weights::First;
use super::{Error, MemoryPlan, Result, Row, Trainer, memory, resume};
use crate::checkpoint::{self, Progress};
use crate::config::{Resume, TrainConfig};
use crate::group::agreement::all_gather_object;
use crate::nn::Keeper;
use crate::params::ParamStore;
use crate::sync::Strategy;
use crate::{Config, Group, Mesh, Session};

/// When neither `train.steps` nor `train.epochs` is set.
const STEPS: usize = 100;

/// A run whose inputs have been read and checked, and that has allocated nothing large.
pub struct Setup {
    pub(super) session: Session,
    pub(super) mesh: Mesh,
    pub(super) config: Config,
    pub(super) inputs: Inputs,
    /// Counted only if `train.epochs` is set.
    rows_of_an_epoch: u64,
    plan: MemoryPlan,
    pub(super) gpu: Option<Gpu>,
    /// The bytes that it takes of that GPU before the first step.
    reservation: u64,
    /// That of this rank's data group. Shards follow none.
    strategy: Option<Strategy>,
    /// Whether the checkpoints in the output folder are this run's, so that its last step adds one.
    pub(super) has_checkpoints: bool,
    /// Rank 0 has one if there is an output.
    pub(super) claim: Option<Claim>,
}

/// How far a run had come before this start.
#[derive(Default)]
pub(super) struct Past {
    pub(super) progress: Progress,
    pub(super) position: Position,
    pub(super) best: Option<Best>,
    first_model: Option<(String, Option<Origin>)>,
}

impl Setup {
    /// Reads the model's config and the data, and checks that the run fits in memory. This is a
    /// collective on the world, and it blocks.
    pub fn new(session: &Session, config: &Config) -> Result<Self> {
        if session.epoch() > 0 {
            return Err(Error::setting(
                "cluster.join",
                "a rank that has joined a running job cannot train",
            ));
        }
        let mesh = Mesh::new(session, config)?;
        let (world, train) = (session.world(), &config.train);
        let gpu = tell_others(world, device::open_gpu(session, config))?;
        let (inputs, plan, strategies) =
            tell_others(world, read_inputs(session, config, gpu.as_ref()))?;
        tell_others(world, inputs.agree(world, config, gpu.is_some()))?;
        let reservation = gpu.as_ref().map_or(Ok(0), |gpu| {
            // Any micro-batch may consist of the longest rows.
            let (ranks, longest) = ((world.size(), &strategies[..]), row_lens(&inputs)[1]);
            let most = MemoryPlan::new(
                &inputs.source,
                config,
                ranks,
                [longest; 2],
                memory::Device { gpu_free: plan.gpu_free, has_streams: true },
            )?;
            plan.gpu_reservation(&most, config, &device::ranks_on(gpu, session)?, session.rank())
        });
        let reservation = tell_others(world, reservation)?;
        let rows = train.epochs.map_or(Ok(0), |_| inputs.data.count_rows(&inputs.source, world));
        // A requeued job must find that it is done.
        let has_checkpoints =
            train.checkpoint_every.is_some() || train.resume == Some(Resume::Auto);
        Ok(Self {
            session: session.clone(),
            strategy: strategies.into_iter().nth(mesh.tp_rank()),
            mesh,
            config: config.clone(),
            rows_of_an_epoch: tell_others(world, rows)?,
            inputs,
            plan,
            gpu,
            reservation,
            has_checkpoints,
            claim: None,
        })
    }

    /// The memory that the run will need.
    pub fn plan(&self) -> &MemoryPlan {
        &self.plan
    }

    /// The first `count` rows that a fresh run trains on, or all if one pass has fewer.
    pub fn first_rows(&self, count: usize) -> Result<Vec<Row>> {
        let Inputs { source, data, .. } = &self.inputs;
        let mut stream = Stream::new(order_seed(&self.config), Position::default());
        data.rows(&stream.batch(data, source, count, true)?, source)
    }

    /// A row's text in stretches, each with whether its tokens have a loss.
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
        if let Some(needed) = needed.filter(|&it| steps < it && self.session.rank() == 0) {
            tracing::warn!(
                "train.steps = {steps} ends the run early, since train.epochs needs {needed} steps"
            );
        }
    }

    /// Checks that the run can be saved, and loads the model or the checkpoint. This is a collective
    /// on the world, and it blocks.
    pub fn start(mut self) -> Result<Trainer> {
        let (resumed, is_own) = self.checkpoint_to_resume()?;
        let saved = resumed.as_deref().map(checkpoint::progress).transpose();
        let saved = self.tell_others(saved.map_err(Error::from))?.map(|mut it| it.swap_remove(0));
        let bookmark = saved.as_ref().and_then(Bookmark::of);
        if bookmark.as_ref().is_some_and(Bookmark::began_fresh) {
            self.inputs.count_as_fresh();
        }
        let Self { session, config, inputs, .. } = &self;
        let (world, train) = (session.world(), &config.train);
        self.tell_others(
            train.output.as_deref().map_or(Ok(()), |it| resume::check_shared(world, it)),
        )?;
        let Some((folder, progress)) = resumed.zip(saved) else {
            let first = First::open(&inputs.source, train.seed, world.rank() == 0);
            let keeper = self.tell_others(first.and_then(|first| self.keeper(&first)))?;
            let metrics = self.tell_others(self.metrics(None))?;
            return Trainer::start(self, keeper, Past::default(), metrics);
        };

        let mut past = self.tell_others(self.past_at(&folder, &progress, bookmark))?;
        past.best = past.best.filter(|best| self.keeps(best, is_own));
        let mut keeper = self.tell_others(self.keeper(&First::before_resume(&inputs.source)))?;
        checkpoint::load(&folder, &mut keeper)?;
        if let Some(claim) = &self.claim {
            best::link(&claim.folder().join(resume::FOLDER), past.best.as_ref());
        }
        if world.rank() == 0 {
            tracing::info!("going on after step {} from {}", past.progress.step, folder.display());
        }
        let earlier = folder.canonicalize().unwrap_or(folder);
        let earlier = earlier
            .ancestors()
            .nth(2)
            .filter(|_| !is_own)
            .or(train.output.as_deref().filter(|_| is_own));
        let metrics =
            self.tell_others(self.metrics(earlier.map(|output| (output, past.progress.step))))?;
        // A run that goes on from its own export is still of the model that it began with.
        self.inputs.first_model = past.first_model.take();
        Trainer::start(self, keeper, past, metrics)
    }

    /// Starts the run's record, on the rank that has claimed its output.
    fn metrics(&self, resumed: Option<(&Path, u64)>) -> Result<Option<Metrics>> {
        let Some(claim) = &self.claim else { return Ok(None) };
        let (mut config, source) = (self.config.clone(), &self.inputs.source);
        config.cluster.world_size = self.session.world_size();
        config.train.steps = config.train.steps.or(config.train.epochs.is_none().then_some(STEPS));
        if let Some(origin) = &source.origin {
            (config.model.path, config.model.revision) =
                (Some(origin.path.clone()), origin.revision.clone());
        }
        if let Some(lora) = &source.lora {
            config.lora.rank = Some(lora.rank);
            (config.lora.alpha, config.lora.dropout) = (Some(lora.alpha), Some(lora.dropout));
        }
        claim.renew()?;
        let metrics = Metrics::start(claim.folder(), config.to_toml(), resumed);
        metrics.map(Some).map_err(|cause| Error::output(claim.folder(), cause))
    }

    /// Whether the best checkpoint before a resume stays the one to beat.
    fn keeps(&self, best: &Best, is_own: bool) -> bool {
        let Some((output, data)) =
            self.config.train.output.as_ref().zip(self.inputs.evaluation.as_ref())
        else {
            return false;
        };
        let is_there = |name: &String| output.join(resume::FOLDER).join(name).exists();
        let reason = match () {
            () if !is_own => "is in another output",
            () if best.data != data.digest() => "was evaluated on other data",
            () if !best.checkpoint.as_ref().is_some_and(is_there) => "is gone",
            () => return true,
        };
        if self.session.rank() == 0 {
            tracing::warn!("the best checkpoint is chosen anew, since the earlier one {reason}");
        }
        false
    }

    fn past_at(
        &self,
        folder: &Path,
        progress: &Progress,
        bookmark: Option<Bookmark>,
    ) -> Result<Past> {
        let config = &self.config;
        if let Some(bookmark) = &bookmark {
            bookmark.check_model(folder, &self.inputs, config)?;
        }
        let (position, warning) =
            Bookmark::position((folder, bookmark.as_ref()), &self.inputs, config)?;
        if let Some(bookmark) = bookmark.as_ref().filter(|_| self.session.rank() == 0) {
            warning.iter().for_each(|warning| tracing::warn!("{warning}"));
            bookmark.log_changed_settings(config);
        }
        if progress.step > self.steps(progress.step, position) as u64 {
            let problem =
                format!("{} is from step {}, past the last", folder.display(), progress.step);
            return Err(Error::setting("train.steps", problem));
        }
        let first_model =
            bookmark.as_ref().and_then(|it| Some((it.weights()?.to_owned(), it.origin.clone())));
        let first_model = first_model.filter(|(weights, _)| *weights != self.inputs.weights);
        let best = bookmark.and_then(|it| it.best).map(|best| best.found_in(folder));
        Ok(Past {
            progress: Progress::new(progress.step, progress.data_position),
            position,
            best,
            first_model,
        })
    }

    /// Rank 0 decides for all. It also says whether that checkpoint is in the run's own output.
    fn checkpoint_to_resume(&mut self) -> Result<(Option<PathBuf>, bool)> {
        let (world, train) = (self.session.world(), &self.config.train);
        let mut find = || {
            self.claim = train.output.as_deref().map(Claim::new).transpose()?;
            let found = resume::find(train)?;
            let check = |claim| resume::check_output(train, claim, found.as_deref());
            Ok((self.claim.as_ref().map_or(Ok(false), check)?, found.map(PathBuf::into_os_string)))
        };
        let own = if world.rank() == 0 { tell_others(world, find())? } else { (false, None) };
        let (continues, found) =
            all_gather_object(world, "a run may start", Ok(own))?.swap_remove(0);
        self.has_checkpoints |= continues;
        Ok((found.map(PathBuf::from), continues))
    }

    fn keeper(&self, first: &First<'_>) -> Result<Keeper> {
        let Self { session, mesh, config, inputs, .. } = self;
        let place = (mesh.tp_size(), mesh.tp_rank());
        let variables = inputs.source.trained_variables(place, &config.sync)?;
        let read = |index: usize, range| first.read(index, &variables[index], range);
        if let Some(gpu) = &self.gpu {
            gpu.reserve(self.reservation)?;
        }
        session.world().with_timeout(None).named("weights are checked").blocking().barrier()?;
        let compute = device::compute(session, config, self.gpu.as_ref())?;
        let store = match &self.strategy {
            Some(strategy) => ParamStore::replicated(
                mesh.clone(),
                &variables,
                strategy,
                &config.optimizer,
                compute,
            ),
            None => ParamStore::sharded(mesh.clone(), &variables, config, None, compute),
        };
        let store = store?.load_patiently(read)?;
        // Ranks that hold other slices may have had more to read.
        session.world().with_timeout(None).named("weights are read").blocking().barrier()?;
        Ok(store.into())
    }

    /// Gives the ranks of the world and of the mesh the cause of a failure.
    pub(super) fn tell_others<T>(&self, outcome: Result<T>) -> Result<T> {
        tell_others(self.session.world(), outcome).inspect_err(|error| self.mesh.abort(error))
    }
}

/// The strategy of the data group at each tensor-parallel place, or none for shards.
fn strategies(model: &Source, config: &Config, hosts: &[usize]) -> Result<Vec<Strategy>> {
    let tp_size = config.tensor_parallel.tp_size;
    let of_place = |place| {
        let hosts = Vec::from_iter(hosts.iter().copied().skip(place).step_by(tp_size));
        Ok(Strategy::for_hosts(&config.sync, &model.variables((tp_size, place))?, &hosts)?)
    };
    if config.is_sharded() { Ok(Vec::new()) } else { (0..tp_size).map(of_place).collect() }
}

/// The mean and the most tokens that a row predicts.
fn row_lens(inputs: &Inputs) -> [usize; 2] {
    let all = || [&inputs.data].into_iter().chain(&inputs.evaluation);
    [0, 1].map(|which| all().map(|it| it.row_lens()[which].saturating_sub(1)).max().unwrap_or(0))
}

fn read_inputs(
    session: &Session,
    config: &Config,
    gpu: Option<&Gpu>,
) -> Result<(Inputs, MemoryPlan, Vec<Strategy>)> {
    let (source, hosts) = (Source::open(config)?.with_weights()?, session.world().hosts());
    config
        .train
        .output
        .iter()
        .try_for_each(|output| source.check_output(output, config.lora.path.as_deref()))?;
    let local =
        Vec::from_iter((0..hosts.len()).filter(|&rank| hosts[rank] == hosts[session.rank()]));
    let strategies = strategies(&source, config, &hosts)?;
    let device = memory::Device {
        gpu_free: gpu.map(Gpu::free_memory).transpose()?,
        has_streams: gpu.is_some() || Simulated::is_wanted(session, config),
    };
    let plan = |source: &Source, row_lens| {
        let plan = MemoryPlan::new(source, config, (hosts.len(), &strategies), row_lens, device)?;
        plan.check(config, &local, session.rank()).map(|()| plan)
    };
    // The data may take long to read.
    plan(&source, [0; 2])?;
    let inputs = Inputs::read(source, config)?;
    if session.rank() == 0 {
        inputs.log_warnings(config);
    }
    plan(&inputs.source, row_lens(&inputs)).map(|plan| (inputs, plan, strategies))
}

/// Gives the other ranks the cause of a failure that only this one may have met.
fn tell_others<T>(world: &Group, outcome: Result<T>) -> Result<T> {
    outcome.inspect_err(|error| world.abort(error))
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Setup").field("plan", &self.plan).finish_non_exhaustive()
    }
}
