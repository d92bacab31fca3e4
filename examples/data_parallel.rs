//! Trains an ordinary candle model data-parallel. Two lines differ from a loop on one rank.
//!
//! `RAYON_NUM_THREADS=1 CANDLE_NUM_THREADS=1 cargo run --release --example data_parallel`
//!
//! candle's thread pools serve the whole process, and those variables keep the ranks from
//! competing for them.

use candle_core::{DType, Device, Tensor};
use candle_nn::{Activation, AdamW, Module, Optimizer, VarBuilder, VarMap, linear, loss, seq};
use rankwise::nn::{DataParallel, Result};
use rankwise::{Config, ReduceOp, Session};

fn main() -> Result<()> {
    rankwise::run(&Config::with_ranks(2), |session| train(&session)).map(drop)
}

fn train(session: &Session) -> Result<()> {
    let variables = VarMap::new();
    let builder = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let model = seq().add(linear(2, 32, builder.pp("hidden"))?).add(Activation::Silu).add(linear(
        32,
        1,
        builder.pp("output"),
    )?);
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 0.02)?;

    // Each rank drew its own weights. This gives all of them those of rank 0.
    let mut parallel = DataParallel::new(session.world(), &variables)?;

    for step in 1..=300 {
        // Each rank has its own points, and the model learns to multiply their coordinates.
        let points = Tensor::rand(-1_f32, 1.0, (64, 2), &Device::Cpu)?;
        let products = (points.narrow(1, 0, 1)? * points.narrow(1, 1, 1)?)?;
        let loss = loss::mse(&model.forward(&points)?, &products)?;

        // In place of `loss.backward()`.
        optimizer.step(&parallel.backward(&loss)?)?;

        if step % 50 == 0 {
            let mut mean = [loss.to_scalar::<f32>()?];
            session.world().blocking().all_reduce(&mut mean, ReduceOp::Average)?;
            if session.rank() == 0 {
                println!("step {step}: loss {:.5}", mean[0]);
            }
        }
    }
    Ok(())
}
