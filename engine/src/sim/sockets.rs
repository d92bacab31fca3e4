//! Connections that behave as TCP's do: in order, with a limited window, and stalled by a cut.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice};
use std::task::Waker;

use super::agenda::Agenda;
use super::wires::Wires;
use super::world::Event;
use super::{Nanos, nanos};

/// It is odd, so that messages are split at every alignment.
const PACKET_BYTES: usize = 32_749;
/// What may be unread on a connection, beyond what its path holds in flight.
const BUFFER_BYTES: usize = 256 << 10;
const FIRST_FREE_PORT: u16 = 32_768;

/// One end of a connection. The dialer's is even, and the other is the next number.
pub(super) type EndId = u64;

pub(super) enum Packet {
    /// Asks for the listener on this port.
    Dial(u16),
    Accept,
    Data(Vec<u8>),
    Close,
}

impl Packet {
    fn len(&self) -> usize {
        if let Self::Data(bytes) = self { bytes.len() } else { 0 }
    }
}

/// Each names the sending end.
pub(super) enum Movement {
    /// Its last packet has left, so the next may.
    Left(EndId),
    /// A packet's first bit is at the other host, and its last can be at this moment.
    Reaches(EndId, Packet, Nanos),
    Arrives(EndId, Packet),
}

impl Movement {
    pub(super) fn summary(&self) -> (u8, EndId, usize) {
        match self {
            Self::Left(end) => (0, *end, 0),
            Self::Reaches(end, packet, _) => (1, *end, packet.len()),
            Self::Arrives(end, packet) => (2, *end, packet.len()),
        }
    }
}

#[derive(Default)]
pub(super) struct End {
    /// Its own rank, and its peer's.
    pub(super) ranks: [usize; 2],
    outgoing: VecDeque<Packet>,
    /// How much more it may write before the peer has read.
    room: usize,
    /// It has one packet leaving at a time, so that a host's connections take turns.
    busy_until: Nanos,
    awaits_turn: bool,
    /// These keep jitter from reordering its packets.
    last_reach: Nanos,
    last_arrival: Nanos,
    incoming: VecDeque<u8>,
    pub(super) is_accepted: bool,
    /// Whether a data link has written to it.
    pub(super) carries_data: bool,
    pub(super) peer_has_closed: bool,
    is_closed: bool,
    pub(super) reader: Option<Waker>,
    pub(super) writer: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Backlog {
    pub(super) ends: VecDeque<EndId>,
    pub(super) waker: Option<Waker>,
}

pub(super) struct Sockets {
    pub(super) wires: Wires,
    pub(super) ends: BTreeMap<EndId, End>,
    /// By rank and port.
    pub(super) listeners: BTreeMap<(usize, u16), Backlog>,
    /// Each cut, by its fault, with the side that each rank is on.
    pub(super) cuts: BTreeMap<usize, Vec<bool>>,
    /// The two ranks of each fault that drops their data links.
    pub(super) dropped: BTreeMap<usize, Vec<usize>>,
    /// What each rank has put on the wires.
    pub(super) sent_bytes: Vec<u64>,
    /// How many control links each rank has opened or accepted.
    pub(super) control_links: Vec<usize>,
    stalled: Vec<Movement>,
    next_end: EndId,
}

/// The present moment, and where later events go.
pub(super) type Time<'a> = (Nanos, &'a mut Agenda<Event>);

fn wake(waker: &mut Option<Waker>) {
    waker.take().into_iter().for_each(Waker::wake);
}

impl Sockets {
    pub(super) fn new(wires: Wires) -> Self {
        Self {
            sent_bytes: vec![0; wires.topology.ranks],
            control_links: vec![0; wires.topology.ranks],
            wires,
            ends: BTreeMap::new(),
            listeners: BTreeMap::new(),
            cuts: BTreeMap::new(),
            dropped: BTreeMap::new(),
            stalled: Vec::new(),
            next_end: 0,
        }
    }

    /// Port 0 takes a free one.
    pub(super) fn listen(&mut self, rank: usize, port: u16) -> io::Result<u16> {
        let mut ports = if port == 0 { FIRST_FREE_PORT..=u16::MAX } else { port..=port };
        let port = ports.find(|&port| !self.listeners.contains_key(&(rank, port)));
        let port = port.ok_or(io::ErrorKind::AddrInUse)?;
        self.listeners.insert((rank, port), Backlog::default());
        Ok(port)
    }

    pub(super) fn stop_listening(&mut self, (now, agenda): Time<'_>, rank: usize, port: u16) {
        let backlog = self.listeners.remove(&(rank, port)).unwrap_or_default();
        backlog.ends.into_iter().for_each(|id| self.close((now, agenda), id));
    }

    pub(super) fn dial(&mut self, time: Time<'_>, [from, to]: [usize; 2], port: u16) -> EndId {
        let (id, path) = (self.next_end, self.wires.topology.path([from, to]));
        self.next_end += 2;
        let round_trip = 2 * u128::from(nanos(path.latency + path.jitter));
        let in_flight = round_trip.saturating_mul(path.bits_per_second.into()) / 8_000_000_000;
        let room = BUFFER_BYTES + in_flight.min(1 << 30) as usize;
        self.ends.insert(id, End { ranks: [from, to], room, ..End::default() });
        self.ends.insert(id + 1, End { ranks: [to, from], room, ..End::default() });
        self.send(time, id, Packet::Dial(port));
        id
    }

    /// Takes as much as there is room for, which may be nothing.
    pub(super) fn write(
        &mut self,
        time: Time<'_>,
        id: EndId,
        parts: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        let end = self.ends.get_mut(&id).filter(|end| !end.is_closed && !end.peer_has_closed);
        let end = end.ok_or(io::ErrorKind::BrokenPipe)?;
        let room_before = end.room;
        for part in parts {
            let mut part = &part[..part.len().min(end.room)];
            end.room -= part.len();
            if let Some(Packet::Data(last)) = end.outgoing.back_mut() {
                let fitting;
                (fitting, part) = part.split_at(part.len().min(PACKET_BYTES - last.len()));
                last.extend_from_slice(fitting);
            }
            end.outgoing.extend(part.chunks(PACKET_BYTES).map(|bytes| Packet::Data(bytes.into())));
        }
        let written = room_before - end.room;
        self.pump(time, id);
        Ok(written)
    }

    /// `None` at the end of the stream, and 0 while nothing has come.
    pub(super) fn read(&mut self, id: EndId, into: &mut [u8]) -> Option<usize> {
        let end = self.ends.get_mut(&id).filter(|end| !end.is_closed)?;
        if end.incoming.is_empty() {
            return (!end.peer_has_closed).then_some(0);
        }
        let len = io::Read::read(&mut end.incoming, into).ok()?;
        if let Some(peer) = self.ends.get_mut(&(id ^ 1)) {
            peer.room += len;
            wake(&mut peer.writer);
        }
        Some(len)
    }

    /// What was written still goes out, and the peer then sees the end.
    pub(super) fn close(&mut self, time: Time<'_>, id: EndId) {
        let Some(end) = self.ends.get_mut(&id).filter(|end| !end.is_closed) else { return };
        (end.is_closed, end.incoming) = (true, VecDeque::new());
        if self.ends.get(&(id ^ 1)).is_some_and(|peer| peer.is_closed) {
            self.ends.remove(&id);
            self.ends.remove(&(id ^ 1));
        } else {
            self.send(time, id, Packet::Close);
        }
    }

    pub(super) fn crash(&mut self, (now, agenda): Time<'_>, rank: usize) {
        self.listeners.retain(|&(owner, _), _| owner != rank);
        let own = self.ends.iter_mut().filter(|(_, end)| end.ranks[0] == rank).map(|(&id, end)| {
            end.outgoing.retain(|packet| matches!(packet, Packet::Close));
            id
        });
        Vec::from_iter(own).into_iter().for_each(|id| self.close((now, agenda), id));
    }

    /// Tries again the packets that a cut has stopped.
    pub(super) fn release_stalled(&mut self, (now, agenda): Time<'_>) {
        for movement in std::mem::take(&mut self.stalled) {
            self.handle((now, agenda), movement);
        }
    }

    pub(super) fn handle(&mut self, (now, agenda): Time<'_>, movement: Movement) {
        let Some(end) = self.ends.get_mut(&movement.summary().1) else { return };
        let [from, to] = end.ranks;
        let is_between = |ranks: &Vec<usize>| ranks.contains(&from) && ranks.contains(&to);
        let is_cut = self.cuts.values().any(|side| side[from] != side[to])
            || end.carries_data && self.dropped.values().any(is_between);
        match movement {
            Movement::Left(id) => {
                end.awaits_turn = false;
                self.pump((now, agenda), id);
            }
            Movement::Reaches(..) if is_cut => {
                self.stalled.push(movement);
            }
            Movement::Reaches(id, packet, last_bit) => {
                let arrival = self.wires.arrive(now, end.ranks, packet.len(), last_bit);
                end.last_arrival = end.last_arrival.max(arrival);
                agenda.add(end.last_arrival, Movement::Arrives(id, packet));
            }
            Movement::Arrives(id, packet) => self.receive((now, agenda), id ^ 1, packet),
        }
    }

    fn receive(&mut self, time: Time<'_>, id: EndId, packet: Packet) {
        let Some(end) = self.ends.get_mut(&id).filter(|end| !end.is_closed) else { return };
        match packet {
            Packet::Dial(port) => {
                let Some(backlog) = self.listeners.get_mut(&(end.ranks[0], port)) else {
                    return self.close(time, id);
                };
                backlog.ends.push_back(id);
                wake(&mut backlog.waker);
                return self.send(time, id, Packet::Accept);
            }
            Packet::Accept => end.is_accepted = true,
            Packet::Data(bytes) if end.incoming.is_empty() => end.incoming = bytes.into(),
            Packet::Data(bytes) => end.incoming.extend(bytes),
            Packet::Close => {
                end.peer_has_closed = true;
                wake(&mut end.writer);
            }
        }
        wake(&mut end.reader);
    }

    fn send(&mut self, time: Time<'_>, id: EndId, packet: Packet) {
        let Some(end) = self.ends.get_mut(&id) else { return };
        end.outgoing.push_back(packet);
        self.pump(time, id);
    }

    fn pump(&mut self, (now, agenda): Time<'_>, id: EndId) {
        let Some(end) = self.ends.get_mut(&id).filter(|end| !end.awaits_turn) else { return };
        if let Some(packet) = end.outgoing.pop_front_if(|_| now >= end.busy_until) {
            let flight = self.wires.depart(now, end.ranks, packet.len());
            self.sent_bytes[end.ranks[0]] += packet.len() as u64;
            (end.busy_until, end.last_reach) = (flight.left, end.last_reach.max(flight.first_bit));
            agenda.add(end.last_reach, Movement::Reaches(id, packet, flight.last_bit));
        }
        if !end.outgoing.is_empty() {
            end.awaits_turn = true;
            agenda.add(end.busy_until, Movement::Left(id));
        }
    }
}
