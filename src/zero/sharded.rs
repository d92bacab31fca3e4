//! One rank's share of a model: making it, and failing it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use rankwise_actors::lane::Lane;
use rankwise_actors::offload::Handle;
use rankwise_engine::error;

use super::gathers::Gathers;
use super::kept::Kept;
use super::layout::{Footprint, Split};
use super::reductions::Reductions;
use super::rule::{ElementWise, Rule};
use crate::mesh::Division;
use crate::offload::Tier;
use crate::pool::Pool;
use crate::sync::agreement::{agree_on, common_order, private_group};
use crate::sync::health::Health;
use crate::sync::{Variable, describe};
use crate::{Config, Departure, Error, Group, Mesh, Result};

const MAX_MOMENTS: usize = 16;

/// What a rank keeps of one variable.
pub(super) struct Unit {
    pub(super) split: Split,
    pub(super) working: Kept,
    pub(super) master: Option<Kept>,
    pub(super) moments: Kept,
    pub(super) steps: u64,
    /// Its shard of the sum over ranks and micro-batches.
    pub(super) gradient: Kept,
    /// The sum of that shard's squares, if it holds a gradient.
    pub(super) squares: Option<f64>,
}

/// A group whose calls run in order while the caller computes.
pub(super) struct Line {
    pub(super) group: Group,
    pub(super) lane: Lane,
}

impl Line {
    fn new(group: &Group, label: &str) -> Result<Self> {
        Ok(Self { lane: Lane::new(group.runtime()), group: private_group(group, label)? })
    }
}

/// One rank's share of a model's parameters, gradients and optimizer state, as `[zero]` and
/// `[offload]` divide and place them.
///
/// In each step, get a variable's [`values`](Self::values) just before each use and drop them after
/// it, [`add`](Self::add) its gradient and mark it [`ready`](Self::ready), and take a
/// [`step`](Self::step). All ranks must have as many micro-batches, and at stage 3 must ask for the
/// same values in the same order. Calls name a variable by its index in the list given to
/// [`new`](Self::new).
///
/// ```
/// use rankwise::{Config, Error, config::OptimizerKind, sync::Variable, zero::Sharded};
///
/// let mut config = Config::with_ranks(2);
/// (config.zero.stage, config.optimizer.kind) = (3, OptimizerKind::Sgd);
/// rankwise::run(&config, |session| {
///     let variables = [Variable::dense("bias", [4])];
///     let ones = |_, range: std::ops::Range<usize>| Ok::<_, Error>(vec![1.0; range.len()]);
///     let mut model = Sharded::new(session.world(), &variables, &config, ones)?;
///     model.add(0, &[0.5, 0.0, 0.0, -0.5])?;
///     model.ready(0)?;
///     model.step(0.5)?;
///     assert_eq!(model.values(0)?[..], [0.75, 1.0, 1.0, 1.25]);
///     Ok::<_, Error>(())
/// })?;
/// # Ok::<_, rankwise::Error>(())
/// ```
pub struct Sharded {
    pub(super) variables: Arc<[Variable]>,
    /// Their indices in rank 0's order.
    pub(super) order: Arc<[usize]>,
    pub(super) units: Vec<Unit>,
    pub(super) offload: Handle,
    /// Two groups, since ranks may finish a gradient at different points between their gathers.
    pub(super) parameters: Line,
    pub(super) gradients: Line,
    pub(super) gathers: Gathers,
    pub(super) reductions: Reductions,
    pub(super) rule: Rule,
    pub(super) stage: usize,
    /// Whether the optimizer's state is off the device, so that the update runs on the host's copies.
    pub(super) updates_on_host: bool,
    pub(crate) pool: Arc<Pool>,
    pub(crate) division: Division,
    pub(super) steps: u64,
    pub(super) loss: [f64; 2],
    health: Health,
}

impl Sharded {
    /// Takes the variables in the order in which the model uses them, and `zero`, `offload` and
    /// `optimizer` from `config`. `load` gives a range of a variable's first values, and is asked only
    /// for this rank's shard. This is a collective, and it blocks.
    ///
    /// `ranks` is a [`Group`], or a [`Mesh`] if variables are [`sliced`](Variable::sliced). Then its
    /// data group shards each slice, and ranges are within the slice.
    pub fn new<E: From<Error> + fmt::Display>(
        ranks: impl Into<Mesh>,
        variables: &[Variable],
        config: &Config,
        load: impl FnMut(usize, Range<usize>) -> Result<Vec<f32>, E>,
    ) -> Result<Self, E> {
        Self::agreed(ranks.into(), variables, config, None)?.filled(load)
    }

    /// The same with an optimizer of your own. Of `[optimizer]`, only `clip_norm` is used.
    pub fn with_optimizer<E: From<Error> + fmt::Display>(
        ranks: impl Into<Mesh>,
        variables: &[Variable],
        config: &Config,
        optimizer: Arc<dyn ElementWise>,
        load: impl FnMut(usize, Range<usize>) -> Result<Vec<f32>, E>,
    ) -> Result<Self, E> {
        Self::agreed(ranks.into(), variables, config, Some(optimizer))?.filled(load)
    }

    fn agreed(
        mesh: Mesh,
        variables: &[Variable],
        config: &Config,
        own: Option<Arc<dyn ElementWise>>,
    ) -> Result<Self> {
        let settings = describe(&config.optimizer).map(|it| format!("{:?}, {it}", config.zero));
        let division = Division::agree(mesh, variables, settings)?;
        Self::empty(&division, variables, config, own).inspect_err(|error| division.fail(error))
    }

    fn empty(
        division: &Division,
        variables: &[Variable],
        config: &Config,
        own: Option<Arc<dyn ElementWise>>,
    ) -> Result<Self> {
        let group = division.mesh.data();
        let (parameters, gradients) =
            (Line::new(group, "parameters")?, Line::new(group, "gradients")?);
        let order = common_order(&gradients.group, variables)?;
        let (rule, Config { zero, offload: tiers, .. }) =
            (Rule { config: config.optimizer.clone(), own }, config);
        let offload = crate::offload::start(group.runtime(), tiers, &config.sim, None);
        let unit = |variable| {
            let split = Split::new(variable, group.size(), config);
            let kept = |len, tier| Kept::new(&offload, len, tier);
            Ok(Unit {
                working: kept(split.working_words(), split.tier)?,
                master: split
                    .has_master()
                    .then(|| kept(split.shard, tiers.optimizer))
                    .transpose()?,
                moments: kept(split.shard * rule.moments(), tiers.optimizer)?,
                gradient: kept(split.shard, tiers.grads)?,
                steps: 0,
                squares: None,
                split,
            })
        };
        let made = config.validate().and_then(|()| {
            if rule.moments() > MAX_MOMENTS {
                return Err(error::refused(
                    group.job_rank(),
                    "an optimizer",
                    "it has over 16 moments",
                ));
            }
            let footprint =
                Footprint::with_moments(variables, group.size(), config, rule.moments())?;
            Ok((footprint.prefetch, variables.iter().map(unit).collect::<Result<Vec<_>>>()?))
        });
        // Prefetches are collectives, so all that decides them must be equal.
        let settings = made.as_ref().map_err(Error::clone).and_then(|(window, _)| {
            let optimizer = (describe(&config.optimizer)?, rule.name(), rule.moments());
            Ok(format!(
                "{zero:?}, params on {:?}, {window} bytes ahead, {optimizer:?}",
                tiers.params
            ))
        });
        agree_on(&gradients.group, "their shards", "settings", settings)?;
        let (window, units) = made?;
        Ok(Self {
            gathers: Gathers::new(window),
            reductions: Reductions::new(variables.len()),
            stage: zero.stage,
            updates_on_host: tiers.optimizer != Tier::Device,
            variables: variables.into(),
            order: order.into(),
            pool: Arc::new(Pool::INLINE),
            division: division.clone(),
            steps: 0,
            loss: [0.0; 2],
            health: Health::default(),
            units,
            offload,
            parameters,
            gradients,
            rule,
        })
    }

    fn filled<E: From<Error> + fmt::Display>(
        mut self,
        mut load: impl FnMut(usize, Range<usize>) -> Result<Vec<f32>, E>,
    ) -> Result<Self, E> {
        for &index in self.order.clone().iter() {
            let (split, group) = (self.units[index].split, self.gradients.group.clone());
            // At stage 0 every rank holds everything, and all start from the values of rank 0.
            let range = split.range(group.rank());
            let is_given = split.parts < group.size() && group.rank() > 0;
            let values =
                if is_given { Ok(vec![0.0; range.len()]) } else { load(index, range.clone()) };
            let mut values = values.inspect_err(|error| self.abort(error))?;
            let name = &self.variables[index].name;
            let checked = match values.len() == range.len() {
                true if split.parts < group.size() => {
                    group.named(name.as_str()).blocking().broadcast(&mut values, 0)
                }
                true => Ok(()),
                false => Err(self.refuse(
                    "the first values",
                    format!("{} are not {range:?} of {name:?}", values.len()),
                )),
            };
            let copied = checked.and_then(|()| self.division.copy_first_values(index, &mut values));
            let set = copied.and_then(|()| self.set_weights(index, &values));
            self.or_fail(set)?;
        }
        self.or_fail(self.gradients.group.blocking().barrier())?;
        Ok(self)
    }

    /// Has the update, and fused ops on it, run on `threads` threads.
    pub fn with_threads(mut self, threads: usize) -> Result<Self> {
        self.pool = Arc::new(Pool::new(threads)?);
        Ok(self)
    }

    /// Its variables.
    pub fn variables(&self) -> &[Variable] {
        &self.variables
    }

    /// Its `zero.stage`.
    pub fn stage(&self) -> usize {
        self.stage
    }

    /// Fails it on all ranks, with an error that gives `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        let cause = Departure::Aborted(reason.to_string());
        let _ = self.or_fail::<()>(Err(error::rank_lost(self.gradients.group.job_rank(), cause)));
    }

    pub(super) fn refuse(&self, call: &str, reason: impl fmt::Display) -> Error {
        error::refused(self.gradients.group.job_rank(), call, reason)
    }

    pub(super) fn check_health(&self) -> Result<()> {
        self.health.check(&self.gradients.group)
    }

    pub(super) fn variable(&self, variable: usize, call: &str) -> Result<&Variable> {
        self.check_health()?;
        self.variables
            .get(variable)
            .ok_or_else(|| self.refuse(call, format!("there is no variable {variable}")))
    }

    pub(super) fn or_fail<T>(&self, outcome: Result<T>) -> Result<T> {
        self.health.watch(outcome, |error| {
            self.parameters.group.pass_on(error);
            self.gradients.group.pass_on(error);
            self.division.fail(error);
        })
    }
}

impl fmt::Debug for Sharded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sharded({} variables at stage {})", self.units.len(), self.stage)
    }
}
