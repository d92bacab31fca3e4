//! Streams and events. Two streams must not use the same memory unless an event or the host orders them.
//! That is checked with vector clocks, so it does not depend on which stream happened to run first.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::memory::Span;
use crate::{broken, counters, require, setting};

/// How late each piece of work starts.
const DELAY: Duration = Duration::from_micros(30);

/// For each stream, how much of its work comes before some point.
type Clock = BTreeMap<usize, usize>;
type Work = Box<dyn FnOnce() + Send>;

struct Stream {
    gpu: usize,
    /// `None` once it is destroyed.
    queue: Option<Sender<Work>>,
    clock: Clock,
    done: usize,
    /// What comes before each piece of its work that has not ended.
    queued: VecDeque<Arc<Clock>>,
    /// Those that some work may not be ordered after.
    uses: Vec<Use>,
}

/// Memory that work number `place` of a stream uses.
struct Use {
    place: usize,
    clock: Arc<Clock>,
    span: Span,
    is_write: bool,
}

struct State {
    streams: BTreeMap<usize, Stream>,
    events: BTreeMap<usize, Clock>,
    /// The work that the host has seen to end.
    host: Clock,
    last_handle: usize,
    lateness: Lateness,
}

/// Work is held until the host waits for it in the driver, or has queued nothing for a while.
struct Lateness {
    /// That while. Until it is set, `STANDIN_LATE` gives it.
    patience: Option<Duration>,
    last_queued: Option<Instant>,
    /// How much work has been queued in all, and how much of it may run.
    queued: usize,
    released: usize,
    waiting_hosts: usize,
}

static STATE: Mutex<State> = Mutex::new(State {
    streams: BTreeMap::new(),
    events: BTreeMap::new(),
    host: Clock::new(),
    last_handle: 1000,
    lateness: Lateness {
        patience: None,
        last_queued: None,
        queued: 0,
        released: 0,
        waiting_hosts: 0,
    },
});
static PROGRESS: Condvar = Condvar::new();

fn merge(clock: &mut Clock, other: &Clock) {
    for (&stream, &place) in other {
        let seen = clock.entry(stream).or_default();
        *seen = place.max(*seen);
    }
}

fn covers(clock: &Clock, stream: usize, place: usize) -> bool {
    clock.get(&stream).is_some_and(|&seen| seen >= place)
}

impl State {
    fn stream(&mut self, stream: usize) -> &mut Stream {
        let found = self.streams.get_mut(&stream).filter(|stream| stream.queue.is_some());
        found.unwrap_or_else(|| broken("a stream does not exist"))
    }

    fn event(&mut self, event: usize) -> &mut Clock {
        self.events.get_mut(&event).unwrap_or_else(|| broken("an event does not exist"))
    }

    fn has_reached(&self, clock: &Clock) -> bool {
        clock.iter().all(|(stream, &place)| self.streams[stream].done >= place)
    }

    /// Checks and records what the work of `stream` with this `clock` uses.
    fn note(&mut self, stream: usize, clock: &Arc<Clock>, uses: &[(Span, bool)]) {
        let place = clock[&stream];
        for &(span, is_write) in uses {
            for (&other, Stream { uses, .. }) in
                self.streams.iter().filter(|(other, _)| **other != stream)
            {
                let clashes = |used: &Use| {
                    used.span.overlaps(span)
                        && (used.is_write || is_write)
                        && !covers(clock, other, used.place)
                        && !covers(&used.clock, stream, place)
                };
                require(!uses.iter().any(clashes), "a buffer is used again before its event");
            }
            let used = Use { place, clock: clock.clone(), span, is_write };
            self.streams.entry(stream).and_modify(|stream| stream.uses.push(used));
        }
    }

    /// The host has seen `clock` reached, so all later work comes after it.
    fn observe(&mut self, clock: &Clock) {
        merge(&mut self.host, clock);
        let oldest =
            Vec::from_iter(self.streams.values().filter_map(|it| it.queued.front().cloned()));
        for (&handle, stream) in &mut self.streams {
            let clocks = || oldest.iter().map(|it| &**it).chain([&self.host]);
            stream.uses.retain(|used| !clocks().all(|clock| covers(clock, handle, used.place)));
        }
    }
}

pub(crate) fn set_patience(patience: Duration) {
    STATE.lock().lateness.patience = Some(patience);
    PROGRESS.notify_all();
}

/// Blocks a stream until its work of this number may run.
fn await_release(number: usize) {
    let mut state = STATE.lock();
    loop {
        let late = &mut state.lateness;
        let patience = *late
            .patience
            .get_or_insert_with(|| Duration::from_millis(setting("STANDIN_LATE", 0) as u64));
        let left = patience.saturating_sub(late.last_queued.map_or(patience, |it| it.elapsed()));
        if left.is_zero() || late.waiting_hosts > 0 {
            late.released = late.queued;
        }
        if number <= late.released {
            return;
        }
        PROGRESS.wait_for(&mut state, left);
    }
}

/// Blocks the host until `clock` is reached.
fn block(state: &mut MutexGuard<'_, State>, clock: &Clock) {
    state.lateness.waiting_hosts += 1;
    PROGRESS.notify_all();
    PROGRESS.wait_while(state, |state| !state.has_reached(clock));
    state.lateness.waiting_hosts -= 1;
}

pub(crate) fn new_stream(gpu: usize) -> usize {
    let (queue, work) = channel::<Work>();
    std::thread::spawn(|| work.into_iter().for_each(|work| work()));
    let state = &mut *STATE.lock();
    state.last_handle += 1;
    state.streams.insert(
        state.last_handle,
        Stream {
            gpu,
            queue: Some(queue),
            clock: Clock::new(),
            done: 0,
            queued: VecDeque::new(),
            uses: Vec::new(),
        },
    );
    state.last_handle
}

pub(crate) fn drop_stream(stream: usize) {
    STATE.lock().stream(stream).queue = None;
}

/// `uses` says of each span whether it is written.
pub(crate) fn enqueue(
    gpu: usize,
    stream: usize,
    uses: &[(Span, bool)],
    work: impl FnOnce() + Send + 'static,
) {
    enqueue_kernel(gpu, stream, uses, || {
        work();
        Vec::new()
    });
}

/// Does as [`enqueue`] for work that finds more uses as it runs.
pub(crate) fn enqueue_kernel(
    gpu: usize,
    stream: usize,
    uses: &[(Span, bool)],
    work: impl FnOnce() -> Vec<(Span, bool)> + Send + 'static,
) {
    let state = &mut *STATE.lock();
    state.lateness.queued += 1;
    state.lateness.last_queued = Some(Instant::now());
    let (host, number) = (state.host.clone(), state.lateness.queued);
    let own = state.stream(stream);
    require(own.gpu == gpu, "a stream belongs to another GPU");
    merge(&mut own.clock, &host);
    *own.clock.entry(stream).or_default() += 1;
    let (clock, before) = (Arc::new(own.clock.clone()), Arc::new(own.clock.clone()));
    own.queued.push_back(clock.clone());
    let run = move || {
        await_release(number);
        std::thread::sleep(DELAY);
        let uses = work();
        let mut state = STATE.lock();
        state.note(stream, &before, &uses);
        state.streams.entry(stream).and_modify(|stream| {
            stream.done += 1;
            stream.queued.pop_front();
        });
        PROGRESS.notify_all();
    };
    own.queue.iter().zip([run]).for_each(|(queue, run)| queue.send(Box::new(run)).unwrap());
    state.note(stream, &clock, uses);
}

pub(crate) fn new_event() -> usize {
    let state = &mut *STATE.lock();
    state.last_handle += 1;
    state.events.insert(state.last_handle, Clock::new());
    state.last_handle
}

pub(crate) fn drop_event(event: usize) {
    require(STATE.lock().events.remove(&event).is_some(), "an event is destroyed twice");
}

pub(crate) fn record(event: usize, stream: usize) {
    let mut state = STATE.lock();
    *state.event(event) = state.stream(stream).clock.clone();
}

pub(crate) fn is_done(event: usize) -> bool {
    let mut state = STATE.lock();
    let clock = state.event(event).clone();
    let is_done = state.has_reached(&clock);
    if is_done {
        state.observe(&clock);
    }
    is_done
}

pub(crate) fn wait_for(stream: usize) {
    let mut state = STATE.lock();
    let clock = state.stream(stream).clock.clone();
    counters::count(state.stream(stream).gpu, |it| it.waits += 1);
    block(&mut state, &clock);
    state.observe(&clock);
}

pub(crate) fn hold(gpu: usize, stream: usize, event: usize) {
    let mut state = STATE.lock();
    let clock = state.event(event).clone();
    merge(&mut state.stream(stream).clock, &clock);
    drop(state);
    enqueue(gpu, stream, &[], move || {
        PROGRESS.wait_while(&mut STATE.lock(), |state| !state.has_reached(&clock))
    });
}

/// Waits for all that is queued on one GPU, or on all. CUDA only may do so, so it orders nothing.
pub(crate) fn synchronize(gpu: Option<usize>) {
    let mut state = STATE.lock();
    let own = |(&handle, stream): (&usize, &Stream)| Some((handle, *stream.clock.get(&handle)?));
    let clock = state
        .streams
        .iter()
        .filter(|(_, stream)| gpu.is_none_or(|gpu| gpu == stream.gpu))
        .filter_map(own)
        .collect();
    gpu.into_iter().for_each(|gpu| counters::count(gpu, |it| it.waits += 1));
    block(&mut state, &clock);
}

/// Whether work that has not ended uses any of `span`, in a way that `counts`.
fn has_open_use(span: Span, counts: impl Fn(&Use) -> bool) -> bool {
    STATE.lock().streams.values().any(|stream| {
        stream
            .uses
            .iter()
            .any(|used| used.place > stream.done && used.span.overlaps(span) && counts(used))
    })
}

pub(crate) fn is_in_use(span: Span) -> bool {
    has_open_use(span, |_| true)
}

pub(crate) fn is_being_written(span: Span) -> bool {
    has_open_use(span, |used| used.is_write)
}

/// Forgets the uses of memory that has been freed.
pub(crate) fn forget(span: Span) {
    STATE
        .lock()
        .streams
        .values_mut()
        .for_each(|stream| stream.uses.retain(|used| !used.span.overlaps(span)));
}
