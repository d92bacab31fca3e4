//! The CUDA and NCCL code, on the stand-ins.

use rankwise::config::{DeviceChoice, Loader};
use rankwise::{
    CollectiveCommunication, CommunicationBackend, Element, Group, ReduceOp, Session, f16,
};

use super::scenarios::{self, CALLS, CONFORMANCE, DEVICES, LOSSES, REPRODUCIBLE, Run};
use crate::support::processes::{Process, role, this_test};
use crate::support::stand_ins::StandIns;
use crate::support::{assert_says, config, with_config};

fn check(runs: &[Run]) {
    if !scenarios::play("nccl") {
        scenarios::as_processes(runs);
    }
}

#[test]
fn it_conforms() {
    check(&CONFORMANCE);
}

#[test]
fn mismatched_calls_are_named_and_overlapping_groups_do_not_wait_for_each_other() {
    check(&CALLS);
}

#[test]
fn a_lost_or_late_rank_is_named_and_the_others_go_on() {
    check(&LOSSES);
}

#[test]
fn it_takes_device_buffers() {
    check(&DEVICES);
}

const LATE: (&str, &str) = ("STANDIN_LATE", "1");

#[test]
fn stream_ordered_calls_conform_with_streams_that_run_late() {
    check(&[("streams conform", 4, &[REPRODUCIBLE, LATE]), ("streams mismatch", 3, &[LATE])]);
}

#[test]
fn the_host_runs_ahead_of_calls_in_program_order() {
    check(&[("streams run ahead", 3, &[]), ("streams many", 2, &[])]);
}

#[test]
fn an_answered_call_that_never_ends_fails_its_group_by_name() {
    check(&[
        ("streams killed", 3, &[]),
        ("streams stopped", 3, &[("RANKWISE_CLUSTER__HEARTBEAT_TIMEOUT", "2s")]),
        ("streams late", 2, &[]),
    ]);
}

#[test]
#[ignore = "it needs 16 GiB, so scripts/check_release.sh runs it"]
fn a_buffer_on_the_stand_ins_may_exceed_two_gibibytes() {
    check(&[("huge", 2, &[("RANKWISE_CLUSTER__TIMEOUT", "300")])]);
}

/// Runs `body` in a process that has the stand-ins.
fn with_gpus(count: &str, body: impl FnOnce()) {
    match role() {
        Some(_) => body(),
        None => {
            Process::start(StandIns::new().give_to(this_test("alone").env("STANDIN_GPUS", count)))
                .passes()
        }
    }
}

fn on_nccl(ranks: usize) -> rankwise::Config {
    let mut config = config(ranks);
    config.cluster.backend = CommunicationBackend::NCCL;
    config
}

#[test]
fn cuda_buffers_are_copied_and_staged_on_our_own_back_end() {
    with_gpus("2", || {
        let [mut one, mut three] = [1, 3].map(config);
        (one.cluster.device, three.cluster.device) =
            (DeviceChoice::Cuda(Some(1)), DeviceChoice::Cuda(None));
        with_config(one, |session| super::devices::copies(&session));
        with_config(three, |session| super::devices::suite(&session));
    });
}

#[test]
fn device_buffers_reach_nccl_with_no_transfer_and_halves_only_when_it_is_asked_for() {
    with_gpus("2", || {
        with_config(on_nccl(2), |session| {
            let (world, device) = (session.world(), session.device().unwrap());
            assert_eq!(device.ordinal(), Some(session.rank()));
            let transfers = || session.stats().wait().unwrap().total().transfers;
            world.all_reduce(device.zeros::<f32>(100).unwrap(), ReduceOp::Average).wait().unwrap();
            assert!(transfers().is_empty());

            let tiniest = f16::from_bits(1);
            for (communication, expected) in [
                (CollectiveCommunication::AUTO, tiniest),
                (CollectiveCommunication::NCCL, f16::ZERO),
            ] {
                let average = world
                    .with_communication(communication)
                    .all_reduce(vec![tiniest], ReduceOp::Average);
                assert_eq!(average.wait().unwrap(), [expected]);
            }
        });
    });
}

/// Reductions of device buffers must give the bits of the host's, and move nothing through the host.
fn compare_on_device<T: Element + bytemuck::Pod>(
    session: &Session,
    group: &Group,
    op: ReduceOp,
    len: usize,
) {
    let (device, ranks) = (session.device().unwrap(), group.size());
    let mut random = crate::support::random::Random(group.rank() as u64 + 1);
    let own = Vec::from_iter((0..len * ranks).map(|_| {
        bytemuck::pod_read_unaligned::<T>(&random.below(usize::MAX).to_ne_bytes()[..size_of::<T>()])
    }));
    let mut counts = vec![len; ranks];
    (counts[0], counts[1]) = (0, 2 * len);
    let share = vec![T::zeroed(); counts[group.rank()]];
    let expected = [
        group.all_reduce(own.clone(), op).wait().unwrap(),
        group.reduce_scatter_uneven(own.clone(), share.clone(), &counts, op).wait().unwrap().1,
    ];
    let [whole, input, output] =
        [own.clone(), own, share].map(|it| device.upload(it).wait().unwrap());
    let transfers = || {
        session.stats().wait().unwrap().ranks[&session.rank()]
            .transfers
            .values()
            .map(|it| it.bytes)
            .sum::<u64>()
    };
    let before = transfers();
    let results = [
        group.all_reduce(whole, op).wait().unwrap(),
        group.reduce_scatter_uneven(input, output, &counts, op).wait().unwrap().1,
    ];
    assert_eq!(transfers(), before);
    for (result, expected) in results.into_iter().zip(expected) {
        let [ours, expected] = [result.download().wait().unwrap().1, expected]
            .map(|it| bytemuck::cast_slice::<T, u8>(&it).to_vec());
        assert!(ours == expected, "{op:?} of {} values of {}", len * ranks, T::DTYPE);
    }
}

#[test]
fn what_nccl_computes_otherwise_is_reduced_on_the_device() {
    with_gpus("3", || {
        let mut config = on_nccl(3);
        config.collective.reproducible = true;
        with_config(config, |session| {
            let ring = session.world().with_communication(CollectiveCommunication::RING);
            for (group, len) in [(session.world(), 5), (session.world(), 20_000), (&ring, 700)] {
                compare_on_device::<rankwise::bf16>(&session, group, ReduceOp::Sum, len);
                compare_on_device::<f16>(&session, group, ReduceOp::Average, len);
                compare_on_device::<f32>(&session, group, ReduceOp::Min, len);
                compare_on_device::<f64>(&session, group, ReduceOp::Sum, len);
                compare_on_device::<i64>(&session, group, ReduceOp::Average, len);
                compare_on_device::<u8>(&session, group, ReduceOp::Xor, len);
            }
        });
    });
}

#[test]
fn two_ranks_on_one_gpu_get_nccls_reason() {
    with_gpus("1", || {
        with_config(on_nccl(2), |session| {
            assert_says(session.world().barrier().wait().unwrap_err(), &["Duplicate GPU"])
        });
        let config = Loader::new().set("cluster.device=cuda:1").unwrap().load().unwrap();
        assert_says(Session::start(&config).unwrap_err(), &["open GPU 1", "sees only 1"]);
    });
}

#[test]
fn a_driver_with_no_gpu_is_an_error() {
    with_gpus("0", || {
        assert_says(Session::start(&on_nccl(1)).unwrap_err(), &["CUDA_ERROR_NO_DEVICE"])
    });
}

#[cfg(feature = "cli")]
mod command {
    use super::*;
    use crate::cli::{rankwise, run};

    #[test]
    fn with_no_driver_it_exits_with_the_remedy() {
        let ended = run(&["bench", "--bytes=8", "--set=cluster.backend=nccl"]);
        if rankwise::Device::cuda_count().is_err() {
            assert_eq!(ended.status.code(), Some(1));
            assert_says(
                ended.stderr,
                &["error: could not load the CUDA driver", "install NVIDIA's driver"],
            );
        }
    }

    #[test]
    fn training_matches_pytorch_and_can_give_the_bits_of_memory() {
        let stand_ins = StandIns::new();
        scenarios::check_training("nccl", |command| {
            let mut launch = rankwise(&[&["run", "-n", "3", "--"], command].concat());
            stand_ins.give_to(&mut launch);
            launch
        });
    }
}
