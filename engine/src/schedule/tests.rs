//! Runs schedules on symbols in place of numbers, so a wrong order of reduction shows as text.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::*;

const ELEMENT: usize = 16;

type Message = (Vec<String>, BTreeSet<usize>);

struct Rank {
    memory: [Vec<String>; 3],
    heard_from: BTreeSet<usize>,
    rounds: VecDeque<Round>,
    has_sent: bool,
}

impl Rank {
    fn at(&mut self, span: Span) -> &mut [String] {
        &mut self.memory[span.place as usize][span.start / ELEMENT..][..span.len / ELEMENT]
    }

    /// Runs the next round if its messages have come.
    fn step(&mut self, me: usize, wire: &mut BTreeMap<(usize, usize), VecDeque<Message>>) -> bool {
        let Some(round) = self.rounds.pop_front() else { return false };
        let sends_now = !std::mem::replace(&mut self.has_sent, true);
        for send in round.sends.iter().filter(|_| sends_now) {
            let message = (self.at(send.span).to_vec(), self.heard_from.clone());
            wire.entry((me, send.peer)).or_default().push_back(message);
        }
        let folded = round.operands.iter().filter_map(|source| match source {
            Source::Peer(peer) => Some(*peer),
            Source::Local(_) => None,
        });
        let mut senders = round.receives.iter().map(|receive| receive.peer).chain(folded);
        if senders.any(|peer| wire.entry((peer, me)).or_default().is_empty()) {
            self.rounds.push_front(round);
            return sends_now;
        }
        let mut take = |rank: &mut Self, peer| {
            let (values, heard_from) = wire.get_mut(&(peer, me)).unwrap().pop_front().unwrap();
            rank.heard_from.extend(heard_from);
            values
        };
        for receive in &round.receives {
            let values = take(self, receive.peer);
            self.at(receive.span).clone_from_slice(&values);
        }
        if let Some((from, to)) = round.copy {
            let values = self.at(from).to_vec();
            self.at(to).clone_from_slice(&values);
        }
        if let Some((_, target)) = round.fold {
            let operands = round.operands.iter().map(|source| match *source {
                Source::Local(span) => self.at(span).to_vec(),
                Source::Peer(peer) => take(self, peer),
            });
            let operands: Vec<_> = operands.collect();
            for (index, value) in self.at(target).iter_mut().enumerate() {
                *value = tree(&operands.iter().map(|o| o[index].clone()).collect::<Vec<_>>());
            }
        }
        self.has_sent = false;
        true
    }
}

fn tree(terms: &[String]) -> String {
    if let [term] = terms {
        return term.clone();
    }
    let (left, right) = terms.split_at(1 << (terms.len() - 1).ilog2());
    format!("({}+{})", tree(left), tree(right))
}

fn symbols(rank: usize, len: usize) -> Vec<String> {
    (0..len).map(|index| format!("r{rank}.{index}")).collect()
}

fn shape(kind: CallKind, ranks: usize, len: usize, small_bytes: usize) -> Shape<'static> {
    Shape {
        kind,
        rank: 0,
        ranks,
        root: ranks / 2,
        block: 1,
        ring: false,
        element_size: ELEMENT,
        accumulator_size: ELEMENT,
        len,
        input_parts: Parts::Even(len),
        output_parts: Parts::Even(len),
        tuning: Tuning {
            small_bytes,
            pair_bytes: small_bytes,
            slice_bytes: 64,
            segments_parts: small_bytes == 0,
        },
    }
}

/// Each rank's output, after checking that all finish, hear from all, and leave no message.
fn run(shape: Shape<'_>) -> Vec<Vec<String>> {
    let start = |rank| {
        let (mut schedule, mut rounds) = (Schedule::default(), VecDeque::new());
        schedule.plan(&Shape { rank, ..shape }, 0);
        for segment in 0..schedule.segments {
            schedule.plan(&Shape { rank, ..shape }, segment);
            rounds.extend(schedule.rounds.drain(..schedule.used));
        }
        let memory = [(); 3].map(|()| symbols(rank, shape.len * shape.ranks));
        Rank { memory, heard_from: [rank].into(), rounds, has_sent: false }
    };
    let mut ranks: Vec<_> = (0..shape.ranks).map(start).collect();
    let mut wire = BTreeMap::new();
    while (0..shape.ranks).filter(|&me| ranks[me].step(me, &mut wire)).count() > 0 {}
    assert!(wire.values().all(VecDeque::is_empty), "{shape:?}");
    for rank in &ranks {
        assert!(rank.rounds.is_empty(), "stuck: {shape:?}");
        assert_eq!(rank.heard_from.len(), shape.ranks, "{shape:?}");
    }
    ranks.into_iter().map(|rank| rank.memory[Place::Output as usize].clone()).collect()
}

#[test]
fn the_tree_splits_at_the_largest_power_of_two() {
    let outputs = run(shape(CallKind::AllReduce, 5, 1, 0));
    assert_eq!(outputs[3][0], "(((r0.0+r1.0)+(r2.0+r3.0))+r4.0)");
}

#[test]
fn every_automatic_reduction_evaluates_the_same_tree() {
    for ranks in (1..=21).chain([33, 35]) {
        let terms = |index| (0..ranks).map(|rank| format!("r{rank}.{index}")).collect::<Vec<_>>();
        for (len, small_bytes) in [(3, usize::MAX), (3, 0), (9 * ranks + 1, 0)] {
            let expected: Vec<_> = (0..len).map(|index| tree(&terms(index))).collect();
            for output in run(shape(CallKind::AllReduce, ranks, len, small_bytes)) {
                assert_eq!(output[..len], expected);
            }
            let outputs = run(shape(CallKind::Reduce, ranks, len, small_bytes));
            for (rank, output) in outputs.iter().enumerate() {
                let kept = symbols(rank, len);
                assert_eq!(output[..len], *if rank == ranks / 2 { &expected } else { &kept });
            }
        }
    }
}

#[test]
fn reducing_within_hosts_first_evaluates_the_same_tree() {
    for (ranks, block) in [(4, 2), (6, 2), (12, 4), (14, 2), (24, 8)] {
        assert_eq!(host_block((0..ranks).map(|rank| rank / block)), block);
        for len in [3, 9 * ranks + 1] {
            let by_one_level = shape(CallKind::AllReduce, ranks, len, 0);
            assert_eq!(run(Shape { block, ..by_one_level }), run(by_one_level));
        }
    }
    assert_eq!(
        ["aaaa", "aaab", "aaaaaabb", "abab"].map(|hosts| host_block(hosts.chars())),
        [1, 1, 2, 1]
    );
}

#[test]
fn no_rank_sends_many_small_messages_just_past_a_power_of_two() {
    use CallKind::*;
    for ranks in [129, 131] {
        let small = shape(AllReduce, ranks, 1, usize::MAX);
        let expected = tree(&Vec::from_iter((0..ranks).map(|rank| format!("r{rank}.0"))));
        assert!(run(small).iter().all(|output| output[0] == expected));
        for kind in [AllReduce, Reduce, ReduceScatter, AllGather, Gather, Scatter, Broadcast] {
            for rank in 0..ranks {
                let mut schedule = Schedule::default();
                schedule.plan(&Shape { kind, rank, ..small }, 0);
                let sends = schedule.rounds().iter().flat_map(|round| &round.sends).count();
                assert!(sends <= 3 * 8, "{kind} on rank {rank}: {sends}");
            }
        }
    }
}

#[test]
fn uneven_gathers_and_scatters_are_right_by_doubling_and_directly() {
    for ranks in (1..=19).chain([33, 67]) {
        // Parts of 1, 0 and 3 elements in turn.
        let ends = Vec::from_iter((0..=ranks).map(|rank| rank / 3 * 4 + usize::min(rank % 3, 1)));
        let (parts, part) = (Parts::Offsets(&ends), |rank: usize| ends[rank]..ends[rank + 1]);
        let all = Vec::from_iter((0..ranks).flat_map(|rank| symbols(rank, part(rank).len())));
        let sum = |index| tree(&Vec::from_iter((0..ranks).map(|rank| format!("r{rank}.{index}"))));
        for small_bytes in [0, usize::MAX] {
            let outputs = |kind| {
                let even = shape(kind, ranks, 4, small_bytes);
                run(Shape { input_parts: parts, output_parts: parts, ..even })
            };
            assert!(outputs(CallKind::AllGather).iter().all(|output| output.starts_with(&all)));
            for (rank, output) in outputs(CallKind::Gather).iter().enumerate() {
                let kept = symbols(rank, all.len());
                assert!(output.starts_with(if rank == ranks / 2 { &all } else { &kept }));
            }
            for (rank, output) in outputs(CallKind::Scatter).iter().enumerate() {
                assert!(output.starts_with(&symbols(ranks / 2, all.len())[part(rank)]));
            }
            for (rank, output) in outputs(CallKind::ReduceScatter).iter().enumerate() {
                assert!(output.starts_with(&Vec::from_iter(part(rank).map(sum))));
            }
        }
    }
}

#[test]
fn a_ring_talks_only_to_its_neighbours_and_adds_each_rank_once() {
    for ranks in 2..=9 {
        let ring = Shape { ring: true, ..shape(CallKind::AllReduce, ranks, 50, usize::MAX) };
        let outputs = run(ring);
        assert!(outputs.iter().all(|output| output[..50] == outputs[0][..50]));
        for (index, sum) in outputs[0][..50].iter().enumerate() {
            let mut terms: Vec<_> = sum.split(['(', ')', '+']).filter(|t| !t.is_empty()).collect();
            terms.sort_unstable();
            assert_eq!(terms, (0..ranks).map(|r| format!("r{r}.{index}")).collect::<Vec<_>>());
        }
        for kind in [CallKind::AllReduce, CallKind::AllGather] {
            let mut schedule = Schedule::default();
            schedule.plan(&Shape { kind, ..ring }, 0);
            assert!(schedule.rounds().iter().flat_map(|round| &round.sends).all(|s| s.peer == 1));
        }
    }
}

#[test]
fn every_collective_finishes_and_hears_from_all_ranks_even_when_empty() {
    for &kind in CallKind::ALL.iter().filter(|&&kind| kind <= CallKind::Barrier) {
        for ranks in 1..=18 {
            for (len, ring) in [(0, false), (2, false), (0, true), (2, true)] {
                let outputs = run(Shape { ring, ..shape(kind, ranks, len, 100) });
                if kind == CallKind::Broadcast {
                    assert!(outputs.iter().all(|out| out[..len] == symbols(ranks / 2, len)));
                }
            }
        }
    }
}
