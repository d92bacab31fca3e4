//! Writes a safetensors file one tensor at a time, so that a model need not fit in memory.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, json};

use crate::DType;

const MAX_UNFLUSHED: u64 = 1 << 29;

/// Some bytes of a file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub(super) offset: u64,
    pub(super) bytes: u64,
    pub(super) crc32: u32,
}

pub(crate) struct Writer {
    file: File,
    written: u64,
    flushed: u64,
}

impl Writer {
    /// Starts a file of float tensors with these names, shapes and types, and gives its header's extent.
    pub(crate) fn create<'a>(
        path: &Path,
        tensors: impl Iterator<Item = (&'a str, Vec<usize>, DType)>,
    ) -> io::Result<(Self, Extent)> {
        let (mut header, mut end) =
            (Map::from_iter([("__metadata__".to_owned(), json!({"format": "pt"}))]), 0);
        for (name, shape, dtype) in tensors {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.size();
            let dtype = dtype.name().to_uppercase();
            let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
            if header.insert(name.to_owned(), entry).is_some() {
                return Err(io::Error::other(format!(
                    "safetensors has no place for the name {name:?}"
                )));
            }
        }
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        let mut writer = Self::raw(path)?;
        let extent =
            writer.append(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())?;
        Ok((writer, extent))
    }

    /// Starts a file with no header.
    pub(super) fn raw(path: &Path) -> io::Result<Self> {
        Ok(Self { file: File::create(path)?, written: 0, flushed: 0 })
    }

    pub(super) fn append(&mut self, bytes: &[u8]) -> io::Result<Extent> {
        self.file.write_all(bytes)?;
        let extent = Extent {
            offset: self.written,
            bytes: bytes.len() as u64,
            crc32: crc32fast::hash(bytes),
        };
        self.written += extent.bytes;
        Ok(extent)
    }

    /// Writes the next tensor.
    pub(crate) fn tensor(&mut self, values: &[impl bytemuck::Pod]) -> io::Result<Extent> {
        self.append(bytemuck::cast_slice(values))
    }

    /// Waits for the disk if much has been written since the last time, so that no flush takes long.
    pub(super) fn limit_unflushed(&mut self) -> io::Result<()> {
        if self.written - self.flushed >= MAX_UNFLUSHED {
            self.file.sync_data()?;
            self.flushed = self.written;
        }
        Ok(())
    }

    /// Returns the file's size once it is on the disk.
    pub(crate) fn finish(self) -> io::Result<u64> {
        self.file.sync_all().map(|()| self.written)
    }
}
