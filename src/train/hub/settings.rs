//! The variables that `huggingface_hub` reads.

use std::path::PathBuf;
use std::time::Duration;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A service's unit file or a container's settings leave `~` as it is.
fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    let in_home =
        path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    Some(in_home.unwrap_or(path))
}

fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub(super) fn cache_folder() -> Option<PathBuf> {
    path("HF_HUB_CACHE")
        .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
        .or_else(|| Some(home()?.join("hub")))
}

/// `HF_TOKEN`, or else what `hf auth login` has stored.
pub(super) fn token() -> Option<String> {
    let file = || path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
    let token = variable("HF_TOKEN").or_else(|| std::fs::read_to_string(file()?).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

pub(super) fn endpoint() -> String {
    variable("HF_ENDPOINT")
        .as_deref()
        .unwrap_or("https://huggingface.co")
        .trim_end_matches('/')
        .to_owned()
}

pub(super) fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE")
        .is_some_and(|on| ["1", "true", "yes", "on"].contains(&&*on.to_lowercase()))
}

/// How long the hub may be silent in a try after `failures` others. The variable of this `name` sets the
/// most, and a larger one than the default is approached by doubling, so that a stall is noticed soon.
pub(super) fn timeout(name: &str, failures: u32) -> Duration {
    let seconds = variable(name).and_then(|it| it.trim().parse().ok()).filter(|&it: &f64| it > 0.0);
    let most = seconds.and_then(|it| Duration::try_from_secs_f64(it).ok());
    most.unwrap_or(DEFAULT_TIMEOUT).min(DEFAULT_TIMEOUT * (1 << failures))
}
