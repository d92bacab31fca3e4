//! Parquet and Arrow files, one batch of rows at a time.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow_array::RecordBatchReader;
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_json::writer::{LineDelimited, WriterBuilder};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::cells::Cells;
use super::{Columns, TakeRow};
use crate::train::data::record;

/// A batch has about this many bytes, and at most `BATCH_ROWS` rows.
const BATCH_BYTES: i64 = 4 << 20;
const BATCH_ROWS: usize = 256;

type Result<T> = std::result::Result<T, String>;

pub(super) fn each_parquet_row(file: File, columns: &Columns, take: TakeRow<'_>) -> Result<()> {
    unless_it_panics(|| {
        let builder = ParquetRecordBatchReaderBuilder::try_new(file).map_err(text)?;
        let used = used_columns(builder.schema().fields().iter().map(|it| it.name()), columns)?;
        let mask = ProjectionMask::roots(builder.parquet_schema(), used);
        let groups = builder.metadata().row_groups().iter();
        let row_bytes = groups.map(|it| it.total_byte_size() / it.num_rows().max(1)).max();
        let rows = (BATCH_BYTES / row_bytes.unwrap_or(0).max(1)) as usize;
        let builder = builder.with_projection(mask).with_batch_size(rows.clamp(1, BATCH_ROWS));
        each_row(builder.build().map_err(text)?, columns, take)
    })
}

/// `save_to_disk` writes Arrow's stream format, and Feather is its file format.
pub(super) fn each_ipc_row(file: File, columns: &Columns, take: TakeRow<'_>) -> Result<()> {
    let mut magic = [0; 6];
    file.read_exact_at(&mut magic, 0).map_err(text)?;
    unless_it_panics(|| match &magic {
        b"ARROW1" => {
            each_row(FileReader::try_new_buffered(file, None).map_err(text)?, columns, take)
        }
        _ => each_row(StreamReader::try_new_buffered(file, None).map_err(text)?, columns, take),
    })
}

/// Other columns may be large, or of types that JSON lacks.
fn used_columns<'a>(
    names: impl Iterator<Item = &'a String>,
    columns: &Columns,
) -> Result<Vec<usize>> {
    let names = Vec::from_iter(names.map(String::as_str));
    record::check_names(&names, columns)?;
    Ok((0..names.len()).filter(|&it| record::known_name(names[it], columns).is_some()).collect())
}

/// Nulls are left out. Messages have them for every key that any other message has.
fn each_row(batches: impl RecordBatchReader, columns: &Columns, take: TakeRow<'_>) -> Result<()> {
    let used = used_columns(batches.schema().fields().iter().map(|it| it.name()), columns)?;
    let mut lines = Vec::new();
    for batch in batches {
        let batch = batch.and_then(|it| it.project(&used)).map_err(text)?;
        for start in (0..batch.num_rows()).step_by(BATCH_ROWS) {
            let rows = batch.slice(start, BATCH_ROWS.min(batch.num_rows() - start));
            lines.clear();
            let writer = WriterBuilder::new().with_encoder_factory(Arc::new(Cells));
            writer.build::<_, LineDelimited>(&mut lines).write(&rows).map_err(text)?;
            str::from_utf8(&lines).map_err(text)?.lines().try_for_each(&mut *take)?;
        }
    }
    Ok(())
}

/// The readers panic on some damaged files.
fn unless_it_panics(read: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err("the file is damaged".to_owned()))
}

fn text(error: impl ToString) -> String {
    error.to_string()
}
