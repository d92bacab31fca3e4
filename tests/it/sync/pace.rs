//! Staleness, asynchrony and hosts' caches, in the simulator.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rankwise::sim::{Report, Simulation};
use rankwise::sync::{Node, PSSynchronizer, Strategy, Variable};

use super::{Random, asynchronous, stale, zeros};
use crate::support::{cluster, in_time};

const STEPS: u64 = 12;
const MS: Duration = Duration::from_millis(1);

/// What a worker saw as a step ended.
#[derive(Debug)]
struct Seen {
    at: Duration,
    /// By the test's own count of all workers' steps, and by the server's.
    leads: [u64; 2],
    /// How many of the slowest worker's updates the weights lacked, up to this step.
    lag: u64,
}

/// Worker `r` adds 1 to element `r` of two variables in each step, so the weights count updates.
fn race(
    simulation: Simulation,
    servers: [PSSynchronizer; 2],
    compute: impl Fn(usize, u64) -> Duration + Send + Sync + 'static,
) -> Report<Vec<Seen>> {
    let completed = Arc::new([const { AtomicU64::new(0) }; 4]);
    let strategy = Strategy::new(
        ["a", "b"].into_iter().zip(servers).map(|(name, it)| Node::new(name, it)).collect(),
    );
    let body = move |session: rankwise::Session| {
        let rank = session.rank();
        let mut replica =
            zeros(&session, &["a", "b"].map(|name| Variable::dense(name, [5000])), &strategy);
        let step = |step| {
            session.charge(compute(rank, step)).wait().unwrap();
            (0..2).for_each(|variable| replica.add_rows(variable, &[rank], &[-1.0]).unwrap());
            replica.add_loss(1.0, 1.0);
            let update = replica.step(1.0).unwrap();
            assert_eq!(update.loss, Some(1.0));
            completed[rank].store(step, Relaxed);
            let slowest = completed.iter().map(|steps| steps.load(Relaxed)).min().unwrap();
            let counts = (0..2).flat_map(|variable| &replica.values(variable).unwrap()[..4]);
            let lag = step.saturating_sub(counts.map(|&count| count as u64).min().unwrap());
            Seen { at: session.elapsed(), leads: [step - slowest, update.lead], lag }
        };
        let seen = (1..=STEPS).map(step).collect();
        replica.leave().unwrap();
        seen
    };
    let report = in_time(move || simulation.run_blocking(body)).unwrap();
    assert_eq!(report.results().count(), 4);
    report
}

fn two_hosts(seed: u64) -> Simulation {
    cluster("cluster.world_size = 4\nsim = { ranks_per_host = 2, jitter = '200us' }").seed(seed)
}

fn replicated(server: PSSynchronizer) -> PSSynchronizer {
    PSSynchronizer { local_replication: true, ..server }
}

#[test]
fn the_lead_reaches_the_staleness_and_never_passes_it() {
    for seed in 0..48 {
        let (bound, straggler) = (1 + seed % 3, seed as usize / 3 % 4);
        let servers = [0, 2].map(|rank| PSSynchronizer {
            local_replication: seed >= 24,
            ..stale(rank, bound as i32)
        });
        let report = race(two_hosts(seed), servers, move |rank, step| {
            let noise = Random(seed * 1000 + step * 4 + rank as u64).below(1000) as u32 * MS / 1000;
            noise + if rank == straggler { 10 * MS } else { MS }
        });
        let most = |of: fn(&Seen) -> u64| {
            report.results().flat_map(|(_, seen)| seen).map(of).max().unwrap()
        };
        assert_eq!([most(|it| it.leads[0]), most(|it| it.leads[1]), most(|it| it.lag)], [bound; 3]);
    }
}

#[test]
fn staleness_finishes_sooner_than_lockstep_when_the_slow_worker_changes() {
    for seed in 0..12 {
        let [lockstep, bounded] = [0, 3].map(|bound| {
            let compute = move |rank, step| {
                if Random(seed * 100 + step).below(4) == rank { 20 * MS } else { 2 * MS }
            };
            race(two_hosts(seed), [stale(0, bound), stale(2, bound)], compute).time
        });
        assert!(bounded < lockstep.mul_f64(0.9), "{bounded:?} against {lockstep:?}");
    }
}

#[test]
fn an_asynchronous_worker_waits_for_nobody() {
    let report = race(two_hosts(0), [asynchronous(0), asynchronous(2)], |rank, _| {
        if rank == 0 { 500 * MS } else { MS }
    });
    let seen = |rank: usize| report.outcomes[rank].returned().unwrap();
    assert!((1..4).all(|rank| seen(rank).last().unwrap().at < seen(0)[0].at));
    assert_eq!(seen(3).last().unwrap().leads, [STEPS; 2]);
}

#[test]
fn local_replication_lowers_the_bytes_between_hosts() {
    for seed in 0..6 {
        for server in [stale(0, 0), stale(0, 3), asynchronous(0)] {
            // Both ranks of the other host pull from rank 0, or only its cache does.
            let [direct, cached] = [server.clone(), replicated(server)].map(|server| {
                let compute = move |rank, step| {
                    (2 + Random(seed + step * 4 + rank as u64).below(2) as u32) * MS
                };
                race(two_hosts(seed), [server.clone(), server], compute).network_bytes[0]
            });
            assert!(cached * 10 < direct * 7, "{cached} against {direct}");
        }
    }
}

#[test]
fn a_seed_replays_an_asynchronous_run() {
    let run = |seed| {
        race(two_hosts(seed), [0, 2].map(|rank| replicated(asynchronous(rank))), |_, _| MS).digest
    };
    assert!(run(1) == run(1) && run(1) != run(2));
}
