//! Streams and events. Two streams must not use the same memory unless an event orders them.

use std::collections::BTreeMap;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::memory::Span;
use crate::{broken, require};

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
}

/// Memory that work number `place` of a stream will use.
struct Use {
    stream: usize,
    place: usize,
    span: Span,
    is_write: bool,
}

struct State {
    streams: BTreeMap<usize, Stream>,
    events: BTreeMap<usize, Clock>,
    uses: Vec<Use>,
    last_handle: usize,
}

static STATE: Mutex<State> = Mutex::new(State {
    streams: BTreeMap::new(),
    events: BTreeMap::new(),
    uses: Vec::new(),
    last_handle: 1000,
});
static PROGRESS: Condvar = Condvar::new();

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
}

pub(crate) fn new_stream(gpu: usize) -> usize {
    let (queue, work) = channel::<Work>();
    std::thread::spawn(|| work.into_iter().for_each(|work| work()));
    let state = &mut *STATE.lock();
    state.last_handle += 1;
    state.streams.insert(
        state.last_handle,
        Stream { gpu, queue: Some(queue), clock: Clock::new(), done: 0 },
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
    let state = &mut *STATE.lock();
    let own = state.stream(stream);
    require(own.gpu == gpu, "a stream belongs to another GPU");
    *own.clock.entry(stream).or_default() += 1;
    let (clock, place) = (own.clock.clone(), own.clock[&stream]);
    let run = move || {
        std::thread::sleep(DELAY);
        work();
        let mut state = STATE.lock();
        state.streams.entry(stream).and_modify(|stream| stream.done = place);
        state.uses.retain(|used| (used.stream, used.place) != (stream, place));
        PROGRESS.notify_all();
    };
    own.queue.iter().zip([run]).for_each(|(queue, run)| queue.send(Box::new(run)).unwrap());
    for &(span, is_write) in uses {
        let is_unordered =
            |used: &&Use| clock.get(&used.stream).is_none_or(|&seen| seen < used.place);
        let clashes = state
            .uses
            .iter()
            .filter(is_unordered)
            .any(|used| used.span.overlaps(span) && (used.is_write || is_write));
        require(!clashes, "a buffer is used again before its event");
        state.uses.push(Use { stream, place, span, is_write });
    }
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
    state.has_reached(&clock)
}

pub(crate) fn hold(gpu: usize, stream: usize, event: usize) {
    let mut state = STATE.lock();
    let clock = state.event(event).clone();
    for (&other, &place) in &clock {
        let seen = state.stream(stream).clock.entry(other).or_default();
        *seen = place.max(*seen);
    }
    drop(state);
    enqueue(gpu, stream, &[], move || {
        PROGRESS.wait_while(&mut STATE.lock(), |state| !state.has_reached(&clock))
    });
}

/// Waits for all that is queued on one GPU, or on all.
pub(crate) fn synchronize(gpu: Option<usize>) {
    let mut state = STATE.lock();
    let own = |(&handle, stream): (&usize, &Stream)| Some((handle, *stream.clock.get(&handle)?));
    let clock = state
        .streams
        .iter()
        .filter(|(_, stream)| gpu.is_none_or(|gpu| gpu == stream.gpu))
        .filter_map(own)
        .collect();
    PROGRESS.wait_while(&mut state, |state| !state.has_reached(&clock));
}
