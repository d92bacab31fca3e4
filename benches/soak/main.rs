//! Mixed collectives from several threads and groups, and ranks that join and leave, to show that memory, threads
//! and descriptors stay flat. `cargo bench --bench soak -- MINUTES` runs for that long, 20 by default. Linux only.

mod membership;

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rankwise::config::Loader;
use rankwise::{Group, ReduceOp, Session};
use rankwise_engine::sim::Random;

const RANKS: &str = "3";
const THREADS: u64 = 3;
const PHASES: u32 = 20;
const CALLS_PER_GROUP: u64 = 100;
/// Names the job that a process belongs to.
const JOB: &str = "SOAK_JOB";
const CHANGING: &str = "joins and leaves";

fn main() -> Result<()> {
    let minutes = std::env::args().skip(1).find(|it| it != "--bench").unwrap_or("20".to_owned());
    let time = Duration::try_from_secs_f64(minutes.parse::<f64>().context("minutes")? * 60.0)?;
    if let Ok(job) = std::env::var(JOB) {
        let config = Loader::new().environment()?.load()?;
        if job == CHANGING {
            return membership::soak(&job, &config, time);
        }
        return rankwise::run(&config, |session| soak(&job, &session, time)).map(drop);
    }
    // `cargo test --benches` runs this too.
    if !std::env::args().any(|it| it == "--bench") {
        return Ok(());
    }
    // Only with one arena can all freed memory be returned.
    let variables = |job| [(JOB, job), ("MALLOC_ARENA_MAX", "1")];
    let launcher = [env!("CARGO_BIN_EXE_rankwise"), "run", "-n", RANKS, "--"];
    let jobs = [
        ("threads", &["env", &format!("RANKWISE_CLUSTER__WORLD_SIZE={RANKS}")][..]),
        ("shared memory", &launcher),
        (CHANGING, &[&["env"][..], &membership::SETTINGS].concat()),
        (
            "TCP",
            &[
                &["env", "RANKWISE_CLUSTER__BACKEND=tcp", "RANKWISE_CLUSTER__SHARED_MEMORY=false"]
                    [..],
                &launcher,
            ]
            .concat(),
        ),
    ]
    .map(|(job, words)| {
        Command::new(words[0])
            .args(&words[1..])
            .arg(std::env::current_exe()?)
            .arg(&minutes)
            .envs(variables(job))
            .spawn()
    });
    let statuses = jobs.map(|job| job?.wait());
    for status in statuses {
        ensure!(status?.success(), "a job failed");
    }
    Ok(())
}

fn soak(job: &str, session: &Session, time: Duration) -> Result<()> {
    let world = session.world();
    let parents = (0..THREADS).map(|_| world.blocking().split(0, 0)?.context("no group"));
    let parents = parents.collect::<Result<Vec<_>>>()?;
    let (start, mut samples, mut groups) = (Instant::now(), Vec::new(), 0);
    for phase in 1..=PHASES {
        let end = start + time * phase / PHASES;
        groups += std::thread::scope(|scope| {
            let threads = Vec::from_iter(parents.iter().zip(0..).map(|(parent, thread)| {
                scope.spawn(move || work(parent, Random::new(phase.into(), thread), end))
            }));
            threads
                .into_iter()
                .map(|it| it.join().ok().context("a thread panicked")?)
                .sum::<Result<u64>>()
        })?;
        world.blocking().barrier()?;
        let sample @ [kibibytes, threads, descriptors] = at_rest()?;
        samples.push(sample);
        if session.rank() == 0 {
            let calls = groups * CALLS_PER_GROUP;
            println!(
                "{job}, {phase}/{PHASES}: {groups} groups, {calls} calls, {kibibytes} KiB, {threads} threads, {descriptors} descriptors"
            );
        }
        world.blocking().barrier()?;
    }
    check_flat(job, &samples)
}

fn check_flat(job: &str, samples: &[[usize; 3]]) -> Result<()> {
    // The first quarter fills the allocator's and the stats' pools.
    let quarters = Vec::from_iter(samples.chunks(samples.len() / 4));
    for (index, (what, slack)) in
        [("KiB", 2 << 10), ("threads", 0), ("descriptors", 0)].into_iter().enumerate()
    {
        let [early, late] = [1, 3].map(|quarter| quarters[quarter].iter().map(|it| it[index]));
        let (early, late) = (early.max().unwrap_or(0), late.min().unwrap_or(0));
        ensure!(late <= early + slack, "{job}: {early} {what} have become {late}");
    }
    Ok(())
}

/// Makes groups and uses them until `end`, and says how many.
fn work(parent: &Group, mut random: Random, end: Instant) -> Result<u64> {
    for groups in 1.. {
        let group = parent.blocking().split(0, 0)?.context("no group")?;
        (0..CALLS_PER_GROUP).try_for_each(|_| call(&group, &mut random))?;
        if groups % 4 == 0 {
            // Failures must leave nothing behind either.
            parent.blocking().barrier()?;
            let unequal = &mut vec![0_u8; group.rank() + 1];
            ensure!(
                group.blocking().all_reduce(unequal, ReduceOp::Sum).is_err(),
                "a mismatch passed"
            );
        }
        let mut is_over = [Instant::now() >= end];
        parent.blocking().all_reduce(&mut is_over, ReduceOp::Or)?;
        if is_over[0] {
            return Ok(groups);
        }
    }
    unreachable!()
}

/// One checked call, of a kind and size that all ranks draw alike.
fn call(group: &Group, random: &mut Random) -> Result<()> {
    let (rank, ranks, calls) = (group.rank(), group.size(), group.blocking());
    let (len, root) =
        (random.of_any_scale(1, 1 << 17) as usize, random.below(ranks as u64) as usize);
    let (own, all) = (vec![rank as u32; len], vec![rank as u32; len * ranks]);
    let (sum, previous) = ((0..ranks as u32).sum(), (rank + ranks - 1) % ranks);
    let (mut part, mut whole) = (own.clone(), all.clone());
    let is_all = |values: &[u32], value| values.iter().all(|&it| it == value);
    let is_by_rank =
        |whole: &[u32]| whole.chunks(len).zip(0..).all(|(part, rank)| is_all(part, rank));
    let is_right = match random.below(7) {
        0 => calls.all_reduce(&mut part, ReduceOp::Sum).map(|()| is_all(&part, sum)),
        1 => calls.broadcast(&mut part, root).map(|()| is_all(&part, root as u32)),
        2 => calls.all_gather(&own, &mut whole).map(|()| is_by_rank(&whole)),
        3 => calls.all_to_all(&all, &mut whole).map(|()| is_by_rank(&whole)),
        4 => calls.reduce_scatter(&all, &mut part, ReduceOp::Sum).map(|()| is_all(&part, sum)),
        5 => {
            drop(group.all_reduce(own, ReduceOp::Max));
            group
                .all_reduce_many(vec![part, all], ReduceOp::Sum)
                .wait()
                .map(|it| is_all(&it.concat(), sum))
        }
        _ => {
            let sent = group.send(own, (rank + 1) % ranks, 0);
            calls
                .receive(&mut part, previous, 0)
                .and(sent.wait())
                .map(|_| is_all(&part, previous as u32))
        }
    };
    ensure!(is_right?, "a call gave wrong values");
    Ok(())
}

/// The least resident KiB, threads and descriptors of some looks, since groups close in the background.
fn at_rest() -> Result<[usize; 3]> {
    let mut least = [usize::MAX; 3];
    for _ in 0..10 {
        std::thread::sleep(Duration::from_millis(30));
        return_freed_memory();
        let status = std::fs::read_to_string("/proc/self/status")?;
        let field = |name| {
            status
                .lines()
                .find_map(|it| it.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
        };
        let (memory, threads) =
            field("VmRSS:").zip(field("Threads:")).context("no figures in /proc")?;
        let now = [memory, threads, std::fs::read_dir("/proc/self/fd")?.count()];
        least = std::array::from_fn(|index| least[index].min(now[index]));
    }
    Ok(least)
}

/// glibc keeps freed memory, which would hide a leak or look like one.
fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only gives free pages back to the kernel.
    unsafe {
        libc::malloc_trim(0);
    }
}
