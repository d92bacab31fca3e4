//! Idle time, overlap and faults, on simulated GPUs.

use std::time::Duration;

use rankwise::sim::{Fault, Simulation};
use rankwise::train::{Result, Trainer};
use rankwise::{Config, Session};

use crate::support::training::reference_settings;
use crate::support::{assert_says, in_time};
use crate::tensor::spelled;

/// A fresh model on full rows of text, with these further settings.
pub(super) fn on_text(folder: &tempfile::TempDir, settings: &str) -> Config {
    let text = folder.path().join("text.txt");
    std::fs::write(&text, "to be or not to be ".repeat(4000)).unwrap();
    let all = format!(
        "model.path=none data.path={} cluster.device=cuda sim.latency=1us sim.jitter=0 sim.flops=1e8 {settings}",
        text.display()
    );
    reference_settings(&Vec::from_iter(spelled(&all).split_whitespace())).unwrap()
}

/// The seconds of the second step, and the bits that rank 0 sends in it.
pub(super) fn second_step(config: Config) -> (f64, f64) {
    let simulation = Simulation::from_config(&config);
    let run = move |session: Session| {
        let mut trainer = Trainer::new(&session, &config).unwrap();
        let sent = || {
            let stats = session.stats().wait().unwrap().total();
            stats.rows().map(|(.., calls)| 8.0 * calls.sent_bytes as f64).sum::<f64>()
        };
        trainer.step().unwrap();
        let (before, start) = (sent(), session.elapsed());
        trainer.step().unwrap();
        ((session.elapsed() - start).as_secs_f64(), sent() - before)
    };
    *in_time(move || simulation.run_blocking(run)).unwrap().outcomes[0].returned().unwrap()
}

#[test]
fn a_pipeline_idles_for_the_share_that_its_schedule_predicts() {
    let folder = tempfile::tempdir().unwrap();
    // The output layer costs next to nothing, so that the stages are even.
    let model = "model.hidden_size=16 model.intermediate_size=2048 model.num_hidden_layers=8 \
                 model.num_attention_heads=2 train.seq_len=3 train.micro_batch=1 sim.bandwidth=1000Gbit/s";
    for (ranks, micro_batches, schedule, own_stages) in
        [(2, 4, "1f1b", 1), (4, 7, "1f1b", 1), (4, 16, "1f1b", 1), (4, 6, "interleaved", 2)]
    {
        let time = |ranks| {
            let layout = format!(
                "ranks={ranks} pp={ranks} schedule={schedule} train.global_batch={micro_batches}"
            );
            second_step(on_text(&folder, &format!("{model} {layout}"))).0
        };
        let idle = 1.0 - time(1) / time(ranks) / f64::from(ranks);
        let predicted = f64::from(ranks - 1) / f64::from(own_stages * micro_batches + ranks - 1);
        println!(
            "{ranks} ranks, {micro_batches} micro-batches, {schedule}: {idle:.3} for {predicted:.3}"
        );
        assert!((idle / predicted - 1.0).abs() < 0.1);
    }
}

#[test]
fn the_ring_hides_a_link_whose_hops_take_as_long_as_its_blocks() {
    let folder = tempfile::tempdir().unwrap();
    let model = "model.hidden_size=16 model.intermediate_size=4 model.num_hidden_layers=2 model.num_attention_heads=2 \
                 train.seq_len=241 train.global_batch=8 train.freeze=model.embed_tokens.weight method=ring";
    for ranks in [2, 3, 4] {
        // For each token of a rank, a forward block has 2 * tokens * hidden operations, and a hop 2 * hidden values.
        let bandwidth = 32.0 * 1e8 / f64::from(240 / ranks);
        let step = |bandwidth: f64| {
            second_step(on_text(
                &folder,
                &format!("{model} ranks={ranks} cp={ranks} sim.bandwidth={bandwidth:.0}bit/s"),
            ))
        };
        let ((free, bits), (slow, _)) = (step(1e15), step(bandwidth));
        let hidden = 1.0 - (slow - free) / (bits / bandwidth);
        println!("{ranks} ranks: {hidden:.3} of the link's time is hidden");
        assert!((0.8..=1.0).contains(&hidden));
    }
}

#[test]
fn a_crash_at_any_point_reaches_the_whole_mesh() {
    for call in (0..330).step_by(15) {
        let method = ["ring", "ulysses"][call % 2];
        let layout = format!(
            "ranks=4 cp=2 pp=2 method={method} schedule=interleaved train.micro_batch=4 train.steps=3"
        );
        let config =
            reference_settings(&Vec::from_iter(spelled(&layout).split_whitespace())).unwrap();
        let simulation =
            Simulation::from_config(&config).fault(Fault::crash(call % 4).at_call(call));
        let train = move |session| -> Result<()> {
            let mut trainer = Trainer::new(&session, &config)?;
            std::iter::from_fn(|| trainer.step().transpose()).try_for_each(|step| step.map(drop))
        };
        let report = in_time(move || simulation.run_blocking(train)).unwrap();
        assert!(report.time < Duration::from_secs(60), "{call}: {:?}", report.time);
        let errors = Vec::from_iter(report.results().filter_map(|(_, it)| it.as_ref().err()));
        assert!(errors.len() == 3 || call > 100, "{call}");
        errors.into_iter().for_each(|error| assert_says(error, &[&format!("rank {}", call % 4)]));
    }
}
