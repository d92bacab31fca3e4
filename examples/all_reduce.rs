//! A first all-reduce.
//!
//! As four threads: `cargo run --example all_reduce`
//! As processes: `rankwise run -n 3 -- target/debug/examples/all_reduce`

use rankwise::{Config, ReduceOp};

fn main() -> rankwise::Result<()> {
    rankwise::run(&Config::with_ranks(4), |session| {
        let mut values = [session.rank() as f32, 1.0];
        session.world().blocking().all_reduce(&mut values, ReduceOp::Sum)?;
        println!("rank {} of {} has {values:?}", session.rank(), session.world_size());
        Ok(())
    })
    .map(drop)
}
