//! Runs the calls of NVIDIA's maths libraries, by walking their tables.
//!
//! No value of the client's reaches a library as a host pointer. Host memory is a private copy of
//! the length that this side works out, ids become the library's handles, and an address of device
//! memory is refused if this process could read something else there.

mod addresses;
mod call;
mod loader;
mod objects;

use std::path::Path;

use margay_abi::{Result, Status};
use margay_library_table::{Library, Refusal, Trouble};
use margay_wire::codec::{Reader, Writer};
use margay_wire::libraries::{ReplyHeader, RequestHeader};
use margay_wire::messages::Bytes;

pub use loader::LibraryFolder;

use crate::frame::Frame;
use crate::{abandon, output};

/// The libraries that a client has used, and its objects in them.
pub struct Libraries {
    loader: loader::Loader,
    objects: objects::Objects,
}

impl Libraries {
    /// Libraries are looked for in `folders`, then beside `driver`, or for NVIDIA's on the system.
    pub fn new(folders: &[LibraryFolder], driver: Option<&Path>) -> Self {
        Self {
            loader: loader::Loader::new(folders, driver),
            objects: objects::Objects::default(),
        }
    }
}

#[expect(non_snake_case, reason = "the name is the call table's")]
pub fn margayLibraryCall(
    frame: &mut Frame<'_>,
    request: &[u8],
    _: usize,
    deferred: u32,
    Bytes(reply): &mut Bytes,
) -> Result {
    let mut request = Reader::new(request);
    let header: RequestHeader = request.get().unwrap_or_else(|malformed| abandon(malformed));
    let found = Library::find(header.library)
        .and_then(|library| Some((library, library.table().find(header.function)?)))
        .filter(|(_, entry)| entry.service == margay_library_table::Service::Forwarded);
    let Some((library, entry)) = found else {
        refuse(
            reply,
            &Trouble::Unsupported
                .because("the host's Margay is older than the guest's; upgrade it"),
        );
        return if deferred == 0 {
            Ok(())
        } else {
            Err(Status::NOT_SUPPORTED)
        };
    };
    let call = call::Call {
        client: frame.client,
        library,
        entry,
        major: header.major,
    };
    let failure = match call.run(header.argument_count, request, reply) {
        Ok(value) if deferred == 0 || entry.succeeded(value) => return Ok(()),
        Ok(value) => {
            let name = u32::try_from(value)
                .ok()
                .and_then(|status| library.table().status_name(status));
            name.map_or_else(|| format!("status {value}"), str::to_owned)
        }
        Err(call::Failure::Refused(refusal)) if deferred == 0 => {
            refuse(reply, &refusal);
            return Ok(());
        }
        Err(call::Failure::Refused(refusal)) => refusal.reason,
        Err(call::Failure::Malformed(malformed)) => {
            abandon(format_args!("{}: {malformed}", entry.name))
        }
    };
    output::tell(&format!(
        "{} failed after it had returned: {failure}",
        entry.name
    ));
    Err(Status::UNKNOWN)
}

fn refuse(reply: &mut Vec<u8>, refusal: &Refusal) {
    reply.put(ReplyHeader {
        value: 0,
        refusal: refusal.trouble as u64 + 1,
    });
    reply.put_list(refusal.reason.as_bytes());
}
