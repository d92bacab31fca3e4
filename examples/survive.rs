//! A job that goes on when ranks are lost. Start it as processes, and kill, stop or cut one off.
//!
//! `for r in 0 1 2; do RANK=$r WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 target/debug/examples/survive & done`
//!
//! It sums until a rank is lost, regroups, sums for some seconds more, and ends.

use std::time::Duration;

use rankwise::config::Loader;
use rankwise::{ReduceOp, Regroup, Session};

/// Between sums, so that the job idles along while a person pulls a cable.
const PAUSE: Duration = Duration::from_millis(10);

fn main() -> rankwise::Result<()> {
    let session = Session::start(&Loader::new().environment()?.load()?)?;
    let (world, rank) = (session.world(), session.rank());
    let count =
        |group: &rankwise::Group| Ok(group.all_reduce(vec![1_u32], ReduceOp::Sum).wait()?[0]);

    println!("rank {rank} is one of {}", count(world)?);
    let error: rankwise::Error = loop {
        match count(world) {
            Ok(_) => std::thread::sleep(PAUSE),
            Err(error) => break error,
        }
    };
    println!("rank {rank} saw: {error}");

    let survivors = world.regroup(Regroup::default()).wait()?;
    let (lost, calls) = (&survivors.lost, survivors.completed_calls);
    println!(
        "rank {rank} goes on as one of {}, without {lost:?}, after {calls} calls",
        count(&survivors.group)?
    );
    for _ in 0..500 {
        count(&survivors.group)?;
        std::thread::sleep(PAUSE);
    }
    Ok(())
}
