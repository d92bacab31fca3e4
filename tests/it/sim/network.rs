//! Virtual times, against what latency and bandwidth predict.

use futures_util::future::try_join_all;
use rankwise::CollectiveCommunication::{AUTO, RING};
use rankwise::sim::Simulation;

use super::SUM;
use crate::support::{cluster, simulate};

/// 1 ms at the bandwidth below.
const MEGABYTE: usize = 1_000_000;

/// The milliseconds until rank 0's peers have each received `bytes` from it, on open links.
fn send_time(sim: &str, ranks: usize, bytes: usize) -> f64 {
    let toml =
        format!("cluster.world_size = {ranks}\n[sim]\nbandwidth = '8Gbit/s'\njitter = 0\n{sim}");
    let report = simulate(cluster(&toml), async move |session| {
        let (world, start) = (session.world(), std::time::Duration::from_secs(1));
        for len in [1, bytes] {
            let calls: Vec<_> = match session.rank() {
                0 => (1..ranks).map(|peer| world.send(vec![7_u8; len], peer, 0)).collect(),
                _ => vec![world.receive(vec![0; len], 0, 0)],
            };
            try_join_all(calls).await.unwrap();
            session.sleep(start.saturating_sub(session.elapsed())).await.unwrap();
        }
    });
    (report.time.as_secs_f64() - 1.0) * 1e3
}

#[track_caller]
fn assert_near(actual: f64, expected: f64, tolerance: f64) {
    assert!((actual / expected - 1.0).abs() < tolerance, "{actual} is not {expected}");
}

#[test]
fn a_message_takes_its_latency_and_its_size_over_the_bandwidth() {
    // The receiver first says that it is ready, so the latency counts twice.
    assert_near(send_time("latency = '3ms'", 2, 1), 6.0, 0.01);
    assert_near(send_time("", 2, 10 * MEGABYTE), 10.0, 0.02);
    assert_near(send_time("links = [{hosts = [1, 0], latency = '9ms'}]", 3, 1), 18.0, 0.01);
    assert_near(send_time("hosts = [{host = 1, bandwidth = '100MB/s'}]", 2, MEGABYTE), 10.0, 0.02);
    assert_near(
        send_time("ranks_per_host = 2\nlocal_bandwidth = '2GB/s'", 2, 10 * MEGABYTE),
        5.0,
        0.02,
    );
}

#[test]
fn a_hosts_links_share_its_bandwidth() {
    assert_near(send_time("", 4, 10 * MEGABYTE), 30.0, 0.02);
}

#[test]
fn an_estimate_is_what_the_run_with_real_values_takes() {
    for (ranks, len, communication) in [(12, 2, AUTO), (6, 2_000_000, AUTO), (6, 2_000_000, RING)] {
        let simulation = cluster(&format!("cluster.world_size = {ranks}\nsim.jitter = 0"));
        let estimate = simulation.all_reduce_time(4 * len, communication).unwrap();
        let second = std::time::Duration::from_secs(1);
        let report = simulate(simulation, async move |session| {
            let world = session.world().with_communication(communication);
            let values = world.all_reduce(vec![1_f32; len], SUM).await.unwrap();
            session.sleep(second - session.elapsed()).await.unwrap();
            world.all_reduce(values, SUM).await.unwrap();
        });
        assert_near((report.time - second).as_secs_f64(), estimate.as_secs_f64(), 0.05);
    }
}

#[test]
fn auto_grows_with_log_n_when_small_and_nears_the_bandwidth_bound_when_large() {
    let time = |ranks, bytes, family| {
        Simulation::new(ranks, 0).all_reduce_time(bytes, family).unwrap().as_secs_f64()
    };
    for ranks in [8, 96, 512] {
        let (latency, rounds) = (25e-6, (ranks as f64).log2().ceil());
        assert!(time(ranks, 8, AUTO) < 1.1 * rounds * latency);
        assert!(time(ranks, 8, RING) > 2.0 * (ranks - 1) as f64 * 20e-6);
        let bound = 2.0 * (ranks - 1) as f64 / ranks as f64 * 8.0 * (1 << 28) as f64 / 25e9;
        assert_near(time(ranks, 1 << 28, AUTO), 1.075 * bound, 0.07);
    }
}

#[test]
fn a_host_of_eight_ranks_sends_one_buffer_and_hides_most_of_its_own_work() {
    let time =
        cluster("cluster.world_size = 96\nsim.ranks_per_host = 8").all_reduce_time(1 << 28, AUTO);
    let [network, local] = [(11.0 / 12.0, 25e9), (7.0 / 8.0, 100e9)]
        .map(|(share, rate)| 2.0 * share * 8.0 * (1 << 28) as f64 / rate);
    assert_near(time.unwrap().as_secs_f64(), network + local / 8.0, 0.02);
}
