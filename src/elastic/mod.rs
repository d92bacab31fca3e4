//! Elastic training: moves a model's weights and optimizer state to a new set of ranks through memory, with no
//! checkpoint. Take a [`Snapshot`], regroup, build the model again, and restore the snapshot into it.
//!
//! `docs/elastic.md` has the rules, and describes how the [trainer](crate::train) does this automatically.
//!
//! ```
//! use rankwise::elastic::Snapshot;
//! use rankwise::sim::{Fault, Simulation};
//! use rankwise::{Config, Error, Group, Regroup, sync::Variable, zero::Sharded};
//!
//! let mut config = Config::with_ranks(3);
//! (config.zero.stage, config.elastic.min_ranks) = (3, Some(2));
//! let build = |group: &Group| {
//!     let zeros = |_, range: std::ops::Range<usize>| Ok::<_, Error>(vec![0.0; range.len()]);
//!     Sharded::new(group, &[Variable::dense("bias", [6])], &config, zeros)
//! };
//! let job = Simulation::from_config(&config).fault(Fault::crash(0).at_call(60));
//! let report = job.run_blocking(|session| {
//!     let mut group = session.world().clone();
//!     let (mut model, mut steps) = (build(&group)?, 0);
//!     while steps < 10 {
//!         if model.add(0, &[1.0; 6]).and_then(|()| model.step(0.1)).is_ok() {
//!             steps += 1;
//!             continue;
//!         }
//!         let mut snapshot = Snapshot::take(&mut model)?;
//!         group = group.regroup(Regroup::default()).wait()?.group;
//!         model = build(&group)?;
//!         steps = snapshot.restore(&mut model)?;
//!     }
//!     Ok::<_, Error>((group.size(), model.values(0)?[0].round()))
//! })?;
//! assert!(report.results().all(|(_, end)| *end == Ok((2, -1.0))));
//! # Ok::<_, Error>(())
//! ```

mod inventory;

use std::fmt;

pub(crate) use inventory::Inventory;
use rankwise_engine::error;

use crate::checkpoint::State;
use crate::group::agreement::all_gather_in_time;
use crate::params::{Extent, ParamStore, Shard, Update};
use crate::{Group, Result};

/// One rank's share of a model's weights and optimizer state, held in host memory so that it outlives the model's
/// group. A rank that has just joined uses `Snapshot::default()`, which is empty.
#[derive(Default)]
#[doc(alias = "reshard")]
pub struct Snapshot {
    /// A store that could apply its last step, and has not learned whether any rank did.
    undecided: Option<Box<ParamStore>>,
    pub(crate) shards: Vec<Shard>,
    /// The last step that this rank has applied, with its number.
    pub(crate) last_step: Option<(u64, Update)>,
}

impl Snapshot {
    /// Moves this rank's weights and optimizer state out of `state`, which then has no variables and refuses every
    /// call. This needs no other rank, and also works after a failure. Gradients and error-feedback residuals are
    /// dropped.
    ///
    /// # Errors
    ///
    /// Fails if the model uses parameter servers, or if some of its state cannot be read.
    pub fn take<'a>(state: impl Into<State<'a>>) -> Result<Self> {
        let mut snapshot = Self::default();
        snapshot.add(state.into().0).map(|()| snapshot)
    }

    /// Loads the snapshots of all ranks into `state`, and returns the number of steps that the model has taken. `state`
    /// must have the same variables and optimizer as before, but its ranks, ZeRO stage and offloading may differ. This
    /// is a blocking collective.
    ///
    /// On success the snapshot is left empty. After a failure it keeps its contents, and can be restored on the next
    /// group.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Regroup`](crate::Error::Regroup) if a part of the state is in no rank's snapshot. The error
    /// names that part.
    pub fn restore<'a>(&mut self, state: impl Into<State<'a>>) -> Result<u64> {
        let store = state.into().0;
        let mesh = &store.slicing.mesh;
        let group = mesh.everyone().unwrap_or(store.group()).clone();
        let fetched = check_movable(store).and_then(|()| {
            store.pause("a restore")?;
            let inventory = self.settle_and_list(&group)?;
            let step = inventory.latest_step();
            let step = step.ok_or_else(|| error::regroup("all ranks' snapshots are empty"))?;
            self.keep_only(&inventory, &group, &store.extents(step)).map(|()| step)
        });
        let step = store.or_fail(fetched)?;
        self.load_into(store, step).map(|()| step)
    }

    /// Copies the shards of the ranks that are leaving into the snapshots of the ranks that stay. Call it before a
    /// planned scale-down. This is a blocking collective, and `group` must include both kinds of rank.
    pub fn hand_over(&mut self, group: &Group, is_leaving: bool) -> Result<()> {
        let inventory = self.settle_and_list(group)?;
        let is_leaving = all_gather_in_time::<bool>(group, "some are leaving", Ok(is_leaving))?;
        let wanted = inventory.taken_over(group.rank(), &is_leaving);
        inventory.fetch(group, &mut self.shards, &wanted).map(drop)
    }

    pub(crate) fn add(&mut self, store: &mut ParamStore) -> Result<()> {
        check_movable(store)?;
        let empty = ParamStore::empty(store.group(), "a snapshot has taken its state")?;
        let store = std::mem::replace(store, empty);
        match store.is_prepared() {
            true => self.undecided = Some(Box::new(store)),
            false => self.absorb(store)?,
        }
        Ok(())
    }

    fn absorb(&mut self, store: ParamStore) -> Result<()> {
        self.last_step = store.last_update().map(|update| (store.steps(), update.clone()));
        store.into_shards(&mut self.shards)
    }

    /// The most steps that any of its state has taken.
    pub(crate) fn steps(&self) -> Option<u64> {
        let of_shards = self.shards.iter().map(|it| it.extent.step);
        of_shards.chain(self.undecided.iter().map(|store| store.steps())).max()
    }

    /// Applies the undecided step if the rank with the `most_steps` has, and otherwise drops it.
    pub(crate) fn settle(&mut self, most_steps: Option<u64>) -> Result<()> {
        let Some(mut store) = self.undecided.take() else { return Ok(()) };
        if most_steps > Some(store.steps()) {
            store.apply_prepared()?;
        }
        self.absorb(*store)
    }

    fn settle_and_list(&mut self, group: &Group) -> Result<Inventory> {
        let steps =
            all_gather_in_time::<Option<u64>>(group, "they have a snapshot", Ok(self.steps()))?;
        let settled = self.settle(steps.into_iter().flatten().max());
        settled.inspect_err(|error| group.pass_on(error))?;
        Inventory::gather(group, &self.shards)
    }

    /// Gets the `wanted` shards, in their order. It drops its others only once all ranks have theirs.
    pub(crate) fn keep_only(
        &mut self,
        inventory: &Inventory,
        group: &Group,
        wanted: &[Extent],
    ) -> Result<()> {
        let places = inventory.fetch(group, &mut self.shards, wanted)?;
        let mut all = Vec::from_iter(self.shards.drain(..).map(Some));
        self.shards.extend(places.into_iter().filter_map(|place| all[place].take()));
        Ok(())
    }

    /// Moves the shards of the store's extents into it, and back after a failure.
    pub(crate) fn load_into(&mut self, store: &mut ParamStore, step: u64) -> Result<()> {
        let loaded = store.load_shards(step, &mut self.shards);
        match store.or_fail(loaded) {
            Ok(()) => self.shards.clear(),
            Err(error) => return self.add(store).and(Err(error)),
        }
        Ok(())
    }
}

fn check_movable(store: &ParamStore) -> Result<()> {
    match store.has_servers() {
        true => {
            Err(store.reducer().refuse("a snapshot", "only a checkpoint has what servers hold"))
        }
        false => Ok(()),
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot").field("steps", &self.steps()).finish_non_exhaustive()
    }
}
