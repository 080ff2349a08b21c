//! The guest's `libcuda.so.1`: the C exports of `margay-client`.

mod far;

use margay_abi::*;
use margay_client::{enter, forward as fallback, unsupported};

include!(concat!(env!("OUT_DIR"), "/exports.rs"));

/// The protocol's version. A worker also knows by this symbol that the library is no driver.
#[unsafe(no_mangle)]
extern "C" fn margayGuestProtocol() -> u32 {
    margay_wire::handshake::VERSION
}

/// What Margay's maths libraries submit their calls through.
#[unsafe(no_mangle)]
extern "C" fn margayLibraryInterface_v1() -> &'static margay_wire::libraries::Interface {
    &margay_client::LIBRARY_INTERFACE
}

/// What `margay bench` counts in a guest.
#[unsafe(no_mangle)]
extern "C" fn margayThreadCosts_v1() -> margay_wire::costs::Costs {
    margay_client::costs()
}

mod api {
    use std::ffi::CStr;

    use margay_abi::flags::proc_address;
    use margay_abi::{API_VERSION, HostPtr, Out, Result, Status, SymbolStatus};
    pub use margay_client::api::*;

    #[expect(non_snake_case, reason = "the name is CUDA's")]
    pub fn cuGetProcAddress_v2(
        name: Option<&CStr>,
        function: Out<'_, HostPtr>,
        version: i32,
        flags: u64,
        found: Out<'_, SymbolStatus>,
    ) -> Result {
        let name = name.ok_or(Status::INVALID_VALUE)?;
        if version > API_VERSION || flags > proc_address::PER_THREAD_DEFAULT_STREAM.into() {
            return Err(Status::INVALID_VALUE);
        }
        let per_thread = flags == proc_address::PER_THREAD_DEFAULT_STREAM.into();
        let export = super::find_export(name.to_bytes(), version, per_thread);
        found.offer(export.err().unwrap_or(SymbolStatus::SUCCESS));
        function.set(export.unwrap_or_default())
    }
}
