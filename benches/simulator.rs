//! The simulator's and the stats' targets: `cargo bench --bench simulator`. It fails if one is missed.

use std::hint::black_box;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use rankwise::CollectiveCommunication::AUTO;
use rankwise::sim::{Fault, Simulation};
use rankwise::{CallKind, Config, ReduceOp, Regroup};
use rankwise_actors::stats::{Ending, Ledger, NewCall, Place, Retention};
use rankwise_engine::machine::Machine;
use rankwise_engine::transport::Traffic;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result<ExitCode> {
    let start = Instant::now();
    let report = Simulation::new(1024, 0)
        .run(async |s| s.world().all_reduce(vec![1_u32], ReduceOp::Sum).await)?;
    assert_eq!(report.results().filter(|(_, sum)| **sum == Ok(vec![1024])).count(), 1024);
    let mut figures = vec![
        ("1,024 ranks start and all-reduce, s".to_owned(), start.elapsed().as_secs_f64(), 10.0),
        ("peak memory, GiB".to_owned(), peak_gibibytes()?, 2.0),
        ("stats, µs a call".to_owned(), stats_cost().as_secs_f64() * 1e6, 0.2),
    ];
    for ranks in [8, 96, 512] {
        let (bytes, bits_per_second) = (1 << 30, Config::default().sim.bandwidth as f64);
        let time = Simulation::new(ranks, 0).all_reduce_time(bytes, AUTO)?.as_secs_f64();
        let bound = 2.0 * (ranks - 1) as f64 / ranks as f64 * 8.0 * bytes as f64 / bits_per_second;
        figures.push((
            format!("1 GiB on {ranks} ranks, over the bandwidth bound"),
            time / bound,
            1.15,
        ));
    }
    figures.push(("1 GiB on 512 ranks, eight a host, alike".to_owned(), on_hosts()?, 1.1));
    figures.push(("2,048 ranks lose one, most control links".to_owned(), regroup()?, 100.0));
    for (name, figure, limit) in &figures {
        println!("{name:<46} {figure:>7.3}  (limit {limit})");
    }
    Ok(ExitCode::from(u8::from(figures.iter().any(|(_, figure, limit)| figure >= limit))))
}

/// An all-reduce's time over the bound, which is that of one rank on each host.
fn on_hosts() -> Result<f64> {
    let (mut config, bytes, hosts) = (Config::with_ranks(512), 1 << 30, 64.0);
    config.sim.ranks_per_host = 8;
    let time = Simulation::from_config(&config).all_reduce_time(bytes, AUTO)?.as_secs_f64();
    Ok(time / (2.0 * (hosts - 1.0) / hosts * 8.0 * bytes as f64 / config.sim.bandwidth as f64))
}

/// The most control links that any rank has had once the survivors have summed again.
fn regroup() -> Result<f64> {
    let simulation = Simulation::new(2048, 0).fault(Fault::crash(0).at_call(1));
    let report = simulation.run(async |session| -> rankwise::Result<u32> {
        let world = session.world();
        let _ = world.barrier().await;
        assert!(world.barrier().await.is_err());
        let group = world.regroup(Regroup::default()).await?.group;
        Ok(group.all_reduce(vec![1_u32], ReduceOp::Sum).await?[0])
    })?;
    assert_eq!(report.results().filter(|(_, count)| **count == Ok(2047)).count(), 2047);
    Ok(report.control_links.iter().max().copied().unwrap_or(0) as f64)
}

fn peak_gibibytes() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / f64::from(1 << 20))
}

/// All that a call does for the stats, in the median of some batches: it enters the call, reads the
/// clock as the call starts and as it ends, and counts it. The deadline needs the first reading anyway.
fn stats_cost() -> Duration {
    const CALLS: u32 = 100_000;
    let (machine, stats) = (Machine::Real, Config::default().stats);
    let retention = Retention {
        recent_calls: stats.recent_calls,
        trace_events: stats.trace_events,
        failure_dir: None,
    };
    let ledger = Ledger::new(0, machine.clone(), retention);
    let (account, kind, traffic) =
        (ledger.account("world"), CallKind::AllReduce, Traffic { sent: 8, received: 8 });
    let mut batches = [(); 21].map(|()| {
        let (start, mut made) = (Instant::now(), machine.now());
        for number in 0..CALLS {
            let place = Place::Number(number.into());
            let entry = ledger.open(NewCall {
                account,
                kind,
                place,
                name: None,
                bytes: 8,
                made,
                is_idle: false,
            });
            let (started, ended) = (Some(machine.now()), machine.now());
            ledger.close(
                entry,
                black_box(Ending { started, ended, waited: Duration::ZERO, traffic, error: None }),
            );
            made = ended;
        }
        start.elapsed() / CALLS
    });
    batches.sort_unstable();
    batches[batches.len() / 2]
}
