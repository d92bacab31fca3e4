//! A group, with the session that it is of.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rankwise::config::Loader;
use rankwise::{Config, Error, Session};

use crate::call::{self, Call, with_element};
use crate::errors::raise;
use crate::memory::{Lent, Span};
use crate::queued::{self, Completions, Queued};
use crate::{blocking, wait};

/// A tensor is its user's memory and takes none in a queue, so no call is to be refused for its size.
const DEFAULTS: &str = "cluster.backend = 'tcp'\ncollective.max_queued_bytes = '16TiB'";

struct Open {
    group: rankwise::Group,
    session: Session,
}

/// The session ends with its last group.
#[pyclass(frozen, module = "rankwise._native")]
pub(crate) struct Group(Mutex<Option<Arc<Open>>>);

/// The defaults, then the `RANKWISE_` variables, and then each `KEY=VALUE` of `settings`.
fn load(settings: &[String]) -> rankwise::Result<Config> {
    let loader = Loader::new().text(DEFAULTS)?.environment()?;
    settings.iter().try_fold(loader, |loader, setting| loader.set(setting))?.load()
}

/// Starts a session, and gives its world. `meet` gets the `cluster.address` of `settings` and whether they have a
/// token, and gives the further settings by which the ranks find each other.
#[pyfunction]
pub(crate) fn start(
    py: Python<'_>,
    mut settings: Vec<String>,
    meet: &Bound<'_, PyAny>,
) -> PyResult<Group> {
    let own = load(&settings).map_err(|error| raise(py, &error))?.cluster;
    settings.extend(meet.call1((own.address, own.token.is_some()))?.extract::<Vec<String>>()?);
    let config = load(&settings).map_err(|error| raise(py, &error))?;
    let session = wait::block_on(py, Session::start_async(&config))?;
    Ok(Group::of(session.world().clone(), session))
}

fn to_json(value: &impl serde::Serialize) -> PyResult<String> {
    serde_json::to_string(value).map_err(|cause| PyValueError::new_err(cause.to_string()))
}

impl Group {
    fn of(group: rankwise::Group, session: Session) -> Self {
        Self(Mutex::new(Some(Arc::new(Open { group, session }))))
    }

    fn open(&self, py: Python<'_>) -> PyResult<Arc<Open>> {
        let open = self.0.lock().clone();
        open.ok_or_else(|| raise(py, &Error::Closed))
    }
}

#[pymethods]
impl Group {
    /// The job's rank of each member.
    fn members(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        Ok(self.open(py)?.group.members().to_vec())
    }

    /// The fast paths that the job does without.
    fn fallbacks(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        Ok(self.open(py)?.session.fallbacks().to_vec())
    }

    /// A new group of these of the job's ranks. It works after a failure too.
    fn sibling(&self, py: Python<'_>, ranks: Vec<usize>) -> PyResult<Self> {
        let session = self.open(py)?.session.clone();
        Ok(Self::of(session.group(&ranks).map_err(|error| raise(py, &error))?, session))
    }

    fn set_label(&self, py: Python<'_>, label: &str) -> PyResult<()> {
        self.open(py).map(|open| open.group.set_label(label))
    }

    fn set_timeout(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        let Open { group, session } = &*self.open(py)?;
        let changed =
            Open { group: group.with_timeout(call::duration(seconds)?), session: session.clone() };
        if let Some(open) = self.0.lock().as_mut() {
            *open = changed.into();
        }
        Ok(())
    }

    /// The short way for the commonest call.
    fn all_reduce(
        &self,
        py: Python<'_>,
        element: u8,
        address: usize,
        len: usize,
        op: usize,
    ) -> PyResult<()> {
        let (open, op, span): (_, _, Span) = (self.open(py)?, call::op(op)?, (address, len));
        with_element!(element, T, {
            let mut values = Lent::<T>::new(span)?;
            blocking::run(py, &open.group, |it| it.all_reduce(values.as_mut(), op))
        })
    }

    /// Makes a collective, and waits for it.
    fn run(&self, py: Python<'_>, call: Call) -> PyResult<()> {
        let (open, Call(kind, memory, arguments, settings)) = (self.open(py)?, &call);
        let (group, kind) = (settings.apply(&open.group)?, call::kind(*kind)?);
        with_element!(memory.0, T, blocking::collective::<T>(py, &group, kind, (memory, arguments)))
    }

    /// Queues calls. Once all have ended or been refused, `completions` gets `number`, and their memory is free.
    fn queue(
        &self,
        py: Python<'_>,
        calls: &Bound<'_, PyAny>,
        completions: &Completions,
        number: u64,
    ) -> PyResult<Queued> {
        let ready = calls.extract::<Vec<Call>>().and_then(|calls| Ok((calls, self.open(py)?)));
        let (calls, open) = ready.inspect_err(|_| completions.put(number))?;
        let make = |Call(kind, memory, arguments, settings): &Call| {
            let (group, kind) = (settings.apply(&open.group)?, call::kind(*kind)?);
            with_element!(memory.0, T, queued::make::<T>(&group, kind, (memory, arguments)))
        };
        // The earlier calls have their memory already, so a bad one must end with them.
        let made = calls.iter().map(|call| {
            make(call).unwrap_or_else(|problem| {
                open.group.abort(problem);
                let failure = open.group.failure().unwrap_or(Error::Closed);
                Box::pin(std::future::ready(Err(failure)))
            })
        });
        Ok(Queued::new(&open.session, made.collect(), completions, number))
    }

    /// Fails it on all its members, unless it is closed.
    fn abort(&self, reason: &str) {
        let open = self.0.lock().clone();
        open.iter().for_each(|open| open.group.abort(reason));
    }

    /// Takes no more calls. Those that are queued go on.
    fn close(&self, py: Python<'_>) {
        let open = self.0.lock().take();
        py.detach(|| drop(open));
    }

    /// Ends the session, and so all calls of all its groups.
    fn shut_down(&self, py: Python<'_>) {
        let open = self.0.lock().take();
        py.detach(|| drop(open.map(|open| open.session.shutdown().wait())));
    }

    /// As JSON, or as Prometheus's text.
    fn stats(&self, py: Python<'_>, of_all: bool, is_prometheus: bool) -> PyResult<String> {
        let session = &self.open(py)?.session;
        let stats = wait::block_on(py, if of_all { session.all_stats() } else { session.stats() })?;
        if is_prometheus { Ok(stats.to_prometheus()) } else { to_json(&stats) }
    }

    /// A JSON list of each call's record with its line of text.
    fn recent_calls(&self, py: Python<'_>, of_all: bool) -> PyResult<String> {
        let session = &self.open(py)?.session;
        let calls = match of_all {
            true => {
                wait::block_on(py, session.all_recent_calls())?.into_values().flatten().collect()
            }
            false => session.recent_calls(),
        };
        to_json(&Vec::from_iter(calls.iter().map(|call| (call, call.to_string()))))
    }
}
