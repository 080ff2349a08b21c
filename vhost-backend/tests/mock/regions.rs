//! A memory table that changes under running clients.

use std::fs::File;
use std::time::Duration;

use margay_device_abi::virtio::{EVENT_GONE, status};
use rustix::fs::{MemfdFlags, memfd_create};
use vhost::VhostBackend;
use vhost::vhost_user::VhostUserFrontend;
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryBackend, GuestRegionMmap};
use vm_memory::{GuestMemoryRegion, MemoryRegionAddress};

use crate::vmm::{REGION, Vmm, describe};
use crate::{AT, PAGE, Rig};

/// Two pages, the `index`th such after the guest's first RAM, that start with `mark`.
fn dimm(index: u8, mark: u8) -> GuestRegionMmap {
    let file = File::from(memfd_create("dimm", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(2 * PAGE).unwrap();
    let start = GuestAddress(2 * REGION + u64::from(index) * 2 * PAGE);
    let size = (2 * PAGE).try_into().unwrap();
    let dimm = GuestRegionMmap::from_range(start, size, Some(FileOffset::new(file, 0))).unwrap();
    dimm.write_obj(mark, MemoryRegionAddress(0)).unwrap();
    dimm
}

fn set_table(vmm: &Vmm, more: &[&GuestRegionMmap]) {
    let regions = vmm.memory.iter().chain(more.iter().copied());
    let table: Vec<_> = regions.map(describe).collect();
    vmm.frontend.set_mem_table(&table).unwrap();
}

#[test]
fn a_run_may_cross_many_more_regions_than_the_basic_table_holds() {
    let rig = Rig::new();
    let mut vmm = rig.boot_with_client();
    for index in 0..100 {
        let region = dimm(index, index);
        vmm.frontend.add_mem_region(&describe(&region)).unwrap();
    }
    let all = [(2 * REGION, 200 * PAGE)];
    assert_eq!(vmm.map(1, AT + PAGE, &all), status::OK);
    let mapped = rig.host.worker(0).record().mapped.clone();
    assert!(mapped[1..].iter().map(|&(.., mark)| mark).eq(0..100));
}

#[test]
fn removed_memory_is_out_of_every_workers_reach_before_the_vmm_is_answered() {
    let rig = Rig::new();
    let mut vmm = rig.boot_with_client();
    let dimms = [dimm(0, 1), dimm(1, 2)];
    for (client, dimm) in (2..).zip(&dimms) {
        vmm.frontend.add_mem_region(&describe(dimm)).unwrap();
        vmm.open(client, b"");
        // It starts in the region before.
        let run = (dimm.start_addr().0 - PAGE, 2 * PAGE);
        assert_eq!(vmm.map(client, AT, &[run]), status::OK);
    }
    let gone = describe(&dimms[1]);
    vmm.frontend.remove_mem_region(&gone).unwrap();
    let is_dead = |index| rig.host.worker(index).dies_within(Duration::ZERO);
    assert_eq!([0, 1, 2].map(is_dead), [false, false, true]);
    assert_eq!(vmm.events(), [(3, EVENT_GONE)]);
    let run = (gone.guest_phys_addr, PAGE);
    assert_eq!(vmm.map(1, AT + PAGE, &[run]), status::INVALID);
}

#[test]
fn a_new_table_ends_only_the_clients_whose_memory_it_replaces() {
    let rig = Rig::new();
    let mut vmm = rig.boot_with_client();
    let (old, new) = (dimm(0, 1), dimm(0, 2));
    let run = [(old.start_addr().0, PAGE)];
    let is_dead = |index| rig.host.worker(index).dies_within(Duration::ZERO);
    set_table(&vmm, &[&old]);
    vmm.open(2, b"");
    assert_eq!(vmm.map(2, AT, &run), status::OK);
    set_table(&vmm, &[&old]);
    assert_eq!([0, 1].map(is_dead), [false, false]);

    set_table(&vmm, &[&new]);
    assert_eq!([0, 1].map(is_dead), [false, true]);
    assert_eq!(vmm.map(1, AT + PAGE, &run), status::OK);
    assert_eq!(rig.host.worker(0).record().mapped[1], (AT + PAGE, PAGE, 2));
}
