//! Llama 3, Mistral, Qwen2 and Qwen3 against `transformers`. `tests/data/make_families.py` makes the references.

use candle_core::{DType, Device};
use serde_json::Value;

use crate::support::data;
use crate::support::training::{assert_close, assert_close_in_bf16, expected, figures, train_with};

#[test]
fn each_family_matches_transformers_plain_and_divided() {
    let divided = "cluster.world_size=4 tensor_parallel.tp_size=2 zero.stage=3 zero.keep_whole=0";
    for family in ["llama3", "mistral", "qwen2", "qwen3", "qwen3-window"] {
        let model = data("families").join(family);
        for layout in [
            "cluster.world_size=1",
            "sync.builder=partitioned-ps",
            divided,
            &format!(
                "{divided} tensor_parallel.sequence_parallel=true tensor_parallel.memory_optimization_level=3"
            ),
        ] {
            let steps =
                train_with(&format!("model.path={} train.steps=5 {layout}", model.display()));
            assert_close(
                &figures(&steps.unwrap()),
                &expected("../families/expected.json", family),
                2e-5,
            );
        }
    }
}

#[test]
fn bf16_stays_near_transformers_and_is_not_f32() {
    let divided = "tensor_parallel.tp_size=2 tensor_parallel.sequence_parallel=true";
    for (family, layout) in [
        ("llama3", "sync.builder=parallax"),
        ("qwen2", "zero.stage=3 zero.keep_whole=0 offload.params=disk"),
        ("qwen3", &format!("{divided} tensor_parallel.memory_optimization_level=3")),
    ] {
        let model = data("families").join(family);
        let settings =
            format!("model.path={} train.steps=5 train.precision=bf16 {layout}", model.display());
        let (steps, expected) = (
            figures(&train_with(&settings).unwrap()),
            expected("../families/expected.json", family),
        );
        assert_close_in_bf16(&steps, &expected);
        assert!((steps[0][1] / expected[0][1] - 1.0).abs() > 2e-5);
    }
}

#[test]
fn an_export_keeps_the_type_and_the_files_of_its_source() {
    for (family, dtype, name) in
        [("qwen2", DType::BF16, "bfloat16"), ("qwen3", DType::F16, "float16")]
    {
        let (source, output) = (data("families").join(family), tempfile::tempdir().unwrap());
        let paths =
            format!("model.path={} train.output={}", source.display(), output.path().display());
        train_with(&format!("{paths} train.steps=1 optimizer.lr=0 tensor_parallel.tp_size=2"))
            .unwrap();
        let folders = [&source, output.path()];
        let [before, after] = folders.map(|it| {
            candle_core::safetensors::load(it.join("model.safetensors"), &Device::Cpu).unwrap()
        });
        assert_eq!(before.len(), after.len());
        for (name, weight) in before {
            assert_eq!(
                (after[&name].dtype(), crate::nn::values(&after[&name])),
                (dtype, crate::nn::values(&weight))
            );
        }
        let [before, after] =
            folders.map(|it| std::fs::read(it.join("generation_config.json")).unwrap());
        let config: Value =
            std::fs::read_to_string(output.path().join("config.json")).unwrap().parse().unwrap();
        assert!(before == after && config["dtype"] == name && config["model_type"] == family);
    }
}
