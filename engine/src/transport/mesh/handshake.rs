//! Both ends of a connection prove that they hold the same key, without sending it.
//!
//! 1. The listener sends a greeting: the magic word, its protocol version, and a random nonce.
//! 2. The dialer sends its own greeting, and its proof: an HMAC-SHA-256 of both greetings.
//! 3. The listener sends its own proof, or zeros if the dialer's was wrong.
//!
//! Every part has a fixed size, so a stranger's bytes are never parsed, and a listener gives a
//! stranger no proof. A false listener does get one, and could guess a short token from it.

use std::sync::Arc;
use std::{fmt, io};

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Raised whenever a message, a window's layout or a schedule changes.
pub const PROTOCOL: u32 = 4;

const MAGIC: &[u8; 8] = b"rankwise";
const GREETING_BYTES: usize = 44;
const PROOF_BYTES: usize = 32;

/// A job's secret. It is never printed.
#[derive(Clone, PartialEq, Eq)]
pub struct Token(Arc<str>);

impl<T: Into<Arc<str>>> From<T> for Token {
    fn from(secret: T) -> Self {
        Self(secret.into())
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(hidden)")
    }
}

/// What the two ends of a connection must share.
#[derive(Clone)]
pub struct Key(Hmac<Sha256>);

impl Key {
    /// The key of `token` for one purpose.
    pub fn new(token: Option<&Token>, purpose: &[u8]) -> Self {
        let secret = Sha256::digest(token.map_or("", |token| &token.0));
        let mut block = hmac::digest::Key::<Hmac<Sha256>>::default();
        block[..32].copy_from_slice(&secret);
        block[32..].copy_from_slice(&Sha256::digest(purpose));
        Self(Hmac::new(&block))
    }

    /// The role keeps one end's proof from being played back as the other's.
    fn proof(&self, role: &[u8], listener: &[u8], dialer: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update(role).chain_update(listener).chain_update(dialer)
    }
}

/// Why a handshake failed.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// The connection broke.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The other end is some other program.
    #[error("what is there is not rankwise")]
    Stranger,
    /// The other end is another version of rankwise.
    #[error("it speaks protocol {0}, and this rank speaks {PROTOCOL}")]
    Protocol(u32),
    /// The other end has another key.
    #[error("it belongs to another job, or its cluster.token differs")]
    OtherKey,
}

fn greeting() -> io::Result<[u8; GREETING_BYTES]> {
    let mut greeting = [0; GREETING_BYTES];
    greeting[..8].copy_from_slice(MAGIC);
    greeting[8..12].copy_from_slice(&PROTOCOL.to_le_bytes());
    getrandom::fill(&mut greeting[12..]).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(greeting)
}

async fn read_greeting(
    stream: &mut (impl AsyncRead + Unpin),
) -> Result<[u8; GREETING_BYTES], Refusal> {
    let mut greeting = [0; GREETING_BYTES];
    stream.read_exact(&mut greeting).await?;
    match u32::from_le_bytes([greeting[8], greeting[9], greeting[10], greeting[11]]) {
        _ if !greeting.starts_with(MAGIC) => Err(Refusal::Stranger),
        PROTOCOL => Ok(greeting),
        other => Err(Refusal::Protocol(other)),
    }
}

async fn read_proof(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; PROOF_BYTES]> {
    let mut proof = [0; PROOF_BYTES];
    stream.read_exact(&mut proof).await.map(|_| proof)
}

/// The listener's side. It says which of `keys` the dialer has.
pub async fn accept(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    keys: &[Key],
) -> Result<usize, Refusal> {
    let ours = greeting()?;
    stream.write_all(&ours).await?;
    let (theirs, proof) = (read_greeting(stream).await?, read_proof(stream).await?);
    let fits = |key: &Key| key.proof(b"dialer", &ours, &theirs).verify_slice(&proof).is_ok();
    let found = keys.iter().position(fits);
    let proof = found.map_or([0; PROOF_BYTES], |index| {
        keys[index].proof(b"listen", &ours, &theirs).finalize().into_bytes().into()
    });
    let written = stream.write_all(&proof).await;
    let index = found.ok_or(Refusal::OtherKey)?;
    Ok(written.map(|()| index)?)
}

/// The dialer's side.
pub async fn dial(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    key: &Key,
) -> Result<(), Refusal> {
    let (theirs, ours) = (read_greeting(stream).await?, greeting()?);
    let proof = key.proof(b"dialer", &theirs, &ours).finalize().into_bytes();
    stream.write_all(&[&ours[..], &proof].concat()).await?;
    let proof = read_proof(stream).await?;
    key.proof(b"listen", &theirs, &ours).verify_slice(&proof).map_err(|_| Refusal::OtherKey)
}
