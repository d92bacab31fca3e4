//! Seeded property tests of the handshake, the frames and the data streams.

mod exercise;

use exercise::{Bytes, exercise, messages_in};
use futures_util::FutureExt;
use futures_util::future::join;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rankwise_actors::rank::protocol::{ControlMessage, Notice};
use rankwise_engine::transport::GroupId;
use rankwise_engine::transport::mesh::handshake::{self, Key, PROTOCOL, Refusal};
use rankwise_engine::transport::mesh::{Purpose, frame};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

fn greeting(protocol: u32) -> Vec<u8> {
    [&b"rankwise"[..], &protocol.to_le_bytes(), &[7; 32]].concat()
}

/// The data stream's format, written out apart from the sender.
fn stream_of(messages: &[([u64; 2], Vec<u8>)]) -> Vec<u8> {
    let mut stream = Vec::new();
    for ([first, second], payload) in messages {
        stream.extend(b"rankwise");
        stream.extend([*first, *second, payload.len() as u64].map(u64::to_le_bytes).as_flattened());
        stream.extend(payload);
        stream.resize(stream.len().next_multiple_of(16), 0);
    }
    stream
}

fn valid_inputs() -> Vec<Vec<u8>> {
    let notice = ControlMessage::Group(GroupId { family: 1, generation: 2 }, Notice::Probe(None));
    let notice = rmp_serde::to_vec(&notice).unwrap();
    let framed = [&(notice.len() as u32).to_le_bytes()[..], &notice].concat();
    let stream = stream_of(&[([1, 0], vec![9; 40]), ([2, 0], vec![]), ([4, 4], vec![8; 5])]);
    let member = json!([1, 2, [0], [3, 4, 5], null, ["node-1", 6]]);
    let survivors = json!([[0, 2], 0, [1], [[7, member]]]);
    let of_changes = [
        encoded::<Purpose>(json!({"Join": [[7, member], "terms"]})),
        encoded::<ControlMessage>(json!({"Group": [[1, 2], {"Vote": {"Decided": survivors}}]})),
        encoded::<ControlMessage>(json!({"Group": [[1, 2], {"Offer": [3, 4, 5]}]})),
    ];
    let others = [[greeting(PROTOCOL), vec![1; 32]].concat(), notice, framed, stream];
    others.into_iter().chain(of_changes).collect()
}

/// A message whose fields are private, from its form on the wire.
fn encoded<T: serde::de::DeserializeOwned>(message: serde_json::Value) -> Vec<u8> {
    let bytes = rmp_serde::to_vec(&message).unwrap();
    frame::decode::<T>(&bytes).map(|_| bytes).unwrap()
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().build().unwrap()
}

/// Both ends' outcomes, and all bytes that passed. Byte `flip` of the dialer's is damaged.
fn shake_hands(keys: [&Key; 2], flip: Option<usize>) -> ([Result<(), Refusal>; 2], Vec<u8>) {
    let ((mut listener, mut to_listener), (mut dialer, mut to_dialer)) = (duplex(999), duplex(999));
    let wire = async move {
        let mut seen = vec![0; 44 + 76 + 32];
        let (greeting, rest) = seen.split_at_mut(44);
        let (answer, verdict) = rest.split_at_mut(76);
        let _: std::io::Result<()> = async {
            to_listener.read_exact(greeting).await?;
            to_dialer.write_all(greeting).await?;
            to_dialer.read_exact(answer).await?;
            flip.into_iter().for_each(|index| answer[index] ^= 1);
            to_listener.write_all(answer).await?;
            to_listener.read_exact(verdict).await?;
            to_dialer.write_all(verdict).await
        }
        .await;
        seen
    };
    let accepted =
        async move { handshake::accept(&mut listener, &[keys[0].clone()]).await.map(drop) };
    let ends = join(accepted, handshake::dial(&mut dialer, keys[1]));
    let (ends, seen) = runtime().block_on(join(ends, wire));
    (ends.into(), seen)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::with_cases(2000) })]

    #[test]
    fn random_bytes_are_harmless(input in vec(any::<u8>(), 0..200)) {
        exercise(&input);
    }

    #[test]
    fn damaged_messages_are_harmless(
        mut input in prop::sample::select(valid_inputs()),
        damage in vec(any::<(usize, u8)>(), 0..4),
        kept in 0..200_usize,
    ) {
        let len = input.len();
        damage.into_iter().for_each(|(index, byte)| input[index % len] = byte);
        exercise(&input[..kept.min(len)]);
    }

    #[test]
    fn a_stream_gives_its_messages_however_it_is_cut(
        mut messages in vec((any::<[u64; 2]>(), vec(any::<u8>(), 0..150)), 0..6),
        piece in 1..200_usize,
    ) {
        let received = messages_in(Bytes::new(&stream_of(&messages), piece));
        messages.iter_mut().filter(|(label, _)| label[0] % 2 == 1).for_each(|(_, skipped)| skipped.fill(0));
        prop_assert_eq!(received, messages);
    }

    #[test]
    fn only_the_same_token_passes_and_it_is_never_sent(token in "[a-z]{12,80}", flip in 0..76_usize) {
        let key = |token: &str, purpose| Key::new(Some(&token.into()), purpose);
        let (right, wrong, earlier) = (key(&token, b"a"), key(&token[1..], b"a"), key(&token, b"b"));
        let (ends, seen) = shake_hands([&right, &right], None);
        prop_assert!(ends.iter().all(Result::is_ok));
        prop_assert!(!seen.windows(8).any(|bytes| bytes == &token.as_bytes()[..8]));
        for (dialer, flip) in [(&wrong, None), (&earlier, None), (&right, Some(flip))] {
            let (ends, seen) = shake_hands([&right, dialer], flip);
            prop_assert!(ends.iter().all(Result::is_err));
            prop_assert_eq!(&seen[120..], [0; 32]);
        }
        let mut replay = tokio::io::join(&seen[44..120], tokio::io::sink());
        prop_assert!(handshake::accept(&mut replay, &[right]).now_or_never().unwrap().is_err());
    }
}

#[test]
fn another_version_and_an_oversized_frame_are_named() {
    let (key, newer) = (Key::new(None, b""), greeting(PROTOCOL + 1));
    let mut peer = tokio::io::join(newer.as_slice(), tokio::io::sink());
    let refusal = runtime().block_on(handshake::dial(&mut peer, &key)).unwrap_err();
    assert!(refusal.to_string().contains(&format!("protocol {}", PROTOCOL + 1)));
    let error = runtime().block_on(frame::read_bytes(&mut &[0xff; 4][..])).unwrap_err();
    assert!(error.to_string().contains("over the limit"));
}
