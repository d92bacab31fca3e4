//! `Plan`, against the simulator's run of the real trainer.

use rankwise::Config;
use rankwise::config::Loader;
use rankwise::train::{Plan, Setup};

use super::timing::{on_text, second_step};
use crate::support::{assert_says, data};

const SMALL: &str = "model.hidden_size=32 model.num_hidden_layers=6 model.num_attention_heads=4 train.seq_len=49 \
                     train.global_batch=8 ranks=4 sim.ranks_per_host=2 sim.bandwidth=20Mbit/s \
                     sim.local_bandwidth=100Mbit/s sim.device_memory=40GB";

fn large(overrides: &str) -> Config {
    let loader = Loader::new().file(data("../../config/plan-70b.toml")).unwrap();
    overrides.split_whitespace().try_fold(loader, Loader::set).unwrap().load().unwrap()
}

#[test]
fn predictions_are_near_the_simulators_steps() {
    let folder = tempfile::tempdir().unwrap();
    let layouts = [
        "train.micro_batch=1",
        "zero.stage=1 level=2",
        "zero.stage=3 zero.keep_whole=0 train.micro_batch=1",
        "tp=2 sp=true",
        "tp=4 sim.memory_bandwidth=2Gbit/s",
        "cp=4 method=ring",
        "cp=2 method=ulysses",
        "pp=4",
        "pp=2 schedule=interleaved tp=2 train.global_batch=20 train.micro_batch=2",
        "pp=2 lora.rank=4",
    ];
    let ratios = layouts.map(|layout| {
        let config = on_text(&folder, &format!("{SMALL} {layout}"));
        let predicted = Plan::new(&config).unwrap().configured.unwrap().step_seconds;
        (layout, predicted / second_step(config).0)
    });
    println!("{ratios:#.2?}");
    assert!(ratios.iter().all(|(_, ratio)| (0.8..1.25).contains(ratio)));
}

#[test]
fn each_listed_layout_fits_and_its_settings_give_it_again() {
    let cluster = "cluster.world_size=32 train.global_batch=64";
    let plan = Plan::new(&large(cluster)).unwrap();
    assert!(plan.layouts.is_sorted_by(|one, other| one.step_seconds <= other.step_seconds));
    for layout in &plan.layouts {
        assert_eq!(layout.dp_size * layout.tp_size * layout.cp_size * layout.pp_size, 32);
        // The state alone is 18 bytes for each of 70 billion parameters, over 32 ranks at best.
        assert!((35_000_000_000..=80_000_000_000).contains(&layout.memory), "{layout:?}");
    }
    let (best, slowest) = (&plan.layouts[0], plan.layouts.last().unwrap());
    // No layout is faster than its products, and tensor parallelism between hosts is slow.
    assert!(
        best.step_seconds > 6.0 * 69e9 * 64.0 * 4095.0 / 32.0 / plan.rates.flops
            && best.tp_size <= 8
    );
    let again = Plan::new(&large(&format!("{cluster} {}", slowest.settings.join(" ")))).unwrap();
    assert_eq!(again.configured.as_ref(), Some(slowest));
    let from_file = Loader::new().text(&best.to_toml()).unwrap().load().unwrap();
    assert_eq!(
        (from_file.zero.stage, from_file.train.micro_batch),
        (best.zero_stage, Some(best.micro_batch))
    );
}

#[test]
fn its_memory_is_that_of_the_trainers_plan() {
    let folder = tempfile::tempdir().unwrap();
    for layout in
        ["", "pp=2 cp=2 zero.stage=1", "tp=2 pp=2 schedule=interleaved zero.stage=3 level=2"]
    {
        let config = on_text(&folder, &format!("{SMALL} cluster.device=host {layout}"));
        let of_trainer = |session| Setup::new(&session, &config).map(|it| it.plan().clone());
        let ranks = rankwise::run(&config, of_trainer).unwrap().remove(0).ranks;
        let most = ranks.iter().map(|it| it.device + it.activations + it.logits + it.cpu).max();
        assert_eq!(Some(Plan::new(&config).unwrap().configured.unwrap().memory), most, "{layout}");
    }
}

#[test]
fn offloading_and_groups_that_straddle_hosts_count() {
    let one_gpu = "cluster.world_size=1 model.num_hidden_layers=8 sim.device_memory=40GB train.global_batch=1 \
                   offload.params=cpu offload.grads=cpu offload.optimizer=cpu";
    assert!(Plan::new(&large(one_gpu)).unwrap().layouts.iter().all(|it| it.zero_stage >= 2));
    let time = |ranks_per_host| {
        let layout = format!(
            "cluster.world_size=12 tensor_parallel.tp_size=4 model.num_hidden_layers=8 train.global_batch=192 \
             train.micro_batch=1 sim.bandwidth=100Gbit/s sim.ranks_per_host={ranks_per_host}"
        );
        Plan::new(&large(&layout)).unwrap().configured.unwrap().step_seconds
    };
    assert!(time(6) > 1.5 * time(4));
}

#[test]
fn a_cluster_that_is_too_small_or_not_described_is_refused_by_name() {
    for (overrides, words) in [
        ("cluster.world_size=4", ["sim.device_memory", "the smallest needs"]),
        ("sim.flops=none", ["sim.flops", "GPUs"]),
        ("sim.device_memory=none", ["sim.device_memory", "needs it"]),
        ("sync.builder=ps", ["sync", "leave it out"]),
    ] {
        assert_says(Plan::new(&large(overrides)).unwrap_err(), &words);
    }
}

#[cfg(feature = "cli")]
#[test]
fn the_command_measures_this_machine_and_prints_settings_that_train() {
    use crate::cli::{json_lines, run};

    let printed = run(&["plan", "train.toml"]);
    assert_says(&printed.stdout, &["as measured", "the present settings", "[pipeline_parallel]"]);
    let plan = json_lines(&run(&["plan", "train.toml", "--json"])).remove(0);
    let layouts = plan["layouts"].as_array().unwrap();
    // Four stages on data or on context ranks, tensor parallelism, and two schedules.
    assert_eq!(layouts.len(), 11);
    let settings = layouts.iter().find(|it| it["is_interleaved"] == true).unwrap()["settings"]
        .as_array()
        .unwrap();
    let flags = Vec::from_iter(settings.iter().map(|it| format!("--set={}", it.as_str().unwrap())));
    let arguments =
        ["train", "train.toml", "--json"].into_iter().chain(flags.iter().map(String::as_str));
    assert_eq!(json_lines(&run(&Vec::from_iter(arguments)))[7]["step"], 8);
}
