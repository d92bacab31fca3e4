//! The state of a simulated cluster, and the events that move its time on.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use super::agenda::Agenda;
use super::sockets::{Movement, Sockets, Time};
use super::wires::Wires;
use super::{Fault, FaultKind, Fired, Nanos, Node, Random, Randomness, Topology, nanos};
use crate::call::digest;
use crate::machine::Start;

/// Faults are given by their index.
pub(super) enum Event {
    /// Its sleeper may be gone.
    Timer(Weak<AtomicWaker>),
    Network(Movement),
    FaultBegins(usize),
    FaultEnds(usize),
}

impl From<Movement> for Event {
    fn from(movement: Movement) -> Self {
        Self::Network(movement)
    }
}

/// What the executor must do to a rank's tasks.
pub(super) enum Order {
    Start(usize, Start),
    Crash(usize),
    Pause {
        rank: usize,
        is_for_good: bool,
    },
    Resume(usize),
    /// The next unused node gets a process.
    Join,
}

/// A simulated cluster. Only one thread at a time runs in it, so its lock is never contended.
pub struct World {
    pub(super) topology: Topology,
    seed: u64,
    now: AtomicU64,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    pub(super) agenda: Agenda<Event>,
    pub(super) sockets: Sockets,
    pub(super) orders: Vec<Order>,
    pub(super) entropy: Random,
    pub(super) is_dead: Vec<bool>,
    /// The first rank whose code something outside the simulation has woken.
    pub(super) woken_from_outside: Option<usize>,
    digest: u64,
    /// When the ranks' own code started. Users' times count from there.
    start: Nanos,
    faults: Vec<Fault>,
    active: BTreeSet<usize>,
    fired: Vec<(usize, Fired)>,
    /// How many calls each rank has made, and the faults that wait for a rank's call.
    calls: Vec<usize>,
    triggers: BTreeMap<(usize, usize), Vec<usize>>,
}

/// Each use has its own stream, so that one more fault does not change every packet's jitter.
pub(super) enum Stream {
    Jitter,
    Entropy,
    Faults,
    Scheduling,
}

impl World {
    /// A cluster in which nothing runs yet.
    pub fn new(topology: Topology, seed: u64) -> Arc<Self> {
        let wires = Wires::new(topology.clone(), Random::new(seed, Stream::Jitter as u64));
        let state = State {
            agenda: Agenda::new(),
            sockets: Sockets::new(wires),
            orders: Vec::new(),
            entropy: Random::new(seed, Stream::Entropy as u64),
            is_dead: vec![false; topology.ranks],
            woken_from_outside: None,
            digest: 0,
            start: 0,
            faults: Vec::new(),
            active: BTreeSet::new(),
            fired: Vec::new(),
            calls: vec![0; topology.ranks],
            triggers: BTreeMap::new(),
        };
        Arc::new(Self { topology, seed, now: AtomicU64::new(0), state: Mutex::new(state) })
    }

    /// The process of one rank.
    pub fn node(self: &Arc<Self>, rank: usize) -> Node {
        Node { world: self.clone(), rank }
    }

    /// Makes this moment time 0, and plans the faults. Their ranks must exist.
    pub fn begin(&self, mut faults: Vec<Fault>, randomness: Randomness) {
        randomness.complete(&mut faults, self.topology.ranks, &mut self.random(Stream::Faults));
        let (now, state) = (self.now(), &mut *self.state.lock());
        for (index, fault) in faults.iter().enumerate() {
            match fault.call {
                Some(call) => state.triggers.entry((fault.caller(), call)).or_default().push(index),
                None => state.plan(now, index, fault.at.unwrap_or_default()),
            }
        }
        state.sockets.sent_bytes.fill(0);
        (state.start, state.faults) = (now, faults);
        let at_once = |fault: &Fault| fault.call.is_none() && fault.at == Some(Duration::ZERO);
        for index in 0..state.faults.len() {
            if at_once(&state.faults[index]) {
                state.begin_fault(now, index);
            }
        }
    }

    /// The virtual time since [`begin`](Self::begin).
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.now() - self.state.lock().start)
    }

    /// A digest of every event so far: its moment, its kind, and a packet's connection and size.
    /// Payloads are left out, since a user's values may be random.
    pub fn digest(&self) -> u64 {
        self.state.lock().digest
    }

    /// The faults that have happened.
    pub fn fired(&self) -> Vec<Fired> {
        self.state.lock().fired.iter().map(|(_, fired)| fired.clone()).collect()
    }

    /// The faults that were planned or drawn, and have not happened.
    pub fn missed(&self) -> Vec<Fault> {
        let state = self.state.lock();
        let fired = BTreeSet::from_iter(state.fired.iter().map(|&(index, _)| index));
        (0..)
            .zip(&state.faults)
            .filter(|(index, _)| !fired.contains(index))
            .map(|(_, fault)| fault.clone())
            .collect()
    }

    /// What each rank has put on the network since [`begin`](Self::begin).
    pub fn sent_bytes(&self) -> Vec<u64> {
        self.state.lock().sockets.sent_bytes.clone()
    }

    /// How many control links each rank has opened or accepted.
    pub fn control_links(&self) -> Vec<usize> {
        self.state.lock().sockets.control_links.clone()
    }

    pub(super) fn now(&self) -> Nanos {
        self.now.load(Ordering::Relaxed)
    }

    pub(super) fn random(&self, stream: Stream) -> Random {
        Random::new(self.seed, stream as u64)
    }

    pub(super) fn with_sockets<R>(&self, act: impl FnOnce(&mut Sockets, Time<'_>) -> R) -> R {
        let State { sockets, agenda, .. } = &mut *self.state.lock();
        act(sockets, (self.now(), agenda))
    }

    /// Moves on to the next moment at which anything happens, unless that is more than `limit`
    /// after the start. Says whether it did.
    pub(super) fn advance(&self, limit: Duration) -> bool {
        let state = &mut *self.state.lock();
        let last = state.start.saturating_add(nanos(limit));
        let Some(now) = state.agenda.next_moment().filter(|&next| next <= last) else {
            return false;
        };
        self.now.store(now, Ordering::Relaxed);
        while state.agenda.next_moment() == Some(now)
            && let Some((_, event)) = state.agenda.pop()
        {
            state.handle(now, event);
        }
        true
    }

    /// Counts a call of `rank`, and says whether a fault has happened with it.
    pub(super) fn count_call(&self, rank: usize) -> bool {
        let (now, state) = (self.now(), &mut *self.state.lock());
        let (call, fired_before) = (state.calls[rank], state.fired.len());
        state.calls[rank] += 1;
        for index in state.triggers.remove(&(rank, call)).unwrap_or_default() {
            match state.faults[index].at.unwrap_or_default() {
                Duration::ZERO => state.begin_fault(now, index),
                delay => state.plan(now, index, delay),
            }
        }
        state.fired.len() > fired_before
    }
}

impl State {
    pub(super) fn record(&mut self, now: Nanos, event: impl Hash) {
        self.digest = digest(&(self.digest, now, event));
    }

    /// A fault with no delay is not planned, since it must come before any task that is ready.
    fn plan(&mut self, now: Nanos, index: usize, delay: Duration) {
        if !delay.is_zero() {
            self.agenda.add(now.saturating_add(nanos(delay)), Event::FaultBegins(index));
        }
    }

    fn handle(&mut self, now: Nanos, event: Event) {
        match event {
            Event::Timer(sleeper) => sleeper.upgrade().iter().for_each(|sleeper| sleeper.wake()),
            Event::Network(movement) => {
                self.record(now, movement.summary());
                self.sockets.handle((now, &mut self.agenda), movement);
            }
            Event::FaultBegins(index) => self.begin_fault(now, index),
            Event::FaultEnds(index) => self.end_fault(now, index),
        }
    }

    fn begin_fault(&mut self, now: Nanos, index: usize) {
        let fault = self.faults[index].clone();
        self.record(now, (fault.kind as u64, &fault.ranks));
        self.active.insert(index);
        if let Some(duration) = fault.duration {
            self.agenda.add(now.saturating_add(nanos(duration)), Event::FaultEnds(index));
        }
        let ranks = fault.ranks.iter().copied();
        match fault.kind {
            FaultKind::Crash | FaultKind::Restart => ranks.for_each(|rank| {
                self.is_dead[rank] = true;
                self.sockets.crash((now, &mut self.agenda), rank);
                self.orders.push(Order::Crash(rank));
            }),
            FaultKind::Pause => {
                let is_for_good = fault.duration.is_none();
                self.orders.extend(ranks.map(|rank| Order::Pause { rank, is_for_good }));
            }
            FaultKind::Join => {}
            FaultKind::Slow => self.work_out_slowness(),
            FaultKind::Partition => {
                let mut sides = vec![false; self.is_dead.len()];
                ranks.for_each(|rank| sides[rank] = true);
                self.sockets.cuts.insert(index, sides);
            }
            FaultKind::DropLink => drop(self.sockets.dropped.insert(index, fault.ranks.clone())),
            FaultKind::Heal => {
                self.sockets.cuts.clear();
                self.sockets.dropped.clear();
                self.sockets.release_stalled((now, &mut self.agenda));
            }
        }
        if fault.duration.is_none() {
            self.orders.extend((0..fault.new_processes()).map(|_| Order::Join));
        }
        self.fired.push((index, Fired { time: Duration::from_nanos(now - self.start), fault }));
    }

    fn end_fault(&mut self, now: Nanos, index: usize) {
        self.record(now, index);
        self.active.remove(&index);
        let fault = &self.faults[index];
        match fault.kind {
            FaultKind::Pause => self.orders.extend(fault.ranks.iter().copied().map(Order::Resume)),
            FaultKind::Slow => self.work_out_slowness(),
            FaultKind::Partition | FaultKind::DropLink => {
                self.sockets.cuts.remove(&index);
                self.sockets.dropped.remove(&index);
                self.sockets.release_stalled((now, &mut self.agenda));
            }
            FaultKind::Restart | FaultKind::Join => {
                self.orders.extend((0..fault.new_processes()).map(|_| Order::Join));
            }
            FaultKind::Crash | FaultKind::Heal => {}
        }
    }

    /// Of several that overlap, the worst holds.
    fn work_out_slowness(&mut self) {
        let slowness = &mut self.sockets.wires.slowness;
        slowness.fill(1.0);
        for Fault { ranks, factor, .. } in self.active.iter().map(|&index| &self.faults[index]) {
            for &rank in ranks {
                slowness[rank] = slowness[rank].max(factor.unwrap_or(1.0));
            }
        }
    }
}
