//! A real worker on the CPU device, under a client that breaks the rules.

use std::os::fd::AsFd;
use std::time::Duration;
use std::{fs, thread};

use margay_abi::*;
use margay_node::{GpuSpec, Installation, Node};
use margay_tests::{Dist, Result};
use margay_wire::calls::{self, BITMAP_LEN};
use margay_wire::codec::{Message, Reader};
use margay_wire::command::ReplyHeader;
use margay_wire::handshake::Answer;
use margay_wire::messages::LinearCopy;
use margay_wire::queue::QUEUE_LEN;
use rustix::process::{Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid};

use crate::log::{is_dismissal, last_words};
use crate::raw::{Bystander, PATIENCE, RawClient, arguments, node, stranger, window};

fn client() -> Result<RawClient> {
    Ok(RawClient::new(&node()?.admit_tenant().unwrap()))
}

pub fn a_peer_can_ask_which_calls_exist() -> Result<()> {
    let mut client = client()?;
    let bitmap = client
        .call(calls::margayKnownCalls, arguments![BITMAP_LEN])
        .unwrap();
    assert!(
        calls::ALL
            .iter()
            .map(|call| call.bit())
            .all(|(index, bit)| bitmap[index] & bit != 0)
    );
    assert_eq!(
        bitmap
            .iter()
            .map(|byte| byte.count_ones() as usize)
            .sum::<usize>(),
        calls::ALL.len()
    );

    let position = client.send(u16::MAX, b"from a newer guest");
    let refusal = ReplyHeader {
        status: Status::NOT_SUPPORTED,
        flags: ReplyHeader::UNKNOWN_CALL,
    };
    assert_eq!(client.receive(position), Some((refusal, Vec::new())));
    assert!(window().device().contains(&client.allocate()));
    Ok(())
}

pub fn another_protocol_version_is_refused_with_the_cure() -> Result<()> {
    let (_worker, control) = node()?.admit_tenant().unwrap().start_worker().unwrap();
    let answer =
        Answer::decode(&mut Reader::new(&control.hello(b"MRGY\x63\0\0\0").unwrap())).unwrap();
    let Answer::Refused { status, reason } = answer else {
        panic!("it was welcomed")
    };
    assert_eq!(status, Status::SYSTEM_DRIVER_MISMATCH);
    assert!(
        reason.contains("version 99") && reason.contains("upgrade Margay on the host"),
        "{reason}"
    );
    Ok(())
}

pub fn a_malformed_command_ends_only_its_client() -> Result<()> {
    let tenant = node()?.admit_tenant().unwrap();
    let mut bystander = Bystander::among(&tenant);
    let address = window().device().start;
    for (call, arguments) in [
        (calls::cuMemAlloc_v2, arguments![1_u8]),
        (calls::cuMemAlloc_v2, arguments![2_u8, 8_usize]),
        (calls::cuMemAlloc_v2, arguments![1_u8, 8_usize, 0_u8]),
        // More bytes are claimed than there are, in the list and then beside it.
        (calls::margayUpload, arguments![address, usize::MAX]),
        (
            calls::margayUpload,
            arguments![address, 1_usize, 0_u8, 4096_usize, Stream::LEGACY, 1_u32],
        ),
        // The id is not one that a client may make.
        (calls::cuEventCreate, arguments![1_u8, 0x1234_u64, 0_u32]),
    ] {
        let mut client = RawClient::new(&tenant);
        let position = client.send(call.number, arguments);
        assert_eq!(client.receive(position), None, "{}", call.name);
        assert!(is_dismissal(&last_words(&client.worker)), "{}", call.name);
    }
    bystander.assert_unharmed();
    Ok(())
}

/// Each call gets a few bytes of ones, which is too little for most, and absurd for the rest.
pub fn no_truncated_command_crashes_a_worker() -> Result<()> {
    let node = node()?;
    let mut client = RawClient::new(&stranger(&node));
    for call in calls::ALL {
        let position = client.send(call.number, &[1; 17][..1 + usize::from(call.number) % 17]);
        if client.receive(position).is_none() {
            assert!(is_dismissal(&last_words(&client.worker)), "{}", call.name);
            client = RawClient::new(&stranger(&node));
        }
    }
    Ok(())
}

/// The counting driver has no memsets, so one that reaches it is "not supported".
pub fn no_driver_sees_a_memset_that_passes_the_last_address() -> Result<()> {
    let installation = Installation::of(Dist::find()?.margay());
    let driver = GpuSpec::Driver(installation.counting_driver());
    let node = Node::with_installation(installation, &[driver]).unwrap();
    let mut client = RawClient::new(&stranger(&node));
    let destination = client.allocate();
    for (height, expected) in [(2, Status::NOT_SUPPORTED), (1 << 60, Status::INVALID_VALUE)] {
        let fill = MemsetNodeParams {
            destination,
            pitch: 64,
            value: 0,
            element_size: 1,
            width: 1,
            height,
        };
        let (node, owner) = (GraphNode::NULL, Context::NULL);
        for (call, arguments) in [
            (calls::margayFill, arguments![fill, Stream::LEGACY, 0_u32]),
            (
                calls::cuGraphMemsetNodeSetParams,
                arguments![node, 1_u8, fill],
            ),
            (
                calls::cuGraphNodeSetParams,
                arguments![node, 1_u8, NodeType::MEMSET, fill, owner],
            ),
        ] {
            assert_eq!(client.call(call, arguments), Err(expected), "{}", call.name);
        }
    }
    Ok(())
}

pub fn the_workers_own_memory_cannot_be_named() -> Result<()> {
    let mut client = client()?;
    let maps = fs::read_to_string(format!("/proc/{}/maps", client.worker.id())).unwrap();
    let stack = maps.lines().find(|line| line.ends_with("[stack]")).unwrap();
    let private = u64::from_str_radix(stack.split('-').next().unwrap(), 16).unwrap();
    let (device, shared) = (client.allocate(), window().host().start + QUEUE_LEN as u64);

    let mut copy_from = |source, len| {
        let copy = LinearCopy {
            destination: device,
            source,
            len,
            blocking: 1,
            ..LinearCopy::default()
        };
        let linear = client
            .call(calls::margayCopy, arguments![copy, Stream::LEGACY])
            .map(drop);
        let boxes = [MemoryType::HOST, MemoryType::UNIFIED].map(|memory| {
            let side = |memory, address| CopySide {
                memory,
                host: HostPtr::at(address),
                device: address,
                pitch: len,
                height: 1,
                ..CopySide::default()
            };
            let copy = Memcpy3D {
                source: side(memory, source),
                destination: side(MemoryType::DEVICE, device),
                width: len,
                height: 1,
                depth: 1,
            };
            client
                .call(
                    calls::margayCopyBox,
                    arguments![copy, Stream::LEGACY, 1_u32],
                )
                .map(drop)
        });
        [linear, boxes[0], boxes[1]]
    };
    let refused = Err(Status::INVALID_VALUE);
    assert_eq!(copy_from(shared, 4096), [Ok(()), Ok(()), refused]);
    assert_eq!(copy_from(shared + 1, 4096), [refused; 3]);
    assert_eq!(copy_from(private, 8), [refused; 3]);
    assert_eq!(
        client
            .call(calls::margayPin, arguments![private, 4096_usize])
            .map(drop),
        refused
    );
    assert_eq!(
        client
            .call(calls::margayReadManaged, arguments![8_usize, private])
            .map(drop),
        refused
    );
    assert_eq!(
        client.call(calls::cuStreamQuery, arguments![private]),
        Err(Status::INVALID_HANDLE)
    );
    Ok(())
}

pub fn an_ipc_handle_opens_only_within_its_tenant() -> Result<()> {
    let node = node()?;
    let (ours, theirs) = (node.admit_tenant().unwrap(), node.admit_tenant().unwrap());
    let mut exporter = RawClient::new(&ours);
    let address = exporter.allocate();
    let handle: IpcMemHandle = exporter
        .ask(calls::cuIpcGetMemHandle, arguments![1_u8, address])
        .unwrap();
    let open = |tenant| {
        RawClient::new(tenant)
            .call(
                calls::cuIpcOpenMemHandle_v2,
                arguments![1_u8, handle, 1_u32],
            )
            .map(drop)
    };
    assert_eq!(
        (open(&ours), open(&theirs)),
        (Ok(()), Err(Status::INVALID_HANDLE))
    );
    Ok(())
}

pub fn registered_memory_is_not_let_go() -> Result<()> {
    let mut client = client()?;
    let page = window().host().start + QUEUE_LEN as u64;
    client
        .call(calls::margayPin, arguments![page, 4096_usize])
        .unwrap();
    assert!(client.control.unmap(page, 4096).is_err());
    client.call(calls::margayUnpin, arguments![page]).unwrap();
    client.control.unmap(page, 4096).unwrap();
    assert_eq!(
        client.call(calls::margayPin, arguments![page, 4096_usize]),
        Err(Status::INVALID_VALUE)
    );
    Ok(())
}

pub fn a_paused_worker_starts_nothing() -> Result<()> {
    let mut client = client()?;
    client.worker.pause(PATIENCE).unwrap();
    let position = client.send(calls::cuCtxSynchronize_v2.number, arguments![Context::NULL]);
    thread::sleep(Duration::from_millis(100));
    assert!(!client.producer.is_answered(position));
    client.worker.resume().unwrap();
    assert_eq!(
        client.receive(position),
        Some((ReplyHeader::default(), Vec::new()))
    );
    Ok(())
}

pub fn a_worker_ends_with_its_client() -> Result<()> {
    let mut client = client()?;
    // The queue's thread is left blocked in a call.
    client.send(calls::margayNextCallback.number, &[]);
    drop(client.control);
    assert_eq!(last_words(&client.worker), [""; 0]);
    assert_eq!(client.worker.exit_code(), Some(0));
    Ok(())
}

pub fn a_worker_is_confined() -> Result<()> {
    let client = client()?;
    let process = format!("/proc/{}", client.worker.id());
    for thread in fs::read_dir(format!("{process}/task")).unwrap().flatten() {
        let status = fs::read_to_string(thread.path().join("status")).unwrap();
        for line in ["CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
            assert!(status.contains(line), "{status}");
        }
    }
    for name in ["user", "mnt", "ipc", "net", "uts"] {
        let of = |process| fs::read_link(format!("{process}/ns/{name}")).unwrap();
        assert_ne!(of(&*process), of("/proc/self"));
    }
    let has = |path| fs::exists(format!("{process}/root/{path}")).unwrap();
    assert!(has("dev/null") && !has("etc/passwd") && !has("dev/shm"));
    Ok(())
}

pub fn a_frozen_worker_misses_its_pause_and_can_be_ended() -> Result<()> {
    let tenant = node()?.admit_tenant().unwrap();
    let (mut bystander, mut client) = (Bystander::among(&tenant), RawClient::new(&tenant));
    pidfd_send_signal(&client.worker, Signal::STOP).unwrap();
    let stopped = WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT;
    waitid(WaitId::PidFd(client.worker.as_fd()), stopped).unwrap();
    let position = client.send(calls::cuCtxSynchronize_v2.number, arguments![Context::NULL]);
    bystander.assert_unharmed();
    assert!(client.worker.pause(Duration::from_millis(100)).is_err());
    client.worker.kill();
    assert_eq!(client.receive(position), None);
    bystander.assert_unharmed();
    Ok(())
}

/// Neither in memory that it allocates, nor in the reply to a call that fails.
pub fn a_client_finds_no_bytes_of_an_earlier_one() -> Result<()> {
    const LEN: usize = 4096;
    let node = node()?;
    let download = |client: &mut RawClient, address: u64| {
        let arguments = arguments![LEN, address, Stream::LEGACY, 1_u32];
        let position = client.send(calls::margayDownload.number, arguments);
        client.receive(position).unwrap()
    };
    for _ in 0..3 {
        let mut client = RawClient::new(&stranger(&node));
        let address = client.allocate();
        assert_eq!(download(&mut client, address).1, [0; LEN]);
        let upload = arguments![address, LEN, [0xa5_u8; LEN], LEN, Stream::LEGACY, 1_u32];
        client.call(calls::margayUpload, upload).unwrap();
        assert_eq!(download(&mut client, address).1, [0xa5; LEN]);
        client
            .call(calls::cuMemFree_v2, arguments![address])
            .unwrap();
        let (reply, results) = download(&mut client, address);
        assert_eq!((reply.status, results), (Status::INVALID_VALUE, Vec::new()));
    }
    Ok(())
}
