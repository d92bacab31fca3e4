//! The file that `--trace` names.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, ensure};
use rankwise::config::Loader;
use rankwise::stats::Trace;

pub(crate) struct TraceFile<'a>(&'a Path);

impl<'a> TraceFile<'a> {
    /// The defaults of a run. One that is traced keeps far more events.
    pub(crate) fn defaults(is_traced: bool) -> rankwise::Result<Loader> {
        Loader::new().text(if is_traced { "stats.trace_events = 100_000" } else { "" })
    }

    /// Finds a bad path before the run, and leaves an old trace alone until there is a new one.
    pub(crate) fn check(path: &'a Path) -> anyhow::Result<Self> {
        let file = Self(path);
        ensure!(!path.is_dir(), "{}: it is a folder", file.problem());
        if !path.exists() {
            File::create_new(path)
                .and_then(|_| std::fs::remove_file(path))
                .with_context(|| file.problem())?;
        }
        Ok(file)
    }

    pub(crate) fn write(&self, trace: &Trace) -> anyhow::Result<()> {
        if !trace.missing().is_empty() {
            tracing::warn!("the trace lacks the ranks that did not answer: {:?}", trace.missing());
        }
        File::create(self.0)
            .and_then(|file| trace.write_chrome(file))
            .with_context(|| self.problem())
    }

    fn problem(&self) -> String {
        format!("could not write the trace to {}", self.0.display())
    }
}
