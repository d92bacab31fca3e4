//! The service's own routes and ranks on a simulated cluster.

use std::time::Duration;

use actix_web::App;
use actix_web::test::{TestRequest, call_and_read_body, init_service};
use futures_util::future::{join, join_all};
use rankwise::Session;
use rankwise::config::Loader;
use rankwise::sim::{Fault, Simulation};

use crate::{SETTINGS, index, routes};

const FOUND: [(&str, &str); 4] =
    [("rank", "[0,1,2,4]"), ("may", "[1,3,4,5]"), ("hang", "[3]"), ("zebra", "[]")];

/// Eight clients search until this rank's turn to leave. It gives each list of members that `/health` has shown.
async fn process(session: Session) -> Vec<String> {
    let (service, serving) = index::start(&session).unwrap();
    let app = init_service(App::new().configure(routes::of(service))).await;
    let ask = async |request: TestRequest| {
        String::from_utf8(call_and_read_body(&app, request.to_request()).await.to_vec()).unwrap()
    };
    let search = async |&(word, found)| {
        assert_eq!(ask(TestRequest::with_uri(&format!("/search/{word}"))).await, found);
    };
    let clients = async {
        let mut members = Vec::new();
        while session.elapsed().as_secs() < 10 + session.rank() as u64 {
            join_all(FOUND.iter().cycle().take(8).map(search)).await;
            members.push(ask(TestRequest::with_uri("/health")).await);
            session.sleep(Duration::from_millis(300)).await.unwrap();
        }
        assert_eq!(ask(TestRequest::post().uri("/leave")).await, "left");
        members.dedup();
        members
    };
    let (served, members) = join(serving, clients).await;
    served.map(|()| members).unwrap()
}

#[test]
fn every_answer_is_right_through_a_kill_a_replacement_growth_and_leaves() {
    let config = Loader::new().text(SETTINGS).unwrap().load().unwrap();
    for seed in 0..6 {
        let kill = Fault::restart(0).at_call(40 + 7 * seed).lasting(Duration::from_secs(2));
        let simulation = Simulation::from_config(&config).seed(seed as u64).fault(kill);
        let report =
            simulation.fault(Fault::join().at(Duration::from_secs(6))).run(process).unwrap();
        let seen = |rank: usize| report.outcomes[rank].returned().unwrap().join(" ");
        assert!(seen(1).ends_with("[1,2] [1,2,3] [1,2,3,4]"), "{}", seen(1));
        assert_eq!(seen(4), "[1,2,3,4] [2,3,4] [3,4] [4]");
    }
}
