//! Checks the addresses that a client calls device memory.

use margay_abi::{Allocation, Driver, HostPtr, PointerAttribute};
use margay_library_table::{Refusal, Trouble};
use margay_wire::window::{PAGE_SIZE, holds};
use rustix::mm::{Advice, madvise};

use crate::client::Client;

/// Stands for an address that the library has no reason to touch. Nothing is ever mapped there.
const NOWHERE: u64 = PAGE_SIZE as u64 / 2;

/// What the library gets for `address`, of which it will use `len` bytes if that is known.
pub fn check(
    client: &Client,
    name: &str,
    address: u64,
    len: Option<usize>,
) -> Result<u64, Refusal> {
    if address == 0 {
        return Ok(0);
    }
    let driver = &client.driver;
    match (allocation(driver, address), len) {
        (Some(range), Some(len))
            if !holds(&range, address, len) && !is_mapped_by_hand(driver, address) =>
        {
            Err(Trouble::Invalid.because(format_args!(
                "by the sizes given, `{name}` runs past the end of its allocation"
            )))
        }
        (Some(_), _) => Ok(address),
        // The driver does not know a graph's memory before the graph runs, nor the made-up addresses
        // by which callers state an alignment. A kernel that touched either too soon would fault.
        (None, _)
            if (len.is_none() || client.memory.is_device(address)) && !is_readable(address) =>
        {
            Ok(address)
        }
        (None, Some(0)) => Ok(NOWHERE),
        (None, _) => Err(Trouble::Invalid.because(format_args!(
            "`{name}` is not device, pinned or managed memory"
        ))),
    }
}

/// The allocation or reservation that holds an address.
fn allocation(driver: &Driver, address: u64) -> Option<std::ops::Range<u64>> {
    let (mut start, mut len) = (0_u64, 0_u64);
    let attributes = [
        PointerAttribute::RANGE_START_ADDR,
        PointerAttribute::RANGE_SIZE,
    ];
    let places = [HostPtr::new(&raw mut start), HostPtr::new(&raw mut len)];
    // SAFETY: each attribute has 64 bits, and goes to a local.
    unsafe { driver.cuPointerGetAttributes(2, attributes.as_ptr(), places.as_ptr(), address) }
        .ok()?;
    Some(start..start.saturating_add(len)).filter(|range| range.contains(&address))
}

/// Whether the virtual memory API mapped an address. One buffer may then span many mappings.
fn is_mapped_by_hand(driver: &Driver, address: u64) -> bool {
    let mut handle = Allocation::NULL;
    // SAFETY: the result goes to a local, and what is released has just been retained.
    unsafe {
        driver
            .cuMemRetainAllocationHandle(&mut handle, address)
            .and_then(|()| driver.cuMemRelease(handle))
    }
    .is_ok()
}

/// Whether this process can read an address. A kernel too old to say is taken to mean that it can.
fn is_readable(address: u64) -> bool {
    let populates = |address: u64| {
        let page = HostPtr::at(address - address % PAGE_SIZE as u64);
        // SAFETY: this only faults the page in, as reading it would.
        unsafe { madvise(page.cast(), 1, Advice::LinuxPopulateRead) }.is_ok()
    };
    populates(address) || !populates(HostPtr::new(&raw const address).address())
}
