//! Trains a million-row embedding with Parallax, on named buffers and with no tensor library.
//!
//! `cargo run --release --example parallax`
//!
//! The table lives on a parameter server, and workers move only the rows that they use. The small
//! dense layer is all-reduced. It ends by comparing its bytes with those of a dense all-reduce.

use rankwise::config::{OptimizerConfig, OptimizerKind};
use rankwise::sync::{Builder, Replica, Strategy, Variable};
use rankwise::{Config, ReduceOp, Result, Session};

const ROWS: usize = 1_000_000;
const WIDTH: usize = 16;
const BATCH: usize = 2048;
const STEPS: usize = 200;
const TABLE: usize = 0;
const HEAD: usize = 1;

fn main() -> Result<()> {
    let reports = rankwise::run(&Config::with_ranks(4), |session| {
        let parallax =
            Strategy::for_group(&Builder::Parallax.into(), &model(true), session.world())?;
        let (sparse, losses) = train(&session, &model(true), &parallax, STEPS)?;
        let (dense, _) = train(&session, &model(false), &Strategy::default(), 2)?;
        Ok::<_, rankwise::Error>((sparse, dense, losses))
    })?;
    let (sparse, dense, [first, last]) = reports[0];
    let share = 100.0 * sparse / dense;
    println!("loss {first:.4} -> {last:.4} in {STEPS} steps");
    println!(
        "a step moves {:.2} MB, {share:.2}% of a dense all-reduce's {:.0} MB",
        sparse / 1e6,
        dense / 1e6
    );
    assert!(last < 0.6 * first && share < 5.0);
    Ok(())
}

fn model(is_sparse: bool) -> [Variable; 2] {
    let table = if is_sparse { Variable::sparse } else { Variable::dense };
    [table("table", [ROWS, WIDTH]), Variable::dense("head", [WIDTH])]
}

/// Returns the bytes that all ranks sent in a step, and the first and the last loss.
fn train(
    session: &Session,
    model: &[Variable; 2],
    strategy: &Strategy,
    steps: usize,
) -> Result<(f64, [f64; 2])> {
    let mut sgd = OptimizerConfig::default();
    sgd.kind = OptimizerKind::Sgd;
    // Only rank 0 needs first values.
    let first = [vec![0.0; ROWS * WIDTH], vec![1.0; WIDTH]]
        .map(|it| if session.rank() == 0 { it } else { Vec::new() });
    let mut replica =
        Replica::new(session.world(), model.clone().into_iter().zip(first), strategy, &sgd)?;

    let (before, mut random, mut losses) =
        (sent_bytes(session)?, session.rank() as u64, Vec::new());
    for _ in 0..steps {
        let ids = Vec::from_iter((0..BATCH).map(|_| draw_id(&mut random)));
        backward(&mut replica, &ids)?;
        losses.extend(replica.step(0.3)?.loss);
    }
    replica.leave_keeping(&[])?;
    Ok(((sent_bytes(session)? - before) / steps as f64, [losses[0], losses[steps - 1]]))
}

/// The model scores an id by its row times the head, and learns the id's parity.
fn backward(replica: &mut Replica, ids: &[usize]) -> Result<()> {
    let (rows, head) = (replica.rows(TABLE, ids)?, replica.values(HEAD)?.to_vec());
    let (mut row_gradients, mut head_gradient) = (Vec::new(), [0.0; WIDTH]);
    for (row, id) in rows.chunks(WIDTH).zip(ids) {
        let score: f32 = row.iter().zip(&head).map(|(a, b)| a * b).sum();
        let error = score - if id % 2 == 0 { 1.0 } else { -1.0 };
        let slope = 2.0 * error / BATCH as f32;
        row_gradients.extend(head.iter().map(|weight| slope * weight));
        head_gradient.iter_mut().zip(row).for_each(|(sum, value)| *sum += slope * value);
        replica.add_loss(f64::from(error * error), 1.0);
    }
    replica.add_rows(TABLE, ids, &row_gradients)?;
    replica.add(HEAD, &head_gradient)
}

/// Ids are as common as words are: the `n`th is drawn about `1 / n` as often as the first.
fn draw_id(state: &mut u64) -> usize {
    *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
    (ROWS as f64).powf((*state >> 11) as f64 / (1_u64 << 53) as f64) as usize - 1
}

fn sent_bytes(session: &Session) -> Result<f64> {
    let own = session.stats().wait()?.total();
    let mut sent = [own.rows().map(|(.., calls)| calls.sent_bytes as f64).sum()];
    session.world().blocking().all_reduce(&mut sent, ReduceOp::Sum)?;
    Ok(sent[0])
}
