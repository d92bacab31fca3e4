//! `rankwise strategy`.

use std::path::PathBuf;

use anyhow::ensure;
use rankwise::config::{Loader, SyncConfig};
use rankwise::train::Preview;
use serde_json::json;

use crate::settings::{Common, print_line};

#[derive(clap::Subcommand)]
pub(crate) enum Action {
    /// Write the strategy that [sync] describes, as in --set sync.builder=parallax
    Build {
        #[command(flatten)]
        run: Run,
        /// A .toml file, or any other for AutoDist's protobuf. Without it, TOML is printed
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Replace a file that is there
        #[arg(long, requires = "output")]
        overwrite: bool,
    },
    /// Print where each variable goes, and the bytes that each rank holds and moves
    Show {
        #[command(flatten)]
        run: Run,
    },
}

#[derive(clap::Args)]
pub(crate) struct Run {
    /// The TOML file that describes the run
    config: PathBuf,
    /// A strategy's file to take in place of [sync]
    strategy: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
}

impl Run {
    fn preview(&self) -> anyhow::Result<Preview> {
        ensure!(
            self.config.extension().is_none_or(|extension| extension != "pb"),
            "a strategy has no shapes, so give the run's config first and {} after it",
            self.config.display()
        );
        let mut config = self.common.load(Loader::new(), Some(&self.config))?;
        if self.strategy.is_some() {
            config.sync = SyncConfig::default();
            config.sync.strategy.clone_from(&self.strategy);
        }
        Ok(Preview::new(&config)?)
    }
}

pub(crate) fn main(action: &Action) -> anyhow::Result<()> {
    match action {
        Action::Show { run } if run.common.json => print_line(json!(run.preview()?.overview)),
        Action::Show { run } => print_line(run.preview()?.overview),
        Action::Build { run, output: None, .. } => {
            let toml = run.preview()?.strategy.to_toml();
            match run.common.json {
                true => print_line(json!({"toml": toml})),
                false => print_line(toml.trim_end()),
            }
        }
        Action::Build { run, output: Some(file), overwrite } => {
            ensure!(
                *overwrite || !file.exists(),
                "{} exists; --overwrite replaces it",
                file.display()
            );
            let strategy = run.preview()?.strategy;
            strategy.to_file(file)?;
            let (variables, ranks) = (strategy.node_config.len(), strategy.replicas.len());
            let file = file.display().to_string();
            match run.common.json {
                true => {
                    print_line(json!({"output": file, "variables": variables, "world_size": ranks}))
                }
                false => {
                    print_line(format!("wrote {file}: {variables} variables on {ranks} ranks"))
                }
            }
        }
    }
}
