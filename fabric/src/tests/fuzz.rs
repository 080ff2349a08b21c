//! What comes from the network is decoded without a panic, or refused.

use margay_wire::codec::{Malformed, Message, Reader};
use margay_wire::command::{Header, ReplyHeader};
use margay_wire::queue::{MAX_FRAGMENT_LEN, MAX_REPLY_PART_LEN};

use super::{BASE, Dice};
use crate::frame::{Ask, Asker, Frame, MAX_FRAME_LEN};
use crate::link::Grant;
use crate::opening::{Channel, Offer, Opening, Token};
use crate::{RemoteDevice, Transport, Tuning};

const ROUNDS: usize = 50_000;

fn command(arguments: &[u8]) -> Frame<'_> {
    Frame::Command {
        queue: 1023,
        header: Header::default(),
        arguments,
    }
}

fn reply(results: &[u8]) -> Frame<'_> {
    Frame::Finished {
        queue: 2,
        end: 1 << 40,
        reply: Some((ReplyHeader::default(), results)),
    }
}

fn frames() -> Vec<Frame<'static>> {
    let (address, len, grant) = (BASE, 4096, Grant([7; 8]));
    let asks = [
        Ask::Hello(b"MRGY".into()),
        Ask::Map {
            address,
            len,
            grant,
        },
        Ask::Unmap { address, len },
        Ask::OpenQueue { address, queue: 3 },
        Ask::Export { ticket: 4 },
        Ask::Import(Token(5)),
        Ask::Quiesce,
        Ask::Resume,
        Ask::Forget(Token(6)),
        Ask::Unknown(99),
    ];
    let others = [
        Frame::Heartbeat,
        command(b"arguments"),
        reply(b"results"),
        Frame::Finished {
            queue: 0,
            end: 9,
            reply: None,
        },
        Frame::Answer(Asker::Control, Ok(b"yes")),
        Frame::Answer(Asker::Supervision, Err(b"no")),
        Frame::Farewell(b"why"),
    ];
    others.into_iter().chain(asks.map(Frame::Request)).collect()
}

fn encode<'a>(frames: impl IntoIterator<Item = &'a Frame<'a>>) -> Vec<u8> {
    let mut bytes = Vec::new();
    frames
        .into_iter()
        .for_each(|frame| frame.encode(&mut bytes));
    bytes
}

fn opening() -> Opening {
    let loan = "GPU-00010203-0405-0607-0809-0a0b0c0d0e0f,weight=2";
    Opening::Open(Channel {
        transport: Transport::Rdma,
        tenant: Token(1),
        devices: vec![loan.parse().unwrap()],
        tuning: Tuning::new(4096, 2, 8, 3).unwrap(),
    })
}

fn mutate(bytes: &[u8], dice: &mut Dice) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..=dice.below(3) {
        let at = dice.below(bytes.len().max(1));
        let end = bytes.len().min(at + 1 + dice.below(8));
        match dice.below(5) {
            0 => bytes.truncate(at),
            1 => drop(bytes.drain(at..end)),
            2 => bytes[at..end].fill(0xff),
            3 => bytes.insert(at, 0),
            _ => bytes[at..end.min(at + 1)].fill(dice.below(256).to_le_bytes()[0]),
        }
    }
    bytes
}

/// Relays and nodes in the field send exactly these.
#[test]
fn version_one_keeps_its_bytes() {
    let frames = [reply(b"r"), Frame::Request(Ask::Export { ticket: 4 })];
    let expected: [&[u8]; _] = [
        b"\x11\0\0\0\x04\0\x02\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\0\0\0r",
        b"\x0c\0\0\0\x05\0\0\0\x05\0\0\0\x04\0\0\0\0\0\0\0",
    ];
    assert_eq!(encode(&frames), expected.concat());
    let expected: [&[u8]; _] = [
        b"MRGL\x01\0\0\0\x02\0\0\0\x02\0\0\0",
        &1_u128.to_le_bytes(),
        b"\x31\0\0\0\0\0\0\0GPU-00010203-0405-0607-0809-0a0b0c0d0e0f,weight=2",
        bytemuck::cast_slice(&[4096_u64, 2, 8, 3]),
    ];
    assert_eq!(opening().to_bytes(), expected.concat());
    assert_eq!(Opening::parse(&expected.concat()), Ok(opening()));
}

#[test]
fn a_frame_is_taken_only_once_it_is_whole() {
    for frame in frames() {
        let bytes = encode([&frame]);
        for len in 0..bytes.len() {
            assert_eq!(Frame::take(&mut &bytes[..len]), Ok(None));
        }
        assert_eq!(Frame::take(&mut &bytes[..]), Ok(Some(frame)));
    }
}

#[test]
fn a_frame_holds_no_more_than_a_queue_can() {
    let filler = vec![0; MAX_FRAME_LEN];
    type Maker = fn(&[u8]) -> Frame<'_>;
    let makers: [(Maker, _); _] = [(command, MAX_FRAGMENT_LEN), (reply, MAX_REPLY_PART_LEN)];
    for (make, limit) in makers {
        let take = |len| Frame::take(&mut &encode([&make(&filler[..len])])[..]).map(drop);
        assert_eq!(
            [take(limit), take(limit + 1)],
            [Ok(()), Err(Malformed::TooLong)]
        );
    }
    // A length is refused before its bytes have come.
    assert_eq!(Frame::take(&mut &[0xff; 8][..]), Err(Malformed::TooLong));
}

#[test]
fn a_mutated_stream_is_refused_or_decodes_to_frames_that_encode_alike() {
    let (frames, mut dice) = (frames(), Dice(1));
    let [mut taken, mut refused] = [0; 2];
    for _ in 0..ROUNDS {
        let chosen = [(); 3].map(|()| &frames[dice.below(frames.len())]);
        let bytes = mutate(&encode(chosen), &mut dice);
        let mut rest = &bytes[..];
        let count = |_: &Malformed| refused += 1;
        let frames = std::iter::from_fn(|| Frame::take(&mut rest).transpose());
        let decoded: Result<Vec<_>, _> = frames.collect();
        for frame in decoded.inspect_err(count).into_iter().flatten() {
            assert_eq!(
                Frame::take(&mut &encode([&frame])[..]),
                Ok(Some(frame.clone()))
            );
            taken += 1;
        }
    }
    assert!(
        taken > ROUNDS / 4 && refused > ROUNDS / 4,
        "{taken} {refused}"
    );
}

#[test]
fn a_mutated_opening_or_offer_is_refused_or_encodes_alike() {
    let device = RemoteDevice {
        uuid: margay_abi::Uuid { bytes: [1; 16] },
        name: "a GPU".to_owned(),
    };
    let (offer, opening) = (Offer(vec![device; 2]).to_bytes(), opening().to_bytes());
    let decode = |bytes: &[u8]| Offer::decode(&mut Reader::new(bytes));
    let (mut dice, mut accepted) = (Dice(2), [0; 2]);
    for _ in 0..ROUNDS {
        if let Ok(opening) = Opening::parse(&mutate(&opening, &mut dice)) {
            assert_eq!(Opening::parse(&opening.to_bytes()), Ok(opening));
            accepted[0] += 1;
        }
        if let Ok(offer) = decode(&mutate(&offer, &mut dice)) {
            assert_eq!(decode(&offer.to_bytes()), Ok(offer));
            accepted[1] += 1;
        }
    }
    assert!(
        accepted
            .iter()
            .all(|count| (100..ROUNDS / 2).contains(count))
    );
}
