//! Gets an image to a worker. A large one crosses the network only if its node does not have it.

use margay_abi::{Library, Module, Result, Status};
use margay_wire::messages::{JitOptions, SHELVED_IMAGE_LENS};

use crate::forward;
use crate::session::session;
use crate::thread;

/// One of the calls that take an image or its digest.
type Load<H> = fn(&mut H, &[u8], usize, &mut JitOptions) -> Result;

pub fn load_module(image: &[u8], options: &mut JitOptions) -> Result<Module> {
    let calls = [forward::margayLoadShelvedModule, forward::margayLoadModule];
    load(calls, image, options)
}

pub fn load_library(image: &[u8], options: &mut JitOptions) -> Result<Library> {
    let calls = [
        forward::margayLoadShelvedLibrary,
        forward::margayLoadLibrary,
    ];
    load(calls, image, options)
}

fn load<H: Default>(
    [by_digest, whole]: [Load<H>; 2],
    image: &[u8],
    options: &mut JitOptions,
) -> Result<H> {
    let site = thread::take_forced_site().unwrap_or_else(thread::site);
    let mut attempt = |call: Load<H>, bytes: &[u8]| {
        let mut loaded = H::default();
        thread::at_site(site, || call(&mut loaded, bytes, bytes.len(), options)).map(|()| loaded)
    };
    if session()?.channels.get(site).is_remote && SHELVED_IMAGE_LENS.contains(&image.len()) {
        match attempt(by_digest, blake3::hash(image).as_bytes()) {
            // The node lacks the image, or is too old to keep any.
            Err(Status::FILE_NOT_FOUND | Status::NOT_SUPPORTED) => {}
            outcome => return outcome,
        }
    }
    attempt(whole, image)
}
