//! Training runs on the reference model.

use std::path::{Path, PathBuf};

use rankwise::config::Loader;
use rankwise::train::{Result, Step, Trainer};

pub(crate) fn tiny_llama() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/tiny-llama")
}

pub(crate) fn reference_settings(overrides: &[&str]) -> rankwise::Result<rankwise::Config> {
    let loader = Loader::new().file(tiny_llama().join("train.toml"))?;
    overrides.iter().try_fold(loader, |loader, set| loader.set(set))?.load()
}

/// Trains with overrides that spaces separate.
pub(crate) fn train_with(overrides: &str) -> Result<Vec<Step>> {
    train(&Vec::from_iter(overrides.split_whitespace()))
}

/// Trains with the reference settings and these overrides, and returns the steps.
pub(crate) fn train(overrides: &[&str]) -> Result<Vec<Step>> {
    let config = reference_settings(overrides)?;
    let by_rank = super::in_time(move || {
        rankwise::run(&config, |session| -> Result<Vec<Step>> {
            let mut trainer = Trainer::new(&session, &config)?;
            let steps = std::iter::from_fn(|| trainer.step().transpose()).collect::<Result<_>>()?;
            trainer.save().map(|()| steps)
        })
    })?;
    let bits = |steps| Vec::from_iter(figures(steps).as_flattened().iter().map(|it| it.to_bits()));
    assert!(by_rank.iter().all(|steps| bits(steps) == bits(&by_rank[0])));
    Ok(by_rank[0].clone())
}

/// Each step's loss and gradient norm.
pub(crate) fn figures(steps: &[Step]) -> Vec<[f64; 2]> {
    steps.iter().map(|step| [step.loss, step.grad_norm]).collect()
}

/// Those of a list of JSON objects.
pub(crate) fn json_figures(steps: &[serde_json::Value]) -> Vec<[f64; 2]> {
    steps.iter().map(|step| ["loss", "grad_norm"].map(|key| step[key].as_f64().unwrap())).collect()
}

/// What PyTorch gives for one of the runs in a file of the reference model's folder.
pub(crate) fn expected(file: &str, run: &str) -> Vec<[f64; 2]> {
    let text = std::fs::read_to_string(tiny_llama().join(file)).unwrap();
    json_figures(serde_json::from_str::<serde_json::Value>(&text).unwrap()[run].as_array().unwrap())
}

#[track_caller]
pub(crate) fn assert_close(actual: &[[f64; 2]], expected: &[[f64; 2]], tolerance: f64) {
    assert_eq!(actual.len(), expected.len());
    for (a, e) in actual.as_flattened().iter().zip(expected.as_flattened()) {
        assert!((a / e - 1.0).abs() < tolerance, "{a} is not {e}\n{actual:?}\n{expected:?}");
    }
}

/// Rounding to bf16 moves a gradient's norm more than a loss.
#[track_caller]
pub(crate) fn assert_close_in_bf16(actual: &[[f64; 2]], expected: &[[f64; 2]]) {
    assert_close(actual, expected, 5e-2);
    let losses = |figures: &[[f64; 2]]| Vec::from_iter(figures.iter().map(|&[loss, _]| [loss; 2]));
    assert_close(&losses(actual), &losses(expected), 5e-3);
}
