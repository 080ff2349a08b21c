//! The arguments and results of the channel's own calls.
//!
//! Those that carry handles are translated field by field, in the client and in the worker.

use bytemuck::{Pod, Zeroable};
use margay_abi::*;

use crate::codec::{Malformed, Message, Reader, Writer};

/// The most bytes of arguments that a kernel can have.
pub const MAX_KERNEL_ARGS_LEN: usize = 32_764;
/// The most bytes that come back of a compiler's log.
pub const MAX_JIT_LOG_LEN: usize = 1 << 20;
/// The lengths of the images that a remote worker keeps, and that a client first asks for by their
/// BLAKE3 digest. A shorter one crosses the network in about the time of the question.
pub const SHELVED_IMAGE_LENS: std::ops::RangeInclusive<usize> = 256 << 10..=128 << 20;
/// The most values in a list of results.
pub const MAX_RESULT_COUNT: usize = 1 << 24;

/// How many streams of a context can be waiting for other nodes' events at once.
pub const HOLD_COUNTERS: usize = 256;

/// The devices, with all that does not change about them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    /// The driver's version of the API.
    pub driver_version: i32,
    /// The devices, by ordinal.
    pub devices: Vec<DeviceInfo>,
}

/// What does not change about a device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeviceInfo {
    /// Its name.
    pub name: String,
    /// Its PCI address.
    pub bus_id: String,
    /// Its identity.
    pub uuid: Uuid,
    /// Its memory in bytes.
    pub memory: usize,
    /// Its attributes, by number, as far as the driver knows them.
    pub attributes: Vec<Option<i32>>,
}

impl DeviceInfo {
    /// An attribute's value, if the driver gave one.
    #[inline]
    pub fn attribute(&self, attribute: DeviceAttribute) -> Option<i32> {
        *self.attributes.get(attribute.0 as usize)?
    }
}

impl Message for Machine {
    fn encode(&self, message: &mut Vec<u8>) {
        message.put(self.driver_version);
        message.put(self.devices.len());
        for device in &self.devices {
            message.put_list(device.name.as_bytes());
            message.put_list(device.bus_id.as_bytes());
            message.put(device.uuid);
            message.put(device.memory);
            let pair = |value: &Option<i32>| [i32::from(value.is_some()), value.unwrap_or(0)];
            message.put_list(&device.attributes.iter().map(pair).collect::<Vec<_>>());
        }
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        let mut machine = Self {
            driver_version: reader.get()?,
            devices: Vec::new(),
        };
        for _ in 0..reader.get::<usize>()? {
            let known = |[is_known, value]: [i32; 2]| (is_known != 0).then_some(value);
            machine.devices.push(DeviceInfo {
                name: reader.text()?,
                bus_id: reader.text()?,
                uuid: reader.get()?,
                memory: reader.get()?,
                attributes: reader.list()?.into_iter().map(known).collect(),
            });
        }
        Ok(machine)
    }
}

/// Bytes of any length.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bytes(pub Vec<u8>);

impl Message for Bytes {
    fn encode(&self, message: &mut Vec<u8>) {
        message.put_list(&self.0);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self(reader.bytes()?.to_vec()))
    }
}

/// What the driver has printed on the client's behalf.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Output {
    /// For standard output.
    pub stdout: Vec<u8>,
    /// For standard error.
    pub stderr: Vec<u8>,
}

impl Message for Output {
    fn encode(&self, message: &mut Vec<u8>) {
        message.put_list(&self.stdout);
        message.put_list(&self.stderr);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            stdout: reader.list()?,
            stderr: reader.list()?,
        })
    }
}

/// What a client needs to know of a kernel to pack its arguments.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FunctionInfo {
    /// The offset and size of each parameter.
    pub params: Vec<[u32; 2]>,
}

impl FunctionInfo {
    /// The length of the packed arguments.
    pub fn args_len(&self) -> usize {
        let ends = self
            .params
            .iter()
            .map(|&[offset, size]| offset as usize + size as usize);
        ends.max().unwrap_or(0)
    }
}

impl Message for FunctionInfo {
    fn encode(&self, message: &mut Vec<u8>) {
        message.put_list(&self.params);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        let info = Self {
            params: reader.list()?,
        };
        if info.args_len() > MAX_KERNEL_ARGS_LEN {
            Err(Malformed::TooLong)
        } else {
            Ok(info)
        }
    }
}

/// The options of a compilation, and on return their new values and the logs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JitOptions {
    /// The options.
    pub options: Vec<JitOption>,
    /// Their values. That of a log's buffer only says whether there is one.
    pub values: Vec<u64>,
    /// The compiler's remarks.
    pub info_log: Vec<u8>,
    /// The compiler's complaints.
    pub error_log: Vec<u8>,
}

impl Message for JitOptions {
    fn encode(&self, message: &mut Vec<u8>) {
        message.put_list(&self.options);
        message.put_list(&self.values);
        message.put_list(&self.info_log);
        message.put_list(&self.error_log);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        let (options, values) = (reader.list()?, reader.list()?);
        if options.len() != values.len() {
            return Err(Malformed::Impossible("count of options"));
        }
        Ok(Self {
            options,
            values,
            info_log: reader.list()?,
            error_log: reader.list()?,
        })
    }
}

/// The state of a stream's capture.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CaptureInfo {
    /// Whether it is being captured.
    pub status: CaptureStatus,
    /// The capture's number.
    pub id: u64,
    /// The graph that it builds.
    pub graph: Graph,
    /// What its next node will depend on.
    pub dependencies: Vec<GraphNode>,
    /// How, for each of those.
    pub edges: Vec<EdgeData>,
}

impl Message for CaptureInfo {
    fn encode(&self, message: &mut Vec<u8>) {
        message.put(self.status);
        message.put(self.id);
        message.put(self.graph);
        message.put_list(&self.dependencies);
        message.put_list(&self.edges);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            status: reader.get()?,
            id: reader.get()?,
            graph: reader.get()?,
            dependencies: reader.list()?,
            edges: reader.list()?,
        })
    }
}

/// A kernel and the shape in which to run it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Launch {
    /// The kernel, which may be a library's.
    pub function: Function,
    /// Blocks in each dimension.
    pub grid: [u32; 3],
    /// Threads in each dimension of a block.
    pub block: [u32; 3],
    /// Dynamic shared memory for each block.
    pub shared_bytes: u32,
    /// Zero.
    pub reserved: u32,
}

/// A copy of contiguous bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct LinearCopy {
    /// Where to: shared host memory if in the window's host part, and otherwise device memory.
    pub destination: u64,
    /// Where from, likewise.
    pub source: u64,
    /// How many bytes.
    pub len: usize,
    /// The contexts of the destination and the source, in a copy between peers.
    pub peers: [Context; 2],
    /// Non-zero for the form without `Async`, on the default stream given beside it.
    pub blocking: u64,
}

impl LinearCopy {
    /// A value of `blocking` for a buffer that `margayPinStaging` has taken: the copy is queued on
    /// its stream, and is over when its call returns.
    pub const AWAITED: u64 = 2;
}

/// A function of the client's, and the occasion for calling it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Callback {
    /// The function, which means nothing to the worker.
    pub function: HostPtr,
    /// Its argument, likewise.
    pub user_data: HostPtr,
    /// The stream to pass to a stream callback.
    pub stream: Stream,
    /// The status to pass to a stream callback.
    pub status: Status,
    /// Non-zero for a stream callback, and zero for a host function.
    pub takes_status: u32,
}
