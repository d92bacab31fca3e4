//! Joins, leaves and losses in the simulator.

use std::time::Duration;

use actix::{Actor, Context, Handler};
use futures_channel::mpsc::{UnboundedSender, unbounded};
use futures_util::StreamExt;
use rankwise::membership::{Advance, Call, CallActor, Event, Membership};
use rankwise::sim::{Fault, Outcome};
use rankwise::{Error, ReduceOp};

use super::{SECOND, job, story};
use crate::support::{assert_says, cluster, simulate};

#[test]
fn all_members_hear_of_a_loss_a_join_and_leaves_down_to_one_rank() {
    let restart = Fault::restart(0).at(SECOND).lasting(SECOND);
    let report = simulate(job(3, 1).fault(restart), async |session| {
        let (membership, _view) = Membership::start(&session).unwrap();
        let mut events = membership.events();
        if session.rank() < 3 {
            session.sleep((3 + session.rank() as u32) * SECOND).await.unwrap();
            membership.leave().await.unwrap();
        }
        story(&mut events, &[3]).await
    });
    let start = "[0, 1, 2]; Lost(0); [1, 2]; 3 asks; [1, 2, 3]; Left(1)";
    assert_eq!(
        Vec::from_iter(report.results().map(|(_, story)| story.clone())),
        [
            format!("{start}; Ended(None)"),
            format!("{start}; [2, 3]; Left(2); Ended(None)"),
            "[1, 2, 3]; Left(1); [2, 3]; Left(2); [3]".to_owned(),
        ]
    );
}

#[test]
fn a_lone_rank_serves_on_wherever_its_joiner_dies_or_stops() {
    let (mut were_invited, mut were_admitted) = (0, 0);
    for (step, stops) in (0..60).flat_map(|step| [(step, false), (step, true)]) {
        let end = if stops { Fault::pause(1) } else { Fault::crash(1) };
        let end = end.at(SECOND + Duration::from_micros(15 * step));
        let report =
            simulate(job(1, step).fault(Fault::join().at(SECOND)).fault(end), async |session| {
                let (membership, view) = Membership::start(&session).unwrap();
                let mut events = membership.events();
                session.sleep(5 * SECOND).await.unwrap();
                let served = view.group().barrier().await;
                let _ = membership.leave().await;
                (served, story(&mut events, &[]).await)
            });
        let (served, story) = report.outcomes[0].returned().unwrap();
        if story.contains("[0, 1]") {
            were_admitted += 1;
        } else {
            were_invited += usize::from(story.contains("1 asks; Lost(1); [0]"));
            assert!(served.is_ok() && story.ends_with("Left(0); Ended(None)"), "{story}");
        }
    }
    assert!(were_invited > 0 && were_admitted > 0, "{were_invited} and {were_admitted}");
}

#[test]
fn only_the_larger_side_of_a_cut_goes_on_and_admits() {
    let cut = Fault::partition([0, 1, 5]).at(SECOND);
    let joins = [2, 3].map(|it| Fault::join().at(it * SECOND));
    let simulation = job(5, 2).fault(cut).fault(joins[0].clone()).fault(joins[1].clone());
    let report = simulate(simulation, async |session| {
        let (membership, _view) = Membership::start(&session).unwrap();
        story(&mut membership.events(), &[2, 3, 4, 5]).await
    });
    assert_says(report.outcomes[0].returned().unwrap(), &["only ranks 0, 1 of 5 remained"]);
    assert!(report.outcomes[2].returned().unwrap().ends_with("5 asks; [2, 3, 4, 5]"));
    assert!(matches!(&report.outcomes[5], Outcome::NotAdmitted(Error::Join { .. })));
}

#[test]
fn an_even_cut_that_heals_in_time_ends_no_rank() {
    let cut = Fault::partition([0, 1]).at(SECOND).lasting(5 * SECOND);
    let report = simulate(job(4, 3).fault(cut), async |session| {
        let (membership, _view) = Membership::start(&session).unwrap();
        session.sleep(30 * SECOND).await.unwrap();
        membership.members()
    });
    assert!(
        report.results().filter(|(_, members)| members.is_some()).count() >= 3,
        "{:?}",
        report.outcomes
    );
}

#[test]
fn a_rank_that_aborts_or_drops_its_membership_is_not_waited_for() {
    let report = simulate(job(5, 4), async |session| {
        let (membership, view) = Membership::start(&session).unwrap();
        assert_says(Membership::start(&session).unwrap_err(), &["has had one already"]);
        let mut events = membership.events();
        match session.rank() {
            3 => drop((membership, view)),
            4 => session.abort("its disk is full"),
            _ => assert_eq!(
                story(&mut events, &[0, 1, 2]).await,
                "[0, 1, 2, 3, 4]; Lost(3); Lost(4); [0, 1, 2]"
            ),
        }
        let time = session.elapsed();
        session.sleep(10 * SECOND).await.map(|()| time)
    });
    assert!(report.results().all(|(_, time)| time.as_ref().is_ok_and(|time| *time < SECOND)));
}

#[test]
fn restarts_and_joins_come_from_settings_and_a_job_without_a_membership_admits_nobody() {
    let faults =
        "[[sim.faults]]\nkind = 'restart'\nrank = 1\nat = 1\n[[sim.faults]]\nkind = 'join'\nat = 2";
    let simulation = cluster(&format!("[cluster]\nworld_size = 2\njoin_timeout = 40\n{faults}"));
    let report = simulate(simulation, async |session| session.sleep(60 * SECOND).await.unwrap());
    let [
        Outcome::Returned(()),
        Outcome::Crashed,
        Outcome::NotAdmitted(error),
        Outcome::NotAdmitted(_),
    ] = &report.outcomes[..]
    else {
        panic!("{:?}", report.outcomes)
    };
    assert_says(error, &["no member of cluster.join admitted", "runs no `Membership`"]);
}

/// A service's own actor.
struct Relay(UnboundedSender<Event>);

impl Actor for Relay {
    type Context = Context<Self>;
}

impl Handler<Event> for Relay {
    type Result = ();

    fn handle(&mut self, event: Event, _: &mut Context<Self>) {
        let _ = self.0.unbounded_send(event);
    }
}

#[test]
fn actors_get_events_and_make_calls_across_a_loss_even_if_a_reply_is_dropped() {
    let report = simulate(job(3, 5).fault(Fault::crash(2).at(SECOND)), async |session| {
        let (membership, view) = Membership::start(&session).unwrap();
        let (sender, mut events) = unbounded();
        let relay = session.spawn(async || Relay(sender).start()).await.unwrap();
        membership.subscribe(relay.recipient());
        let calls = CallActor::start(view);
        let count = |each: u32| calls.send(Call::all_reduce(vec![each], ReduceOp::Sum));
        match session.rank() {
            0 => drop(count(100)),
            _ => assert_eq!(count(100).await.unwrap(), Ok(vec![300])),
        }
        assert_eq!(count(1).await.unwrap(), Ok(vec![3]));
        assert_eq!(events.by_ref().skip(1).next().await, Some(Event::Lost(2)));
        assert!(matches!(count(1).await.unwrap(), Err(Error::RankLost { rank: 2, .. })));
        calls.do_send(Advance);
        calls.send(Call::new(|group| group.all_gather_object(&group.rank()))).await.unwrap()
    });
    assert_eq!(Vec::from_iter(report.results()), [(0, &Ok(vec![0, 1])), (1, &Ok(vec![0, 1]))]);
}
