//! Context and pipeline parallelism, and the plan of a layout.

mod own_models;
mod plan;
mod timing;
mod training;

/// Every axis at 2.
pub(crate) const FOUR_AXES: &str = "ranks=16 tp=2 cp=2 pp=2";

/// The settings that train a model of `tests/data/families` as its reference was trained.
pub(crate) fn family(name: &str) -> String {
    format!("model.path={} train.steps=5", crate::support::data("families").join(name).display())
}
