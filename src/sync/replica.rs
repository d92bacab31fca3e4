//! One worker's copy of a model: making it, reading it, and giving it gradients.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rankwise_engine::error;
use rankwise_engine::update::Optimizer;

use super::agreement::{common_plan, private_group};
use super::health::Health;
use super::plan::Plan;
use super::servers::Servers;
use super::{Gradients, Residuals, Strategy, Variable};
use crate::config::OptimizerConfig;
use crate::mesh::Division;
use crate::pool::Pool;
use crate::{Config, Departure, Error, Group, Mesh, ReduceOp, Result};

/// A replica is mostly dropped early by an error or a panic, which gets this long to be told first.
const DROP_GRACE: Duration = Duration::from_millis(100);

/// One worker's copy of a model's variables, trained by a [`Strategy`]. Its rank also serves what
/// the strategy places there.
///
/// In each step, read the [`values`](Self::values) or some [`rows`](Self::rows),
/// [`add`](Self::add) the gradients, and take a [`step`](Self::step). At the end,
/// [`leave`](Self::leave): a replica that is only dropped counts as a lost worker and stops serving.
/// Calls name a variable by its index in the list that was given to [`new`](Self::new).
///
/// ```
/// use rankwise::config::{OptimizerConfig, OptimizerKind};
/// use rankwise::sync::{PSSynchronizer, Replica, Strategy, Variable};
///
/// let mut sgd = OptimizerConfig::default();
/// sgd.kind = OptimizerKind::Sgd;
/// let strategy = Strategy::uniform(PSSynchronizer::on_rank(0));
/// rankwise::run(&rankwise::Config::with_ranks(2), |session| {
///     let variables = [(Variable::dense("bias", [1]), vec![1.0])];
///     let mut replica = Replica::new(session.world(), variables, &strategy, &sgd)?;
///     replica.add(0, &[session.rank() as f32])?;
///     replica.step(0.5)?;
///     assert_eq!(replica.values(0)?, [0.75]); // The mean gradient was 0.5.
///     replica.leave()
/// })?;
/// # Ok::<_, rankwise::Error>(())
/// ```
pub struct Replica {
    pub(super) plan: Arc<Plan>,
    /// They are sums over the ranks, since the number of workers may change.
    pub(super) gradients: Gradients,
    pub(super) servers: Servers,
    /// Of a remote variable, only the all-reduced pieces are here.
    pub(super) values: Vec<Arc<Vec<f32>>>,
    /// The remote variables that have been pulled whole since the last step.
    pub(super) pulled: Vec<OnceLock<Arc<Vec<f32>>>>,
    pub(super) optimizer: OptimizerConfig,
    /// For each piece. Those of served pieces stay empty.
    pub(super) states: Vec<Optimizer>,
    pub(crate) pool: Arc<Pool>,
    pub(crate) division: Division,
    pub(super) progress: Progress,
    health: Health,
}

#[derive(Default)]
pub(super) struct Progress {
    pub(super) steps: u64,
    pub(super) loss: [f64; 2],
    /// Whether the others have been told that this rank takes another step.
    pub(super) is_announced: bool,
    pub(super) has_left: bool,
    pub(super) lost: Vec<(usize, Error)>,
}

impl Replica {
    /// Takes each variable with its first values, in the order in which the model uses them. All
    /// start from the values of rank 0, and the other ranks may pass none. This is a collective, and
    /// it blocks. It fails on all ranks unless their variables, strategies and optimizers agree.
    ///
    /// `ranks` is a [`Group`], or a [`Mesh`] if variables are [`sliced`](Variable::sliced). Then the
    /// strategy's ranks are those of its data group, and must keep in lockstep.
    pub fn new(
        ranks: impl Into<Mesh>,
        variables: impl IntoIterator<Item = (Variable, Vec<f32>)>,
        strategy: &Strategy,
        optimizer: &OptimizerConfig,
    ) -> Result<Self> {
        let (variables, values): (Vec<_>, Vec<_>) = variables.into_iter().unzip();
        let division = Division::agree(ranks.into(), &variables, describe(optimizer))?;
        Self::start(division.clone(), (variables, values), strategy, optimizer)
            .inspect_err(|error| division.fail(error))
    }

    fn start(
        division: Division,
        (variables, values): (Vec<Variable>, Vec<Vec<f32>>),
        strategy: &Strategy,
        optimizer: &OptimizerConfig,
    ) -> Result<Self> {
        let group = private_group(division.mesh.data(), "gradients")?;
        let checked = check_values(&group, &variables, &values).and_then(|()| describe(optimizer));
        let plan = common_plan(&group, strategy, &variables, checked)?;
        division.mesh.tensor().map_or(Ok(()), |_| plan.check_lockstep())?;
        let gradients = Gradients::of_plan(group.clone(), plan, ReduceOp::Sum)?;
        let plan = gradients.plan.clone();
        let servers = Servers::start(&group, plan.clone(), &division, optimizer);
        let states = plan
            .pieces
            .iter()
            .map(|it| optimizer.start(&variables[it.variable].shape, it.cut.width));
        let mut replica = Self {
            servers: servers.inspect_err(|error| group.abort(error))?,
            values: values.into_iter().map(Arc::new).collect(),
            pulled: vec![OnceLock::new(); variables.len()],
            optimizer: optimizer.clone(),
            states: states.collect(),
            pool: Arc::new(Pool::INLINE),
            progress: Progress::default(),
            health: Health::default(),
            division,
            gradients,
            plan,
        };
        let shared = replica.share_first_values(&group);
        replica.or_fail(shared).map(|()| replica)
    }

    /// Has this rank's own updates, and fused ops on it, run on `threads` threads.
    pub fn with_threads(mut self, threads: usize) -> Result<Self> {
        self.pool = Arc::new(Pool::new(threads)?);
        Ok(self)
    }

    fn share_first_values(&mut self, group: &Group) -> Result<()> {
        for &index in &self.plan.order {
            let (variable, values) =
                (&self.plan.variables[index], Arc::make_mut(&mut self.values[index]));
            if group.rank() == 0 {
                self.division.copy_first_values(index, values)?;
            }
            let served = self.plan.pieces_of(index).filter(|(_, piece)| piece.serving().is_some());
            for (number, piece) in served.filter(|_| group.rank() == 0) {
                self.servers.load(
                    number,
                    if piece.cut.is_whole {
                        std::mem::take(values)
                    } else {
                        piece.cut.gathered(values)
                    },
                )?;
            }
            if self.plan.is_reduced(index) {
                values.resize(variable.size(), 0.0);
                group.named(variable.name.as_str()).blocking().broadcast(values, 0)?;
            } else {
                *values = Vec::new();
            }
        }
        group.blocking().barrier()?;
        self.refresh(Some(0))?;
        // No worker may change the values before all have them.
        group.blocking().barrier()
    }

    /// Pulls the dense variables that servers hold, as new as they must be after `step`.
    pub(super) fn refresh(&mut self, step: Option<u64>) -> Result<()> {
        let pulls = self.servers.refresh(step);
        self.servers.refreshed(pulls).map(|fresh| self.store(fresh))
    }

    pub(super) fn store(&mut self, fresh: Vec<(usize, Vec<f32>)>) {
        for (number, values) in fresh {
            let piece = &self.plan.pieces[number];
            if piece.cut.is_whole {
                self.values[piece.variable] = Arc::new(values);
            } else {
                let whole = Arc::make_mut(&mut self.values[piece.variable]);
                whole.resize(self.plan.variables[piece.variable].size(), 0.0);
                piece.cut.scatter(&values, whole);
            }
        }
    }

    /// For weights that were trained elsewhere, alike on all ranks.
    #[cfg(feature = "candle")]
    pub(crate) fn replace_values(&mut self, variable: usize, values: Vec<f32>) {
        self.values[variable] = Arc::new(values);
    }

    #[cfg(feature = "candle")]
    pub(crate) fn has_servers(&self) -> bool {
        self.plan.pieces.iter().any(|piece| piece.serving().is_some())
    }

    /// Its variables.
    pub fn variables(&self) -> &[Variable] {
        &self.plan.variables
    }

    /// A variable's present values. A sparse one that a server holds is pulled for this, which blocks.
    pub fn values(&self, variable: usize) -> Result<&[f32]> {
        self.shared_values(variable).map(|values| &values[..])
    }

    pub(crate) fn shared_values(&self, variable: usize) -> Result<&Arc<Vec<f32>>> {
        let size = self.gradients.variable(variable, "a pull")?.size();
        if !self.plan.is_remote(variable) {
            return Ok(&self.values[variable]);
        }
        if let Some(pulled) = self.pulled[variable].get() {
            return Ok(pulled);
        }
        let served = self.plan.pieces_of(variable).filter(|(_, piece)| piece.serving().is_some());
        let wanted = Vec::from_iter(served.map(|(number, _)| (number, None)));
        let mut whole = self.values[variable].to_vec();
        for ((number, _), values) in wanted.iter().zip(self.pull(variable, &wanted)?) {
            self.plan.pieces[*number].cut.place(values, &mut whole, size);
        }
        Ok(self.pulled[variable].get_or_init(|| Arc::new(whole)))
    }

    /// The present values of some rows, which may repeat, end to end. Of a sparse variable that a
    /// server holds, only these are pulled, which blocks.
    pub fn rows(&self, variable: usize, rows: &[usize]) -> Result<Vec<f32>> {
        let width = self.gradients.check_rows(variable, rows, "a pull")?.width();
        let copy = |whole: &[f32]| self.plan.variables[variable].take_rows(whole, rows);
        if !self.plan.is_remote(variable) || self.pulled[variable].get().is_some() {
            return self.values(variable).map(copy);
        }
        let mut matrix = match self.plan.is_reduced(variable) {
            true => copy(&self.values[variable]),
            false => vec![0.0; rows.len() * width],
        };
        let served = self.plan.pieces_of(variable).filter(|(_, piece)| piece.serving().is_some());
        let wanted = Vec::from_iter(served.filter_map(|(number, piece)| {
            let mut own = Vec::from_iter(rows.iter().filter_map(|&row| piece.cut.own_row(row)));
            own.sort_unstable();
            own.dedup();
            (!own.is_empty()).then_some((number, Some(own)))
        }));
        for ((number, own), values) in wanted.iter().zip(self.pull(variable, &wanted)?) {
            let (cut, own) = (&self.plan.pieces[*number].cut, own.as_deref().unwrap_or_default());
            for (index, row) in rows.iter().enumerate() {
                if let Some(place) = cut.own_row(*row).and_then(|row| own.binary_search(&row).ok())
                {
                    cut.scatter_row(&values[place * cut.width..], &mut matrix[index * width..]);
                }
            }
        }
        Ok(matrix)
    }

    fn pull(&self, variable: usize, wanted: &[super::servers::Wanted]) -> Result<Vec<Vec<f32>>> {
        self.check_health()?;
        if self.progress.has_left {
            let name = &self.plan.variables[variable].name;
            return Err(self
                .gradients
                .refuse("a pull", format!("it has left without keeping {name:?}")));
        }
        self.or_fail(self.servers.pull(wanted))
    }

    /// See [`Gradients::write`].
    pub fn write(&mut self, variable: usize, write: impl FnOnce(&mut [f32], bool)) -> Result<()> {
        self.gradients.write(variable, write)
    }

    /// Adds `gradient` to a variable's gradient of this step.
    pub fn add(&mut self, variable: usize, gradient: &[f32]) -> Result<()> {
        self.gradients.add(variable, gradient)
    }

    /// Adds a gradient that is zero outside `rows`, which may repeat. `values` has them end to end.
    pub fn add_rows(&mut self, variable: usize, rows: &[usize], values: &[f32]) -> Result<()> {
        self.gradients.add_rows(variable, rows, values)
    }

    /// See [`Gradients::finished_buckets`].
    pub fn finished_buckets(&mut self) -> usize {
        self.gradients.finished_buckets()
    }

    /// See [`Gradients::residuals`].
    pub fn residuals(&self, variable: usize) -> Option<Residuals> {
        self.gradients.residuals(variable)
    }

    /// See [`Gradients::set_residuals`].
    pub fn set_residuals(&mut self, variable: usize, residuals: &Residuals) -> Result<()> {
        self.gradients.set_residuals(variable, residuals)
    }

    /// Whether no variable makes the workers wait for each other, so that they outlive a lost one.
    #[cfg(feature = "train")]
    pub(crate) fn is_asynchronous(&self) -> bool {
        self.servers.outlives_workers && !self.plan.has_collectives()
    }

    /// How many steps a worker may be ahead of another, if that is bounded.
    #[cfg(feature = "train")]
    pub(crate) fn most_lead(&self) -> Option<u64> {
        let is_lockstep = |it: &super::plan::Piece| {
            it.serving().is_none_or(|it| it.pace == super::plan::Pace::Lockstep)
        };
        if self.plan.pieces.iter().any(is_lockstep) { Some(0) } else { self.servers.staleness }
    }

    /// The ranks of the job that the others have gone on without, each with the cause.
    pub fn lost_workers(&self) -> &[(usize, Error)] {
        &self.progress.lost
    }

    /// Gives up as a worker. The others get an error that gives `reason`, unless they are
    /// asynchronous: then they go on, and this rank serves them until its replica is dropped.
    pub fn abort(&self, reason: impl fmt::Display) {
        let _ = self.or_fail::<()>(Err(self.departure(reason)));
    }

    fn departure(&self, reason: impl fmt::Display) -> Error {
        error::rank_lost(self.group().job_rank(), Departure::Aborted(reason.to_string()))
    }

    pub(super) fn group(&self) -> &Group {
        &self.gradients.buckets.group
    }

    pub(super) fn check_health(&self) -> Result<()> {
        self.health.check(self.group())
    }

    pub(super) fn or_fail<T>(&self, outcome: Result<T>) -> Result<T> {
        self.health.watch(outcome, |error| {
            let told = if *error == Error::Closed { self.departure(error) } else { error.clone() };
            self.group().fail(told.clone());
            self.servers.abort(&told);
            self.division.fail(&told);
        })
    }
}

fn check_values(group: &Group, variables: &[Variable], values: &[Vec<f32>]) -> Result<()> {
    let is_wrong = |(variable, values): &(&Variable, &Vec<f32>)| {
        values.len() != variable.size() && (group.rank() == 0 || !values.is_empty())
    };
    let Some((Variable { name, shape, .. }, values)) = variables.iter().zip(values).find(is_wrong)
    else {
        return Ok(());
    };
    let problem = format!("{name:?} has {} values for the shape {shape:?}", values.len());
    Err(error::refused(group.job_rank(), "the first values", problem))
}

/// The settings that a step uses.
pub(crate) fn describe(optimizer: &OptimizerConfig) -> Result<String> {
    Config { optimizer: optimizer.clone(), ..Config::default() }.validate()?;
    let OptimizerConfig { weight_decay, clip_norm, .. } = optimizer;
    Ok(format!(
        "{:?} with weight_decay {weight_decay} and clip_norm {clip_norm}",
        optimizer.method()
    ))
}

impl Drop for Replica {
    fn drop(&mut self) {
        match self.health.failure() {
            Some(failure) => self.servers.stop(failure.clone(), Duration::ZERO),
            None => self
                .servers
                .stop(self.departure("its replica was dropped before it left"), DROP_GRACE),
        }
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Replica({} variables, {} steps)", self.values.len(), self.progress.steps)
    }
}
