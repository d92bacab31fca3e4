//! The real MPI. `MPIRUN` names the launcher of the one that is built in, if that is not `mpirun`.

use std::process::Command;

use rankwise::{CommunicationBackend, ReduceOp, Session};

use super::scenarios::{self, CALLS, CONFORMANCE, Run, UNCHECKED};
use crate::support::processes::{Process, alone, role, this_test};
use crate::support::stand_ins::StandIns;
use crate::support::{assert_says, config, with_config};

fn mpirun(ranks: usize, keeps_survivors: bool) -> Command {
    let launcher = std::env::var("MPIRUN").unwrap_or("mpirun".to_owned());
    let version = Process::start(Command::new(&launcher).arg("--version")).end().stdout;
    let (mut command, ranks) = (Command::new(launcher), ranks.to_string());
    match (version.contains("HYDRA"), keeps_survivors) {
        (true, false) => command.args(["-n", &ranks]),
        (true, true) => command
            .env("UCX_TLS", "^cma")
            .args(["-disable-auto-cleanup", "-n", &ranks])
            .args(["sh", "-c", r#"trap "" USR1; "$@"; exit"#, "sh"]),
        (false, _) => command
            .args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"])
            .args(keeps_survivors.then_some("--enable-recovery"))
            .args(["-n", &ranks]),
    };
    command
}

fn launch(&(scenario, ranks, settings): &Run) {
    let (test, stand_ins) = (this_test(scenario), StandIns::new());
    let mut command = mpirun(ranks, scenario == "killed");
    command.arg(test.get_program()).args(test.get_args()).envs(settings.iter().copied());
    command.envs(test.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let ended = Process::start(stand_ins.give_to(&mut command)).end();
    let passed = ended.stdout.matches("1 passed").count();
    assert_eq!(
        passed,
        ranks - usize::from(scenario == "killed"),
        "{scenario}: {}\n{}",
        ended.stdout,
        ended.stderr
    );
    // These leave a call inside MPI, so they do not end it, which the launcher counts as a failure.
    assert!(ended.status.success() || ["killed", "late"].contains(&scenario), "{}", ended.stderr);
}

fn check(runs: &[Run]) {
    if !scenarios::play("mpi") {
        runs.iter().for_each(launch);
    }
}

#[test]
fn it_conforms() {
    check(&CONFORMANCE);
}

#[test]
fn it_carries_over_two_gibibytes() {
    check(&[("huge", 2, &[])]);
}

#[test]
fn mismatched_calls_are_named_and_overlapping_groups_do_not_wait_for_each_other() {
    check(&CALLS);
}

#[test]
fn a_killed_or_late_rank_is_named() {
    check(&[("killed", 3, &[]), ("killed", 3, &[UNCHECKED]), ("late", 2, &[UNCHECKED])]);
}

#[cfg(feature = "cuda")]
#[test]
fn device_buffers_are_staged() {
    check(&scenarios::DEVICES);
}

#[cfg(feature = "cli")]
#[test]
fn training_matches_pytorch_and_can_give_the_bits_of_memory() {
    scenarios::check_training("mpi", |command| {
        let mut launch = mpirun(3, false);
        launch.args(command);
        launch
    });
}

fn on_mpi(ranks: usize) -> rankwise::Config {
    let mut config = config(ranks);
    config.cluster.backend = CommunicationBackend::MPI;
    config
}

#[test]
fn it_joins_the_programs_own_mpi_and_leaves_it_running() {
    use mpi::collective::SystemOperation;
    use mpi::traits::CommunicatorCollectives;
    use rankwise_engine::library::mpi::bindings as mpi;

    if role().is_none() {
        return launch(&("own", 2, &[]));
    }
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).unwrap();
    for _ in 0..2 {
        let ours = with_config(on_mpi(1), |session| {
            session.world().all_reduce(vec![3_u32], ReduceOp::Sum).wait()
        });
        let mut theirs = 0;
        universe.world().all_reduce_into(&3, &mut theirs, SystemOperation::sum());
        assert_eq!((ours, theirs), (vec![Ok(vec![6])], 6));
    }
    drop(universe);
    assert_says(Session::start(&on_mpi(1)).unwrap_err(), &["ended it already"]);
}

#[test]
fn several_ranks_with_no_launcher_are_refused() {
    alone(|| {
        assert_says(Session::start_all(&on_mpi(2)).unwrap_err(), &["2 ranks are wanted", "mpirun"])
    });
}
