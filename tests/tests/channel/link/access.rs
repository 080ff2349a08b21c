//! Whom a node serves, and what the others are told.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use margay_fabric::keys::{Authority, Role};
use margay_fabric::{Keys, RelayOptions, Setup};
use margay_tests::{Dist, Result};
use margay_wire::codec::{Message, Reader};
use margay_wire::handshake::Answer;

use super::{Copier, node, options, relay, relay_with_log};
use crate::raw::{PATIENCE, RawClient, await_end, hello};

#[track_caller]
fn assert_refused(options: &RelayOptions, hello: &[u8], cure: &str) {
    let (_relay, control) = relay(options);
    match Answer::decode(&mut Reader::new(&control.hello(hello).unwrap())).unwrap() {
        Answer::Refused { reason, .. } => assert!(reason.contains(cure), "{reason}"),
        Answer::Welcome => panic!("it was welcomed"),
    }
}

pub fn each_refusal_has_its_cure_and_starts_no_worker() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    fs::write(
        path("config"),
        "[node]\nadmit_unlisted = false\n[tenant.listed]\n",
    )
    .unwrap();
    let node = node(&["--config", path("config").to_str().unwrap()])?;
    let usual = options(&node, node.address());
    let with_keys = |keys| RelayOptions {
        keys,
        ..usual.clone()
    };
    let refused = |options: RelayOptions, cure| assert_refused(&options, &hello(), cure);

    refused(
        with_keys(path("absent")),
        "make a cluster's keys with `margay keys DIR`",
    );
    refused(usual.clone(), "add [tenant.\"default\"]");
    Authority::create(&path("other")).unwrap();
    refused(with_keys(path("other")), "is not a node's of this cluster");

    // Another cluster's client, who has this cluster's public certificate.
    let parts = |path| -> Vec<String> {
        let text = fs::read_to_string(path).unwrap();
        let parts = text.split_inclusive("-----END CERTIFICATE-----\n");
        parts.map(str::to_owned).collect()
    };
    let forged = path("other").join("client.pem");
    let (ours, mut theirs) = (parts(node.keys().join("client.pem")), parts(forged.clone()));
    theirs[1].clone_from(&ours[1]);
    fs::write(&forged, theirs.concat()).unwrap();
    refused(with_keys(path("other")), "refuses this client's credential");
    fs::copy(node.keys().join("node.pem"), &forged).unwrap();
    refused(with_keys(path("other")), "that credential is a node's");

    let name = "listed".parse().unwrap();
    let listed = Authority::open(&node.keys())
        .unwrap()
        .issue(Role::Client, &name);
    let listed = with_keys(listed.unwrap());
    let mut elsewhere = listed.clone();
    elsewhere
        .devices
        .push(margay_abi::Uuid { bytes: [7; 16] }.into());
    refused(elsewhere, "choose among");

    // A port that is ours, and at which nothing listens.
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let unused = TcpStream::connect(holder.local_addr().unwrap()).unwrap();
    refused(
        options(&node, unused.local_addr().unwrap()),
        "start `margay node --listen",
    );

    let open = |opening: &[u8]| {
        let mut setup = Setup::connect(node.address(), &Keys::load(&listed.keys).unwrap()).unwrap();
        setup.send(opening).unwrap();
        setup.receive().unwrap_err().to_string()
    };
    let version = open(b"MRGL\x63\0\0\0");
    assert!(version.contains("version 99") && version.contains("upgrade Margay on the node"));
    let stale_join = open(&[&b"MRGL\x01\0\0\0\x03\0\0\0"[..], &[9; 16]].concat());
    assert!(
        stale_join.contains("no link of this client's"),
        "{stale_join}"
    );
    assert!(!node.log()?.contains(" serves listed") && !node.log()?.contains(" serves default"));

    // The worker's own refusal comes through too.
    assert_refused(&listed, b"MRGY\x63\0\0\0", "upgrade Margay on the host");
    Copier::new(&listed).round_trip();
    node.await_log(" serves listed (tcp+tls 127.0.0.1:")
        .map(drop)
}

pub fn connections_that_say_nothing_keep_nobody_out() -> Result<()> {
    let node = node(&[])?;
    let connect = |_| TcpStream::connect(node.address()).unwrap();
    let mut idlers: Vec<_> = (0..300).map(connect).collect();
    Copier::new(&options(&node, node.address())).round_trip();
    idlers[299].write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    for index in [0, 299] {
        idlers[index].set_read_timeout(Some(PATIENCE)).unwrap();
        let said = idlers[index]
            .read(&mut [0; 64])
            .map_err(|error| error.kind());
        assert!(matches!(
            said,
            Ok(0) | Err(std::io::ErrorKind::ConnectionReset)
        ));
    }
    Ok(())
}

pub fn the_operator_sees_the_transport_and_an_evicted_client_is_told() -> Result<()> {
    let (node, log) = (node(&[])?, tempfile::NamedTempFile::new().unwrap());
    let options = options(&node, node.address());
    let (worker, control) = relay_with_log(&options, log.reopen().unwrap().into());
    let client = RawClient::of(worker, control);
    let margay = Dist::find()?.margay();
    let operate = |words: &[&str]| {
        let mut command = Command::new(&margay);
        let output = command
            .args(words)
            .arg("--node")
            .arg(node.socket())
            .output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    let listing = operate(&["ps"]);
    assert!(listing.contains("tcp+tls 127.0.0.1:"), "{listing}");
    operate(&["evict", "default"]);
    await_end(&client.worker);
    let said = fs::read_to_string(log.path()).unwrap();
    assert!(
        said.contains("the node ended this client") && said.contains("evict"),
        "{said}"
    );
    Ok(())
}

pub fn a_node_does_not_listen_without_keys() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let output = Command::new(Dist::find()?.margay())
        .args(["node", "--gpu", "cpu", "--listen", ":0", "--socket"])
        .arg(folder.path().join("node"))
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && said.contains("`margay keys DIR`"),
        "{said}"
    );
    Ok(())
}
