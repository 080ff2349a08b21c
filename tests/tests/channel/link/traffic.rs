//! What a sound link carries.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use margay_abi::*;
use margay_fabric::{Keys, Loan, Proxy, survey};
use margay_tests::{Job, Place, Program, Result, Runner};
use margay_wire::calls;
use margay_wire::codec::{Message, Reader};
use margay_wire::messages::Machine;

use super::{Copier, node, options, relay};
use crate::raw::{RawClient, arguments, await_end};

fn client(options: &margay_fabric::RelayOptions) -> RawClient {
    let (worker, control) = relay(options);
    RawClient::of(worker, control)
}

pub fn bytes_are_encrypted_unless_the_node_says_otherwise() -> Result<()> {
    for (flags, transport) in [(&[][..], "(tcp+tls "), (&["--plaintext"], "(tcp ")] {
        let (node, is_seen) = (node(flags)?, Arc::new(AtomicBool::new(false)));
        let sighting = Arc::clone(&is_seen);
        let proxy = Proxy::tapped(node.address(), Duration::ZERO, move |_, piece| {
            if piece.windows(8).take(256).any(|bytes| bytes == b"a marker") {
                sighting.store(true, Ordering::Relaxed);
            }
        });
        let proxy = proxy.unwrap();
        Copier::new(&options(&node, proxy.address())).round_trip();
        assert_eq!(is_seen.load(Ordering::Relaxed), !flags.is_empty());
        node.await_log(transport)?;
    }
    Ok(())
}

pub fn one_copy_is_striped_over_every_lane() -> Result<()> {
    let (node, carried) = (node(&[])?, Arc::new([const { AtomicUsize::new(0) }; 7]));
    let counts = Arc::clone(&carried);
    let proxy = Proxy::tapped(node.address(), Duration::ZERO, move |connection, piece| {
        counts[connection].fetch_add(piece.len(), Ordering::Relaxed);
    });
    let proxy = proxy.unwrap();
    let mut options = options(&node, proxy.address());
    options.tuning = Some("chunk=65536,depth=8,lanes=3".parse().unwrap());
    Copier::new(&options).round_trip();
    let [frames, lanes @ ..] = carried
        .each_ref()
        .map(|count| count.load(Ordering::Relaxed));
    assert!(frames < 64 << 10 && lanes.iter().all(|&len| len > super::LEN / 4));
    Ok(())
}

pub fn a_large_image_crosses_once_for_all_clients() -> Result<()> {
    let (node, carried) = (node(&[])?, Arc::new(AtomicUsize::new(0)));
    let count = Arc::clone(&carried);
    let proxy = Proxy::tapped(node.address(), Duration::ZERO, move |_, piece| {
        count.fetch_add(piece.len(), Ordering::Relaxed);
    });
    let proxy = proxy.unwrap();
    let runner = Runner::with_gpus(Place::Margay, vec![format!("tcp://{}/0", proxy.address())])?;
    let runner = runner.options([format!("--keys={}", node.keys().display())]);
    let program = Program::new("driver/margay/large_images.cpp").build()?;
    for (case, mebibytes) in [("one", 1), ("one", 0), ("another", 1), ("one", 0)] {
        runner.run(&Job::new(&program).args([case]))?.passed()?;
        assert_eq!(
            carried.swap(0, Ordering::Relaxed) >> 20,
            mebibytes,
            "{case}"
        );
    }
    Ok(())
}

pub fn delay_and_stalls_only_slow_a_copy() -> Result<()> {
    let (node, carried) = (node(&[])?, [const { AtomicUsize::new(0) }; 3]);
    let proxy = Proxy::tapped(
        node.address(),
        Duration::from_millis(5),
        move |connection, piece| {
            // Each data connection stalls once, for long enough to fill every buffer behind it.
            let before = carried[connection].fetch_add(piece.len(), Ordering::Relaxed);
            if (before..before + piece.len()).contains(&(1 << 20)) {
                thread::sleep(Duration::from_secs(1));
            }
        },
    );
    let proxy = proxy.unwrap();
    Copier::new(&options(&node, proxy.address())).round_trip();
    Ok(())
}

pub fn a_client_gets_the_gpus_that_it_chose() -> Result<()> {
    let node = node(&["--gpu", "cpu", "--gpu", "cpu"])?;
    let mut options = options(&node, node.address());
    let offered = survey(&options.node, &Keys::load(&options.keys).unwrap()).unwrap();
    assert_eq!(offered.len(), 3);
    options.devices = [2, 0].map(|index| Loan::from(offered[index].uuid)).into();
    let machine = client(&options).call(calls::margayInit, arguments![0_u32]);
    let machine = Machine::decode(&mut Reader::new(&machine.unwrap())).unwrap();
    let seen: Vec<_> = machine.devices.iter().map(|device| device.uuid).collect();
    assert_eq!(seen, [offered[2].uuid, offered[0].uuid]);
    assert_eq!(machine.devices[0].name, offered[2].name);
    Ok(())
}

pub fn memory_is_shared_only_within_a_tenant() -> Result<()> {
    let node = node(&[])?;
    let (ours, theirs) = (
        options(&node, node.address()),
        options(&node, node.address()),
    );
    let (mut exporter, mut friend, mut stranger) = (client(&ours), client(&ours), client(&theirs));

    let address = exporter.allocate();
    let handle = exporter.ask(calls::cuIpcGetMemHandle, arguments![1_u8, address]);
    let handle: IpcMemHandle = handle.unwrap();
    let open = |client: &mut RawClient| {
        let opened = client.call(
            calls::cuIpcOpenMemHandle_v2,
            arguments![1_u8, handle, 1_u32],
        );
        opened.map(drop)
    };
    assert_eq!(open(&mut friend), Ok(()));
    assert_eq!(open(&mut stranger), Err(Status::INVALID_HANDLE));

    let allocation: Allocation = margay_wire::handles::Mint::client().next();
    let properties = AllocationProperties {
        kind: AllocationType::PINNED,
        shareable: ShareableType::POSIX_FILE_DESCRIPTOR,
        location: Location {
            kind: LocationType::DEVICE,
            id: 0,
        },
        ..AllocationProperties::default()
    };
    let creation = arguments![1_u8, allocation, 2_usize << 20, 1_u8, properties, 0_u64];
    exporter.call(calls::cuMemCreate, creation).unwrap();
    let ticket = exporter.ask(calls::margayExportAllocation, arguments![allocation, 0_u64]);
    let fd = exporter.control.export(ticket.unwrap()).unwrap();
    let ticket = friend.control.import(fd.as_fd()).unwrap();
    assert!(
        friend
            .call(calls::margayImportAllocation, arguments![ticket])
            .is_ok()
    );
    assert!(stranger.control.import(fd.as_fd()).is_err());
    assert!(friend.control.import(std::io::stderr().as_fd()).is_err());
    Ok(())
}

pub fn unmapped_memory_is_out_of_reach() -> Result<()> {
    let node = node(&[])?;
    let mut copier = Copier::new(&options(&node, node.address()));
    copier.round_trip();
    let (host, device, control) = (copier.host, copier.device, &copier.client.control);
    assert!(control.unmap(host, 4096).is_err());
    control.unmap(host, super::LEN as u64).unwrap();
    let before = copier.contents();
    assert!(!copier.copy(host, device + 1, 4096));
    assert!(copier.contents() == before);
    Ok(())
}

pub fn a_relay_and_its_worker_end_with_their_client() -> Result<()> {
    let node = node(&[])?;
    let mut client = client(&options(&node, node.address()));
    client.send(calls::margayNextCallback.number, &[]);
    drop(client.control);
    await_end(&client.worker);
    super::faults::await_no_worker(&node)
}
