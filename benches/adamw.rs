//! Times one AdamW step over 64 Mi weights on one thread. `benches/peers/compare.py` runs it.

use std::hint::black_box;
use std::time::Instant;

use rankwise::config::OptimizerConfig;
use rankwise_engine::gradient::GradientView;
use rankwise_engine::update::{Method, Optimizer, Rates, Task};

const COUNT: usize = 64 << 20;

fn main() {
    let wave = |phase: f32| Vec::from_iter((0..COUNT).map(|i| ((i % 1009) as f32 + phase).sin()));
    let (mut weights, gradient) = (wave(0.0), wave(1.0));
    let OptimizerConfig { betas, eps, .. } = OptimizerConfig::default();
    let mut optimizer = Optimizer::new(Method::AdamW { betas, eps }, 0.01, 1);
    let mut times = Vec::from_iter((0..9).map(|_| {
        let (start, gradient) = (Instant::now(), GradientView { rows: None, values: &gradient });
        let rates = Rates { lr: 1e-3, gradient_scale: 0.5 };
        optimizer.step(black_box(&mut weights), gradient, rates).for_each(Task::run);
        start.elapsed()
    }))
    .split_off(2);
    times.sort();
    println!("{{\"median_ms\": {}}}", times[times.len() / 2].as_secs_f64() * 1e3);
}
