//! Messages on an authenticated connection: a length, and then MessagePack.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The largest frame. The roster of 65,536 ranks fits.
pub const MAX_BYTES: u32 = 64 << 20;

/// Writes one frame.
pub async fn write_bytes(stream: &mut (impl AsyncWrite + Unpin), body: &[u8]) -> io::Result<()> {
    let length = u32::try_from(body.len()).ok().filter(|&length| length <= MAX_BYTES);
    let length = length.ok_or_else(|| too_large(body.len()))?;
    stream.write_all(&[&length.to_le_bytes(), body].concat()).await
}

/// Reads one frame. Memory grows with the bytes that come, and not with the length claimed.
pub async fn read_bytes(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = stream.read_u32_le().await?;
    if length > MAX_BYTES {
        return Err(too_large(length as usize));
    }
    let mut body = Vec::with_capacity(length.min(4096) as usize);
    if stream.take(length.into()).read_to_end(&mut body).await? < length as usize {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(body)
}

/// Writes one message.
pub async fn write(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    write_bytes(stream, &rmp_serde::to_vec(message).map_err(invalid)?).await
}

/// Reads one message.
pub async fn read<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    decode(&read_bytes(stream).await?)
}

/// Decodes one frame's body.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    /// No message nests this deep, and each level takes stack.
    const MAX_DEPTH: usize = 32;
    let mut decoder = rmp_serde::Deserializer::from_read_ref(body);
    decoder.set_max_depth(MAX_DEPTH);
    T::deserialize(&mut decoder).map_err(invalid)
}

fn too_large(length: usize) -> io::Error {
    invalid(format!("a frame of {length} bytes is over the limit of {MAX_BYTES}"))
}

fn invalid(error: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error.to_string())
}
