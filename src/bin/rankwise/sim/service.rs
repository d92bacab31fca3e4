//! What each simulated process does under `--membership`: it serves requests, submits some, and leaves.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use futures_util::future::{join, join3};
use rankwise::membership::{Event, Membership, View};
use rankwise::{ElasticSequencer, Group, ReduceOp, Result, Session};
use rankwise_engine::sim::Random;

use super::history::{History, Request};
use super::mix::{Agreed, FIRST_STREAM, Log};

const LANES: usize = 2;
/// In nanoseconds, so that requests meet the faults of the first moments, and also the restarts of seconds later.
const PAUSES: [u64; 2] = [10_000, 2_000_000_000];

/// Each of up to `steps` steps submits two requests. The log counts those that were answered.
pub(super) async fn run(session: Session, seed: u64, steps: usize, history: &History) -> Log {
    let log = RefCell::new(Log::default());
    let gave_up = serve(&session, seed, steps, history, &log).await.err();
    Log { gave_up, ..log.into_inner() }
}

async fn serve(
    session: &Session,
    seed: u64,
    steps: usize,
    history: &History,
    log: &RefCell<Log>,
) -> Result<()> {
    let (rank, epoch) = (session.rank(), Cell::new(0));
    history.started(rank);
    let (membership, view) = Membership::start(session)?;
    let (submitter, sequencer) = ElasticSequencer::new(view, "service", LANES)?;
    let mut events = membership.events();
    let watcher = async {
        while let Some(event) = events.recv().await {
            if let Event::JoinRequested { rank, address, .. } = &event {
                history.invited(*rank, address);
            }
            if let Event::Changed { epoch, members, .. } = event {
                history.agreed(rank, epoch, &members);
                log.borrow_mut().agreed.extend((epoch > 0).then_some(Agreed {
                    members,
                    steps: 0,
                    own_steps: 0,
                }));
            }
        }
    };

    let prepare = async |view: &View| {
        epoch.set(view.epoch());
        history.agreed(rank, view.epoch(), view.group().members());
        view.group().barrier().await
    };
    let handler = async |group: &Group, request: Request| {
        history.ran(rank, epoch.get(), request);
        let sum = group.all_reduce(vec![(rank + request.number) as u64], ReduceOp::Sum).await?;
        if sum
            != [group.members().iter().map(|member| (member + request.number) as u64).sum::<u64>()]
        {
            log.borrow_mut().wrong.push(format!("the sum of {request:?}"));
        }
        Ok(request)
    };

    let mut random = Random::new(seed, FIRST_STREAM + rank as u64);
    let submit = async |number, lane| {
        let request = Request { submitter: rank, number, lane };
        let outcome = submitter.submit_in(lane, request).await;
        log.borrow_mut().steps += usize::from(outcome.is_ok());
        history.answered(request, outcome);
    };
    let client = async {
        for step in 0..1 + random.index(steps) {
            let _ = session
                .sleep(Duration::from_nanos(random.of_any_scale(PAUSES[0], PAUSES[1])))
                .await;
            join(submit(2 * step, random.index(LANES)), submit(2 * step + 1, random.index(LANES)))
                .await;
        }
        membership.leave().await
    };
    let (served, left, ()) = join3(sequencer.serve(prepare, handler), client, watcher).await;
    served.and(left)
}
