//! The service's own routes and ranks, on a simulated cluster with one rank to a process.

use std::pin::pin;
use std::time::Duration;

use actix_web::App;
use actix_web::test::{TestRequest, call_and_read_body, init_service};
use actix_web::web::Data;
use futures_util::future::{Either, join_all, select};
use rankwise::Session;
use rankwise::config::Loader;
use rankwise::sim::{Fault, Simulation};
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::{SETTINGS, routes};

const COUNTS: [(&str, u64); 4] = [("rank", 3), ("every", 2), ("hang", 1), ("zebra", 0)];
/// Far longer than the time-out of calls.
const IDLE: Duration = Duration::from_secs(60);

/// Idles, asks many things at once and checks the answers, and gives `/health` and `/metrics`.
async fn client(session: &Session, cluster: Data<Cluster>) -> (Value, String) {
    let app = init_service(App::new().app_data(cluster).configure(routes::add)).await;
    let get = async |path: &str| {
        let body = call_and_read_body(&app, TestRequest::with_uri(path).to_request()).await;
        String::from_utf8(body.to_vec()).unwrap()
    };
    session.sleep(IDLE).await.unwrap();
    let ask = async |&(word, count)| {
        let answer: Value = get(&format!("/count/{word}")).await.parse().unwrap();
        assert_eq!(answer, json!({"word": word, "count": count}));
    };
    join_all(COUNTS.iter().cycle().take(12).map(ask)).await;
    (get("/health").await.parse().unwrap(), get("/metrics").await)
}

/// The client asks the process of rank `asked`.
fn serve(seed: u64, faults: &[Fault], asked: usize) -> (Value, String) {
    let config = Loader::new().table(SETTINGS, "rankwise").unwrap().load().unwrap();
    let simulation =
        faults.iter().cloned().fold(Simulation::from_config(&config), Simulation::fault);
    let report = simulation.seed(seed).run(async |session| {
        let cluster = Data::new(Cluster::new(std::slice::from_ref(&session)));
        let serving = pin!(cluster.serve(&session));
        if session.rank() != asked {
            select(serving, session.sleep(2 * IDLE)).await;
            return None;
        }
        match select(serving, pin!(client(&session, cluster.clone()))).await {
            Either::Left(_) => panic!("the service stopped"),
            Either::Right((answers, _)) => Some(answers),
        }
    });
    let report = report.unwrap();
    assert_eq!(report.faults.len(), faults.len());
    report.outcomes[asked].returned().cloned().flatten().unwrap()
}

#[test]
fn it_answers_concurrent_requests_after_idling() {
    let (health, metrics) = serve(0, &[], 0);
    assert_eq!(health, json!({"leader": 0, "ranks": [0, 1, 2]}));
    assert!(
        metrics.contains(r#"rankwise_calls_total{rank="0",group="world",kind="all-reduce"} 12"#)
    );
    assert!(
        metrics
            .contains(r#"rankwise_call_failures_total{rank="2",group="world",kind="broadcast"} 0"#)
    );
}

#[test]
fn no_request_fails_when_a_rank_is_lost_among_them() {
    for call in 0..30 {
        let fault = if call % 2 == 0 { Fault::crash(2) } else { Fault::partition([2]) };
        let (health, metrics) = serve(call as u64, &[fault.at_call(call)], 0);
        assert_eq!(health, json!({"leader": 0, "ranks": [0, 1]}));
        assert!(metrics.contains(r#"rankwise_rank_up{rank="2"} 0"#));
    }
}

#[test]
fn the_next_rank_takes_over_from_a_lost_leader() {
    let (health, _) = serve(0, &[Fault::pause(0).at(IDLE / 2)], 1);
    assert_eq!(health, json!({"leader": 1, "ranks": [1, 2]}));
}
