//! What must hold on every library. A test starts itself as each rank, with a scenario as its role and
//! the settings in its environment.

use std::time::Duration;

use rankwise::config::Loader;
use rankwise::{Error, ReduceOp, Regroup, Route, Session};
use rustix::process::{Signal, getpid, kill_process};

use crate::support::processes::role;
use crate::support::{assert_says, with_config};

const SUM: ReduceOp = ReduceOp::Sum;

pub(super) const REPRODUCIBLE: (&str, &str) = ("RANKWISE_COLLECTIVE__REPRODUCIBLE", "true");
pub(super) const UNCHECKED: (&str, &str) = ("RANKWISE_COLLECTIVE__CHECK_SIGNATURES", "false");
#[cfg(feature = "cuda")]
pub(super) const ON_GPUS: (&str, &str) = ("RANKWISE_CLUSTER__DEVICE", "cuda");

/// A scenario, its ranks, and its settings.
pub(super) type Run = (&'static str, usize, &'static [(&'static str, &'static str)]);

pub(super) const CONFORMANCE: [Run; 4] = [
    ("conform", 1, &[]),
    ("conform", 3, &[]),
    ("conform", 3, &[REPRODUCIBLE]),
    ("conform", 2, &[UNCHECKED]),
];
pub(super) const CALLS: [Run; 3] =
    [("mismatch", 3, &[]), ("overlap", 3, &[]), ("synchronize", 3, &[])];
#[cfg(feature = "cuda")]
pub(super) const DEVICES: [Run; 1] = [("devices", 3, &[ON_GPUS])];

/// Plays this process's role if it has one, and says whether it had.
pub(super) fn play(backend: &'static str) -> bool {
    let Some(role) = role() else { return false };
    let settings = format!(
        "cluster = {{ backend = '{backend}', timeout = 30, join_timeout = 30 }}\ncollective.bytes_per_pack = 10000"
    );
    let config = Loader::new().text(&settings).unwrap().environment().unwrap().load().unwrap();
    let any_order = !config.collective.reproducible;
    with_config(config, move |session| {
        let peer = session.route_to((session.rank() + 1) % session.world_size());
        assert!(peer.is_none_or(|route| route.to_string().eq_ignore_ascii_case(backend)));
        match role.as_str() {
            "conform" => crate::conformance::suite_in(&session, any_order),
            "devices" => super::devices::suite(&session),
            "synchronize" => (0..12).for_each(|seed| {
                crate::sync::oracle::check(&session, seed);
                crate::zero::shards::check(&session, seed);
            }),
            "mismatch" => mismatch(&session),
            "overlap" => overlap(&session),
            "killed" => lose_the_last_rank(&session, Signal::KILL),
            "stopped" => lose_the_last_rank(&session, Signal::STOP),
            "late" => late(&session),
            "huge" => huge(&session),
            #[cfg(feature = "cuda")]
            other if other.starts_with("streams") => super::streams::play(&session, other),
            other => panic!("there is no scenario {other}"),
        }
    });
    true
}

fn mismatch(session: &Session) {
    let (me, ranks) = (session.rank(), session.world_size());
    let fresh = || session.group(&Vec::from_iter(0..ranks)).unwrap();
    let error =
        fresh().all_reduce(vec![1_f32; 100_000 + usize::from(me == 1)], SUM).wait().unwrap_err();
    assert_says(error, &["differ in the length", "rank 1 has 100001"]);

    let group = fresh();
    let counts = vec![1 + usize::from(me == 1); ranks];
    let call = group.all_to_all_uneven(
        vec![0_u8; counts[0] * ranks],
        &counts,
        vec![0; counts[0] * ranks],
        &counts,
    );
    assert_says(call.wait().unwrap_err(), &["differ in the length", "to send"]);

    // Nothing has reached the library, so it still works.
    assert_eq!(
        session.world().all_reduce(vec![1_u32; 100_000], SUM).wait().unwrap()[9],
        ranks as u32
    );

    let group = fresh();
    let outcome = match me {
        0 => group.send(vec![0_i32; 4], 1, 7).wait().and_then(|_| group.barrier().wait()),
        1 => group.receive(vec![0_f32; 4], 0, 7).wait().map(drop),
        _ => group.barrier().wait(),
    };
    assert_says(outcome.unwrap_err(), &["differ in the type", "tag 7"]);
}

/// Each rank starts large calls on three groups in an order of its own.
fn overlap(session: &Session) {
    let (me, ranks) = (session.rank(), session.world_size());
    let groups = [(); 3].map(|()| session.group(&Vec::from_iter(0..ranks)).unwrap());
    for round in 0..30 {
        let order = (0..3).map(|place| (place + me + round) % 3);
        let calls = Vec::from_iter(
            order.map(|index| (index, groups[index].all_reduce(vec![index as u32; 20_000], SUM))),
        );
        for (index, call) in calls {
            assert_eq!(call.wait().unwrap(), vec![(ranks * index) as u32; 20_000]);
        }
    }
}

/// More bytes than an `int` counts, through a library's own collective and through its messages.
fn huge(session: &Session) {
    let (world, len) = (session.world(), (1 << 29) + 3);
    let mut values = vec![0_u32; len];
    let marks = [0, len / 2, len - 1];
    marks.into_iter().for_each(|index| values[index] = 1 + session.rank() as u32);
    let values = world.all_reduce(values, SUM).wait().unwrap();
    assert_eq!(marks.map(|index| values[index]), [3; 3]);
    let values = match session.rank() {
        0 => world.send(values, 1, 0),
        _ => {
            drop(values);
            world.receive(vec![0; len], 0, 0)
        }
    };
    let values = values.wait().unwrap();
    assert_eq!(marks.map(|index| values[index]), [3; 3]);
}

/// The last rank ends in the middle of a stream of large calls.
fn lose_the_last_rank(session: &Session, signal: Signal) {
    let (world, victim) = (session.world(), session.world_size() - 1);
    let mut values = world.all_reduce(vec![0_f32; 1 << 21], SUM).wait().unwrap();
    if session.rank() == victim {
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(100));
            kill_process(getpid(), signal)
        });
    }
    let error = loop {
        match world.all_reduce(values, SUM).wait() {
            Ok(sums) => values = sums,
            Err(error) => break error,
        }
    };
    assert!(matches!(error, Error::RankLost { rank, .. } if rank == victim), "{error}");
    let regrouped = world.regroup(Regroup::default()).wait();
    if session.route_to(victim) == Some(Route::Mpi) {
        return assert_says(regrouped.unwrap_err(), &["MPI cannot go on"]);
    }
    assert_eq!(
        regrouped.unwrap().group.all_reduce(vec![1_u32], SUM).wait().unwrap(),
        [victim as u32]
    );
}

/// With no check, a call that one rank never makes is inside the library when its time is up.
fn late(session: &Session) {
    let group = session.group(&[0, 1]).unwrap();
    group.barrier().wait().unwrap();
    if session.rank() == 0 {
        let call =
            group.with_timeout(Duration::from_millis(300)).all_reduce(vec![1_f32; 100_000], SUM);
        let failed = rankwise_engine::wait::block_on(call.recover(), Duration::ZERO).unwrap_err();
        assert!(
            matches!(&failed.error, Error::Timeout { waiting_for, .. } if *waiting_for == [1]),
            "{failed:?}"
        );
        assert!(failed.buffers.is_none());
    }
    assert_eq!(session.world().all_reduce(vec![1_u32], SUM).wait().unwrap(), [2]);
}

/// Checks `rankwise train` on a back end against PyTorch, and against the same run in memory.
#[cfg(feature = "cli")]
pub(super) fn check_training(backend: &str, launch: impl Fn(&[&str]) -> std::process::Command) {
    use crate::cli::{RANKWISE, json_lines, rankwise};
    use crate::support::processes::Process;
    use crate::support::training::{assert_close, expected, json_figures, tiny_llama};

    let train = |setting: &str| {
        let backend = format!("--set=cluster.backend={backend}");
        let mut command =
            launch(&[RANKWISE, "train", "train.toml", "--json", &backend, "--set", setting]);
        json_figures(&json_lines(&Process::start(command.current_dir(tiny_llama())).end())[..8])
    };
    assert_close(
        &train("collective.reproducible=false"),
        &expected("expected.json", "clipped"),
        2e-5,
    );
    // It runs on the same kind of device as the library's ranks.
    let device = if backend == "nccl" { "cuda" } else { "host" };
    let mut in_memory = rankwise(&["train", "train.toml", "--json", "--set=cluster.world_size=3"]);
    let stand_ins = crate::support::stand_ins::StandIns::new();
    stand_ins.give_to(in_memory.arg(format!("--set=cluster.device={device}")));
    let in_memory = json_lines(&Process::start(&mut in_memory).end());
    assert_eq!(train("collective.reproducible=true"), json_figures(&in_memory[..8]));
}

/// For a library whose ranks we start ourselves.
#[cfg(any(feature = "cuda", feature = "gloo"))]
pub(super) fn as_processes(runs: &[Run]) {
    use crate::support::processes::{Process, as_rank, job_name};

    for &(scenario, ranks, settings) in runs {
        let (job, stand_ins) = (job_name(), crate::support::stand_ins::StandIns::new());
        let start = |rank| {
            Process::start(
                stand_ins
                    .give_to(as_rank(scenario, &job, rank, ranks).envs(settings.iter().copied())),
            )
        };
        let mut processes = Vec::from_iter((0..ranks).map(start));
        let _victim =
            ["killed", "stopped"].iter().any(|it| scenario.ends_with(it)).then(|| processes.pop());
        processes.into_iter().for_each(Process::passes);
    }
}

#[cfg(any(feature = "cuda", feature = "gloo"))]
pub(super) const LOSSES: [Run; 4] = [
    ("killed", 3, &[]),
    ("killed", 3, &[UNCHECKED]),
    ("stopped", 3, &[("RANKWISE_CLUSTER__HEARTBEAT_TIMEOUT", "2s")]),
    ("late", 2, &[UNCHECKED]),
];
