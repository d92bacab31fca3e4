//! The sequencer that outlives a group. `rankwise sim --membership` checks its order under random faults.

use std::cell::Cell;
use std::pin::pin;

use futures_util::future::{join, join_all, select};
use rankwise::membership::{Membership, View};
use rankwise::sim::Fault;
use rankwise::{ElasticSequencer, Error, Group};

use super::{SECOND, job, story};
use crate::support::{assert_says, simulate};

#[test]
fn lanes_run_side_by_side_each_with_its_own_handler() {
    let report = simulate(job(2, 1), async |session| {
        let (membership, view) = Membership::start(&session).unwrap();
        assert_says(
            ElasticSequencer::<(), ()>::new(view.clone(), "none", 0).unwrap_err(),
            &["from 1 to 256"],
        );
        let (submitter, sequencer) = ElasticSequencer::new(view, "work", 3).unwrap();
        let (session, mut count) = (&session, 0);
        let handler = async move |group: &Group, (): ()| {
            count += 1;
            session.sleep(SECOND).await?;
            group.barrier().await.map(|()| count)
        };
        let client = async {
            let answers = join_all((0..6 * session.rank()).map(|_| submitter.submit(()))).await;
            let time = session.elapsed();
            membership.leave().await.unwrap();
            (answers, time)
        };
        let (served, outcome) = join(sequencer.serve(async |_| Ok(()), handler), client).await;
        let late = submitter.submit(()).await;
        assert!(matches!(late, Err(Error::Interrupted { may_have_run: false, .. })), "{late:?}");
        served.map(|()| outcome).unwrap()
    });
    let (answers, time) = report.outcomes[1].returned().unwrap();
    assert_eq!((&answers[..], time.as_secs()), (&[1, 1, 1, 2, 2, 2].map(Ok)[..], 2));
}

#[test]
fn a_running_request_may_have_run_and_a_waiting_one_runs_in_the_next_view() {
    let report = simulate(job(3, 2).fault(Fault::crash(2).at(3 * SECOND / 2)), async |session| {
        let (membership, view) = Membership::start(&session).unwrap();
        let (submitter, sequencer) = ElasticSequencer::new(view, "work", 1).unwrap();
        let size = Cell::new(0);
        let prepare = async |view: &View| {
            size.set(view.group().size());
            Ok(())
        };
        let handler = async |group: &Group, (): ()| {
            session.sleep(2 * SECOND).await?;
            group.barrier().await.map(|()| size.get())
        };
        let client = async {
            let running = (session.rank() == 0).then(|| submitter.submit(()));
            session.sleep(SECOND).await.unwrap();
            let answers = join_all(running.into_iter().chain([submitter.submit(())])).await;
            session.sleep(10 * SECOND).await.unwrap();
            membership.leave().await.map(|()| answers).unwrap()
        };
        join(sequencer.serve(prepare, handler), client).await.1
    });
    let [running, waiting] = &report.outcomes[0].returned().unwrap()[..] else { panic!() };
    assert_says(running.clone().unwrap_err(), &["may have run", "rank 2"]);
    assert_eq!(*waiting, Ok(2));
}

#[test]
fn a_rank_that_drops_its_sequencer_leaves_and_the_others_serve_on() {
    let report = simulate(job(2, 3), async |session| {
        let (membership, view) = Membership::start(&session).unwrap();
        let mut events = membership.events();
        let (submitter, sequencer) = ElasticSequencer::new(view, "work", 1).unwrap();
        let serving = Box::pin(
            sequencer.serve(async |_| Ok(()), async |group: &Group, (): ()| Ok(group.size())),
        );
        if session.rank() == 1 {
            drop(select(serving, session.sleep(SECOND)).await);
            return story(&mut events, &[]).await;
        }
        let client = pin!(async {
            format!("{}; {:?}", story(&mut events, &[0]).await, submitter.submit(()).await)
        });
        let futures_util::future::Either::Right((story, _)) = select(serving, client).await else {
            panic!()
        };
        story
    });
    assert!(
        report.outcomes[0].returned().unwrap().ends_with("Left(1); [0]; Ok(1)"),
        "{:?}",
        report.outcomes
    );
}
