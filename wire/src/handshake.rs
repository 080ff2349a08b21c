//! The first exchange on a channel. Whatever stands between client and worker passes it on unread.

use std::ops::RangeInclusive;

use crate::codec::{Malformed, Message, Reader, Writer};
use crate::sites::Seat;
use crate::window::Window;

/// The version of the protocol that this build's client speaks.
///
/// New calls do not change it: a client asks which ones exist.
pub const VERSION: u32 = 1;

/// The versions that this build's worker serves. Guests outlive host upgrades, so it only grows.
pub const SERVED_VERSIONS: RangeInclusive<u32> = 1..=VERSION;

/// The longest hello, and the longest answer to one.
pub const MAX_LEN: usize = 4096;

const MAGIC: [u8; 4] = *b"MRGY";

/// What a client says first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The addresses that the client keeps free for this channel.
    pub window: Window,
    /// The client's `CUDA_VISIBLE_DEVICES`.
    pub visible_devices: Option<String>,
    /// The worker's seat, which a hub fills in. A client that gives none needs one local worker.
    pub seat: Option<Seat>,
    /// The client's process id where it runs, or zero. It is sent only with a seat.
    pub process: u32,
    /// What the sender knows that the first releases did not. It is sent only with a seat.
    pub features: u32,
}

/// Why a hello cannot be accepted.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadHello {
    /// It is of a version that this build does not serve.
    #[error(
        "the guest's libraries speak protocol version {0}, and this host serves {first} to {last}: \
         upgrade Margay on the host, or install the host's release in the guest",
        first = SERVED_VERSIONS.start(),
        last = SERVED_VERSIONS.end()
    )]
    Version(u32),
    /// It is no hello.
    #[error("the client's greeting is not Margay's: {0}")]
    Malformed(#[from] Malformed),
}

impl Hello {
    /// The feature of a client that can have a steward among its sites.
    pub const STEWARD: u32 = 1;
    /// The feature of a hub that has a ferry to offer. A worker that can take one adds a byte to its
    /// welcome.
    pub const FERRY: u32 = 2;

    /// The hello as a message. In every version it starts with the magic and the version.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut message = MAGIC.to_vec();
        message.put(VERSION);
        message.put(self.window.all().start);
        message.put_flag(self.visible_devices.is_some());
        message.put_list(
            self.visible_devices
                .as_deref()
                .unwrap_or_default()
                .as_bytes(),
        );
        if let Some(seat) = self.seat {
            seat.encode(&mut message);
            message.put(self.process);
            message.put(self.features);
        }
        message
    }

    /// Reads a hello. Bytes after the known fields are a newer client's, and are ignored.
    pub fn parse(message: &[u8]) -> Result<Self, BadHello> {
        let mut reader = Reader::new(message);
        if reader.get::<[u8; 4]>()? != MAGIC {
            return Err(Malformed::Impossible("magic number").into());
        }
        let version = reader.get()?;
        if !SERVED_VERSIONS.contains(&version) {
            return Err(BadHello::Version(version));
        }
        let window = Window::at(reader.get()?).ok_or(Malformed::Impossible("address window"))?;
        let is_set = reader.flag()?;
        let visible_devices = Some(reader.text()?).filter(|_| is_set);
        let (seat, process) = match reader.finish() {
            Ok(()) => (None, 0),
            Err(_) => (Some(Seat::decode(&mut reader)?), reader.get()?),
        };
        Ok(Self {
            window,
            visible_devices,
            seat,
            process,
            features: reader.get().unwrap_or(0),
        })
    }
}

/// A worker's answer to a hello. Its form is the same in every version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The channel is open.
    Welcome,
    /// The channel is closed.
    Refused {
        /// What `cuInit` should return.
        status: margay_abi::Status,
        /// The cause and the cure, for the user.
        reason: String,
    },
}

impl Message for Answer {
    fn encode(&self, message: &mut Vec<u8>) {
        match self {
            Self::Welcome => message.put(margay_abi::Status::SUCCESS),
            Self::Refused { status, reason } => {
                message.put(*status);
                message.put_list(&reason.as_bytes()[..reason.len().min(MAX_LEN / 2)]);
            }
        }
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(match reader.get::<margay_abi::Status>()?.ok() {
            Ok(()) => Self::Welcome,
            Err(status) => Self::Refused {
                status,
                reason: reader.text()?,
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Guests in the field send exactly this, so it must parse for ever.
    const VERSION_1: &[u8] = b"MRGY\x01\0\0\0\0\0\0\0\0\x48\0\0\x01\x01\0\0\0\0\0\0\x002";

    #[test]
    fn version_one_is_served() {
        let hello = Hello::parse(VERSION_1).unwrap();
        assert_eq!(hello.window.all().start, 0x4800_0000_0000);
        assert_eq!(hello.visible_devices.as_deref(), Some("2"));
        assert_eq!(hello.to_bytes(), VERSION_1);
        let seated = Hello {
            seat: Seat::all(3).last(),
            process: 7,
            features: Hello::STEWARD,
            ..hello
        };
        assert_eq!(Hello::parse(&seated.to_bytes()), Ok(seated));
    }

    #[test]
    fn another_version_is_refused_with_both_numbers() {
        let refusal = Hello::parse(b"MRGY\x63\0\0\0").unwrap_err().to_string();
        assert!(
            refusal.contains("version 99") && refusal.contains("serves 1 to"),
            "{refusal}"
        );
    }
}
