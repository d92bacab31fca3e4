//! Runs a closure on each rank of this process.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use parking_lot::Mutex;
use rankwise_engine::error;

use super::Session;
use crate::{Config, Departure, Error};

/// Deep autograd graphs are walked and dropped by recursion.
const STACK_BYTES: usize = 64 << 20;

/// Starts this process's ranks, calls `body` for each on a thread of its own, and blocks until it can return their
/// results in rank order. It does the work of PyTorch's `mp.spawn` and `init_process_group`, with threads.
///
/// Under a launcher the process has one rank, and otherwise `cluster.world_size` ranks. When `body` returns, its rank
/// is shut down, so ranks that still wait for it get an error.
///
/// It fails if the job cannot start or any `body` fails. The error is the first one that happened, which is usually the
/// cause of the others. A panic becomes [`Error::RankLost`].
pub fn run<T: Send, E: From<Error> + Send>(
    config: &Config,
    body: impl Fn(Session) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let first_error = Mutex::new(None);
    let keep = |error: E| {
        first_error.lock().get_or_insert(error);
    };
    let run_rank = |session: Session| {
        let outcome = match catch_unwind(AssertUnwindSafe(|| body(session.clone()))) {
            Ok(outcome) => outcome.map_err(keep).ok(),
            Err(panic) => {
                let cause = Departure::from_panic(&*panic);
                keep(error::rank_lost(session.rank(), cause.clone()).into());
                session.runtime().abort(cause);
                None
            }
        };
        // The result may hold a handle, which would keep the rank in the job.
        let _ = session.shutdown().wait();
        outcome
    };
    let sessions = Session::start_all(config)?;
    let results: Vec<_> = thread::scope(|scope| {
        let start = |session: Session| {
            let thread = rank_thread(session.rank()).spawn_scoped(scope, || run_rank(session));
            thread.map_err(|error| keep(error::system("start a thread", error).into())).ok()
        };
        let threads: Vec<_> = sessions.into_iter().filter_map(start).collect();
        threads.into_iter().filter_map(|thread| thread.join().ok().flatten()).collect()
    });
    first_error.into_inner().map_or(Ok(results), Err)
}

/// The thread for a rank's own code.
pub(crate) fn rank_thread(rank: usize) -> thread::Builder {
    thread::Builder::new().name(format!("rank-{rank}")).stack_size(STACK_BYTES)
}
