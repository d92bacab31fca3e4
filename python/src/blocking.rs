//! Calls that run on the caller's thread, which is the fastest way.

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rankwise::{Blocking, Element, Group};

use crate::call::{self, Arguments, Kind, Memory};
use crate::errors::raise;
use crate::memory::Lent;

/// Runs `call` without the GIL. An exception from a signal's handler aborts the group, since the call must let go
/// of its tensors before that can be raised.
pub(crate) fn run(
    py: Python<'_>,
    group: &Group,
    call: impl FnOnce(Blocking<'_>) -> rankwise::Result<()> + Send,
) -> PyResult<()> {
    let interruption = Mutex::new(None);
    let check = || {
        if let Some(Err(exception)) = Python::try_attach(|py| py.check_signals()) {
            interruption.lock().get_or_insert(exception);
            group.abort("a signal has interrupted its call");
        }
    };
    let outcome = py.detach(|| call(group.blocking().checking(&check)));
    interruption.into_inner().map_or_else(|| outcome.map_err(|error| raise(py, &error)), Err)
}

pub(crate) fn collective<T: Element>(
    py: Python<'_>,
    group: &Group,
    kind: Kind,
    (Memory(_, input, output), Arguments(op, root, _, counts)): (&Memory, &Arguments),
) -> PyResult<()> {
    let (input, mut output) = (Lent::<T>::new(*input)?, Lent::<T>::new(*output)?);
    let (input, output, op, root) =
        (input.as_ref(), output.as_mut(), call::op(*op)?, root.unwrap_or(0));
    match (kind, counts) {
        (Kind::AllReduce, _) => run(py, group, |it| it.all_reduce(output, op)),
        (Kind::Reduce, _) => run(py, group, |it| it.reduce(output, op, root)),
        (Kind::Broadcast, _) => run(py, group, |it| it.broadcast(output, root)),
        (Kind::AllGather, None) => run(py, group, |it| it.all_gather(input, output)),
        (Kind::AllGather, Some([_, counts])) => {
            run(py, group, |it| it.all_gather_uneven(input, output, counts))
        }
        (Kind::ReduceScatter, None) => run(py, group, |it| it.reduce_scatter(input, output, op)),
        (Kind::ReduceScatter, Some([counts, _])) => {
            run(py, group, |it| it.reduce_scatter_uneven(input, output, counts, op))
        }
        (Kind::AllToAll, None) => run(py, group, |it| it.all_to_all(input, output)),
        (Kind::AllToAll, Some([sent, received])) => {
            run(py, group, |it| it.all_to_all_uneven(input, sent, output, received))
        }
        (Kind::Gather, _) => run(py, group, |it| it.gather(input, output, root)),
        (Kind::Scatter, _) => run(py, group, |it| it.scatter(input, output, root)),
        (Kind::Barrier, _) => run(py, group, |it| it.barrier()),
        (Kind::SendPart | Kind::ReceivePart | Kind::Send | Kind::Receive, _) => {
            Err(PyValueError::new_err("sends and receives must be queued"))
        }
    }
}
