//! A temporary file for the lines of formats that cannot be read from the middle. It has no name, so that
//! no end of the process leaves it behind.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

/// Each block is compressed alone, so reading one row decompresses this much.
const BLOCK_BYTES: usize = 64 << 10;
const LEVEL: i32 = 1;

#[derive(Default)]
pub(super) struct Spool {
    /// It is made for the first full block.
    file: Option<(File, zstd::bulk::Compressor<'static>)>,
    /// Where each block ends in the file.
    ends: Vec<u64>,
    /// The bytes after the last full block.
    tail: Vec<u8>,
}

/// `/tmp` is often in memory, and `/var/tmp` is meant for large files.
fn folder() -> PathBuf {
    std::env::var_os("TMPDIR").filter(|it| !it.is_empty()).unwrap_or("/var/tmp".into()).into()
}

impl Spool {
    pub(super) fn len(&self) -> u64 {
        (self.ends.len() * BLOCK_BYTES + self.tail.len()) as u64
    }

    pub(super) fn append(&mut self, mut bytes: &[u8]) -> Result<(), String> {
        while let Some((part, rest)) = bytes.split_at_checked(BLOCK_BYTES - self.tail.len()) {
            self.tail.extend_from_slice(part);
            self.write_block().map_err(|error| {
                let folder = folder();
                format!(
                    "it cannot be unpacked in {}: {error}; TMPDIR chooses the folder",
                    folder.display()
                )
            })?;
            bytes = rest;
        }
        self.tail.extend_from_slice(bytes);
        Ok(())
    }

    fn write_block(&mut self) -> io::Result<()> {
        let (file, compressor) = match &mut self.file {
            Some(open) => open,
            none => {
                none.insert((tempfile::tempfile_in(folder())?, zstd::bulk::Compressor::new(LEVEL)?))
            }
        };
        let block = compressor.compress(&self.tail)?;
        file.write_all(&block)?;
        self.ends.push(self.ends.last().unwrap_or(&0) + block.len() as u64);
        self.tail.clear();
        Ok(())
    }

    pub(super) fn read_exact_at(&self, mut into: &mut [u8], start: u64) -> io::Result<()> {
        let (mut number, mut skipped) =
            (start as usize / BLOCK_BYTES, start as usize % BLOCK_BYTES);
        while !into.is_empty() {
            let block = self.block(number)?;
            match into.write(block.get(skipped..).unwrap_or_default())? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                _ => (number, skipped) = (number + 1, 0),
            }
        }
        Ok(())
    }

    fn block(&self, number: usize) -> io::Result<Vec<u8>> {
        let (Some((file, _)), Some(end)) = (&self.file, self.ends.get(number)) else {
            return Ok(self.tail.clone());
        };
        let start = number.checked_sub(1).map_or(0, |before| self.ends[before]);
        let mut block = vec![0; (end - start) as usize];
        file.read_exact_at(&mut block, start)?;
        zstd::bulk::decompress(&block, BLOCK_BYTES)
    }
}
