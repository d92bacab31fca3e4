//! Feeds any bytes to everything that decodes a peer's. The fuzz target shares this file.

use std::cell::Cell;
use std::io::IoSlice;
use std::task::Context;

use futures_util::FutureExt;
use rankwise_actors::rank::protocol::ControlMessage;
use rankwise_actors::server::protocol::{Reply, Request};
use rankwise_engine::transport::mesh::handshake::{self, Key};
use rankwise_engine::transport::mesh::{Applicant, Purpose, Roster, Welcome, frame};
use rankwise_engine::transport::stream::{Pipe, Readiness, StreamReceiver};
use rankwise_engine::transport::{LinkError, Receiver};

/// Gives its bytes in pieces of at most `piece`, and then ends.
pub(crate) struct Bytes {
    bytes: Vec<u8>,
    position: Cell<usize>,
    piece: usize,
}

impl Bytes {
    pub(crate) fn new(bytes: &[u8], piece: usize) -> Self {
        Self { bytes: bytes.to_vec(), position: Cell::new(0), piece }
    }
}

impl Pipe for Bytes {
    fn write(&self, _: &[IoSlice<'_>]) -> Result<usize, LinkError> {
        Err(LinkError::Closed)
    }

    fn read(&self, into: &mut [u8]) -> Result<usize, LinkError> {
        assert!(!into.is_empty());
        let rest = &self.bytes[self.position.get()..];
        let len = rest.len().min(into.len()).min(self.piece);
        into[..len].copy_from_slice(&rest[..len]);
        self.position.set(self.position.get() + len);
        if len == 0 { Err(LinkError::Closed) } else { Ok(len) }
    }

    fn wake_when(&mut self, _: Readiness, _: &mut Context<'_>) -> Result<(), LinkError> {
        Ok(())
    }
}

/// The label and the payload of each whole message. Those with an odd label are only skipped, as
/// a reduction would, and give zeros.
pub(crate) fn messages_in(pipe: Bytes) -> Vec<([u64; 2], Vec<u8>)> {
    let (mut receiver, mut messages) = (StreamReceiver::new(pipe), Vec::new());
    let mut next = || -> Result<_, LinkError> {
        let mut headers = std::iter::repeat_with(|| receiver.header().transpose());
        let header = headers.find_map(|header| header).unwrap()?;
        let mut payload = Vec::new();
        while let left @ 1.. = header.len as usize - payload.len() {
            let mut piece = vec![0; left.min(4096)];
            let len = if header.label[0] % 2 == 0 {
                receiver.read(&mut piece)?
            } else {
                let len = receiver.peek(piece.len())?.len();
                assert!(len % 16 == 0 || len == left);
                receiver.consume(len).unwrap();
                len
            };
            payload.extend(&piece[..len]);
        }
        Ok((header.label, payload))
    };
    while let Ok(message) = next() {
        messages.push(message);
    }
    messages
}

/// No input may panic, hang, or pass a handshake.
pub(crate) fn exercise(input: &[u8]) {
    let key = Key::new(Some(&"a secret".into()), b"test");
    let peer = || tokio::io::join(input, tokio::io::sink());
    assert!(
        handshake::accept(&mut peer(), &[key.clone(), Key::new(None, b"other")])
            .now_or_never()
            .unwrap()
            .is_err()
    );
    assert!(handshake::dial(&mut peer(), &key).now_or_never().unwrap().is_err());

    if let Ok(body) = frame::read_bytes(&mut { input }).now_or_never().unwrap() {
        assert_eq!(body, input[4..4 + body.len()]);
    }
    if let Ok(Purpose::Join { joiner, .. }) = frame::decode(input) {
        assert!(!joiner.address().is_empty());
    }
    let _ = frame::decode::<rankwise_engine::Result<Welcome>>(input);
    let _ = frame::decode::<Applicant>(input);
    let _ = frame::decode::<Vec<Request>>(input);
    let _ = frame::decode::<Reply>(input);
    let _ = frame::decode::<rankwise_engine::Result<Roster>>(input)
        .map(|r| r.map_err(|e| e.to_string()));
    if let Ok(message) = frame::decode::<ControlMessage>(input) {
        let again = rmp_serde::to_vec(&message).unwrap();
        assert_eq!(
            format!("{message:?}"),
            format!("{:?}", frame::decode::<ControlMessage>(&again).unwrap())
        );
    }

    let messages = messages_in(Bytes::new(input, usize::MAX));
    assert_eq!(messages_in(Bytes::new(input, 1 + input.len() % 37)), messages);
}
