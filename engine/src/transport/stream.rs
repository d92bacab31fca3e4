//! A data link over a stream of bytes, such as a TCP connection.
//!
//! A message is zeros up to a multiple of 16 bytes, a header of four words, and its payload. So
//! payloads are aligned wherever they land in the receiver's buffer. They are written from the
//! caller's memory, and what is not reduced on arrival is read straight into it.

use std::io::IoSlice;
use std::task::Context;

use super::{Header, LinkError, Outgoing, Receiver, Sender};
use crate::buffer::{Region, Scratch};
use crate::kernel;

pub(crate) const HEADER_BYTES: usize = 32;
/// The first word of every header. A stream that has lost its place fails at once.
const MARK: u64 = u64::from_le_bytes(*b"rankwise");
const ALIGNMENT: usize = 16;
/// The most bytes written, or buffered for a reduction, at a time. The system sends up to 64 KiB at once, headers
/// included, so a power of two would leave it a few bytes for a packet of their own.
const CHUNK: usize = 4 * (63 << 10);
/// What is read together with a header. It spares a small message a second system call.
const READ_AHEAD: usize = 16 << 10;

/// What a pipe is waited on for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// It has bytes to read.
    Readable,
    /// It has room for more.
    Writable,
}

/// A stream of bytes. No method blocks, and moving no bytes means "not now".
pub trait Pipe: Send {
    /// Writes some of `parts`, which are not all empty.
    fn write(&self, parts: &[IoSlice<'_>]) -> Result<usize, LinkError>;

    /// Reads into `into`, which is not empty.
    fn read(&self, into: &mut [u8]) -> Result<usize, LinkError>;

    /// Asks to be woken. The caller must try once more before it sleeps.
    fn wake_when(
        &mut self,
        readiness: Readiness,
        context: &mut Context<'_>,
    ) -> Result<(), LinkError>;

    /// See [`Links::stop_watching`](super::Links::stop_watching).
    fn stop_watching(&mut self) {}
}

/// The writing end of a stream.
pub struct StreamSender<P> {
    pipe: P,
    /// The zeros that go before the current message's header.
    padding: usize,
    /// How much of the current message is written, those and its header included.
    written: usize,
    total_written: u64,
}

impl<P> StreamSender<P> {
    /// Takes a pipe on which nothing of the link has been written.
    pub fn new(pipe: P) -> Self {
        Self { pipe, padding: 0, written: 0, total_written: 0 }
    }
}

impl<P: Pipe> Sender for StreamSender<P> {
    unsafe fn send(&mut self, message: &mut Outgoing) -> Result<bool, LinkError> {
        let Header { label, len: length } = message.header();
        let words = [0, 0, MARK, label[0], label[1], length].map(u64::to_le_bytes);
        let head = &words.as_flattened()[ALIGNMENT - self.padding..];
        // SAFETY: the caller keeps the unreleased payload alive and unchanged.
        let payload =
            unsafe { message.payload.part(self.written.saturating_sub(head.len()), CHUNK).bytes() };
        let written =
            self.pipe.write(&[&head[self.written.min(head.len())..], payload].map(IoSlice::new))?;

        self.written += written;
        self.total_written += written as u64;
        let len = message.payload.len();
        if self.written == head.len() + len {
            (self.written, self.padding) = (0, len.next_multiple_of(ALIGNMENT) - len);
            (message.released, message.is_framed) = (len, true);
        } else {
            message.released = self.written.saturating_sub(head.len()) / ALIGNMENT * ALIGNMENT;
        }
        Ok(written > 0)
    }

    fn wake_on_progress(&mut self, context: &mut Context<'_>) -> Result<(), LinkError> {
        self.pipe.wake_when(Readiness::Writable, context)
    }

    fn written(&mut self) -> u64 {
        self.total_written
    }

    fn stop_watching(&mut self) {
        self.pipe.stop_watching();
    }
}

/// The reading end of a stream.
pub struct StreamReceiver<P> {
    pipe: P,
    buffer: Scratch,
    /// The buffered bytes. `start` is congruent to their place in the stream, modulo the alignment.
    start: usize,
    end: usize,
    /// What is left of the current payload.
    unconsumed: usize,
    intake: Intake,
}

#[derive(Default)]
struct Intake {
    total: u64,
    /// Whether the last read found nothing.
    is_starved: bool,
}

impl Intake {
    fn read(&mut self, pipe: &impl Pipe, into: &mut [u8]) -> Result<usize, LinkError> {
        let len = pipe.read(into)?;
        (self.total, self.is_starved) = (self.total + len as u64, len == 0);
        Ok(len)
    }
}

impl<P: Pipe> StreamReceiver<P> {
    /// Takes a pipe from which nothing of the link has been read.
    pub fn new(pipe: P) -> Self {
        Self {
            pipe,
            buffer: Scratch::default(),
            start: 0,
            end: 0,
            unconsumed: 0,
            intake: Intake::default(),
        }
    }

    /// Reads once, up to about `room` bytes, unless `wanted` bytes are buffered already.
    fn fill(&mut self, wanted: usize, room: usize) -> Result<(), LinkError> {
        let buffered = self.end - self.start;
        if buffered < wanted {
            let start = self.start % ALIGNMENT;
            self.buffer.bytes(self.end.max(ALIGNMENT)).copy_within(self.start..self.end, start);
            (self.start, self.end) = (start, start + buffered);
            self.end += self
                .intake
                .read(&self.pipe, &mut self.buffer.bytes(self.end + room)[self.end..])?;
        }
        Ok(())
    }

    fn buffered(&mut self) -> &[u8] {
        &self.buffer.bytes(self.end)[self.start..]
    }
}

impl<P: Pipe> Receiver for StreamReceiver<P> {
    fn header(&mut self) -> Result<Option<Header>, LinkError> {
        let padding = self.start.next_multiple_of(ALIGNMENT) - self.start;
        self.fill(padding + HEADER_BYTES, READ_AHEAD)?;
        let Some(bytes) = self.buffered().get(padding..padding + HEADER_BYTES) else {
            return Ok(None);
        };
        let [mark, first, second, len] =
            bytemuck::pod_read_unaligned::<[u64; 4]>(bytes).map(u64::from_le);
        if mark != MARK || len > isize::MAX as u64 {
            return Err(LinkError::Broken("a message has a damaged header".to_owned()));
        }
        (self.start, self.unconsumed) = (self.start + padding + HEADER_BYTES, len as usize);
        Ok(Some(Header { label: [first, second], len }))
    }

    fn peek(&mut self, limit: usize) -> Result<Region, LinkError> {
        let unconsumed = self.unconsumed;
        self.fill(unconsumed.min(ALIGNMENT), unconsumed.clamp(READ_AHEAD, CHUNK))?;
        let buffered = self.buffered();
        let whole = if buffered.len() >= unconsumed {
            unconsumed
        } else {
            buffered.len() / ALIGNMENT * ALIGNMENT
        };
        Ok(Region::of(&buffered[..whole.min(limit)]))
    }

    fn consume(&mut self, len: usize) -> Result<(), LinkError> {
        self.start += len;
        self.unconsumed -= len;
        Ok(())
    }

    fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        let wanted = into.len().min(self.unconsumed);
        let mut len = wanted.min(self.end - self.start);
        kernel::copy(&self.buffered()[..len], &mut into[..len]);
        if len == 0 && wanted > 0 {
            len = self.intake.read(&self.pipe, &mut into[..wanted])?;
            self.start = (self.start + len) % ALIGNMENT;
            self.end = self.start;
        } else {
            self.start += len;
        }
        self.unconsumed -= len;
        Ok(len)
    }

    fn wake_on_progress(&mut self, context: &mut Context<'_>) -> Result<(), LinkError> {
        self.pipe.wake_when(Readiness::Readable, context)
    }

    fn take_starved(&mut self) -> Option<u64> {
        std::mem::take(&mut self.intake.is_starved).then_some(self.intake.total)
    }

    fn stop_watching(&mut self) {
        self.pipe.stop_watching();
    }
}
