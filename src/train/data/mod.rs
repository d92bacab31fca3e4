//! Data files as rows of tokens, which are read and tokenized when they are needed.

mod chat;
mod dropped;
mod fields;
mod files;
mod formats;
mod holdout;
mod ids;
mod index;
mod lines;
mod message;
mod order;
mod pack;
mod record;
mod replies;
mod splits;
mod spool;
mod version1;

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use holdout::Part;
use index::{Extent, Index, IndexedFile};
pub(super) use order::{Drawn, Position, Stream};
use record::Record;
use splits::Split;
pub(super) use version1::Version1;

use super::source::Source;
use super::{Error, Result};
use crate::ops::cross_entropy::NO_TARGET;
use crate::{Config, Group, ReduceOp};

/// One training sequence of at most `train.seq_len` tokens.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Row {
    /// The token ids.
    pub tokens: Vec<u32>,
    /// For each token, whether predicting it counts toward the loss; `false` is like a label of -100 in Hugging Face.
    /// The first token is never predicted.
    pub is_target: Vec<bool>,
    /// Whether the sequence was truncated to `train.seq_len`.
    pub is_cut: bool,
    /// The index at which each packed document after the first starts. Each document's positions start at 0, and it
    /// does not attend to the others.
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

/// With `data.pack`, so many records are packed together. More would fill the rows only a little better.
const RECORDS_IN_A_POOL: u64 = 512;

/// The data as *items*: first each record that is one row, and then the *pools*, of text or of records that are
/// to be packed. A pool is made into rows as a whole, so no tokens need be counted before it is used.
#[derive(Clone)]
pub(super) struct Data {
    index: Arc<Index>,
    seq_len: usize,
    /// Whether a pool comes from all over the data, and not from one stretch.
    is_spread: bool,
    packs: bool,
    /// The share that is held out for evaluation, and whether this is that share.
    fraction: f64,
    is_held_out: bool,
}

fn problem(path: &Path, line: Option<usize>, problem: impl Display) -> Error {
    Error::Data { path: path.to_owned(), line, problem: problem.to_string() }
}

impl Data {
    /// The data for training, and that for evaluation if there is any. No row is in both.
    pub(super) fn open(config: &Config, source: &Source) -> Result<(Self, Option<Self>)> {
        let is_set = !config.data.eval_path.is_empty();
        let evaluation =
            is_set.then(|| Self::read(config, source, Split::Validation, &[])).transpose()?;
        let files = evaluation.iter().flat_map(|it| &it.index.files).map(|it| it.path.as_path());
        let mut data = Self::read(config, source, Split::Train, &Vec::from_iter(files))?;
        let Some(fraction) = config.data.eval_fraction else { return Ok((data, evaluation)) };
        data.fraction = fraction.get();
        let held_out = Self { is_spread: false, is_held_out: true, ..data.clone() };
        let problem = match held_out.items() {
            0 => "the data has only one row",
            _ if held_out.has_target(source)? => return Ok((data, Some(held_out))),
            _ => "no row that it holds out has a target within train.seq_len; raise one of them",
        };
        Err(Error::setting("data.eval_fraction", problem))
    }

    fn has_target(&self, source: &Source) -> Result<bool> {
        for item in 0..self.items() {
            if self.rows(&self.item(item, source)?, source)?.iter().any(|it| it.predicted() > 0) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Goes through all files once, and checks every line.
    fn read(config: &Config, source: &Source, split: Split, excluded: &[&Path]) -> Result<Self> {
        let (Config { data, train, .. }, mut warnings) = (config, Vec::new());
        let paths = if split == Split::Train { &data.path } else { &data.eval_path };
        let files = files::find(paths, split, excluded, &mut warnings)?;
        let mut index = Index::build(&files, &data.columns, source, train.seq_len)?;
        if let Some(name) = index.unseen_columns.first().filter(|_| split == Split::Train) {
            return Err(Error::setting(
                "data.columns",
                format!("no row of data.path has {name:?}"),
            ));
        }
        index.warnings.splice(..0, warnings);
        let data = Self {
            index: index.into(),
            packs: data.pack,
            fraction: 0.0,
            is_held_out: false,
            seq_len: train.seq_len,
            is_spread: split == Split::Train && data.shuffle,
        };
        if source.has_unknown_tokens() {
            (0..data.text_pools()).try_for_each(|pool| data.text_pool(pool, source).map(drop))?;
        }
        Ok(data)
    }

    /// It changes with any byte of the files, with their order, with `data.columns`, and with what is held out.
    pub(super) fn digest(&self) -> u64 {
        self.index.digest ^ if self.is_held_out { self.fraction.to_bits() } else { 0 }
    }

    /// The mean and the most tokens of a row, as far as they are known.
    pub(super) fn row_lens(&self) -> [usize; 2] {
        let Index { measured, text_bytes, rows, .. } = &*self.index;
        let text = if *text_bytes > 0 { *text_bytes as usize + 1 } else { 0 };
        let records = if self.packs { measured.longest.saturating_mul(*rows as usize) } else { 0 };
        let packed = self.seq_len.min(text.max(records));
        [measured.tokens / measured.rows.max(1), measured.longest].map(|len| len.max(packed))
    }

    /// What was skipped, dropped or cut.
    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        let (index::Measured { cut, rows, .. }, seq_len) = (self.index.measured, self.seq_len);
        let which = if rows as u64 == self.index.rows { "" } else { "a sample of " };
        let cut = (cut > 0)
            .then(|| format!("{cut} of {which}{rows} rows were cut to train.seq_len = {seq_len}"));
        self.index.warnings.iter().cloned().chain(cut).filter(|_| !self.is_held_out)
    }

    /// Whether it has chats or completions, which are tokenized one by one.
    pub(super) fn has_rows_to_tokenize(&self) -> bool {
        self.index.has_rows_to_tokenize && !self.packs
    }

    /// The rows of one pass. The ranks of `group` divide the pools among them to count theirs.
    pub(super) fn count_rows(&self, source: &Source, group: &Group) -> Result<u64> {
        let mut packed = [0];
        for pool in (0..self.pools()).skip(group.rank()).step_by(group.size()) {
            packed[0] += self.pool(pool, source)?.len() as u64;
        }
        let patient = group.with_timeout(None).named("rows are counted");
        patient.blocking().all_reduce(&mut packed, ReduceOp::Sum)?;
        Ok(self.single_rows() + packed[0])
    }

    fn records(&self) -> Part {
        Part::new(self.index.rows, self.fraction, self.is_held_out)
    }

    fn single_rows(&self) -> u64 {
        if self.packs { 0 } else { self.records().count() }
    }

    fn record_pools(&self) -> u64 {
        (self.records().count() - self.single_rows()).div_ceil(RECORDS_IN_A_POOL)
    }

    fn text_pools(&self) -> u64 {
        let pools = self.index.text_bytes.div_ceil(16 * index::text_extent_bytes(self.seq_len));
        pools.min(self.index.text.len() as u64)
    }

    fn pools(&self) -> u64 {
        self.record_pools() + self.text_pools()
    }

    fn items(&self) -> u64 {
        self.single_rows() + self.pools()
    }

    fn item(&self, item: u64, source: &Source) -> Result<Vec<Drawn>> {
        match item.checked_sub(self.single_rows()) {
            Some(pool) => Ok(self.pool(pool, source)?.into_iter().map(Drawn::Packed).collect()),
            None => Ok(vec![Drawn::Record(self.records().nth(item))]),
        }
    }

    /// Which of `len` things are in this one of so many `pools`.
    fn places(&self, len: usize, pool: u64, pools: u64) -> impl Iterator<Item = usize> + use<> {
        match self.is_spread {
            true => (pool as usize..len).step_by(pools as usize),
            false => crate::mesh::share(len, pools as usize, pool as usize).step_by(1),
        }
    }

    fn pool(&self, pool: u64, source: &Source) -> Result<Vec<Row>> {
        if let Some(pool) = pool.checked_sub(self.record_pools()) {
            return self.text_pool(pool, source);
        }
        let places = self.places(self.records().count() as usize, pool, self.record_pools());
        let rows = places.map(|place| self.record(self.records().nth(place as u64), source));
        Ok(pack::pack(rows.collect::<Result<_>>()?, self.seq_len))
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

    /// What belongs here of the document with this number, and whether that has its start and its end. If they
    /// are too few to hold out one whole, the end of each is held out.
    fn own_text<'a>(
        &self,
        number: u64,
        text: &'a str,
        edges: [bool; 2],
    ) -> Option<(&'a str, [bool; 2])> {
        let documents = self.index.documents;
        if self.fraction == 0.0 || documents as f64 * self.fraction >= 1.0 {
            return Part::new(documents, self.fraction, self.is_held_out)
                .contains(number)
                .then_some((text, edges));
        }
        let (start, end) = holdout::split_text(text, self.fraction);
        Some(if self.is_held_out { (end, [false, edges[1]]) } else { (start, [edges[0], false]) })
    }

    /// Documents end in the end-of-text token, and are packed into full rows.
    fn text_pool(&self, pool: u64, source: &Source) -> Result<Vec<Row>> {
        let (all, mut tokens) = (&self.index.text, Vec::new());
        for place in self.places(all.len(), pool, self.text_pools()) {
            let extent @ Extent { file, start, documents_before, .. } = &all[place];
            let (IndexedFile { path, layout, .. }, mut number) =
                (&self.index.files[*file], *documents_before);
            let mut add = |text: &str, edges| {
                let own = self
                    .own_text(number, text, edges)
                    .map(|(own, edges)| record::encode(source, own, edges));
                number += 1;
                own.transpose().map(|own| tokens.extend(own.into_iter().flatten()))
            };
            if layout.is_json {
                self.index.read(extent, |line| {
                    match Record::parse(line, &self.index.columns)? {
                        Some(Record::Text(text)) if !text.trim().is_empty() => {
                            add(&text, [true; 2])
                        }
                        _ => Ok(()),
                    }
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
            add(&text, ends).map_err(|it| problem(path, None, it))?;
        }
        let rows = tokens.chunks(self.seq_len).filter(|row| row.len() > 1);
        Ok(rows.map(|row| Row::of_targets(row.to_vec())).collect())
    }
}
