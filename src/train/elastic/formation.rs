//! How the members of a view take their places in the run, and get its state.

use std::ffi::OsString;
use std::path::PathBuf;

use rankwise_actors::rank::Carrier;
use rankwise_engine::error::{self, Ranks};
use serde::{Deserialize, Serialize};

use super::history::Record;
use super::layout::{self, Candidate};
use super::{Call, Elastic, Outcome, ROLL_CALL};
use crate::Group;
use crate::elastic::Inventory;
use crate::group::agreement::{all_gather_in_time, all_gather_object};
use crate::params::{Extent, Variable};
use crate::train::start::Start;
use crate::train::trainer::Worker;
use crate::train::{Result, Setup, output, resume};

/// What a member answers to the roll call.
#[derive(Serialize, Deserialize)]
struct Member {
    terms: Vec<(String, String)>,
    has_joined: bool,
    knows_a_later_view: bool,
    is_asked: bool,
    call: Call,
    /// Those that it has applied.
    steps: u64,
    peers: Vec<usize>,
}

/// Each variable that moves, with all of each of its slices after `step`.
pub(super) fn whole_extents(setup: &Setup, step: u64) -> Result<Vec<(Variable, Vec<Extent>)>> {
    let (config, source) = (&setup.config, &setup.inputs.source);
    let (tp_size, method) = (config.tensor_parallel.tp_size, config.optimizer.method());
    let wholes = source.trained_variables((1, 0), &config.sync)?;
    let mut all = Vec::from_iter(wholes.into_iter().map(|whole| (whole, Vec::new())));
    for place in 0..tp_size {
        let slices = source.trained_variables((tp_size, place), &config.sync)?;
        for ((_, extents), variable) in all.iter_mut().zip(slices) {
            let optimizer = (method.name().to_owned(), method.moments());
            let extent = Extent { step, optimizer, range: 0..variable.size(), variable };
            if !extents.contains(&extent) {
                extents.push(extent);
            }
        }
    }
    all.retain(|(whole, _)| whole.pretrained.is_none());
    Ok(all)
}

impl Elastic {
    /// All members do this together, and come to the same outcome unless the view fails.
    pub(super) fn form(&mut self, worker: &mut Worker, call: Call) -> Result<Outcome> {
        let _span = self.session.span("recovery");
        let group = self.view.group().between_hosts();
        worker.stand_down(&mut self.snapshot)?;
        worker.setup.epoch = Some(self.view.epoch());
        let members = self.roll_call(&group, call, worker.past.step)?;
        if members.iter().any(|it| it.knows_a_later_view) || !self.have_same_terms(&members)? {
            return Ok(Outcome::NextView);
        }
        self.catch_up(worker, &group, &members)?;

        let inventory = Inventory::gather(&group, &self.snapshot.shards)?;
        let wanted = whole_extents(&worker.setup, worker.past.step)?;
        let state = wanted.iter().flat_map(|it| &it.1).try_for_each(|it| inventory.check(it));
        let whole = state.as_ref().ok().filter(|()| self.record.is_some()).map(|()| &inventory);
        let is_over = self.record.is_some() && worker.is_done();

        let config = &worker.setup.config;
        let places = group.members().iter().zip(group.hosts()).zip(&members);
        let candidates =
            places.map(|((&rank, host), it)| Candidate { rank, host, peers: &it.peers });
        let ranks = layout::choose(config, &Vec::from_iter(candidates));
        let is_enough = ranks.len() >= config.elastic.min_ranks.filter(|_| !is_over).unwrap_or(1);
        if !(is_enough && whole.is_some())
            && members.iter().all(|it| self.is_farewell(worker, it.call))
        {
            return Ok(Outcome::Done);
        }
        // After the last step there is only the model to write, if the ranks are enough for that.
        let is_asked = Vec::from_iter(members.iter().map(|it| it.is_asked));
        if is_asked.contains(&true) && !(is_over && is_enough) {
            let state = self.record.as_ref().map(|_| state.map(|()| &inventory));
            return self.part(worker, &group, state, &is_asked);
        }
        if !is_enough {
            return self.wait_for_ranks(worker, &group, whole, ranks.len());
        }

        self.take_place(worker, &ranks)?;
        match (whole, state) {
            (Some(inventory), _) => self.restore(worker, &group, inventory)?,
            (None, state) => self.load(worker, &group, state.err())?,
        }
        self.resume(worker, &ranks).map(|()| Outcome::Again)
    }

    fn roll_call(&self, group: &Group, call: Call, steps: u64) -> Result<Vec<Member>> {
        let own = Member {
            terms: self.terms.clone(),
            has_joined: self.session.epoch() > 0,
            knows_a_later_view: self.view.is_over(),
            is_asked: self.wants_to_stop(),
            call,
            steps: self.snapshot.steps().unwrap_or(0).max(steps),
            peers: self.peers.clone(),
        };
        // A rank that has not trained cannot tell how long the others may take to read or to save.
        let has_trained = self.record.is_some() && !self.peers.is_empty();
        let group = if has_trained { group } else { &group.with_timeout(None) };
        Ok(all_gather_in_time(group, ROLL_CALL, Ok(own))?)
    }

    /// A joiner that has other terms fails alone, and the others wait for it to leave.
    fn have_same_terms(&self, members: &[Member]) -> Result<bool> {
        let (group, mut are_same) = (self.view.group(), true);
        for (place, member) in members.iter().enumerate() {
            let mut pairs = members[0].terms.iter().zip(&member.terms);
            let Some(((field, first), (_, other))) = pairs.find(|(one, other)| one != other) else {
                continue;
            };
            if !member.has_joined || place == group.rank() {
                let sides =
                    [(0, first), (place, other)].map(|it| (group.members()[it.0], it.1.clone()));
                return Err(error::mismatch("this run", field, sides).into());
            }
            are_same = false;
        }
        Ok(are_same)
    }

    /// Brings all members to the same step: the last one that any of them has applied.
    fn catch_up(&mut self, worker: &mut Worker, group: &Group, members: &[Member]) -> Result<()> {
        self.snapshot.settle(members.iter().map(|it| it.steps).max())?;
        if let Some((_, update)) =
            self.snapshot.last_step.take().filter(|it| it.0 > worker.past.step)
        {
            worker.finish_step(&update)?;
        }
        let is_new = self.record.is_none() && self.session.epoch() > 0;
        self.share_history(worker, (group, "how far the run has come"), true)?;
        let Some(record) = &mut self.record else {
            let ended = error::regroup("no member is in a run; it has ended, or lost all who were");
            return if members.iter().all(|it| it.has_joined) { Err(ended.into()) } else { Ok(()) };
        };
        record.count_changes(group.members());
        let Setup { config, .. } = &worker.setup;
        let checked =
            config.train.output.as_deref().filter(|_| is_new).zip(worker.setup.leadership());
        checked.map_or(Ok(()), |(folder, leadership)| output::check_owner(folder, leadership.job))
    }

    fn take_place(&mut self, worker: &mut Worker, ranks: &[usize]) -> Result<()> {
        let (view, own) = (self.view.group(), self.session.rank());
        let mut groups = ranks.chunks(worker.setup.config.tensor_parallel.tp_size);
        self.peers = groups.find(|it| it.contains(&own)).unwrap_or_default().to_vec();
        worker.assign_duties(ranks[0] == own, self.record.is_some())?;
        if self.peers.is_empty() {
            return Ok(());
        }
        let world = view.part(ranks, Carrier::Session)?.built_on(view);
        world.set_label("world");
        worker.setup.arrange(world)
    }

    /// Moves the shards to the ranks that now own them.
    fn restore(&mut self, worker: &mut Worker, group: &Group, inventory: &Inventory) -> Result<()> {
        let step = worker.past.step;
        let store = (!self.peers.is_empty()).then(|| worker.setup.new_store()).transpose()?;
        let wanted = store.as_ref().map(|store| store.extents(step)).unwrap_or_default();
        self.snapshot.keep_only(inventory, group, &wanted)?;
        let Some(store) = store else { return Ok(()) };
        let mut store = worker.setup.load_pretrained(store)?;
        self.snapshot.load_into(&mut store, step)?;
        worker.install(store.into())?;
        worker.take_over_record(self.record.as_ref().map_or(step, |it| it.ended_step))
    }

    /// Reads the state from files: as the run begins, or since some of it is `missing`.
    fn load(
        &mut self,
        worker: &mut Worker,
        group: &Group,
        missing: Option<crate::Error>,
    ) -> Result<()> {
        let start = match &self.record {
            Some(record) => {
                let found = worker
                    .setup
                    .is_leader
                    .then(|| fallback(&worker.setup, worker.past.step, record, missing));
                all_gather_object(group, "there is a checkpoint", found.transpose())?
                    .into_iter()
                    .flatten()
                    .next()
            }
            None => None,
        };
        self.snapshot = Default::default();
        if self.peers.is_empty() {
            return Ok(());
        }
        let setup = &mut worker.setup;
        let start =
            start.map_or_else(|| setup.count_rows().and_then(|()| setup.choose_start()), Ok)?;
        let earlier_checkpoint = latest_checkpoint(setup)?;
        worker.load(&start)?;
        let step = worker.past.step;
        let first = || Record {
            start,
            first_step: step,
            earlier_checkpoint,
            loads: 0,
            ended_step: step,
            saved_step: None,
            exported_step: None,
            eval_loss: None,
            members: self.session.world().members().to_vec(),
            leaving: Vec::new(),
            stats: Default::default(),
        };
        let record = self.record.get_or_insert_with(first);
        record.count_changes(group.members());
        (record.loads, record.ended_step, record.exported_step) = (record.loads + 1, step, None);
        Ok(())
    }

    fn resume(&mut self, worker: &mut Worker, ranks: &[usize]) -> Result<()> {
        if let Some((record, since)) = self.record.as_mut().zip(self.last_progress) {
            let now = self.session.elapsed();
            record.stats.lost_time += now.saturating_sub(since);
            self.last_progress = Some(now);
        }
        // The others' weights may be on a slow disk.
        let group = self.view.group().with_timeout(None);
        self.conclude(worker, &group)?;
        (self.is_formed, self.short_since) = (true, None);
        if worker.setup.is_leader {
            let address =
                self.membership.address().map(|it| format!("; cluster.join = {it:?} adds one"));
            let (step, address) = (worker.past.step, address.unwrap_or_default());
            tracing::info!("after step {step}, training goes on with {}{address}", Ranks(ranks));
        }
        Ok(())
    }
}

fn latest_checkpoint(setup: &Setup) -> crate::Result<Option<OsString>> {
    let output = setup.config.train.output.as_deref();
    let latest = output.map(|output| resume::checkpoints(output).latest()).transpose()?;
    Ok(latest.flatten().map(PathBuf::into_os_string))
}

/// The run's last checkpoint, or what it began with if that costs no step or is a checkpoint too.
fn fallback(
    setup: &Setup,
    step: u64,
    record: &Record,
    missing: Option<crate::Error>,
) -> crate::Result<Start> {
    let missing = match missing {
        Some(crate::Error::Regroup { reason, .. }) => reason,
        other => other.map(|it| it.to_string()).unwrap_or_default(),
    };
    let start = match latest_checkpoint(setup)? {
        latest @ Some(_) if latest != record.earlier_checkpoint => {
            Start { resumed: latest, is_own: true }
        }
        _ if record.start.resumed.is_some() || step == record.first_step => record.start.clone(),
        _ => {
            let advice =
                "and there is no checkpoint to go back to; train.checkpoint_every saves them";
            return Err(error::regroup(format!("{missing}, {advice}")));
        }
    };
    if step > record.first_step {
        tracing::warn!("{missing}, so the run goes back to its last checkpoint");
    }
    Ok(start)
}
