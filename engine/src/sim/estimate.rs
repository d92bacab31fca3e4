//! Times a collective by running its schedules on the wires, with sizes in place of payloads.

use std::collections::HashMap;
use std::time::Duration;

use super::agenda::Agenda;
use super::wires::Wires;
use super::{Nanos, Random, Topology};
use crate::call::CallKind;
use crate::schedule::{Parts, Schedule, Shape, Source, host_block};
use crate::transport::mesh::NETWORK;
use crate::transport::stream::HEADER_BYTES;

/// Ranks are `[from, to]`.
enum Event {
    /// All that a rank sends in its round has left.
    Sent(usize),
    Reaches {
        ranks: [usize; 2],
        bytes: usize,
        last_bit: Nanos,
    },
    Arrives([usize; 2]),
}

#[derive(Default)]
struct Place {
    schedule: Schedule,
    segment: usize,
    next_round: usize,
    /// The messages that its round still needs, and one more until its own have left.
    awaited: usize,
}

struct Run {
    shape: Shape<'static>,
    wires: Wires,
    agenda: Agenda<Event>,
    places: Vec<Place>,
    /// For each pair, the messages that have come less those that were asked for. It is only ever
    /// looked up, so its order cannot matter.
    surplus: HashMap<[usize; 2], i32>,
}

/// How long all ranks take for a call whose whole buffer has `elements` values of `f32`, on links that are
/// already open.
pub fn collective_time(
    topology: Topology,
    seed: u64,
    kind: CallKind,
    elements: usize,
    ring: bool,
) -> Duration {
    let ranks = topology.ranks;
    let shape = Shape {
        kind,
        rank: 0,
        ranks,
        root: 0,
        block: host_block((0..ranks).map(|rank| topology.host_of(rank))),
        ring,
        element_size: size_of::<f32>(),
        accumulator_size: size_of::<f32>(),
        len: elements,
        input_parts: Parts::Even(elements / ranks),
        output_parts: Parts::Even(elements / ranks),
        tuning: NETWORK,
    };
    let mut run = Run {
        shape,
        wires: Wires::new(topology, Random::new(seed, 0)),
        agenda: Agenda::new(),
        places: std::iter::repeat_with(Place::default).take(ranks).collect(),
        surplus: HashMap::new(),
    };
    for rank in 0..ranks {
        run.places[rank].schedule.plan(&Shape { rank, ..shape }, 0);
        run.start_round(0, rank);
    }
    let mut end = 0;
    while let Some((now, event)) = run.agenda.pop() {
        run.handle(now, event);
        end = now;
    }
    Duration::from_nanos(end)
}

impl Run {
    fn handle(&mut self, now: Nanos, event: Event) {
        let rank = match event {
            Event::Reaches { ranks, bytes, last_bit } => {
                let arrival = self.wires.arrive(now, ranks, bytes, last_bit);
                return self.agenda.add(arrival, Event::Arrives(ranks));
            }
            Event::Arrives(ranks) if settle(&mut self.surplus, ranks, 1) > 0 => return,
            Event::Arrives([_, rank]) | Event::Sent(rank) => rank,
        };
        self.places[rank].awaited -= 1;
        if self.places[rank].awaited == 0 {
            self.start_round(now, rank);
        }
    }

    fn start_round(&mut self, now: Nanos, rank: usize) {
        let place = &mut self.places[rank];
        if place.next_round == place.schedule.rounds().len()
            && place.segment + 1 < place.schedule.segments
        {
            (place.segment, place.next_round) = (place.segment + 1, 0);
            place.schedule.plan(&Shape { rank, ..self.shape }, place.segment);
        }
        let Some(round) = place.schedule.rounds().get(place.next_round) else { return };
        let mut sent = now;
        for send in &round.sends {
            let (ranks, bytes) = ([rank, send.peer], HEADER_BYTES + send.span.len);
            let flight = self.wires.depart(now, ranks, bytes);
            let last_bit = flight.last_bit;
            self.agenda.add(flight.first_bit, Event::Reaches { ranks, bytes, last_bit });
            sent = sent.max(flight.left);
        }
        self.agenda.add(sent, Event::Sent(rank));
        let folded = round.operands.iter().filter_map(|source| match *source {
            Source::Peer(peer) => Some(peer),
            Source::Local(_) => None,
        });
        let senders = round.receives.iter().map(|receive| receive.peer).chain(folded);
        let missing = senders.filter(|&peer| settle(&mut self.surplus, [peer, rank], -1) < 0);
        (place.awaited, place.next_round) = (1 + missing.count(), place.next_round + 1);
    }
}

fn settle(surplus: &mut HashMap<[usize; 2], i32>, ranks: [usize; 2], change: i32) -> i32 {
    let count = surplus.remove(&ranks).unwrap_or(0) + change;
    surplus.extend((count != 0).then_some((ranks, count)));
    count
}
