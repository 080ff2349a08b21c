//! rdma-core's exported functions, found at run time.
//!
//! Linking them would make every `margay` process, workers too, need and load four libraries.
//! Posting and polling are not here: rdma-sys calls those through the adapter's own table.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libc::sockaddr;
use rdma_sys::*;

use crate::Error;

macro_rules! functions {
    ($(fn $name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        pub(crate) struct Library {
            $(pub $name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
        }

        // Holds each signature to the headers', and links nothing.
        const _: Library = Library { $($name: rdma_sys::$name,)* };

        impl Library {
            /// # Safety
            /// `handle` must be librdmacm's, and stay open.
            unsafe fn resolve(handle: *mut c_void) -> Result<Self, String> {
                Ok(Self {
                    // SAFETY: the name ends in a nul, and the symbol has the type checked above.
                    $($name: unsafe {
                        let name = concat!(stringify!($name), "\0");
                        let symbol = found(libc::dlsym(handle, name.as_ptr().cast()))?;
                        std::mem::transmute::<
                            *mut c_void,
                            unsafe extern "C" fn($($parameter),*) $(-> $result)?,
                        >(symbol)
                    },)*
                })
            }
        }
    };
}

functions! {
    fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_fork_init() -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_get_device_name(*mut ibv_device) -> *const c_char;
    fn ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
    fn ibv_reg_mr_iova(*mut ibv_pd, *mut c_void, usize, u64, c_int) -> *mut ibv_mr;
    fn ibv_wc_status_str(ibv_wc_status::Type) -> *const c_char;
    fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    fn rdma_bind_addr(*mut rdma_cm_id, *mut sockaddr) -> c_int;
    fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_create_event_channel() -> *mut rdma_event_channel;
    fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space::Type) -> c_int;
    fn rdma_create_qp(*mut rdma_cm_id, *mut ibv_pd, *mut ibv_qp_init_attr) -> c_int;
    fn rdma_destroy_event_channel(*mut rdma_event_channel);
    fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    fn rdma_destroy_qp(*mut rdma_cm_id);
    fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
    fn rdma_event_str(rdma_cm_event_type::Type) -> *const c_char;
    fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    fn rdma_get_src_port(*mut rdma_cm_id) -> u16;
    fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    fn rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
    fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
    fn rdma_resolve_addr(*mut rdma_cm_id, *mut sockaddr, *mut sockaddr, c_int) -> c_int;
    fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
}

impl Library {
    /// Loads rdma-core, once.
    pub fn get() -> Result<&'static Self, Error> {
        static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
        // SAFETY: the library is never closed, and libibverbs is found through it.
        let loaded = LOADED.get_or_init(|| unsafe {
            let handle = found(libc::dlopen(c"librdmacm.so.1".as_ptr(), libc::RTLD_NOW))?;
            let library = Self::resolve(handle)?;
            // A node forks its workers, which before Linux 5.12 could take an adapter's queues away.
            (library.ibv_fork_init)();
            Ok(library)
        });
        loaded.as_ref().map_err(|why| Error::NoLibrary(why.clone()))
    }
}

fn found(pointer: *mut c_void) -> Result<*mut c_void, String> {
    match pointer.is_null() {
        // SAFETY: `dlerror` returns a string or null.
        true => Err(unsafe { text(libc::dlerror()) }),
        false => Ok(pointer),
    }
}

/// # Safety
/// `string` must be null or end in a nul.
pub(crate) unsafe fn text(string: *const c_char) -> String {
    match string.is_null() {
        true => String::new(),
        // SAFETY: passed on to the caller.
        false => unsafe { CStr::from_ptr(string) }
            .to_string_lossy()
            .into_owned(),
    }
}
