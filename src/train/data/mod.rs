//! Data files as rows of tokens, which are read and tokenized when they are needed.

mod chat;
mod dropped;
mod fields;
mod files;
mod formats;
mod ids;
mod index;
mod lines;
mod message;
mod order;
mod record;
mod replies;
mod splits;
mod spool;
mod version1;

use std::fmt::Display;
use std::path::Path;

use index::{Extent, Index, IndexedFile};
pub(super) use order::{Drawn, Position, Stream};
use record::Record;
use splits::Split;
pub(super) use version1::Version1;

use super::source::Source;
use super::{Error, Result};
use crate::ops::cross_entropy::NO_TARGET;
use crate::{Config, Group, ReduceOp};

/// One sequence of at most `train.seq_len` tokens.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Row {
    /// Its tokens.
    pub tokens: Vec<u32>,
    /// For each, whether predicting it counts toward the loss. The first is never predicted.
    pub is_target: Vec<bool>,
    /// Whether it was longer, and lost its end.
    pub is_cut: bool,
    /// Where each packed document but the first starts. Its positions start at 0, and it attends to no other.
    pub document_starts: Vec<usize>,
}

impl Row {
    pub(super) fn of_targets(tokens: Vec<u32>) -> Self {
        Self { is_target: vec![true; tokens.len()], tokens, ..Self::default() }
    }

    /// The lengths of its documents, without the row's last token, which is only a target.
    pub(super) fn input_lengths(&self) -> impl Iterator<Item = usize> {
        let starts = self.document_starts.iter().copied();
        let ends = starts.clone().chain([self.tokens.len() - 1]);
        [0].into_iter()
            .chain(starts)
            .zip(ends)
            .map(|(start, end)| end - start)
            .filter(|&len| len > 0)
    }

    /// What each token but the last predicts.
    pub(super) fn targets(&self) -> impl Iterator<Item = u32> {
        let all = self.tokens.iter().zip(&self.is_target).skip(1);
        all.map(|(&token, &is_target)| if is_target { token } else { NO_TARGET })
    }

    pub(super) fn predicted(&self) -> usize {
        self.is_target.iter().skip(1).filter(|&&it| it).count()
    }
}

/// The data as *items*: first each record that is one row, and then the *pools* of text. A pool is
/// packed into rows as a whole, so no tokens need be counted before it is used.
pub(super) struct Data {
    index: Index,
    seq_len: usize,
    /// Whether a pool's text comes from all over the data, and not from one stretch.
    is_spread: bool,
}

fn problem(path: &Path, line: Option<usize>, problem: impl Display) -> Error {
    Error::Data { path: path.to_owned(), line, problem: problem.to_string() }
}

impl Data {
    /// That of `data.eval_path`, if it is set.
    pub(super) fn for_evaluation(config: &Config, source: &Source) -> Result<Option<Self>> {
        let is_set = !config.data.eval_path.is_empty();
        is_set.then(|| Self::open(config, source, Split::Validation, &[])).transpose()
    }

    /// That of `data.path`, without the files of the `evaluation`.
    pub(super) fn for_training(
        config: &Config,
        source: &Source,
        evaluation: Option<&Self>,
    ) -> Result<Self> {
        let files = evaluation.iter().flat_map(|it| &it.index.files);
        Self::open(config, source, Split::Train, &Vec::from_iter(files.map(|it| it.path.as_path())))
    }

    /// Goes through all files once, and checks every line.
    fn open(config: &Config, source: &Source, split: Split, excluded: &[&Path]) -> Result<Self> {
        let (Config { data, train, .. }, mut warnings) = (config, Vec::new());
        let paths = if split == Split::Train { &data.path } else { &data.eval_path };
        let files = files::find(paths, split, excluded, &mut warnings)?;
        let mut index = Index::build(&files, &data.columns, source, train.seq_len)?;
        index.warnings.splice(..0, warnings);
        let data = Self {
            index,
            seq_len: train.seq_len,
            is_spread: split == Split::Train && data.shuffle,
        };
        if source.has_unknown_tokens() {
            (0..data.pools()).try_for_each(|pool| data.pool(pool, source).map(drop))?;
        }
        Ok(data)
    }

    /// It changes with any byte of the files, with their order, and with `data.columns`.
    pub(super) fn digest(&self) -> u64 {
        self.index.digest
    }

    /// The mean and the most tokens of a row, as far as they are known.
    pub(super) fn row_lens(&self) -> [usize; 2] {
        let Index { measured, text_bytes, .. } = &self.index;
        let packed = if *text_bytes > 0 { self.seq_len.min(*text_bytes as usize + 1) } else { 0 };
        [measured.tokens / measured.rows.max(1), measured.longest].map(|len| len.max(packed))
    }

    /// What was skipped, dropped or cut.
    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        let (index::Measured { cut, rows, .. }, seq_len) = (self.index.measured, self.seq_len);
        let which = if rows as u64 == self.index.rows { "" } else { "a sample of " };
        let cut = (cut > 0)
            .then(|| format!("{cut} of {which}{rows} rows were cut to train.seq_len = {seq_len}"));
        self.index.warnings.iter().cloned().chain(cut)
    }

    /// Whether it has chats or completions, which are tokenized one by one.
    pub(super) fn has_rows_to_tokenize(&self) -> bool {
        self.index.has_rows_to_tokenize
    }

    /// The rows of one pass. The ranks of `group` divide the text among them to count its tokens.
    pub(super) fn count_rows(&self, source: &Source, group: &Group) -> Result<u64> {
        let mut packed = [0];
        for pool in (0..self.pools()).skip(group.rank()).step_by(group.size()) {
            packed[0] += self.pool(pool, source)?.len() as u64;
        }
        let patient = group.with_timeout(None).named("rows are counted");
        patient.blocking().all_reduce(&mut packed, ReduceOp::Sum)?;
        Ok(self.index.rows + packed[0])
    }

    fn pools(&self) -> u64 {
        let pools = self.index.text_bytes.div_ceil(16 * index::text_extent_bytes(self.seq_len));
        pools.min(self.index.text.len() as u64)
    }

    fn items(&self) -> u64 {
        self.index.rows + self.pools()
    }

    fn item(&self, item: u64, source: &Source) -> Result<Vec<Drawn>> {
        match item.checked_sub(self.index.rows) {
            Some(pool) => Ok(self.pool(pool, source)?.into_iter().map(Drawn::Packed).collect()),
            None => Ok(vec![Drawn::Record(item)]),
        }
    }

    pub(super) fn rows(&self, drawn: &[Drawn], source: &Source) -> Result<Vec<Row>> {
        let row = |drawn: &Drawn| match drawn {
            Drawn::Packed(row) => Ok(row.clone()),
            Drawn::Record(number) => self.record(*number, source),
        };
        drawn.iter().map(row).collect()
    }

    fn record(&self, number: u64, source: &Source) -> Result<Row> {
        let extents = &self.index.records;
        let extent = &extents[extents.partition_point(|it| it.rows_before <= number) - 1];
        let (mut next, mut row) = (extent.rows_before, Row::default());
        self.index.read(extent, |line| {
            let record =
                if next <= number { Record::parse(line, &self.index.columns)? } else { None };
            if let Some(record) = record.filter(|it| !matches!(it, Record::Text(_))) {
                if next == number {
                    row = record.row(source, self.seq_len)?;
                }
                next += 1;
            }
            Ok(())
        })?;
        Ok(row)
    }

    /// Documents end in the end-of-text token, and are packed into full rows.
    fn pool(&self, pool: u64, source: &Source) -> Result<Vec<Row>> {
        let (all, pools, pool) = (&self.index.text, self.pools() as usize, pool as usize);
        let places = match self.is_spread {
            true => (pool..all.len()).step_by(pools),
            false => crate::mesh::share(all.len(), pools, pool).step_by(1),
        };
        let mut tokens = Vec::new();
        for place in places {
            let extent @ Extent { file, start, .. } = &all[place];
            let IndexedFile { path, layout, .. } = &self.index.files[*file];
            if layout.is_json {
                self.index.read(extent, |line| {
                    if let Some(Record::Text(text)) = Record::parse(line, &self.index.columns)? {
                        tokens.extend(record::encode(source, &text, [true; 2])?);
                    }
                    Ok(())
                })?;
                continue;
            }
            let mut text = String::new();
            self.index.read(extent, |line| {
                // The same text gives the same tokens, whichever system wrote the file.
                text.push_str(&line.replace("\r\n", "\n").replace('\r', "\n"));
                Ok(())
            })?;
            let ends = [*start == 0, all.get(place + 1).is_none_or(|next| next.file != *file)];
            tokens
                .extend(record::encode(source, &text, ends).map_err(|it| problem(path, None, it))?);
        }
        let rows = tokens.chunks(self.seq_len).filter(|row| row.len() > 1);
        Ok(rows.map(|row| Row::of_targets(row.to_vec())).collect())
    }
}
