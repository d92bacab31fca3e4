//! Meshes, their back ends, and keepers of slices.

use rankwise::config::OptimizerConfig;
use rankwise::offload::Tier;
use rankwise::sim::Simulation;
use rankwise::sync::{Replica, Strategy, Variable};
use rankwise::zero::Sharded;
use rankwise::{Axis, Mesh, ReduceOp, Route, TensorParallelConfig};

use super::{on_mesh, spelled};
use crate::support::{assert_says, data, in_time, settings, with_config};

#[test]
fn tensor_parallel_groups_take_their_own_back_end() {
    let tcp = "cluster.backend=tcp cluster.shared_memory=false";
    let mut cases = vec![
        (tcp, "auto", [Route::Tcp, Route::Tcp]),
        (tcp, "In_Memory", [Route::SharedMemory, Route::Tcp]),
    ];
    if cfg!(feature = "gloo") {
        cases.push(("", "gloo", [Route::Gloo, Route::Threads]));
        cases.push(("cluster.backend=gloo", "in-memory", [Route::Threads, Route::Gloo]));
    }
    for (session, backend, routes) in cases {
        let short =
            format!("ranks=4 tp=2 {session} tensor_parallel.communication_backend={backend}");
        let results = on_mesh(&short, move |mesh| {
            let groups = [mesh.tensor().unwrap(), mesh.data()];
            assert_eq!(groups.map(|group| group.route_to(1 - group.rank()).unwrap()), routes);
            groups.map(|group| {
                let own = vec![group.members()[group.rank()] as u32; 100_000];
                group.all_reduce(own, ReduceOp::Sum).wait().unwrap()[99_999]
            })
        });
        assert_eq!(results, [[1, 2], [1, 4], [5, 2], [5, 4]]);
    }
}

#[test]
fn a_mesh_arranges_any_group_in_its_own_order() {
    with_config(settings("cluster.world_size=5"), |session| {
        let members = [4, 1, 3, 0];
        let Some(place) = members.iter().position(|&it| it == session.rank()) else { return };
        let config = settings("cluster.world_size=4 tensor_parallel.tp_size=2");
        let mesh = Mesh::over(&session.group(&members).unwrap(), &config).unwrap();
        assert_eq!([Axis::Data, Axis::Tensor].map(|axis| mesh.rank(axis)), [place / 2, place % 2]);
        let sum = |axis| {
            mesh.group(axis)
                .unwrap()
                .all_reduce(vec![session.rank() as u32], ReduceOp::Sum)
                .wait()
                .unwrap()[0]
        };
        assert_eq!([Axis::Data, Axis::Tensor].map(sum), [[7, 1][place % 2], [5, 3][place / 2]]);
    });
}

#[test]
fn a_file_of_version_1_loads() {
    let config = rankwise::Config::from_file(data("config-v1-tensor.toml")).unwrap();
    let expected = TensorParallelConfig {
        tp_size: 2,
        sequence_parallel: true,
        communication_backend: "in-memory".to_owned(),
        async_communication: false,
        memory_optimization_level: 3,
    };
    assert_eq!(config.tensor_parallel, expected);
    assert_eq!((config.offload.activations, config.sim.flops), (Some(Tier::Cpu), Some(1e12)));
}

#[test]
fn in_memory_is_refused_between_hosts() {
    let config = settings(&spelled(
        "ranks=4 tp=4 sim.ranks_per_host=2 cluster.backend=tcp tensor_parallel.communication_backend=in-memory",
    ));
    let report = in_time(move || {
        Simulation::from_config(&config)
            .run_blocking(|session| Mesh::new(&session, &config).unwrap_err())
    });
    let report = report.unwrap();
    assert_eq!(report.results().count(), 4);
    report
        .results()
        .for_each(|(_, error)| assert_says(error, &["communication_backend", "one host"]));
}

#[test]
fn ranks_with_other_settings_are_told_so() {
    with_config(settings("cluster.world_size=2"), |session| {
        let config = settings(&spelled(&format!("tp={}", 1 + session.rank())));
        assert_says(Mesh::new(&session, &config).unwrap_err(), &["tp_size: 1", "tp_size: 2"]);
    });
}

#[test]
fn copies_start_equal_and_count_once_in_the_norm() {
    on_mesh("ranks=2 tp=2", |mesh| {
        let rank = mesh.tp_rank();
        let variables =
            [Variable::dense("split", [2]).sliced(0, mesh.share(2)), Variable::dense("whole", [1])];
        let first = vec![rank as f32 + 7.0];
        let listed = variables.iter().map(|it| (it.clone(), first.clone()));
        let mut replica =
            Replica::new(&mesh, listed, &Strategy::default(), &OptimizerConfig::default()).unwrap();
        let load = |_, _| Ok::<_, rankwise::Error>(first.clone());
        let mut sharded = Sharded::new(&mesh, &variables, &settings("zero.stage=3"), load).unwrap();
        for (index, (value, gradient)) in
            [(first[0], [3.0, 0.0][rank]), (7.0, 4.0)].into_iter().enumerate()
        {
            assert_eq!(
                [replica.values(index).unwrap()[0], sharded.values(index).unwrap()[0]],
                [value; 2]
            );
            replica.add(index, &[gradient]).and_then(|()| sharded.add(index, &[gradient])).unwrap();
        }
        assert_eq!(
            [replica.step(0.1).unwrap().grad_norm, sharded.step(0.1).unwrap().grad_norm],
            [5.0; 2]
        );
        replica.leave().unwrap();
    });
}

#[test]
fn slices_that_do_not_make_up_their_variable_are_refused() {
    for (tp, ranges) in [(2, [0..2, 1..4]), (2, [0..1, 2..4]), (2, [0..2, 2..5]), (1, [0..2, 0..2])]
    {
        on_mesh(&format!("ranks=2 tp={tp}"), move |mesh| {
            let variable = Variable::dense("w", [4]).sliced(0, ranges[mesh.tp_rank()].clone());
            let listed = [(variable.clone(), vec![0.0; variable.size()])];
            let refused =
                Replica::new(&mesh, listed, &Strategy::default(), &OptimizerConfig::default());
            assert_says(refused.unwrap_err(), &["\"w\"", "do not make it up"]);
        });
    }
}
