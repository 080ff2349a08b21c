//! What a client says first on each connection, and what a node answers.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use margay_abi::Uuid;
use margay_node::Petition;
use margay_wire::codec::{Malformed, Message, Reader, Writer};
use margay_wire::far::Peer;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::keys::Name;
use crate::{Loan, Transport, Tuning};

/// The version of the link's protocol that this build's relay speaks.
pub const VERSION: u32 = 1;
/// The versions that this build's node serves. A cluster is upgraded nodes first, so it only grows.
const SERVED_VERSIONS: RangeInclusive<u32> = 1..=VERSION;
const MAGIC: [u8; 4] = *b"MRGL";

/// Sixteen bytes that nobody can guess.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub(crate) u128);

/// Clients that give the same one, with the same credential, are one tenant of a node.
pub type TenantId = Token;

impl From<u128> for Token {
    fn from(number: u128) -> Self {
        Self(number)
    }
}

impl Token {
    /// A new one.
    pub fn random() -> Self {
        let mut bytes = [0; 16];
        rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
            .expect("Linux has had getrandom since 3.17, and a short read is never cut");
        Self(u128::from_le_bytes(bytes))
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for Token {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u128::from_str_radix(text, 16).map(Self)
    }
}

/// What a relay asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Channel {
    /// What is to carry it.
    pub transport: Transport,
    /// Whom the client may share memory with.
    pub tenant: TenantId,
    /// The GPUs that the client is to see, in order.
    pub devices: Vec<Loan>,
    /// The link's numbers.
    pub tuning: Tuning,
}

/// On what terms a steward asks a node to hold far memory.
#[derive(Clone, Debug, PartialEq)]
pub struct LeaseTerms {
    /// What is to carry its bytes.
    pub transport: Transport,
    /// The same for all the clients that share `limit`.
    pub tenant: TenantId,
    /// The most bytes that they may hold, which can only lower the node's own limits.
    pub limit: Option<u64>,
}

/// Who visits which store.
#[derive(Clone, Debug, PartialEq)]
pub struct Calling {
    /// The store.
    pub token: Token,
    /// What is to carry the bytes.
    pub transport: Transport,
    /// Whether the visitor wants TLS even of a node that would go without.
    pub wants_encryption: bool,
    /// The number by which the store's worker knows the visitor.
    pub own: Peer,
    /// The client that a node comes for.
    pub client: Option<Name>,
}

/// Why a client has connected.
#[derive(Clone, Debug, PartialEq)]
pub enum Opening {
    /// To learn which GPUs it may use. The answer is an [`Offer`].
    Survey,
    /// To have a worker. The answer is empty, and the transport's own messages follow.
    Open(Channel),
    /// To add a connection for bulk data to the TCP link that was given this token.
    Join(Token),
    /// To hold a claim of the pool's for as long as the connection lasts. The answer is a verdict.
    Hold(Petition),
    /// To hold far memory while the connection lasts. The answer is its store's introduction.
    Lease(LeaseTerms),
    /// To read and write a store. The answer says whether the rest is encrypted.
    Visit(Calling),
}

/// Why an opening cannot be served.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadOpening {
    /// It is of a version that this build does not serve.
    #[error(
        "the client speaks link protocol version {0}, and the node serves {first} to {last}: \
         upgrade Margay on the node, or install the node's release on the client's host",
        first = SERVED_VERSIONS.start(),
        last = SERVED_VERSIONS.end()
    )]
    Version(u32),
    /// It asks for something that a later release added.
    #[error("the node does not know what the client asks for: upgrade Margay on the node")]
    Unknown,
    /// It is no opening.
    #[error("the client's opening is not Margay's: {0}")]
    Malformed(#[from] Malformed),
}

impl Opening {
    /// The opening as a message. In every version it starts with the magic and the version.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut message = MAGIC.to_vec();
        message.put(VERSION);
        match self {
            Self::Survey => message.put(1_u32),
            Self::Open(channel) => {
                message.put(2_u32);
                message.put::<u32>(match channel.transport {
                    Transport::Tcp => 1,
                    Transport::Rdma => 2,
                });
                message.put(channel.tenant.0);
                let loans: Vec<_> = channel.devices.iter().map(Loan::to_string).collect();
                message.put_list(loans.join(" ").as_bytes());
                message.put(channel.tuning.numbers());
            }
            Self::Join(token) => {
                message.put(3_u32);
                message.put(token.0);
            }
            Self::Lease(terms) => {
                message.put(4_u32);
                message.put_flag(terms.transport == Transport::Rdma);
                message.put(terms.tenant.0);
                message.put(terms.limit.unwrap_or(u64::MAX));
            }
            Self::Visit(calling) => {
                message.put(5_u32);
                message.put(calling.token.0);
                message.put_flag(calling.transport == Transport::Rdma);
                message.put_flag(calling.wants_encryption);
                message.put(calling.own.number());
                message.put_list(calling.client.as_ref().map_or("", Name::as_str).as_bytes());
            }
            Self::Hold(petition) => {
                message.put(16_u32);
                message.put_list(serde_json::json!(petition).to_string().as_bytes());
            }
        }
        message
    }

    /// Reads an opening. Bytes after the known fields are a newer client's, and are ignored.
    pub fn parse(message: &[u8]) -> Result<Self, BadOpening> {
        let mut reader = Reader::new(message);
        if reader.get::<[u8; 4]>()? != MAGIC {
            return Err(Malformed::Impossible("magic number").into());
        }
        let version = reader.get()?;
        if !SERVED_VERSIONS.contains(&version) {
            return Err(BadOpening::Version(version));
        }
        Ok(match reader.get::<u32>()? {
            1 => Self::Survey,
            2 => Self::Open(Channel {
                transport: match reader.get::<u32>()? {
                    1 => Transport::Tcp,
                    2 => Transport::Rdma,
                    _ => return Err(BadOpening::Unknown),
                },
                tenant: Token(reader.get()?),
                devices: {
                    let text = reader.text()?;
                    let loans: Result<_, _> = text.split_whitespace().map(str::parse).collect();
                    loans.map_err(|_| BadOpening::Unknown)?
                },
                tuning: {
                    let [chunk_len, depth, capacity, lanes] = reader.get()?;
                    Tuning::new(chunk_len, depth, capacity, lanes)
                        .map_err(|_| Malformed::Impossible("tuning"))?
                },
            }),
            3 => Self::Join(Token(reader.get()?)),
            4 => Self::Lease(LeaseTerms {
                transport: Transport::rdma_if(reader.flag()?),
                tenant: Token(reader.get()?),
                limit: Some(reader.get()?).filter(|&limit| limit != u64::MAX),
            }),
            5 => Self::Visit(Calling {
                token: Token(reader.get()?),
                transport: Transport::rdma_if(reader.flag()?),
                wants_encryption: reader.flag()?,
                own: Peer::new(reader.get()?)?,
                client: reader.text()?.parse().ok(),
            }),
            16 => Self::Hold(
                serde_json::from_str(&reader.text()?)
                    .map_err(|_| Malformed::Impossible("petition"))?,
            ),
            _ => return Err(BadOpening::Unknown),
        })
    }
}

/// A GPU that a node offers.
#[derive(Clone, Debug, PartialEq)]
pub struct RemoteDevice {
    /// Its identity.
    pub uuid: Uuid,
    /// Its product name.
    pub name: String,
}

/// The GPUs that a credential may use, by index.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer(pub Vec<RemoteDevice>);

impl Message for Offer {
    fn encode(&self, message: &mut Vec<u8>) {
        message.put(self.0.len());
        for device in &self.0 {
            message.put(device.uuid);
            message.put_list(device.name.as_bytes());
        }
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        let mut devices = Vec::new();
        for _ in 0..reader.get::<usize>()? {
            devices.push(RemoteDevice {
                uuid: reader.get()?,
                name: reader.text()?,
            });
        }
        Ok(Self(devices))
    }
}
