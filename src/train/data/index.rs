//! Where in the files the records and the text are. It has an entry for each few KiB, not for each row.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rankwise_engine::mix::mix;

use super::fields::{Columns, Fields};
use super::files::DataFile;
use super::formats::{self, Layout, Reader};
use super::lines::each_line;
use super::record::{self, Record};
use super::spool::Spool;
use super::{Error, Result, Row, Source, problem};

/// Finding a record parses up to this much before it.
const RECORD_EXTENT_BYTES: u64 = 8 << 10;
/// Chats and completions are tokenized at the start for this many bytes, to learn their lengths.
const SAMPLE_BYTES: u64 = 512 << 10;

/// Long enough that few rows reach from one extent into another.
pub(super) fn text_extent_bytes(seq_len: usize) -> u64 {
    (16 * seq_len as u64).max(64 << 10)
}

/// Some whole lines of a file.
pub(super) struct Extent {
    pub(super) file: usize,
    /// Among the bytes of the file's lines.
    pub(super) start: u64,
    len: u64,
    first_line: usize,
    /// The records that are one row each, in all earlier extents.
    pub(super) rows_before: u64,
    /// The documents in all earlier extents. An extent of plain text counts as one.
    pub(super) documents_before: u64,
    crc32: u32,
}

/// Of the records that have been made into rows.
#[derive(Clone, Copy, Default)]
pub(super) struct Measured {
    pub(super) rows: usize,
    pub(super) tokens: usize,
    pub(super) longest: usize,
    pub(super) cut: usize,
    has_target: bool,
    sampled_bytes: u64,
}

pub(super) struct IndexedFile {
    pub(super) path: PathBuf,
    pub(super) layout: Layout,
    /// Where its lines start in the spool, unless it is seekable.
    spooled_at: u64,
}

#[derive(Default)]
pub(super) struct Index {
    pub(super) files: Vec<IndexedFile>,
    spool: Spool,
    pub(super) columns: Columns,
    pub(super) records: Vec<Extent>,
    pub(super) text: Vec<Extent>,
    pub(super) rows: u64,
    pub(super) documents: u64,
    pub(super) text_bytes: u64,
    pub(super) measured: Measured,
    pub(super) digest: u64,
    /// Whether any record is a chat or a completion.
    pub(super) has_rows_to_tokenize: bool,
    /// For one rank to log.
    pub(super) warnings: Vec<String>,
    /// The kinds of parts of rows that have been left out, and warned of.
    dropped: BTreeSet<String>,
    /// Whether the file that is being read has had the keys of a row.
    has_form: bool,
    /// The names in `data.columns` that no row has had.
    pub(super) unseen_columns: Vec<String>,
}

/// An extent that still grows.
struct Open(Extent, crc32fast::Hasher);

impl Open {
    fn close(open: &mut Option<Self>, is_due: impl FnOnce(u64) -> bool) -> Option<Extent> {
        let Self(extent, sum) = open.take_if(|it| is_due(it.0.len))?;
        Some(Extent { crc32: sum.finalize(), ..extent })
    }
}

impl Index {
    pub(super) fn build(
        files: &[DataFile],
        columns: &Columns,
        source: &Source,
        seq_len: usize,
    ) -> Result<Self> {
        let first =
            files.first().ok_or_else(|| Error::setting("data.path", "training needs data"))?;
        let names = columns.iter().flat_map(|(key, name)| [key, name]);
        let digest = names.map(|it| crc32fast::hash(it.as_bytes()).into()).fold(0, mix);
        let mut index = Self { columns: columns.clone(), digest, ..Self::default() };
        index.unseen_columns = columns.values().cloned().collect();
        let mut skipped = Vec::new();
        for DataFile { path, may_hold_no_rows } in files {
            let (reader, before) = (Reader::open(path)?, index.files.len());
            index.has_form = false;
            match index.add_file(reader, path, source, seq_len) {
                Err(cause) if *may_hold_no_rows && !index.has_form => {
                    index.files.truncate(before);
                    skipped.push(cause);
                }
                outcome => outcome?,
            }
        }
        if index.files.is_empty() {
            return Err(skipped.swap_remove(0));
        }
        index
            .warnings
            .extend(skipped.iter().map(|cause| format!("skipped a file of a folder: {cause}")));
        let Measured { rows, has_target, .. } = index.measured;
        if !has_target && rows as u64 == index.rows && index.text_bytes == 0 {
            let cause = match index.rows {
                0 => "it has no rows and no text",
                _ => "no row has a target after its first token and within train.seq_len",
            };
            return Err(problem(
                &first.path,
                None,
                format!("there is nothing to predict: {cause}"),
            ));
        }
        Ok(index)
    }

    fn add_file(
        &mut self,
        reader: Reader<'_>,
        path: &Path,
        source: &Source,
        seq_len: usize,
    ) -> Result<()> {
        let file = self.files.len();
        let layout @ Layout { is_json, is_seekable, .. } = reader.layout;
        self.files.push(IndexedFile {
            path: path.to_owned(),
            layout,
            spooled_at: self.spool.len(),
        });
        let (mut records, mut text, mut whole) = (None, None, crc32fast::Hasher::new());
        let (mut start, mut first_line) = (0, 1);
        let (limit, before) = (text_extent_bytes(seq_len), (self.text.len(), self.text_bytes));
        reader.each_line(&self.columns.clone(), |bytes, line| {
            let (rows_before, documents_before) = (self.rows, self.documents);
            let begun = || {
                Open(
                    Extent {
                        file,
                        start,
                        len: 0,
                        first_line,
                        rows_before,
                        documents_before,
                        crc32: 0,
                    },
                    Default::default(),
                )
            };
            // Tokens rarely reach across the start of a line that is not indented.
            let is_seam = is_json || !line.starts_with(char::is_whitespace);
            self.records.extend(Open::close(&mut records, |len| len >= RECORD_EXTENT_BYTES));
            self.text.extend(Open::close(&mut text, |len| {
                len >= if is_seam { limit } else { 4 * limit }
            }));
            let record = if is_json { self.parse(line, path)? } else { None };
            if !is_json
                && first_line == 1
                && matches!(Record::parse(line, &self.columns), Ok(Some(_)))
            {
                let advice = "JSON lines need the ending .jsonl";
                self.warnings.push(format!("{} is read as plain text; {advice}", path.display()));
            }
            let words = match record {
                Some(Record::Text(words)) => words.into(),
                Some(record) => {
                    self.check_template(&record, source, path);
                    self.add_record(record, bytes.len() as u64, source, seq_len)?;
                    records.get_or_insert_with(begun);
                    "".into()
                }
                None => Cow::from(line),
            };
            let has_words = !words.trim().is_empty();
            if has_words {
                record::tokenizer(source)?;
                self.text_bytes += words.len() as u64;
            }
            if has_words || !is_json {
                self.documents += u64::from(is_json || text.is_none());
                text.get_or_insert_with(begun);
            }
            for Open(extent, sum) in [&mut records, &mut text].into_iter().flatten() {
                extent.len += bytes.len() as u64;
                sum.update(bytes);
            }
            match is_seekable {
                true => whole.update(bytes),
                false => self.spool.append(bytes)?,
            }
            (start, first_line) = (start + bytes.len() as u64, first_line + 1);
            Ok(())
        })?;
        self.records.extend(Open::close(&mut records, |_| true));
        self.text.extend(Open::close(&mut text, |_| true));
        if self.text_bytes == before.1 {
            self.text.truncate(before.0);
        }
        let sum =
            if is_seekable { [start, whole.finalize().into()] } else { formats::checksum(path)? };
        self.digest = sum.into_iter().chain([is_json.into()]).fold(self.digest, mix);
        Ok(())
    }

    /// It also notes what the line's keys say of the file and the settings.
    fn parse(&mut self, line: &str, path: &Path) -> Result<Option<Record>, String> {
        let is_first = !self.has_form;
        self.has_form = self.has_form || record::has_form(line, &self.columns);
        let record = Record::parse(line, &self.columns)?;
        if record.is_some() && !self.unseen_columns.is_empty() {
            let fields = Fields::parse(line, &Columns::new())?;
            self.unseen_columns.retain(|name| !fields.has(name));
        }
        if is_first
            && let Some(Record::Text(_)) = record
            && let Some(key) = record::chat_beside_text(line, &self.columns)
            && self.dropped.insert(key.to_owned())
        {
            self.warnings.push(format!(
                "{} is read by its text, with a loss on all of it; data.columns.{key} = \"{key}\" reads it as chats",
                path.display()
            ));
        }
        Ok(record)
    }

    fn check_template(&mut self, record: &Record, source: &Source, path: &Path) {
        let template = source.tokenizer.as_ref().and_then(|it| it.template().ok());
        let (Record::Chat(chat), Some(template)) = (record, template) else { return };
        for kind in chat.dropped_by(template) {
            if !self.dropped.contains(&kind) {
                let path = path.display();
                self.warnings.push(format!(
                    "the chat template drops {kind}, first in {path}; the model never sees it"
                ));
                self.dropped.insert(kind);
            }
        }
    }

    fn add_record(
        &mut self,
        record: Record,
        bytes: u64,
        source: &Source,
        seq_len: usize,
    ) -> Result<(), String> {
        self.rows += 1;
        let (measured, is_text) = (&mut self.measured, !matches!(record, Record::Ids(..)));
        self.has_rows_to_tokenize |= is_text;
        if is_text && !source.has_unknown_tokens() {
            measured.sampled_bytes += bytes;
            if measured.sampled_bytes > SAMPLE_BYTES {
                return record.check(source);
            }
        }
        let row @ Row { tokens, is_cut, .. } = &record.row(source, seq_len)?;
        measured.rows += 1;
        measured.tokens += tokens.len();
        measured.longest = tokens.len().max(measured.longest);
        measured.cut += usize::from(*is_cut);
        measured.has_target |= row.predicted() > 0;
        Ok(())
    }

    /// Calls `take` with each of its lines.
    pub(super) fn read(
        &self,
        extent: &Extent,
        mut take: impl FnMut(&str) -> Result<(), String>,
    ) -> Result<()> {
        let IndexedFile { path, layout, spooled_at } = &self.files[extent.file];
        let mut bytes = vec![0; extent.len as usize];
        let read = match layout.is_seekable {
            true => File::open(path).and_then(|file| file.read_exact_at(&mut bytes, extent.start)),
            false => self.spool.read_exact_at(&mut bytes, spooled_at + extent.start),
        };
        match read {
            Err(error) if error.kind() != std::io::ErrorKind::UnexpectedEof => {
                Err(problem(path, None, error))
            }
            Ok(()) if crc32fast::hash(&bytes) == extent.crc32 => {
                each_line(path, (&bytes[..], extent.first_line), |_, line| take(line))
                    .map_err(|error| layout.locate(error))
            }
            _ => Err(problem(path, None, "it has changed since the run began")),
        }
    }
}
