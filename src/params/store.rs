//! Making a store, and failing it.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rankwise_actors::lane::Lane;
use rankwise_actors::offload::Tier;
use rankwise_engine::error;

use super::agreement::{common_order, common_plan, describe_optimizer};
use super::backups::Backups;
use super::buckets::Zero;
use super::footprint::Windows;
use super::gathers::Gathers;
use super::optimizer::Optimizer;
use super::param::Param;
use super::plan::Plan;
use super::reduction::Hybrid;
use super::servers::Servers;
use super::sharding::Sharding;
use super::step::Progress;
use super::tiered::{Memory, Tiered};
use super::{Compute, ElementWise, Footprint, Reducer, Slicing, Strategy, Variable};
use crate::config::OptimizerConfig;
use crate::group::agreement::{agree_on, private_group, private_subgroup};
use crate::{Config, Departure, Error, Group, Mesh, Pending, ReduceOp, Result};

const MAX_MOMENTS: usize = 16;
/// A store is mostly dropped early by an error or a panic, which gets this long to be told first.
const DROP_GRACE: Duration = Duration::from_millis(100);

/// One rank's weights, gradients and optimizer state. Variables go by their index in `variables`.
///
/// A step [unshards](Self::unshard) each variable for each use, writes its gradient and marks it
/// [ready](Self::grad_ready), and ends in [`step`](Self::step).
pub(crate) struct ParamStore {
    pub(crate) variables: Arc<[Variable]>,
    pub(crate) slicing: Slicing,
    pub(super) plan: Arc<Plan>,
    pub(super) params: Vec<Param>,
    /// Its results are sums over the ranks, since the number of workers may change.
    pub(super) reducer: Reducer,
    pub(super) servers: Servers,
    pub(super) gathers: Gathers,
    pub(super) optimizer: Optimizer,
    /// `zero.stage`, or `None` for whole replicas that follow a strategy.
    pub(crate) stage: Option<usize>,
    /// Whether the optimizer's state is off a device that has no streams, so that the update runs on the
    /// host's copies.
    pub(super) updates_on_host: bool,
    pub(super) windows: Windows,
    pub(super) progress: Progress,
    /// Under `[elastic]`, if there are other ranks.
    pub(super) backups: Option<Backups>,
    /// All ranks, for checkpoints that are written while training goes on. The first of those makes it.
    pub(crate) save_group: Option<Group>,
    /// The end of the last such checkpoint.
    pub(crate) saving: Option<Pending<()>>,
    /// Its first failure, which all later calls give.
    failure: OnceLock<Error>,
    pub(super) memory: Memory,
}

/// All that tells a replicated store from a sharded one, once the ranks have agreed on it.
struct Layout {
    params: Vec<Param>,
    reducer: Reducer,
    gathers: Gathers,
    stage: Option<usize>,
    updates_on_host: bool,
    windows: Windows,
}

fn describe(optimizer: &OptimizerConfig, is_elastic: bool) -> Result<String> {
    describe_optimizer(optimizer).map(|it| it + if is_elastic { ", under [elastic]" } else { "" })
}

impl ParamStore {
    /// Whole copies that follow `strategy`. This is a collective, and it blocks. [`load`](Self::load) is next.
    pub(crate) fn replicated(
        mesh: Mesh,
        variables: &[Variable],
        strategy: &Strategy,
        optimizer: &OptimizerConfig,
        compute: Compute,
    ) -> Result<Self> {
        let is_elastic = mesh.data_and_context().session_config().elastic.is_on();
        let settings = describe(optimizer, is_elastic);
        let slicing = Slicing::agree(mesh, variables, settings.clone())?;
        let optimizer = Optimizer { config: optimizer.clone(), own: None };
        Self::new(slicing, variables, optimizer, is_elastic, |mesh, optimizer| {
            let group = private_group(mesh.data_and_context(), "gradients")?;
            let plan = common_plan(&group, strategy, variables, settings)?;
            plan.check_lockstep(mesh)?;
            // Only activations may leave the device.
            let memory = Memory::start(
                &group,
                mesh.activation_tiers(),
                &group.session_config().sim,
                compute,
            );
            let param = |variable| {
                let sharding = Sharding::replicated(variable, memory.compute.precision);
                Param::new(sharding, optimizer.moments(), (Tier::Device, usize::MAX), &memory)
            };
            Ok(Layout {
                params: variables.iter().map(param).collect::<Result<_>>()?,
                gathers: Gathers::new(group.clone()),
                reducer: Reducer::new(group, plan, ReduceOp::Sum, None, memory)?,
                stage: None,
                updates_on_host: false,
                windows: Windows::default(),
            })
        })
    }

    /// State that `[zero]` and `[offload]` divide and place. This is a collective, and it blocks.
    /// [`load`](Self::load) is next.
    pub(crate) fn sharded(
        mesh: Mesh,
        variables: &[Variable],
        config: &Config,
        own: Option<Arc<dyn ElementWise>>,
        compute: Compute,
    ) -> Result<Self> {
        let Config { zero, offload: tiers, .. } = config;
        let is_elastic = config.elastic.is_on();
        let settings = describe(&config.optimizer, is_elastic).map(|it| format!("{zero:?}, {it}"));
        let slicing = Slicing::agree(mesh, variables, settings.clone())?;
        let optimizer = Optimizer { config: config.optimizer.clone(), own };
        Self::new(slicing, variables, optimizer, is_elastic, |mesh, optimizer| {
            let group = private_group(mesh.data_and_context(), "gradients")?;
            // A wrong size is refused below, on all ranks.
            let parts = zero.shards(group.size()).unwrap_or(1);
            let is_hybrid = 1 < parts && parts < group.size();
            // Gathers have a group of their own, since ranks may finish a gradient at different points
            // between them.
            let replica = if is_hybrid { group.rank() / parts } else { 0 };
            let parameters = private_subgroup(mesh.data_and_context(), replica, "parameters")?;
            let order = common_order(&group, variables)?.into_iter().rev().collect();
            let (ranks, moments, execution) =
                (group.size(), optimizer.moments(), compute.execution());
            let memory = Memory::start(&group, tiers, &config.sim, compute);
            let made = config.validate().and_then(|()| {
                if moments > MAX_MOMENTS {
                    return Err(error::refused(
                        group.job_rank(),
                        "an optimizer",
                        "it has over 16 moments",
                    ));
                }
                let windows = Footprint::of(variables, ranks, config, moments, execution)?.windows;
                let shardings =
                    variables.iter().map(|it| Sharding::new(it, parts, execution, config));
                let params = shardings
                    .map(|it| Param::new(it, moments, (tiers.optimizer, windows.chunk), &memory));
                // A folder that cannot be written shows now, and on all ranks.
                Tiered::new(&memory.offload, 0, tiers.grads)?;
                Ok((windows, params.collect::<Result<Vec<_>>>()?))
            });
            // An elastic run must tell whose disk has failed, so that only that rank leaves.
            if let (Err(error), true) = (&made, is_elastic) {
                group.pass_on(error);
            }
            // Prefetches are collectives, so all that decides them must be equal.
            let settings = made.as_ref().map_err(Error::clone).and_then(|(windows, _)| {
                let (name, tier, window) =
                    (optimizer.name(), tiers.params, windows.prefetch * size_of::<f32>());
                let pack = windows.pack * size_of::<f32>();
                Ok(format!(
                    "{}, {name} with {moments} moments, params on {tier:?}, {window} bytes ahead, \
                     packs of {pack} bytes",
                    settings?
                ))
            });
            agree_on(&group, "their shards", "settings", settings)?;
            let (windows, params) = made?;
            let shardings = Vec::from_iter(params.iter().map(|param| param.sharding));
            let hybrid = is_hybrid.then(|| Hybrid::new(&group, parts)).transpose()?;
            let buckets = Some(Zero {
                shardings: &shardings,
                tier: tiers.grads,
                hybrid: hybrid.as_ref(),
                windows,
            });
            Ok(Layout {
                params,
                gathers: Gathers::new(parameters),
                reducer: Reducer::new(
                    group,
                    Plan::whole(variables, order),
                    ReduceOp::Sum,
                    buckets,
                    memory,
                )?,
                stage: Some(zero.stage),
                updates_on_host: tiers.optimizer != Tier::Device && !execution.has_streams,
                windows,
            })
        })
    }

    fn new(
        slicing: Slicing,
        variables: &[Variable],
        optimizer: Optimizer,
        is_elastic: bool,
        lay_out: impl FnOnce(&Mesh, &Optimizer) -> Result<Layout>,
    ) -> Result<Self> {
        let mesh = &slicing.mesh;
        let Layout { params, reducer, gathers, stage, updates_on_host, windows } =
            lay_out(mesh, &optimizer).inspect_err(|error| mesh.pass_on(error))?;
        let servers =
            Servers::start(reducer.group(), reducer.plan.clone(), &slicing, &optimizer.config);
        let servers = servers.inspect_err(|error| reducer.group().abort(error));
        let store = Self {
            servers: servers.inspect_err(|error| mesh.pass_on(error))?,
            variables: variables.into(),
            plan: reducer.plan.clone(),
            memory: reducer.buckets.memory.clone(),
            progress: Progress::default(),
            backups: None,
            save_group: None,
            saving: None,
            failure: OnceLock::new(),
            slicing,
            params,
            reducer,
            gathers,
            optimizer,
            stage,
            updates_on_host,
            windows,
        };
        store.or_fail(store.check_stages())?;
        if is_elastic { store.make_elastic() } else { Ok(store) }
    }

    pub(crate) fn compute(&self) -> &Compute {
        &self.memory.compute
    }

    /// With streams, the actor that carries activations to and from the device.
    #[cfg(feature = "candle")]
    pub(crate) fn activation_offload(&self) -> Option<rankwise_actors::offload::Handle> {
        self.compute().has_streams.then(|| self.memory.offload.outside_budget())
    }

    /// Waits until the stream-ordered calls so far have ended well on all ranks that made them, so that no
    /// aborted call's values are used. This is a collective.
    pub(crate) fn confirm(&self) -> Result<()> {
        let buckets = &self.reducer.buckets;
        let hybrid = buckets.hybrid.iter().flat_map(|it| [&it.shards, &it.replicas]);
        let groups = hybrid.chain(self.plan.has_collectives().then_some(&buckets.group));
        self.confirm_on(
            groups
                .map(|group| (&buckets.lane, group))
                .chain(self.stage.map(|_| self.gather_lane())),
        )
    }

    /// Does as [`confirm`](Self::confirm) for the calls that ops make themselves.
    pub(crate) fn confirm_passes(&self) -> Result<()> {
        self.or_fail(
            self.confirm_on((self.stage == Some(3)).then(|| self.gather_lane()).into_iter()),
        )
    }

    fn gather_lane(&self) -> (&Lane, &Group) {
        (&self.gathers.lane, &self.gathers.group)
    }

    /// Confirms on each group behind the calls of its lane, and on those of the other axes.
    fn confirm_on<'a>(&self, groups: impl Iterator<Item = (&'a Lane, &'a Group)>) -> Result<()> {
        if !self.compute().has_streams {
            return Ok(());
        }
        let confirm = |(lane, group): (&Lane, &Group)| {
            let group = group.clone();
            lane.run(async move || group.room(0).await.confirm().await)
        };
        let tied = self.slicing.stages.tied.iter().map(|(_, group)| group);
        let others = self.slicing.mesh.groups_of_passes().chain(tied);
        let calls = groups.map(confirm).chain(others.map(Group::confirm));
        Vec::from_iter(calls).into_iter().try_for_each(Pending::wait)
    }

    /// Has a store on the host compute on `threads` threads.
    pub(crate) fn set_threads(&mut self, threads: usize) -> Result<()> {
        let on_host = Compute::on_host(threads)?;
        let compute = &mut self.memory.compute;
        if compute.kernels.gpu().is_none() {
            compute.kernels = on_host.kernels;
        }
        compute.host = on_host.host;
        self.reducer.buckets.memory = self.memory.clone();
        Ok(())
    }

    pub(crate) fn reducer(&self) -> &Reducer {
        &self.reducer
    }

    /// Lets `write` give the reducer a gradient. A failure, but no refusal, fails the store.
    pub(crate) fn with_reducer<T>(
        &mut self,
        write: impl FnOnce(&mut Reducer) -> Result<T>,
    ) -> Result<T> {
        let outcome = write(&mut self.reducer);
        match self.reducer.failure() {
            Some(failure) => self.or_fail(outcome.and(Err(failure.clone()))),
            None => outcome,
        }
    }

    /// The ranks that hold the same variables, in a group that is idle between steps.
    pub(crate) fn group(&self) -> &Group {
        self.reducer.group()
    }

    /// Refuses a call that would block where it must not, or that comes after a failure.
    pub(crate) fn check_health(&self) -> Result<()> {
        self.group().runtime().waiting().may_block()?;
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Fails the store on all ranks, with an error that gives `reason`.
    pub(crate) fn abort(&self, reason: impl fmt::Display) {
        let _ = self.or_fail::<()>(Err(self.departure(reason)));
    }

    /// Has all later calls refused, and tells nobody.
    pub(super) fn refuse_from_now(&self, reason: &str) {
        let _ = self.failure.set(self.reducer.refuse("a call", reason));
    }

    fn departure(&self, reason: impl fmt::Display) -> Error {
        error::rank_lost(self.group().job_rank(), Departure::Aborted(reason.to_string()))
    }

    /// Passes the first failure on to all who may be waiting for this rank.
    pub(crate) fn or_fail<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| {
            if self.failure.set(error.clone()).is_ok() {
                let told = self.group().for_others(error);
                self.group().fail(told.clone());
                self.gathers.group.fail(told.clone());
                self.reducer.buckets.hybrid.iter().for_each(|hybrid| hybrid.fail(&told));
                self.backups.iter().for_each(|backups| backups.group.fail(told.clone()));
                self.servers.abort(&told);
                self.slicing.mesh.pass_on(&told);
            }
        })
    }
}

impl Drop for ParamStore {
    fn drop(&mut self) {
        match self.failure.get() {
            Some(failure) => self.servers.stop(failure.clone(), Duration::ZERO),
            None => self
                .servers
                .stop(self.departure("its replica was dropped before it left"), DROP_GRACE),
        }
    }
}
