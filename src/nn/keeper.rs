//! What holds a model's weights and takes its steps.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use crate::Result;
use crate::checkpoint::State;
use crate::mesh::{Division, Window};
use crate::pool::Pool;
use crate::sync::{Replica, Update, Variable};
use crate::zero::Sharded;

/// The state behind some [`Parameters`](super::Parameters). Its methods are those that both kinds have.
#[derive(Debug)]
#[non_exhaustive]
pub enum Keeper {
    /// A whole copy, trained by a strategy.
    Replica(Box<Replica>),
    /// Shards.
    Sharded(Box<Sharded>),
}

macro_rules! either {
    ($keeper:expr, $state:ident => $call:expr) => {
        match $keeper {
            Keeper::Replica($state) => $call,
            Keeper::Sharded($state) => $call,
        }
    };
}

/// A parameter's values at one moment. Drop them after their use, since sharded ones take up room.
#[derive(Clone)]
pub struct Weights(Arc<dyn AsRef<[f32]> + Send + Sync>);

impl Deref for Weights {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        (*self.0).as_ref()
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

impl Keeper {
    /// The replica, if it is one.
    pub fn replica(&mut self) -> Option<&mut Replica> {
        if let Self::Replica(replica) = self { Some(replica) } else { None }
    }

    /// See [`Replica::add_loss`].
    pub fn add_loss(&mut self, sum: f64, count: f64) {
        either!(self, state => state.add_loss(sum, count));
    }

    /// See [`Replica::step`] and [`Sharded::step`].
    pub fn step(&mut self, lr: f64) -> Result<Update> {
        either!(self, state => state.step(lr))
    }

    /// See [`Replica::abort`].
    pub fn abort(&self, reason: impl fmt::Display) {
        either!(self, state => state.abort(reason));
    }

    /// Gives the first tensor-parallel rank all of a variable's `f32` weights, between steps. This is a
    /// collective of those ranks, and for shards also of those that divide the data.
    pub fn whole_weights(&mut self, variable: usize) -> Result<Option<Weights>> {
        let (own, division) = (self.master_weights(variable)?, self.division());
        let (found, is_first) = (&self.variables()[variable], division.mesh.tp_rank() == 0);
        let Some(group) = division.mesh.tensor().filter(|_| found.slice().is_some()) else {
            return Ok(is_first.then_some(own));
        };
        let windows =
            division.slices(variable).iter().map(|&it| Window::new(&found.whole_shape(), it));
        let windows = Vec::from_iter(windows);
        let counts = Vec::from_iter(windows.iter().map(Window::len));
        let mut all = vec![0.0; if is_first { counts.iter().sum() } else { 0 }];
        // The first rank may take long to write the variable before this one.
        let patient = group.with_timeout(None).named(found.name.as_str());
        patient.blocking().gather_uneven(&own, &mut all, &counts, 0)?;
        Ok(is_first.then(|| {
            let (mut rest, mut whole) = (&all[..], vec![0.0; found.whole_size()]);
            windows.iter().for_each(|it| {
                it.place(rest.split_off(..it.len()).unwrap_or_default(), &mut whole)
            });
            Weights(Arc::new(whole))
        }))
    }

    /// Gives every rank its own slice of them. For shards this is a collective.
    pub fn master_weights(&mut self, variable: usize) -> Result<Weights> {
        match self {
            Self::Replica(_) => self.values(variable),
            Self::Sharded(sharded) => Ok(Weights(Arc::new(sharded.master_weights(variable)?))),
        }
    }

    /// Whether all ranks must run as many passes as each other, since each pass has collectives.
    pub(crate) fn reduces_each_pass(&self) -> bool {
        matches!(self, Self::Sharded(sharded) if sharded.stage() >= 2)
    }

    pub(super) fn variables(&self) -> &[Variable] {
        either!(self, state => state.variables())
    }

    pub(super) fn division(&self) -> &Division {
        either!(self, state => &state.division)
    }

    pub(super) fn pool(&self) -> Arc<Pool> {
        either!(self, state => state.pool.clone())
    }

    pub(super) fn values(&mut self, variable: usize) -> Result<Weights> {
        Ok(Weights(match self {
            Self::Replica(replica) => replica.shared_values(variable)?.clone(),
            Self::Sharded(sharded) => Arc::new(sharded.values(variable)?),
        }))
    }

    pub(super) fn rows(&mut self, variable: usize, rows: &[usize]) -> Result<Vec<f32>> {
        either!(self, state => state.rows(variable, rows))
    }

    pub(super) fn write(
        &mut self,
        variable: usize,
        write: impl FnOnce(&mut [f32], bool),
    ) -> Result<()> {
        either!(self, state => state.write(variable, write))
    }

    pub(super) fn add(&mut self, variable: usize, gradient: &[f32]) -> Result<()> {
        either!(self, state => state.add(variable, gradient))
    }

    pub(super) fn add_rows(
        &mut self,
        variable: usize,
        rows: &[usize],
        values: &[f32],
    ) -> Result<()> {
        either!(self, state => state.add_rows(variable, rows, values))
    }

    pub(super) fn ready(&mut self, variable: usize) -> Result<()> {
        match self {
            Self::Replica(replica) => replica.ready(variable),
            Self::Sharded(sharded) => sharded.ready(variable)?,
        }
        Ok(())
    }

    pub(super) fn next_micro_batch(&mut self) -> Result<()> {
        if let Self::Sharded(sharded) = self { sharded.next_micro_batch() } else { Ok(()) }
    }
}

impl From<Replica> for Keeper {
    fn from(replica: Replica) -> Self {
        Self::Replica(Box::new(replica))
    }
}

impl From<Sharded> for Keeper {
    fn from(sharded: Sharded) -> Self {
        Self::Sharded(Box::new(sharded))
    }
}

impl<'a> From<&'a mut Keeper> for State<'a> {
    fn from(keeper: &'a mut Keeper) -> Self {
        either!(keeper, state => (&mut **state).into())
    }
}
