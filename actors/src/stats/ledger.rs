//! One rank's counts and recent calls. Any thread can read it, however stuck the rank's groups are.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rankwise_engine::Error;
use rankwise_engine::call::CallKind;
use rankwise_engine::machine::Machine;
use rankwise_engine::transport::Traffic;

use super::entry::Entry;
use super::failures::Writes;
use super::trace::{Event, Track};
use super::{
    Account, Activity, CallRecord, CallStats, ComputeStats, Ending, NewCall, OpenCall, Place,
    RankStats, TransferStats,
};

/// Beyond this many labels of groups, or names of spans, new ones are counted as [`OTHER`].
const MAX_NAMES: usize = 256;
const OTHER: &str = "other";

/// What a rank keeps beside its counts.
#[derive(Clone, Debug)]
pub struct Retention {
    /// How many ended calls the record of recent calls shows.
    pub recent_calls: usize,
    /// How many calls, and how many spans, a trace shows.
    pub trace_events: usize,
    /// Where the recent calls are written when a group fails.
    pub failure_dir: Option<PathBuf>,
}

#[derive(Default)]
struct Counters {
    labels: Vec<String>,
    /// By account, and then by kind.
    counts: Vec<[Option<Box<CallStats>>; CallKind::ALL.len()]>,
    /// All counts but those of calls.
    rest: RankStats,
    next_serial: u64,
    /// One that ends stays in its place, since moving it would slow the smallest calls.
    entries: Vec<Entry>,
    /// The keys of those that have ended and are still shown, the oldest first.
    ended: VecDeque<usize>,
    /// The keys of the other ended ones, whose places new calls take.
    forgotten: Vec<usize>,
    spans: VecDeque<Event>,
}

/// One rank's counts and recent calls. Its moments are those of the rank's [`Machine`].
pub struct Ledger {
    pub(super) rank: usize,
    pub(super) machine: Machine,
    pub(super) retention: Retention,
    pub(super) writes: Writes,
    counters: Mutex<Counters>,
}

impl Ledger {
    /// An empty ledger.
    pub fn new(rank: usize, machine: Machine, retention: Retention) -> Arc<Self> {
        Arc::new(Self {
            rank,
            machine,
            retention,
            writes: Writes::default(),
            counters: Mutex::default(),
        })
    }

    /// The account of the groups with this label.
    pub fn account(&self, label: &str) -> Account {
        let Counters { labels, counts, .. } = &mut *self.counters.lock();
        let find = |label| labels.iter().position(|known| known == label);
        let label = if labels.len() < MAX_NAMES || find(label).is_some() { label } else { OTHER };
        Account(find(label).unwrap_or_else(|| {
            labels.push(label.to_owned());
            counts.push(Default::default());
            labels.len() - 1
        }))
    }

    /// Enters a call.
    #[inline(always)]
    pub fn open(&self, call: NewCall) -> OpenCall {
        self.counters.lock().open(call)
    }

    /// Enters and counts a call that has ended.
    #[inline(always)]
    pub(crate) fn record(&self, call: NewCall, ending: Ending<'_>) {
        if let Some(mut counters) = self.writable() {
            let call = counters.open(call);
            self.close_in(&mut counters, call, ending);
        }
    }

    /// Counts a call that never started.
    #[cold]
    pub(crate) fn refuse(&self, call: OpenCall, error: &Error) {
        let (ended, waited, traffic) = (self.machine.now(), Duration::ZERO, Traffic::default());
        self.close(call, Ending { started: None, ended, waited, traffic, error: Some(error) });
    }

    /// Counts a call.
    #[inline(always)]
    pub fn close(&self, call: OpenCall, ending: Ending<'_>) {
        if let Some(mut counters) = self.writable() {
            self.close_in(&mut counters, call, ending);
        }
    }

    #[inline(always)]
    fn close_in(
        &self,
        counters: &mut Counters,
        OpenCall(key): OpenCall,
        Ending { started, ended, waited, traffic, error }: Ending<'_>,
    ) {
        let Counters { entries, counts, ended: keys, forgotten, .. } = counters;
        // A long queue that fails must not push the cause out of the record.
        let never_ran = |last: &Entry| last.started.is_none() && last.error.as_deref() == error;
        let is_repeat = started.is_none() && keys.back().is_some_and(|&it| never_ran(&entries[it]));
        let Some(entry) = entries.get_mut(key) else { return };
        let NewCall { account, kind, bytes, made, is_idle, .. } = entry.call;
        let counts = counts[account.0][kind as usize].get_or_insert_default();
        counts.sent_bytes += traffic.sent;
        counts.received_bytes += traffic.received;
        if let Some(error) = error {
            counts.failures += 1;
            entry.error = Some(Box::new(error.clone()));
        } else {
            counts.calls += 1;
            counts.bytes += bytes as u64;
            entry.waiting_for.clear();
        }
        if !is_idle {
            let queued = started.unwrap_or(ended).saturating_sub(made);
            counts.queue_time = counts.queue_time.saturating_add(queued);
            if !waited.is_zero() {
                counts.wait_time = counts.wait_time.saturating_add(waited);
            }
            if error.is_none() {
                counts.latency.record(ended.saturating_sub(made));
            }
        }
        (entry.started, entry.ended) = (started, Some(ended));
        let Retention { recent_calls, trace_events, .. } = self.retention;
        let limit = recent_calls.max(trace_events);
        if let Some(key) = if is_repeat { Some(key) } else { keep(keys, key, limit) } {
            forgotten.push(key);
        }
    }

    /// Shows a collective as running. That is left until it takes long, to spare the short ones.
    pub(crate) fn show_running(
        &self,
        call: &OpenCall,
        started: Option<Duration>,
        awaited: &[usize],
    ) {
        if let Some(entry) =
            self.writable().as_mut().and_then(|counters| counters.entries.get_mut(call.0))
        {
            entry.started = started;
            awaited.clone_into(&mut entry.waiting_for);
        }
    }

    pub(crate) fn count_wait(&self, peers: &[usize], time: Duration) {
        let Some(mut counters) = self.writable() else { return };
        for &peer in peers {
            let total = counters.rest.waited_for.entry(peer).or_default();
            *total = total.saturating_add(time / peers.len() as u32);
        }
    }

    pub(crate) fn count_groups(&self, change: isize) {
        let open = &mut self.counters.lock().rest.open_groups;
        *open = open.saturating_add_signed(change);
    }

    pub(super) fn count_span(&self, activity: &Activity, start: Duration, time: Duration) {
        let Some(mut counters) = self.writable() else { return };
        let (track, name, bytes) = match activity {
            Activity::Compute(name) => {
                let compute = &mut counters.rest.compute;
                let is_kept = compute.len() < MAX_NAMES || compute.contains_key(name);
                let key = if is_kept { name } else { OTHER };
                compute.entry(key.to_owned()).or_default().add(&ComputeStats { spans: 1, time });
                (Track::Compute, name.as_str(), None)
            }
            &Activity::Transfer(direction, bytes) => {
                let one = TransferStats { transfers: 1, bytes: bytes as u64, time };
                counters.rest.transfers.entry(direction).or_default().add(&one);
                (Track::Transfers, direction.name(), Some(bytes))
            }
            &Activity::DiskRead(bytes) | &Activity::DiskWrite(bytes) => {
                let (name, moved) = match activity {
                    Activity::DiskRead(_) => ("disk-read", &mut counters.rest.offload.disk_reads),
                    _ => ("disk-write", &mut counters.rest.offload.disk_writes),
                };
                moved.add(&TransferStats { transfers: 1, bytes: bytes as u64, time });
                (Track::Transfers, name, Some(bytes))
            }
        };
        let event = Event { bytes, ..Event::new(track, name.to_owned(), start, time) };
        keep(&mut counters.spans, event, self.retention.trace_events);
    }

    /// Counts a wait for weights, which may have been asked for ahead of their use.
    pub fn count_fetch(&self, was_prefetched: bool, stall: Duration) {
        let Some(mut counters) = self.writable() else { return };
        let offload = &mut counters.rest.offload;
        *if was_prefetched { &mut offload.prefetch_hits } else { &mut offload.prefetch_misses } +=
            1;
        offload.stall_time += stall;
    }

    /// Counts a wait for any other transfer.
    pub fn count_stall(&self, stall: Duration) {
        self.writable()
            .into_iter()
            .for_each(|mut counters| counters.rest.offload.stall_time += stall);
    }

    /// Replaces the counts of an elastic run.
    pub fn set_elastic(&self, stats: super::ElasticStats) {
        self.writable().into_iter().for_each(|mut counters| counters.rest.elastic = stats);
    }

    pub(crate) fn raise_peak(&self, tier: crate::offload::Tier, bytes: usize) {
        let Some(mut counters) = self.writable() else { return };
        let peak = counters.rest.offload.peak_bytes.entry(tier).or_default();
        *peak = (*peak).max(bytes as u64);
    }

    /// The counts so far.
    pub fn stats(&self) -> RankStats {
        let counters = self.counters.lock();
        let open_calls = counters.entries.len() - counters.ended.len() - counters.forgotten.len();
        let mut stats = RankStats { open_calls, ..counters.rest.clone() };
        for (label, counts) in counters.labels.iter().zip(&counters.counts) {
            for (&kind, calls) in CallKind::ALL.iter().zip(counts) {
                if let Some(calls) = calls {
                    stats.groups.entry(label.clone()).or_default().insert(kind, (**calls).clone());
                }
            }
        }
        stats
    }

    /// The last calls that have ended, and then the oldest of those that have not.
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        let (counters, limit) = (self.counters.lock(), self.retention.recent_calls);
        let now = self.machine.now();
        let ended = counters.last_ended(limit);
        // One group's long queue must not hide what another is stuck in.
        let (running, queued) =
            (|e: &&Entry| e.started.is_some(), |e: &&Entry| e.started.is_none());
        let open = [running, queued].map(|is| counters.open_calls().filter(is).take(limit));
        let record = |entry: &Entry| entry.record(self.rank, &counters.labels, now);
        ended.chain(open.into_iter().flatten()).map(record).collect()
    }

    pub(super) fn events(&self) -> Vec<Event> {
        let (counters, limit) = (self.counters.lock(), self.retention.trace_events);
        let now = self.machine.now();
        let ended = counters.last_ended(limit);
        let calls = ended.chain(counters.open_calls().take(limit)).filter_map(|entry| {
            let (record, started) =
                (entry.record(self.rank, &counters.labels, now), entry.started?);
            Some(Event::of_call(record, started, started.saturating_sub(entry.call.made)))
        });
        calls.chain(counters.spans.iter().cloned()).collect()
    }

    /// A simulated crash still runs destructors, which a real one would not.
    #[inline]
    fn writable(&self) -> Option<MutexGuard<'_, Counters>> {
        (!self.machine.has_crashed()).then(|| self.counters.lock())
    }
}

impl Counters {
    #[inline(always)]
    fn open(&mut self, call: NewCall) -> OpenCall {
        // Sends and receives have no turn to wait for.
        let started = matches!(call.place, Place::Tagged(..)).then_some(call.made);
        let Self { entries, forgotten, next_serial, .. } = self;
        *next_serial += 1;
        let Some(key) = forgotten.pop() else {
            let (serial, waiting_for) = (*next_serial, Vec::new());
            entries.push(Entry { serial, call, started, ended: None, waiting_for, error: None });
            return OpenCall(entries.len() - 1);
        };
        let entry = &mut entries[key];
        (entry.serial, entry.started, entry.ended, entry.error) =
            (*next_serial, started, None, None);
        entry.call = call;
        entry.waiting_for.clear();
        OpenCall(key)
    }

    fn last_ended(&self, limit: usize) -> impl Iterator<Item = &Entry> {
        self.ended.iter().skip(self.ended.len().saturating_sub(limit)).map(|&it| &self.entries[it])
    }

    /// The oldest first.
    fn open_calls(&self) -> impl Iterator<Item = &Entry> {
        let mut open = Vec::from_iter(self.entries.iter().filter(|entry| entry.ended.is_none()));
        open.sort_unstable_by_key(|entry| entry.serial);
        open.into_iter()
    }
}

/// Gives the item that no longer fits.
fn keep<T>(ring: &mut VecDeque<T>, item: T, limit: usize) -> Option<T> {
    if limit == 0 {
        return Some(item);
    }
    let oldest = if ring.len() >= limit { ring.pop_front() } else { None };
    ring.push_back(item);
    oldest
}
