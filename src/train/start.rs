//! Where a run's first state comes from: a checkpoint, a model's files, or the seed.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::best::{self, Best};
use super::data::Position;
use super::metrics::Metrics;
use super::models::weights::First;
use super::origin::Origin;
use super::output::Claim;
use super::setup::STEPS;
use super::trainer_state::TrainerState;
use super::{Error, Result, Setup, Step, device, resume};
use crate::Axis;
use crate::checkpoint::{self, Progress};
use crate::group::agreement::all_gather_object;
use crate::nn::Store;
use crate::params::ParamStore;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Start {
    /// The checkpoint to go on from.
    pub(super) resumed: Option<OsString>,
    /// Whether that is in the run's own output.
    pub(super) is_own: bool,
}

/// How far a run has come.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Past {
    /// The steps that are done.
    pub(super) step: u64,
    /// The rows that they have used.
    pub(super) rows: u64,
    pub(super) position: Position,
    pub(super) best: Option<Best>,
    /// The last of them, unless a checkpoint has been loaded since.
    pub(super) last: Option<Step>,
}

/// The digest and the origin of the model that a run began with, if that is not its source.
type FirstModel = Option<(String, Option<Origin>)>;

impl Setup {
    /// Checks that the run can be saved, and loads the model or the checkpoint. This is a collective.
    pub(super) fn load(&mut self, start: &Start) -> Result<(Store, Past, Option<Metrics>)> {
        let (resumed, is_own) = (start.resumed.as_ref().map(PathBuf::from), start.is_own);
        let saved = resumed.as_deref().map(checkpoint::progress).transpose();
        let saved = self.tell_others(saved.map_err(Error::from))?.map(|mut it| it.swap_remove(0));
        let trainer_state = saved.as_ref().and_then(TrainerState::of);
        if trainer_state.as_ref().is_some_and(TrainerState::began_fresh) {
            self.inputs.count_as_fresh();
        }
        let (Self { world, inputs, .. }, train) = (&*self, &self.config.train);
        self.tell_others(
            train.output.as_deref().map_or(Ok(()), |it| resume::check_shared(world, it)),
        )?;
        let Some((folder, progress)) = resumed.zip(saved) else {
            let first = First::open(&inputs.source, train.seed, world.rank() == 0);
            let store = self.tell_others(first.and_then(|first| self.store(&first)))?;
            let metrics = self.tell_others(self.metrics(None))?;
            return Ok((store, Past::default(), metrics));
        };

        let (mut past, first_model) =
            self.tell_others(self.past_at(&folder, &progress, trainer_state))?;
        past.best = past.best.filter(|best| self.keeps(best, is_own));
        let mut store = self.tell_others(self.store(&First::before_resume(&inputs.source)))?;
        checkpoint::load(&folder, &mut store)?;
        if let Some(claim) = &self.claim {
            best::link(&claim.folder().join(resume::FOLDER), past.best.as_ref());
        }
        if world.rank() == 0 {
            tracing::info!("going on after step {} from {}", past.step, folder.display());
        }
        let earlier = folder.canonicalize().unwrap_or(folder);
        let earlier = earlier
            .ancestors()
            .nth(2)
            .filter(|_| !is_own)
            .or(train.output.as_deref().filter(|_| is_own));
        let metrics = self.tell_others(self.metrics(earlier.map(|output| (output, past.step))))?;
        // A run that goes on from its own export is still of the model that it began with.
        self.inputs.first_model = first_model;
        Ok((store, past, metrics))
    }

    /// Starts the run's record, on the rank that has claimed its output.
    pub(super) fn metrics(&self, resumed: Option<(&Path, u64)>) -> Result<Option<Metrics>> {
        let Some(claim) = &self.claim else { return Ok(None) };
        let (mut config, source) = (self.config.clone(), &self.inputs.source);
        config.cluster.world_size = self.world.size();
        // The record's settings are to start a run.
        config.cluster.join.clear();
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
        if self.is_leader {
            tracing::warn!("the best checkpoint is chosen anew, since the earlier one {reason}");
        }
        false
    }

    fn past_at(
        &self,
        folder: &Path,
        progress: &Progress,
        trainer_state: Option<TrainerState>,
    ) -> Result<(Past, FirstModel)> {
        let config = &self.config;
        if let Some(trainer_state) = &trainer_state {
            trainer_state.check_model(folder, &self.inputs, config)?;
        }
        let (position, warning) =
            TrainerState::position((folder, trainer_state.as_ref()), &self.inputs, config)?;
        if let Some(trainer_state) = trainer_state.as_ref().filter(|_| self.is_leader) {
            warning.iter().for_each(|warning| tracing::warn!("{warning}"));
            trainer_state.log_changed_settings(config);
        }
        if progress.step > self.steps(progress.step, position) as u64 {
            let problem =
                format!("{} is from step {}, past the last", folder.display(), progress.step);
            return Err(Error::setting("train.steps", problem));
        }
        let first_model = trainer_state
            .as_ref()
            .and_then(|it| Some((it.weights()?.to_owned(), it.origin.clone())));
        let first_model = first_model.filter(|(weights, _)| *weights != self.inputs.weights);
        let best = trainer_state.and_then(|it| it.best).map(|best| best.found_in(folder));
        let (step, rows) = (progress.step, progress.data_position);
        Ok((Past { step, rows, position, best, last: None }, first_model))
    }

    /// Takes the output, if there is one. An elastic run's leader does so anew in each view.
    pub(super) fn claim_output(&mut self) -> Result<()> {
        let claim = self.config.train.output.as_deref().map(|it| Claim::new(it, self.leadership()));
        self.claim = claim.transpose()?;
        Ok(())
    }

    /// The leader decides for all.
    pub(super) fn choose_start(&mut self) -> Result<Start> {
        let own = self.is_leader.then(|| {
            self.claim_output()?;
            let (train, found) = (&self.config.train, resume::find(&self.config.train)?);
            let check = |claim| resume::check_output(train, claim, found.as_deref());
            let is_own = self.claim.as_ref().map_or(Ok(false), check)?;
            Ok(Start { is_own, resumed: found.map(PathBuf::into_os_string) })
        });
        let own = self.tell_others(own.transpose())?;
        let start = all_gather_object(&self.world, "a run may start", Ok(own))?.swap_remove(0);
        let start = start.ok_or(crate::Error::Closed)?;
        self.has_checkpoints |= start.is_own;
        Ok(start)
    }

    /// A store on the mesh, with no values yet. This is a collective.
    pub(super) fn new_store(&self) -> Result<ParamStore> {
        let Self { session, mesh, config, inputs, stages, .. } = self;
        let all =
            inputs.source.trained_variables((mesh.tp_size(), mesh.tp_rank()), &config.sync)?;
        let variables = stages.by_rank(&all).swap_remove(mesh.rank(Axis::Pipeline));
        self.gpu.iter().try_for_each(|gpu| gpu.reserve(self.reservation))?;
        self.world.with_timeout(None).named("weights are checked").blocking().barrier()?;
        let (mesh, compute) = (mesh.clone(), device::compute(session, config, self.gpu.as_ref())?);
        Ok(match &self.strategy {
            Some(strategy) => {
                ParamStore::replicated(mesh, &variables, strategy, &config.optimizer, compute)
            }
            None => ParamStore::sharded(mesh, &variables, config, None, compute),
        }?)
    }

    fn store(&self, first: &First<'_>) -> Result<Store> {
        let store = self.new_store()?;
        let variables = store.variables.clone();
        let store = store.load_patiently(|index, range| first.read(&variables[index], range))?;
        // Ranks that hold other slices may have had more to read.
        self.world.with_timeout(None).named("weights are read").blocking().barrier()?;
        Ok(store.into())
    }

    /// Gives a store the frozen weights that no checkpoint or snapshot has.
    pub(super) fn load_pretrained(&self, store: ParamStore) -> Result<ParamStore> {
        let (first, variables) =
            (First::before_resume(&self.inputs.source), store.variables.clone());
        store.load_pretrained(|index, range| first.read(&variables[index], range))
    }
}
