//! How long a checkpoint stalls training. `docs/performance.md` gives the method.

use std::error::Error;
use std::time::{Duration, Instant};

use rankwise::checkpoint::{Checkpoints, Progress};
use rankwise::sync::Variable;
use rankwise::zero::Sharded;
use rankwise::{Config, Session};

const ROUNDS: usize = 7;

/// SmolLM2-135M's matrices.
fn variables() -> Vec<Variable> {
    let rows = [576, 192, 192, 576, 1536, 1536, 1536].repeat(30).into_iter().chain([49152]);
    rows.enumerate()
        .map(|(number, rows)| Variable::dense(number.to_string(), [rows, 576]))
        .collect()
}

/// For each round, the time of a blocking save, the stall of one in the background, and that one's whole time.
fn measure(
    session: &Session,
    config: &Config,
    checkpoints: &Checkpoints,
) -> rankwise::Result<Vec<[Duration; 3]>> {
    let (variables, progress) = (variables(), Progress::default());
    let ones = |_, range: std::ops::Range<usize>| Ok::<_, rankwise::Error>(vec![1.0; range.len()]);
    let mut model = Sharded::new(session.world(), &variables, config, ones)?;
    for (index, variable) in variables.iter().enumerate() {
        model.add(index, &vec![0.5; variable.size()])?;
    }
    model.step(0.1)?;
    let round = |_| {
        let start = Instant::now();
        checkpoints.save(&mut model, &progress)?;
        let (blocking, start) = (start.elapsed(), Instant::now());
        let saving = checkpoints.async_save(&mut model, &progress)?;
        session.world().blocking().barrier()?;
        let stall = start.elapsed();
        saving.wait().map(|_| [blocking, stall, start.elapsed()])
    };
    (0..ROUNDS).map(round).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let (checkpoints, mut config) = (Checkpoints::new(folder.path()), Config::with_ranks(2));
    config.zero.stage = 3;
    let rounds = rankwise::run(&config, |session| measure(&session, &config, &checkpoints))?;
    let median = |figure: fn([f64; 3]) -> f64| {
        let mut all =
            Vec::from_iter(rounds[0].iter().map(|it| figure(it.map(|it| it.as_secs_f64()))));
        *all.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1
    };
    println!("a blocking save takes {:.2} s", median(|it| it[0]));
    println!(
        "one in the background stalls for {:.2} s of its {:.2} s",
        median(|it| it[1]),
        median(|it| it[2])
    );
    println!(
        "that is {:.2} of a blocking one; the target is under 0.2",
        median(|it| it[1] / it[0])
    );
    Ok(())
}
