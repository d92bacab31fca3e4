//! Joining over real sockets, with each rank's session in this process.

use std::time::Duration;

use futures_util::FutureExt;
use rankwise::membership::Membership;
use rankwise::{Config, ReduceOp, Route, Session};

use crate::support::processes::free_port;
use crate::support::{assert_says, eventually, in_time, settings};

fn on_tcp(more: &str) -> Config {
    settings(&format!("cluster.backend=tcp cluster.token=secret cluster.join_timeout=50 {more}"))
}

#[test]
fn a_job_of_one_grows_and_shares_memory_with_its_joiners() {
    in_time(|| {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
        let first = Session::start(&on_tcp("cluster.listen=127.0.0.1:0")).unwrap();
        let mut ranks = vec![Membership::start(&first).unwrap()];
        for rank in 1..3 {
            let config = on_tcp(&format!("cluster.join={}", ranks[rank - 1].0.address().unwrap()));
            let joined = runtime.spawn(async move { Session::start_async(&config).await });
            let session = runtime.block_on(joined).unwrap().unwrap();
            assert_eq!((session.rank(), session.route_to(0)), (rank, Some(Route::SharedMemory)));
            eventually("all know", || {
                ranks.iter().all(|(it, _)| it.members().unwrap().len() > rank)
            });
            let advances = Vec::from_iter(ranks.iter().map(|(_, view)| view.advance()));
            for ((_, view), advance) in ranks.iter_mut().zip(advances) {
                *view = runtime.block_on(advance).unwrap().unwrap();
            }
            ranks.push(Membership::start(&session).unwrap());
        }
        let call = |(_, view): &(_, rankwise::membership::View)| {
            view.group().all_reduce(vec![1; 1 << 21], ReduceOp::Sum)
        };
        for sums in Vec::from_iter(ranks.iter().map(call)) {
            assert!(sums.wait().unwrap().iter().all(|&sum| sum == 3));
        }
    });
}

#[test]
fn a_joiner_with_wrong_settings_is_told_and_the_job_is_untouched() {
    in_time(|| {
        let first = Session::start(&on_tcp("cluster.listen=127.0.0.1:0")).unwrap();
        let (membership, _view) = Membership::start(&first).unwrap();
        let join = format!("cluster.join={}", membership.address().unwrap());
        for (mistake, told) in [
            ("cluster.token=other", "cluster.token differs"),
            (
                "cluster.shared_memory=false",
                "this process has backend = tcp, shared_memory = false",
            ),
            ("cluster.backend=in-memory", "admits nobody"),
            ("cluster.join=127.0.0.1", "needs the port"),
        ] {
            assert_says(
                Session::start(&on_tcp(&format!("{join} {mistake}"))).unwrap_err(),
                &[told],
            );
        }
        assert_eq!(membership.members(), Some(vec![0]));
    });
}

#[test]
fn dropping_a_start_frees_its_port_and_a_newcomer_to_a_running_job_learns_how_to_join() {
    in_time(|| {
        let port = free_port();
        let rank = |rank| {
            on_tcp(&format!(
                "cluster.world_size=2 cluster.rank={rank} cluster.address=127.0.0.1:{port}"
            ))
        };
        let config = rank(0);
        let mut start = Box::pin(Session::start_async(&config));
        assert!(start.as_mut().now_or_never().is_none());
        eventually("it listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        drop(start);
        let other = std::thread::spawn(move || Session::start(&config).unwrap());
        let _job = (Session::start(&rank(1)).unwrap(), other.join().unwrap());
        let mut newcomer = rank(1);
        newcomer.cluster.join_timeout = Duration::from_millis(50);
        assert_says(Session::start(&newcomer).unwrap_err(), &["running already", "cluster.join"]);
    });
}

#[test]
fn an_extra_worker_during_a_rejoin_fails_alone() {
    in_time(|| {
        let port = free_port();
        let start = |rank, ranks| {
            Session::start(&on_tcp(&format!(
                "cluster.world_size={ranks} cluster.rank={rank} cluster.address=127.0.0.1:{port}"
            )))
        };
        std::thread::scope(|scope| {
            let first = scope.spawn(|| start(0, 2).unwrap());
            let (lost, survivor) = (start(1, 2).unwrap(), first.join().unwrap());
            drop(lost);
            let again = scope.spawn(move || survivor.rejoin().unwrap());
            assert_says(start(2, 3).unwrap_err(), &["world size of 3"]);
            let sessions = [start(1, 2).unwrap(), again.join().unwrap()];
            sessions
                .each_ref()
                .map(|it| it.world().barrier())
                .into_iter()
                .for_each(|it| it.wait().unwrap());
        });
    });
}
