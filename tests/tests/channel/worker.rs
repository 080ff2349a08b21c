//! A real worker on the CPU device, under a client that breaks the rules.

use std::time::Duration;
use std::{fs, thread};

use margay_abi::*;
use margay_tests::Result;
use margay_wire::calls::{self, BITMAP_LEN};
use margay_wire::codec::{Message, Reader};
use margay_wire::command::ReplyHeader;
use margay_wire::handshake::Answer;
use margay_wire::messages::LinearCopy;
use margay_wire::queue::QUEUE_LEN;

use crate::raw::{PATIENCE, RawClient, arguments, exit_status, node, window};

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
    let mut bystander = RawClient::new(&tenant);
    let address = bystander.allocate();
    bystander
        .call(
            calls::margayUpload,
            arguments![address, 4_usize, *b"kept", 4_usize, Stream::LEGACY, 1_u32],
        )
        .unwrap();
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
        assert_eq!(exit_status(&client.worker), Some(1));
    }
    assert_eq!(
        bystander.ask(
            calls::margayDownload,
            arguments![4_usize, address, Stream::LEGACY, 1_u32]
        ),
        Ok(*b"kept")
    );
    Ok(())
}

/// Each call gets a few bytes of ones, which is too little for most, and absurd for the rest.
pub fn no_truncated_command_crashes_a_worker() -> Result<()> {
    let tenant = node()?.admit_tenant().unwrap();
    let mut client = RawClient::new(&tenant);
    for call in calls::ALL {
        let position = client.send(call.number, &[1; 17][..1 + usize::from(call.number) % 17]);
        if client.receive(position).is_none() {
            assert_eq!(exit_status(&client.worker), Some(1), "{}", call.name);
            client = RawClient::new(&tenant);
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
    assert_eq!(exit_status(&client.worker), Some(0));
    Ok(())
}
