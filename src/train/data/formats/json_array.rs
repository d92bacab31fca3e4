//! A JSON array of objects, one element at a time.

use std::cell::Cell;
use std::fmt;
use std::io::{self, Read};

use serde::Deserializer;
use serde::de::{Error, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{MAX_LINE_BYTES, TOO_LONG, TakeRow};

/// Fails once more than a row's limit has been read since `used` was set to 0.
struct Limited<'a, R> {
    reader: R,
    used: &'a Cell<u64>,
}

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.used.get() > MAX_LINE_BYTES {
            return Err(io::Error::other(TOO_LONG));
        }
        self.reader.read(into).inspect(|&read| self.used.update(|used| used + read as u64))
    }
}

struct Rows<'a> {
    take: TakeRow<'a>,
    used: &'a Cell<u64>,
}

impl<'de> Visitor<'de> for Rows<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of objects")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut rows: A) -> Result<(), A::Error> {
        while let Some(row) = rows.next_element::<Box<RawValue>>()? {
            // JSON has line ends only between its tokens.
            (self.take)(&row.get().replace(['\n', '\r'], "")).map_err(A::Error::custom)?;
            self.used.set(0);
        }
        Ok(())
    }
}

pub(super) fn each_row(reader: impl Read, take: TakeRow<'_>) -> Result<(), String> {
    let used = &Cell::new(0);
    let mut parser =
        serde_json::Deserializer::from_reader(io::BufReader::new(Limited { reader, used }));
    parser
        .deserialize_seq(Rows { take, used })
        .and_then(|()| parser.end())
        .map_err(|it| it.to_string())
}
