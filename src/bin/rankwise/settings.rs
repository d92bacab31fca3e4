//! The flags that every subcommand with settings has.

use std::io::Write;
use std::path::Path;

use anyhow::Context;
use rankwise::Config;
use rankwise::config::Loader;

#[derive(clap::Args)]
pub(crate) struct Common {
    /// Override a setting, as in --set train.steps=10
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Write one JSON object a line
    #[arg(long)]
    pub(crate) json: bool,
}

impl Common {
    pub(crate) fn has_overrides(&self) -> bool {
        !self.set.is_empty()
    }

    /// Layers the file, the environment and the overrides over `defaults`.
    pub(crate) fn layer(&self, defaults: Loader, file: Option<&Path>) -> rankwise::Result<Loader> {
        let loader = file.into_iter().try_fold(defaults, Loader::file)?.environment()?;
        self.set.iter().try_fold(loader, |loader, assignment| loader.set(assignment))
    }

    pub(crate) fn load(&self, defaults: Loader, file: Option<&Path>) -> rankwise::Result<Config> {
        let config = self.layer(defaults, file)?.load()?;
        refuse_joining(&config).map(|()| config)
    }
}

pub(crate) fn refuse_joining(config: &Config) -> rankwise::Result<()> {
    if config.cluster.join.is_empty() {
        return Ok(());
    }
    let problem = "of the commands, only `rankwise train` with elastic.min_ranks admits ranks";
    Err(rankwise_engine::error::config("cluster.join", "the settings", problem))
}

pub(crate) fn parse_bytes(text: &str) -> Result<usize, &'static str> {
    rankwise::config::parse_size(text).ok_or("expected a size such as 4096 or 64MiB")
}

/// Like `println!`, but a closed pipe is an error and not a panic.
pub(crate) fn print_line(line: impl std::fmt::Display) -> anyhow::Result<()> {
    writeln!(std::io::stdout(), "{line}").context("could not write to standard output")
}

/// Spells out the characters that a terminal would act on, but for line feeds and tabs.
pub(crate) fn printable(text: &str) -> String {
    let shown = |it: char| match it.is_control() && !matches!(it, '\n' | '\t') {
        true => it.escape_debug().to_string(),
        false => it.to_string(),
    };
    text.chars().map(shown).collect()
}
