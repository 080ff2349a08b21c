//! The messages of the request virtqueue, decoded, and their answers.

use std::ops::Range;

use margay_device_abi::PAGE_SIZE;
use margay_device_abi::virtio::{self, Header, Reply, Run, op, status};
use vm_memory::GuestMemoryMmap;

use crate::host::Failure;
use crate::limits;
use crate::memory::{self, Stretch};

/// Why a request was not done.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(&'static str),
    #[error("this backend has no operation {0}")]
    Unsupported(u32),
    #[error("the backend allows a VM {0} {1}")]
    Limit(u64, &'static str),
    #[error(transparent)]
    Host(#[from] Failure),
    #[error(
        "the guest's RAM is pages of {} MiB, and a guest can share only those of up to 2 MiB: \
         give the VM that size, as `margay attach --huge-pages` does",
        .0 >> 20
    )]
    GiantPages(u64),
    #[error("the worker has ended")]
    Gone,
    #[error(
        "the guest's margay module speaks device protocol {0} and the host's backend speaks {ours}: \
         upgrade the older of the two",
        ours = virtio::VERSION
    )]
    Version(u64),
}

impl Refusal {
    /// Fails if `used` of the `limit` things called `name` leave none.
    pub fn unless_below(used: usize, limit: usize, name: &'static str) -> Result<(), Self> {
        if used < limit {
            Ok(())
        } else {
            Err(Self::Limit(limit as u64, name))
        }
    }

    fn status(&self) -> u32 {
        match self {
            Self::Invalid(_) => status::INVALID,
            Self::Unsupported(_) => status::UNSUPPORTED,
            Self::Limit(..) => status::LIMIT,
            Self::Host(Failure::Refused(_)) | Self::GiantPages(_) => status::REFUSED,
            Self::Host(Failure::Broken(_)) | Self::Gone => status::GONE,
            Self::Version(_) => status::VERSION,
        }
    }
}

/// What a request that succeeded returns.
#[derive(Debug, Default)]
pub struct Answer {
    pub value: u64,
    pub text: Vec<u8>,
}

/// The bytes of the reply, for a buffer with `room` bytes.
pub fn encode(outcome: Result<Answer, Refusal>, room: usize) -> Vec<u8> {
    let (status, Answer { value, mut text }) = match outcome {
        Ok(answer) => (status::OK, answer),
        Err(refusal) => (
            refusal.status(),
            Answer {
                value: 0,
                text: refusal.to_string().into(),
            },
        ),
    };
    text.truncate(
        room.saturating_sub(size_of::<Reply>())
            .min(virtio::MAX_TEXT),
    );
    let reply = Reply {
        status,
        text_len: text.len().try_into().unwrap_or(0),
        value,
    };
    [bytemuck::bytes_of(&reply), &text].concat()
}

/// A request within an epoch, as far as it can be checked without knowing the earlier ones.
#[derive(Debug)]
pub enum Request {
    Open {
        greeting: Vec<u8>,
    },
    Close,
    Map {
        range: Range<u64>,
        runs: Vec<Run>,
        stretches: Vec<Stretch>,
    },
    Unmap {
        range: Range<u64>,
    },
    OpenQueue {
        number: u32,
        address: u64,
    },
    Export {
        number: u32,
        ticket: u64,
    },
    Import {
        number: u32,
    },
    Forget {
        number: u32,
    },
}

impl Request {
    pub fn decode(
        header: &Header,
        payload: Vec<u8>,
        ram: &GuestMemoryMmap,
    ) -> Result<Self, Refusal> {
        let Header {
            object: number,
            address,
            value,
            ..
        } = *header;
        Ok(match header.op {
            op::OPEN if payload.len() > virtio::MAX_TEXT => {
                return Err(Refusal::Invalid("the greeting is too long"));
            }
            op::OPEN => Self::Open { greeting: payload },
            op::CLOSE => Self::Close,
            op::MAP => Self::decode_map(address, &payload, ram)?,
            op::UNMAP => Self::Unmap {
                range: pages(address, Some(value))?,
            },
            op::OPEN_QUEUE if number >= virtio::MAX_QUEUES => {
                return Err(Refusal::Invalid("the queue's number is too high"));
            }
            op::OPEN_QUEUE => Self::OpenQueue { number, address },
            op::EXPORT => Self::Export {
                number,
                ticket: value,
            },
            op::IMPORT => Self::Import { number },
            op::FORGET => Self::Forget { number },
            other => return Err(Refusal::Unsupported(other)),
        })
    }

    fn decode_map(address: u64, payload: &[u8], ram: &GuestMemoryMmap) -> Result<Self, Refusal> {
        let (runs, []) = payload.as_chunks::<{ size_of::<Run>() }>() else {
            return Err(Refusal::Invalid("the payload is not a list of runs"));
        };
        let runs = runs
            .iter()
            .map(|run| bytemuck::pod_read_unaligned::<Run>(run));
        let len = runs
            .clone()
            .try_fold(0, |len: u64, run| len.checked_add(run.len));
        let range = pages(address, len)?;
        let stretches = memory::translate(ram, runs.clone(), limits::EXTENTS_PER_CLIENT).ok_or(
            Refusal::Invalid("the runs are not whole pages of shared guest RAM"),
        )?;
        if !memory::is_mappable(address, &stretches) {
            return Err(Refusal::Invalid(
                "the guest's RAM is huge pages, and the runs are not: upgrade the guest's module \
                 and libraries, and restart programs that are older than that RAM",
            ));
        }
        Ok(Self::Map {
            range,
            runs: runs.collect(),
            stretches,
        })
    }
}

fn pages(address: u64, len: Option<u64>) -> Result<Range<u64>, Refusal> {
    len.and_then(|len| address.checked_add(len))
        .filter(|&end| end > address && (address | end).is_multiple_of(PAGE_SIZE))
        .map(|end| address..end)
        .ok_or(Refusal::Invalid("the range is not whole pages"))
}
