//! What overlaps on a simulated GPU.

use rankwise::TransferDirection::{CpuToGpu, GpuToCpu};
use rankwise::offload::Tier;
use rankwise::sim::Simulation;
use rankwise::stats::RankStats;
use rankwise::train::Trainer;

use crate::support::in_time;
use crate::support::training::{assert_close, expected, figures, reference_settings};
use crate::tensor::spelled;

const FAST: f64 = 1e15;
const MODEL: &str = "model.path=none model.hidden_size=64 model.intermediate_size=128 model.num_hidden_layers=16 \
                     model.num_attention_heads=2 train.global_batch=4 train.seq_len=8";

/// The third step of rank 0.
#[derive(Clone)]
struct Timed {
    time: f64,
    /// Its stats before and after.
    stats: [RankStats; 2],
}

impl Timed {
    fn of(&self, figure: impl Fn(&RankStats) -> f64) -> f64 {
        figure(&self.stats[1]) - figure(&self.stats[0])
    }

    fn sent_bits(&self) -> f64 {
        8.0 * self.of(|stats| stats.rows().map(|(.., calls)| calls.sent_bytes as f64).sum())
    }

    fn copied_bits(&self) -> f64 {
        8.0 * self.of(|stats| stats.transfers.values().map(|it| it.bytes as f64).sum())
    }
}

fn simulation(settings: &str) -> (Simulation, rankwise::Config) {
    let settings = spelled(&format!("cluster.device=cuda sim.latency=1us sim.jitter=0 {settings}"));
    let config = reference_settings(&Vec::from_iter(settings.split_whitespace())).unwrap();
    (Simulation::from_config(&config), config)
}

/// With links and copies of so many bits a second.
fn step(layout: &str, [links, copies]: [f64; 2]) -> Timed {
    let rates = format!("sim.bandwidth={links:.0}bit/s sim.copy_bandwidth={copies:.0}bit/s");
    let (simulation, config) = simulation(&format!("{MODEL} {layout} {rates}"));
    let report = in_time(move || {
        simulation.run_blocking(|session| {
            let mut trainer = Trainer::new(&session, &config).unwrap();
            let stats = || session.stats().wait().unwrap().total();
            (0..2).for_each(|_| assert!(trainer.step().unwrap().is_some()));
            let (before, start) = (stats(), session.elapsed());
            trainer.step().unwrap();
            Timed { time: (session.elapsed() - start).as_secs_f64(), stats: [before, stats()] }
        })
    });
    report.unwrap().outcomes[0].returned().unwrap().clone()
}

#[test]
fn stage_3_with_offloaded_parameters_hides_four_fifths_of_its_links_and_copies() {
    for precision in ["f32", "bf16"] {
        let layout = format!(
            "ranks=4 zero.stage=3 offload.params=cpu sim.flops=1e8 train.precision={precision}"
        );
        let free = step(&layout, [FAST; 2]);
        // Each now takes as long as the computing does.
        let slow =
            step(&layout, [free.sent_bits(), free.copied_bits()].map(|bits| bits / free.time));
        let hidden = 1.0 - (slow.time - free.time) / (2.0 * free.time);
        assert!((0.8..1.0).contains(&hidden), "{precision}: {hidden}");
    }
}

#[test]
fn an_offloaded_optimizer_keeps_both_directions_busy() {
    let step = step(
        "ranks=2 zero.stage=2 offload.optimizer=cpu sim.memory_bandwidth=20Gbit/s",
        [FAST, 1e9],
    );
    let busy = |way| step.of(|stats| stats.transfers[&way].time.as_secs_f64());
    let whole = step.of(|stats| stats.compute["optimizer"].time.as_secs_f64());
    assert!(busy(CpuToGpu).min(busy(GpuToCpu)) > 0.85 * whole);
}

#[test]
fn a_forward_pass_hides_collectives_behind_products() {
    for sp in [false, true] {
        let forward = |more: &str, links: f64| {
            let step = step(&format!("ranks=2 tp=2 sp={sp} {more}"), [links, FAST]);
            step.of(|stats| stats.compute["forward"].time.as_secs_f64())
        };
        let [overlapped, serial] =
            [true, false].map(|it| forward(&format!("sim.flops=1e8 overlap={it}"), 1e8));
        let on_the_link = forward("overlap=false", 1e8);
        assert!(
            serial - overlapped > 0.4 * on_the_link,
            "{sp}: {overlapped}, {serial}, {on_the_link}"
        );
    }
}

/// The figures of a run at the least budget that is accepted, which must be those of one with no limit.
fn at_least_budget(layout: &str) -> Vec<[f64; 2]> {
    let run = |budget: &str| {
        let (simulation, config) =
            simulation(&format!("{layout} train.steps=2 offload.device_budget={budget}"));
        let report = in_time(move || {
            simulation.run_blocking(|session| {
                let mut trainer = Trainer::new(&session, &config).map_err(|it| it.to_string())?;
                let steps = std::iter::from_fn(|| trainer.step().transpose())
                    .collect::<Result<Vec<_>, _>>();
                steps.map(|steps| figures(&steps)).map_err(|error| error.to_string())
            })
        });
        report.unwrap().outcomes[0].returned().unwrap().clone()
    };
    let refusal = run("1").unwrap_err();
    let steps = run(refusal.split_once("a rank needs ").unwrap().1.split(' ').next().unwrap())
        .expect(layout);
    assert_eq!(steps, run("1TiB").unwrap(), "{layout}");
    steps
}

#[test]
fn the_least_budget_is_enough_and_changes_no_figure() {
    for number in 0..64 {
        let [params, grads, optimizer] = [0, 1, 2].map(|bit| ["none", "cpu"][number >> bit & 1]);
        let (stage, precision) = (number / 8 % 4, ["f32", "bf16"][number / 32]);
        let steps = at_least_budget(&format!(
            "ranks={} zero.stage={stage} offload.params={params} offload.grads={grads} offload.optimizer={optimizer} \
             train.precision={precision} train.micro_batch=2 zero.keep_whole={}",
            1 + number % 3,
            [0, 4096, 1 << 20][number / 3 % 3],
        ));
        assert_close(
            &steps,
            &expected("expected.json", "clipped")[..2],
            if number < 32 { 2e-5 } else { 5e-2 },
        );
    }
    // Here a reduction is in place, so taking its result frees nothing.
    let deep = format!(
        "{MODEL} model.num_hidden_layers=24 model.vocab_size=251 zero.stage=2 offload.grads=cpu"
    );
    for layout in [
        "ranks=1 train.micro_batch=1 collective.bytes_per_pack=16KiB",
        "ranks=2 zero.shard_size=1 zero.keep_whole=0 train.precision=bf16",
        "ranks=2 zero.shard_size=1 train.micro_batch=1 offload.params=cpu",
    ] {
        at_least_budget(&format!("{deep} {layout}"));
    }
}

#[test]
fn narrow_weights_lower_the_peak_at_every_stage_that_shards() {
    for (device, stage) in [("host", 1), ("host", 3), ("cuda", 2), ("cuda", 3)] {
        let [wide, narrow] = ["f32", "bf16"].map(|dtype| {
            let layout = format!(
                "ranks=4 cluster.device={device} zero.stage={stage} zero.param_dtype={dtype}"
            );
            step(&layout, [FAST; 2]).stats[1].offload.peak_bytes[&Tier::Device]
        });
        assert!(narrow < wide, "{narrow} and {wide} at stage {stage} on {device}");
    }
}
