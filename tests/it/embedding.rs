//! Sessions inside a host program.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use rankwise::{CollectiveCommunication, Error, Group, ReduceOp, Sequencer, Session};

use crate::support::processes::{Process, alone, role, start_job, this_test};
use crate::support::{assert_says, config, eventually, in_time, on_ranks, over_tcp, with_config};

/// The threads and the descriptors of this process.
fn resources() -> [usize; 2] {
    ["/proc/self/task", "/proc/self/fd"].map(|folder| std::fs::read_dir(folder).unwrap().count())
}

async fn make_use_and_drop_sessions() {
    let before = resources();
    for round in 0..20 {
        let config = if round % 2 == 0 { config(3) } else { over_tcp(config(3)) };
        let sessions = Session::start_all(&config).unwrap();
        let calls = sessions.iter().map(|s| s.world().all_reduce(vec![round], ReduceOp::Sum));
        for sum in join_all(calls).await {
            assert_eq!(sum.unwrap(), [3 * round]);
        }
    }
    eventually("nothing has leaked", || resources() == before);
}

#[test]
fn sessions_come_and_go_inside_a_tokio_runtime() {
    alone(|| {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        runtime.block_on(runtime.spawn(make_use_and_drop_sessions())).unwrap();
    });
}

#[test]
fn sessions_come_and_go_inside_an_actix_system_and_leave_it_alone() {
    alone(|| {
        actix::System::new().block_on(async {
            let system = actix::System::current().id();
            make_use_and_drop_sessions().await;
            assert_eq!(actix::System::current().id(), system);
        });
    });
}

#[test]
fn blocking_calls_on_an_idle_group_need_no_arbiter() {
    on_ranks(1, |session| {
        let world = session.world();
        let (release, released) = std::sync::mpsc::channel::<()>();
        let (has_started, started) = std::sync::mpsc::channel();
        world.barrier().wait().unwrap();
        let hog = session.spawn(async move || has_started.send(()).map(|()| released.recv()));
        started.recv().unwrap();
        let mut gathered = [0];
        world.blocking().all_gather(&[7], &mut gathered).unwrap();
        let received = world.receive(vec![0], 0, 0);
        world.blocking().send(&gathered, 0, 0).unwrap();
        assert_eq!(received.wait(), Ok(vec![7]));
        assert_eq!(
            session.stats().wait().unwrap().total().calls(rankwise::CallKind::AllGather).calls,
            1
        );
        drop((release, hog));
    });
}

#[test]
fn a_session_whose_last_handle_is_dropped_on_its_arbiter_ends_its_threads() {
    alone(|| {
        // With its signal feature, tokio opens a pipe for good when its first runtime starts.
        drop(tokio::runtime::Builder::new_current_thread().enable_all().build());
        let before = resources();
        let session = Session::start(&config(1)).unwrap();
        let (held, (release, released)) =
            (session.clone(), futures_channel::oneshot::channel::<()>());
        drop(session.spawn(async move || released.await.map(|()| drop(held))));
        drop(session);
        release.send(()).unwrap();
        eventually("nothing has leaked", || resources() == before);
    });
}

#[test]
fn two_sessions_work_side_by_side() {
    let check = || {
        let [ones, tens] = [(); 2].map(|()| Session::start_all(&config(2)).unwrap());
        let start = |sessions: &[Session], value| -> Vec<_> {
            sessions.iter().map(|s| s.world().all_reduce(vec![value], ReduceOp::Sum)).collect()
        };
        let (ones, tens) = (start(&ones, 1), start(&tens, 10));
        tens.into_iter().for_each(|call| assert_eq!(call.wait().unwrap(), [20]));
        ones.into_iter().for_each(|call| assert_eq!(call.wait().unwrap(), [2]));
    };
    in_time(check);
    if role().is_none() {
        start_job("two", 2).into_iter().for_each(Process::passes);
    }
}

fn make_and_drop_groups(session: Session) {
    session.world().barrier().wait().unwrap();
    let before = resources();
    for round in 0..10_000 {
        let group = match round % 10 {
            0 => session.world().blocking().split(0, 0).unwrap().unwrap(),
            _ => session.group(&[0, 1]).unwrap(),
        };
        assert_eq!(group.all_reduce(vec![round], ReduceOp::Max).wait().unwrap(), [round]);
    }
    eventually("only the world is open", || {
        session.stats().wait().unwrap().total().open_groups == 1
    });
    // The other rank's thread may have started since, and a control link each way may have opened.
    eventually("nothing has leaked", || (0..2).all(|kind| resources()[kind] <= before[kind] + 2));
    session.world().barrier().wait().unwrap();
}

#[test]
fn ten_thousand_groups_leak_nothing() {
    match role() {
        Some(_) => drop(on_ranks(2, make_and_drop_groups)),
        None => {
            Process::start(&mut this_test("threads")).passes();
            start_job("groups", 2).into_iter().for_each(Process::passes);
        }
    }
}

#[test]
fn handles_can_be_shared_between_threads() {
    fn shareable<T: Send + Sync + Clone>() {}
    shareable::<Session>();
    shareable::<Group>();
    on_ranks(2, |session| {
        let groups = [(); 4].map(|()| session.group(&[0, 1]).unwrap());
        std::thread::scope(|scope| {
            for (number, group) in (0..).zip(&groups) {
                let sum = move || group.all_reduce(vec![number; 20_000], ReduceOp::Sum).wait();
                scope
                    .spawn(move || (0..50).for_each(|_| assert_eq!(sum().unwrap()[5], 2 * number)));
            }
        });
    });
}

#[test]
fn a_sequencer_gives_concurrent_requests_one_order() {
    let orders = on_ranks(3, |session| {
        let group = session.group(&[0, 1, 2]).unwrap();
        let (submitter, sequencer) = Sequencer::new(&group, 1);
        let (mut order, is_leader) = (Vec::new(), session.rank() == 1);
        std::thread::scope(|scope| {
            for client in (0..4_u64).filter(|_| is_leader) {
                let submitter = submitter.clone();
                scope.spawn(move || {
                    for request in (0..25).map(|n| 100 * client + n) {
                        // A client that stops waiting must not stop the request.
                        drop(submitter.submit(request + 50));
                        assert_eq!(submitter.submit(request).wait(), Ok(3 * request));
                    }
                });
            }
            if !is_leader {
                assert_says(submitter.submit(0).wait().unwrap_err(), &["only the leader"]);
            }
            drop(submitter);
            let handler = |request| {
                order.push(request);
                group.all_reduce(vec![request], ReduceOp::Sum).wait().unwrap()[0]
            };
            sequencer.serve_blocking(handler).unwrap();
        });
        order
    });
    assert_eq!(orders[0].len(), 200);
    assert!(orders.iter().all(|order| *order == orders[0]));
}

#[test]
fn a_sequencer_idles_past_the_time_out_but_notices_a_lost_leader() {
    on_ranks(2, |session| {
        let group = session.world().with_timeout(Duration::from_millis(50));
        let (_submitter, sequencer) = Sequencer::<(), ()>::new(&group, 0);
        if session.rank() == 0 {
            std::thread::sleep(Duration::from_millis(300));
        } else {
            assert_says(
                sequencer.serve_blocking(|()| ()).unwrap_err(),
                &["rank 0", "stopped serving"],
            );
        }
    });
}

#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Vec<u8>>>);

impl Log {
    /// Collects everything that this process logs from now on.
    pub(crate) fn start() -> Self {
        let log = Self::default();
        let writer = log.clone();
        let spans = tracing_subscriber::fmt::format::FmtSpan::CLOSE;
        let builder =
            tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_ansi(false);
        builder.with_span_events(spans).with_writer(move || writer.clone()).init();
        log
    }

    pub(crate) fn count(&self, text: &str) -> usize {
        String::from_utf8_lossy(&self.0.lock().unwrap()).matches(text).count()
    }
}

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn the_nccl_hint_warns_once_and_every_call_has_a_span() {
    alone(|| {
        let (log, mut config) = (Log::start(), config(4));
        config.collective.communication = CollectiveCommunication::NCCL;
        with_config(config, |session| {
            let own = vec![[1e8_f32, 1.0, -1e8, 1.0][session.rank()]];
            assert_eq!(session.world().all_reduce(own, ReduceOp::Sum).wait().unwrap(), [0.0]);
        });
        assert_eq!((log.count("NCCL cannot serve"), log.count("call{kind=\"all-reduce\"")), (1, 4));
    });
}

#[test]
fn a_session_that_cannot_be_had_says_why() {
    let mut unavailable = config(1);
    unavailable.collective.check_signatures = false;
    for (config, reason) in [
        (unavailable, "only mpi, gloo and nccl"),
        (config(2), "need a launcher"),
        (config(0), "from 1 to 65536"),
        (config(60_000), "at most 1024"),
    ] {
        let error = Session::start(&config).unwrap_err();
        assert!(matches!(error, Error::Config { .. }));
        assert_says(error, &[reason]);
    }
}

#[test]
fn an_idle_leader_stops_serving_when_its_group_fails() {
    on_ranks(2, |session| {
        let (_submitter, sequencer) = Sequencer::<(), ()>::new(session.world(), 0);
        if session.rank() == 0 {
            assert_says(sequencer.serve_blocking(|()| ()).unwrap_err(), &["rank 1", "stopped"]);
        }
    });
}
