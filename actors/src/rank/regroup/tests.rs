//! The protocol under random orders of delivery, deaths, lost votes and false suspicions.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::*;

const MILLISECOND: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug)]
enum Event {
    /// The next vote on one of the links that have any.
    Deliver(usize),
    Lose(usize),
    /// The next vote arrives twice, after all that is now on its link, as a relayed one may.
    Repeat(usize),
    Start(usize),
    Kill(usize),
    Suspect(usize, usize),
}

struct Cluster {
    ranks: Vec<Agreement>,
    started: BTreeSet<usize>,
    dead: BTreeSet<usize>,
    links: BTreeMap<(usize, usize), VecDeque<Vote>>,
    now: Duration,
}

fn terms(ranks: usize) -> Terms {
    let (gather_until, patience) = (5000 * MILLISECOND, 9000 * MILLISECOND);
    Terms { quorum: ranks / 2 + 1, gather_until, round_trip: 200 * MILLISECOND, patience }
}

impl Cluster {
    fn new(size: usize) -> Self {
        let rank = |rank| {
            Agreement::new(
                ((0..size).collect(), size),
                rank,
                (10 + rank as u64 % 2, ChangeRequest::default()),
                terms(size),
            )
        };
        let (started, dead, links) = Default::default();
        Self { ranks: (0..size).map(rank).collect(), started, dead, links, now: Duration::ZERO }
    }

    fn take(&mut self, choice: usize) -> Option<(usize, usize, Vote)> {
        let is_open = |to: &usize| self.started.contains(to) && !self.dead.contains(to);
        let mut busy: Vec<_> =
            self.links.iter_mut().filter(|((_, to), q)| is_open(to) && !q.is_empty()).collect();
        let (&(from, to), queue) = busy.swap_remove(choice.checked_rem(busy.len())?);
        Some((from, to, queue.pop_front()?))
    }

    fn apply(&mut self, event: Event) {
        let (size, now) = (self.ranks.len(), self.now);
        match event {
            Event::Start(rank) if self.started.insert(rank % size) => {
                self.ranks[rank % size].start(terms(size), &BTreeSet::new(), now);
            }
            Event::Kill(rank) => self.dead.extend([rank % size]),
            Event::Suspect(rank, other) if self.started.contains(&(rank % size)) => {
                self.ranks[rank % size].suspect(other % size, now);
            }
            Event::Lose(choice) => drop(self.take(choice)),
            Event::Repeat(choice) => {
                if let Some((from, to, vote)) = self.take(choice) {
                    self.links.entry((from, to)).or_default().extend([vote.clone(), vote]);
                }
            }
            Event::Deliver(choice) => match self.take(choice) {
                // As the rank actor does, a rank that has decided answers with the decision.
                Some((from, to, vote)) => match (self.ranks[to].ending.clone(), &vote) {
                    (_, Vote::Decided(_)) | (None, _) => self.ranks[to].receive(from, vote, now),
                    (Some(Ending::Decided(s)), _) => {
                        self.ranks[to].outbox.push((from, Vote::Decided(s)))
                    }
                    (Some(_), _) => {}
                },
                None => self.now += 100 * MILLISECOND,
            },
            _ => {}
        }
        for &rank in self.started.difference(&self.dead) {
            self.ranks[rank].advance(self.now);
            for (to, vote) in self.ranks[rank].outbox.drain(..) {
                self.links.entry((rank, to)).or_default().push_back(vote);
            }
        }
    }

    /// Starts everybody, tells them of the dead, and gives the living ranks' endings.
    fn settle(&mut self) -> Vec<Ending> {
        let living: Vec<_> =
            (0..self.ranks.len()).filter(|rank| !self.dead.contains(rank)).collect();
        living.iter().for_each(|&rank| self.apply(Event::Start(rank)));
        for step in 0..100_000 {
            if living.iter().all(|&rank| self.ranks[rank].ending.is_some()) {
                break;
            }
            for &rank in &living {
                let dead: Vec<_> =
                    self.ranks[rank].awaited().filter(|r| self.dead.contains(r)).collect();
                dead.into_iter().for_each(|other| self.apply(Event::Suspect(rank, other)));
            }
            self.apply(Event::Deliver(step));
        }
        living
            .iter()
            .map(|&rank| self.ranks[rank].ending.clone().expect("it never ended"))
            .collect()
    }
}

fn check(events: impl Strategy<Value = Event>, property: impl Fn(&mut Cluster)) {
    let config = Config { cases: 3000, failure_persistence: None, ..Config::default() };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let outcome =
        runner.run(&(1..7_usize, prop::collection::vec(events, 0..150)), |(size, events)| {
            let mut cluster = Cluster::new(size);
            events.into_iter().for_each(|event| cluster.apply(event));
            property(&mut cluster);
            Ok(())
        });
    outcome.unwrap();
}

#[test]
fn whoever_decides_decides_the_same_majority() {
    let any = || 0..60_usize;
    let events = prop_oneof![
        60 => any().prop_map(Event::Deliver),
        4 => any().prop_map(Event::Lose),
        10 => any().prop_map(Event::Repeat),
        20 => any().prop_map(Event::Start),
        1 => any().prop_map(Event::Kill),
        16 => (any(), any()).prop_map(|(rank, other)| Event::Suspect(rank, other)),
    ];
    check(events, |cluster| {
        cluster.settle();
        let decisions = cluster.ranks.iter().filter_map(|rank| match &rank.ending {
            Some(Ending::Decided(survivors)) => Some(survivors),
            _ => None,
        });
        let decisions: Vec<_> = decisions.collect();
        for survivors in &decisions {
            assert_eq!(survivors, &decisions[0]);
            assert!(2 * survivors.members.len() > cluster.ranks.len());
            assert_eq!(
                Some(survivors.completed),
                survivors.members.iter().map(|&r| 10 + r as u64 % 2).min()
            );
        }
    });
}

#[test]
fn a_living_majority_goes_on_whoever_dies_and_whenever() {
    let events = prop_oneof![
        30 => (0..60_usize).prop_map(Event::Deliver),
        10 => (0..60_usize).prop_map(Event::Repeat),
        30 => (0..60_usize).prop_map(Event::Start),
        1 => (0..60_usize).prop_map(Event::Kill),
    ];
    check(events, |cluster| {
        let (size, was_in_time) = (cluster.ranks.len(), cluster.now < 4000 * MILLISECOND);
        let endings = cluster.settle();
        for ending in endings.iter().filter(|_| was_in_time && 2 * endings.len() > size) {
            let Ending::Decided(survivors) = ending else { panic!("{ending:?}") };
            assert!(
                (0..size)
                    .all(|rank| cluster.dead.contains(&rank) || survivors.members.contains(&rank))
            );
        }
    });
}
