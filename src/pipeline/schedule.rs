//! The order of each rank's passes, as pure data.

use rankwise_engine::error;

use super::Work;
use crate::Result;
use crate::config::PipelineParallelConfig;
use crate::mesh::share;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Action {
    Forward(Work),
    Backward(Work),
}

impl Action {
    pub(crate) fn work(self) -> Work {
        let (Self::Forward(work) | Self::Backward(work)) = self;
        work
    }
}

/// What a rank does next. A transfer is named after the action that takes or has made its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Receive(Action),
    Run(Action),
    Send(Action),
}

/// Stage `s` is on rank `s % ranks`.
pub(crate) struct Schedule {
    /// Each rank's.
    actions: Vec<Vec<Action>>,
    stages: usize,
    micro_batches: usize,
}

/// When each action of a schedule starts and ends.
pub(crate) struct Timeline<'a> {
    schedule: &'a Schedule,
    spans: Vec<Option<[f64; 2]>>,
}

impl Timeline<'_> {
    fn of(&self, action: Action) -> Option<[f64; 2]> {
        self.spans[self.schedule.index(action)]
    }

    /// When a rank's last action ends.
    #[cfg(any(test, feature = "train"))]
    pub(crate) fn end_of(&self, rank: usize) -> f64 {
        let last = self.schedule.actions[rank].last();
        last.and_then(|&last| self.of(last)).map_or(0.0, |[_, end]| end)
    }
}

impl Schedule {
    /// Megatron-LM's, for any number of micro-batches.
    pub(crate) fn new(config: &PipelineParallelConfig, micro_batches: usize) -> Self {
        let (ranks, own_stages) = (config.pp_size, config.stages_per_rank());
        // A rank takes a round of micro-batches through each of its stages in turn. A round of at least `ranks`
        // keeps it busy until the first comes back. Larger rounds come last, so that its lead only grows.
        let count = (micro_batches / ranks).max(1);
        let rounds = || {
            let rounds = (0..count).rev().map(move |round| share(micro_batches, count, round));
            rounds.map(move |it| micro_batches - it.end..micro_batches - it.start)
        };
        let of_rank = |rank: usize| {
            let stages = (rank..ranks * own_stages).step_by(ranks);
            let work = |stage| move |micro_batch| Work { stage, micro_batch };
            let forward = rounds().flat_map(|round| {
                stages.clone().flat_map(move |stage| round.clone().map(work(stage)))
            });
            let (mut forward, mut actions) = (forward.map(Action::Forward), Vec::new());
            let (later_ranks, mut lead) = (ranks - 1 - rank, 0);
            for round in rounds() {
                let wanted = match own_stages {
                    1 => later_ranks,
                    _ => 2 * later_ranks + (own_stages - 1) * round.len(),
                };
                actions
                    .extend(forward.by_ref().take(wanted - std::mem::replace(&mut lead, wanted)));
                for backward in
                    stages.clone().rev().flat_map(|stage| round.clone().map(work(stage)))
                {
                    actions.extend(forward.next().into_iter().chain([Action::Backward(backward)]));
                }
            }
            actions
        };
        Self {
            actions: (0..ranks).map(of_rank).collect(),
            stages: ranks * own_stages,
            micro_batches,
        }
    }

    /// For an evaluation.
    pub(crate) fn forward_only(mut self) -> Self {
        self.actions.iter_mut().for_each(|own| own.retain(|it| matches!(it, Action::Forward(_))));
        self
    }

    fn index(&self, action: Action) -> usize {
        let Work { stage, micro_batch } = action.work();
        2 * (stage * self.micro_batches + micro_batch)
            + usize::from(matches!(action, Action::Backward(_)))
    }

    fn rank_of(&self, action: Action) -> usize {
        action.work().stage % self.actions.len()
    }

    /// The action of a neighbouring stage whose result this one takes.
    pub(super) fn source(&self, action: Action) -> Option<Action> {
        match action {
            Action::Forward(work) => Some(Action::Forward(self.before(work)?)),
            Action::Backward(work) => Some(Action::Backward(self.after(work)?)),
        }
    }

    fn has_receiver(&self, action: Action) -> bool {
        match action {
            Action::Forward(work) => self.after(work).is_some(),
            Action::Backward(work) => self.before(work).is_some(),
        }
    }

    fn before(&self, work: Work) -> Option<Work> {
        Some(Work { stage: work.stage.checked_sub(1)?, ..work })
    }

    fn after(&self, work: Work) -> Option<Work> {
        Some(Work { stage: work.stage + 1, ..work }).filter(|it| it.stage < self.stages)
    }

    /// Plays it with no I/O, given each action's time and that of a transfer between two ranks. It fails if
    /// the ranks would wait for each other for ever.
    pub(crate) fn play(
        &self,
        duration: impl Fn(Action) -> f64,
        transfer: impl Fn([usize; 2]) -> f64,
    ) -> Result<Timeline<'_>> {
        let spans = vec![None; 2 * self.stages * self.micro_batches];
        let mut timeline = Timeline { schedule: self, spans };
        let mut ranks = Vec::from_iter(self.actions.iter().map(|own| (&own[..], 0.0_f64)));
        while let Some(&waiting) = ranks.iter().find_map(|(rest, _)| rest.first()) {
            let mut has_moved = false;
            for (rank, (rest, now)) in ranks.iter_mut().enumerate() {
                while let Some(&action) = rest.first() {
                    let arrival = self.source(action).map_or(Some(0.0), |source| {
                        Some(timeline.of(source)?[1] + transfer([self.rank_of(source), rank]))
                    });
                    let lacks_forward = matches!(action, Action::Backward(it) if timeline.of(Action::Forward(it)).is_none());
                    let Some(arrival) = arrival.filter(|_| !lacks_forward) else { break };
                    let start = now.max(arrival);
                    (*rest, *now, has_moved) = (&rest[1..], start + duration(action), true);
                    timeline.spans[self.index(action)] = Some([start, *now]);
                }
            }
            if !has_moved {
                return Err(error::system(
                    "schedule a pipeline",
                    format!("{waiting:?} can never run"),
                ));
            }
        }
        Ok(timeline)
    }

    /// The most that a rank holds at once, if a micro-batch's activations in a stage have this `size`.
    #[cfg(any(test, feature = "train"))]
    pub(crate) fn most_held(&self, rank: usize, size: impl Fn(usize) -> u64) -> u64 {
        let held = self.actions[rank].iter().scan(0_u64, |held, action| {
            *held = match *action {
                Action::Forward(work) => held.saturating_add(size(work.stage)),
                Action::Backward(work) => held.saturating_sub(size(work.stage)),
            };
            Some(*held)
        });
        held.max().unwrap_or(0)
    }

    /// A rank's actions with its transfers. All ranks put those in the order of one timeline, so they cannot
    /// deadlock even where each transfer holds up all later calls, as under NCCL. Elsewhere a receive `is_early`
    /// by one action, so that it runs beside that.
    pub(super) fn steps(&self, rank: usize, is_early: bool) -> Result<Vec<Step>> {
        let nominal = |action| if let Action::Forward(_) = action { 1.0 } else { 2.0 };
        let timeline = self.play(nominal, |_| 0.0)?;
        let [start, end] = [0, 1].map(|edge| {
            let timeline = &timeline;
            move |action| timeline.of(action).map_or(0, |span| span[edge] as u64)
        });
        // Transfers of the same moment go in the order of their senders, and before what starts then.
        let mut steps = Vec::new();
        for &action in &self.actions[rank] {
            steps.extend(
                self.source(action).map(|it| ((end(it), self.rank_of(it)), Step::Receive(action))),
            );
            steps.push(((start(action), usize::MAX), Step::Run(action)));
            steps.extend(
                self.has_receiver(action).then(|| ((end(action), rank), Step::Send(action))),
            );
        }
        steps.sort_by_key(|(moment, _)| *moment);
        let mut steps = Vec::from_iter(steps.into_iter().map(|(_, step)| step));
        if is_early {
            for until_next_run in steps.chunk_by_mut(|_, next| !matches!(next, Step::Run(_))) {
                until_next_run.sort_by_key(|step| !matches!(step, Step::Receive(_)));
            }
        }
        Ok(steps)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::config::PipelineSchedule;

    /// Each with its ranks, the stages of one, and its micro-batches.
    fn all() -> impl Iterator<Item = (Schedule, [usize; 3])> {
        let sizes =
            (2..=7).flat_map(|p| (1..=4).flat_map(move |v| (0..=23).map(move |m| [p, v, m])));
        sizes.map(|sizes @ [pp_size, own, micro_batches]| {
            let schedule = PipelineSchedule::Interleaved;
            let config = PipelineParallelConfig { pp_size, schedule, virtual_stages: Some(own) };
            (Schedule::new(&config, micro_batches), sizes)
        })
    }

    #[test]
    fn every_pass_runs_once_and_the_last_stage_turns_back_at_once() {
        for (schedule, sizes @ [p, v, m]) in all() {
            let actions = schedule.actions.concat();
            assert_eq!(
                [actions.len(), HashSet::<&_>::from_iter(&actions).len()],
                [2 * p * v * m; 2]
            );
            for pair in schedule.actions[p - 1].windows(2) {
                if let Action::Forward(work) = pair[0]
                    && work.stage + 1 == p * v
                {
                    assert_eq!(pair[1], Action::Backward(work), "{sizes:?}");
                }
            }
        }
    }

    #[test]
    fn the_bubble_and_the_held_activations_are_those_of_the_paper() {
        for (schedule, sizes @ [p, v, m]) in
            all().filter(|(_, [p, v, m])| m >= p || *v == 1 && *m > 0)
        {
            let duration = |action| if let Action::Forward(_) = action { 1.0 } else { 2.0 };
            let end = schedule.play(duration, |_| 0.0).unwrap().end_of(0);
            // The paper has only equal rounds. The step to a larger round can cost one forward pass.
            let slack = if v > 2 && !m.is_multiple_of(p) { 1.0 } else { 0.0 };
            let least = 3.0 * (v * m + p - 1) as f64;
            assert!((least..=least + slack).contains(&end), "{sizes:?}: {end}");
            for rank in (0..p).filter(|_| v == 1 || m.is_multiple_of(p)) {
                let most = if v == 1 { p - rank } else { 2 * (p - 1 - rank) + (v - 1) * p + 1 };
                assert_eq!(schedule.most_held(rank, |_| 1), most.min(v * m) as u64, "{sizes:?}");
            }
        }
    }

    #[test]
    fn ranks_that_block_in_every_transfer_come_to_the_end() {
        let forward_only = all().map(|(schedule, sizes)| (schedule.forward_only(), sizes));
        for (schedule, sizes @ [p, ..]) in all().chain(forward_only) {
            let mut rest = Vec::from_iter((0..p).map(|it| schedule.steps(it, false).unwrap()));
            rest.iter_mut().for_each(|steps| steps.reverse());
            let mut arrived = HashSet::new();
            while rest.iter().any(|steps| !steps.is_empty()) {
                let movers = (0..p).find_map(|rank| match *rest[rank].last()? {
                    Step::Run(action) => {
                        assert!(schedule.source(action).is_none() || arrived.contains(&action));
                        Some(vec![rank])
                    }
                    Step::Receive(action) => {
                        let source = schedule.source(action)?;
                        let sender = schedule.rank_of(source);
                        arrived.insert(action);
                        (rest[sender].last() == Some(&Step::Send(source)))
                            .then(|| vec![rank, sender])
                    }
                    Step::Send(_) => None,
                });
                for rank in movers.unwrap_or_else(|| panic!("{sizes:?} hangs")) {
                    rest[rank].pop();
                }
            }
        }
    }

    #[test]
    fn a_deadlock_is_found() {
        let config = PipelineParallelConfig { pp_size: 2, ..Default::default() };
        let mut schedule = Schedule::new(&config, 2);
        schedule.actions[0].swap(1, 2);
        schedule.actions[1].swap(1, 2);
        let error = schedule.play(|_| 1.0, |_| 0.0).map(drop).unwrap_err();
        assert!(error.to_string().contains("can never run"), "{error}");
    }
}
