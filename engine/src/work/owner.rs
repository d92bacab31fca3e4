//! The thread that owns a library or a device. Those can only be polled, so it polls all its work.

use std::cell::Cell;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;

use super::{Work, WorkError, WorkState};
use crate::error::{self, Departure};
use crate::machine::Start;
use crate::{Result, wait};

/// A nap between polls is this share of the time waited so far, within the bounds below.
const NAP_DIVISOR: u32 = 200;
const NAPS: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(1)];
const IDLE_NAPS: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(100)];

/// The next call often follows at once, and waking a thread costs more than a small call does.
const LINGER: Duration = Duration::from_micros(100);

/// New work is polled for this long before other threads get the core, since a switch takes microseconds.
const EAGERNESS: Duration = Duration::from_micros(20);

thread_local! {
 static HAS_PROGRESSED: Cell<bool> = const { Cell::new(false) };
}

/// Tells this thread that its work is moving, so that it does not nap.
pub(crate) fn note_progress() {
    HAS_PROGRESSED.set(true);
}

/// How an owner waits.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pace {
    /// How long it polls unfinished work without a nap.
    pub(crate) spin: Duration,
    /// Called now and then while there is no work.
    pub(crate) idle: Option<fn()>,
}

/// The thread ends once this is dropped and its work is done.
pub(crate) struct Owner {
    body: Sender<Start>,
    open_work: Mutex<Result<Vec<Weak<WorkState>>>>,
}

impl Owner {
    pub(crate) fn start(name: String, pace: Pace) -> Result<Self> {
        let (body, arrivals) = crossbeam_channel::unbounded();
        let thread = std::thread::Builder::new().name(name).spawn(move || serve(&arrivals, pace));
        thread.map_err(|error| error::system("start a thread", error))?;
        Ok(Self { body, open_work: Mutex::new(Ok(Vec::new())) })
    }

    /// Runs work whose result nobody needs.
    pub(crate) fn spawn<F: Future<Output = ()> + 'static>(
        &self,
        body: impl FnOnce() -> F + Send + 'static,
    ) {
        // The thread outlives this sender.
        let _ = self.body.send(Box::new(|| Box::pin(async { body().await })));
    }

    /// Runs `body`, which holds its state until it ends.
    pub(crate) fn send<T: Send + 'static>(
        &self,
        body: impl AsyncFnOnce(&WorkState) -> Result<T, WorkError> + Send + 'static,
    ) -> Work<T> {
        let work = Work { work_state: Arc::default(), result: Arc::default() };
        let (work_state, result) = (work.work_state.clone(), work.result.clone());
        match &mut *self.open_work.lock() {
            Ok(open_work) => {
                open_work.retain(|work| work.strong_count() > 0);
                open_work.push(Arc::downgrade(&work_state));
            }
            Err(verdict) => {
                work_state.fail(verdict.clone().into());
                return work;
            }
        }
        self.spawn(async move || {
            let held = work_state.clone();
            let mut body = Box::pin(async move { body(&held).await });
            let outcome = poll_fn(|context| {
                match catch_unwind(AssertUnwindSafe(|| body.as_mut().poll(context))) {
                    Ok(Poll::Pending) if work_state.is_given_up.load(Ordering::Relaxed) => {
                        Poll::Ready(None)
                    }
                    Ok(polled) => polled.map(Some),
                    Err(panic) => {
                        work_state.fail(
                            error::system("use a library", Departure::from_panic(&*panic)).into(),
                        );
                        std::mem::forget(work_state.clone());
                        Poll::Ready(None)
                    }
                }
            });
            match outcome.await {
                Some(Ok(value)) => *result.lock() = Some(value),
                Some(Err(failure)) => work_state.fail(failure),
                None => std::mem::forget(body),
            }
            work_state.sender.wake();
        });
        work
    }

    /// Fails all work, present and future, since the thread may never come back from a call.
    #[cfg(feature = "mpi")]
    pub(crate) fn condemn(&self, verdict: &crate::Error) {
        let open_work = std::mem::replace(&mut *self.open_work.lock(), Err(verdict.clone()));
        for work_state in open_work.iter().flatten().filter_map(Weak::upgrade) {
            work_state.fail(WorkError { error: verdict.clone(), may_be_remote: true });
        }
    }
}

fn serve(arrivals: &Receiver<Start>, Pace { spin, idle }: Pace) {
    wait::mark_as_arbiter();
    let mut tasks = Vec::<LocalBoxFuture<'static, ()>>::new();
    let (mut context, mut last_news) = (Context::from_waker(Waker::noop()), Instant::now());
    loop {
        let waited = last_news.elapsed();
        let nap =
            |[shortest, longest]: [Duration; 2]| (waited / NAP_DIVISOR).clamp(shortest, longest);
        let next = match idle {
            _ if !tasks.is_empty() && waited < spin.min(EAGERNESS) => {
                Err(RecvTimeoutError::Timeout)
            }
            _ if waited < if tasks.is_empty() { spin.min(LINGER) } else { spin } => {
                std::thread::yield_now();
                Err(RecvTimeoutError::Timeout)
            }
            _ if !tasks.is_empty() => arrivals.recv_timeout(nap(NAPS)),
            Some(idle) => arrivals.recv_timeout(nap(IDLE_NAPS)).inspect_err(|_| idle()),
            None => arrivals.recv().map_err(RecvTimeoutError::from),
        };
        match next {
            Err(RecvTimeoutError::Disconnected) if tasks.is_empty() => return,
            Err(RecvTimeoutError::Disconnected) => std::thread::sleep(nap(NAPS)),
            _ => {}
        }
        let before = tasks.len();
        tasks.extend(next.into_iter().chain(arrivals.try_iter()).map(|start| start()));
        let polled = tasks.len();
        tasks.retain_mut(|task| task.as_mut().poll(&mut context).is_pending());
        if HAS_PROGRESSED.take() || polled > before || tasks.len() < polled {
            last_news = Instant::now();
        }
    }
}
