//! What remote keys and tokens open. This runs inside a guest, and plays both ends of real links.

use std::net::{IpAddr, TcpListener};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use margay_control::sealed_file;
use margay_control::{Move, Mover, Socket};
use margay_fabric::keys::{Keys, NodeKeys};
use margay_fabric::link::{GatewayEnd, Grant, Moves, RelayEnd, rdma};
use margay_fabric::memory::Mapping;
use margay_fabric::regions::Regions;
use margay_fabric::{Setup, Tuning};
use margay_verbs::{Connection, Depths, Domain, Endpoint, Listener, Port};

const LEN: usize = 4096;
/// Any address in a client's window.
const ADDRESS: u64 = 0x4800_0000_0000;

fn link(here: IpAddr) -> (RelayEnd, GatewayEnd) {
    let (folder, tuning) = (Path::new("keys"), Tuning::default());
    let listener = TcpListener::bind((here, 0)).unwrap();
    thread::scope(|scope| {
        let gateway = scope.spawn(|| {
            let (socket, _) = listener.accept().unwrap();
            let mut setup = Setup::accept(socket, &NodeKeys::load(folder).unwrap()).unwrap();
            rdma::accept(&mut setup, tuning).unwrap()
        });
        let mut setup =
            Setup::connect(listener.local_addr().unwrap(), &Keys::load(folder).unwrap()).unwrap();
        (
            rdma::connect(&mut setup, tuning).unwrap(),
            gateway.join().unwrap(),
        )
    })
}

/// Has `gateway` write a page of `byte` with `grant`, and returns why it could not.
fn deliver(gateway: GatewayEnd, grant: Grant, byte: u8) -> Result<(), String> {
    let shape = Tuning::default().bounce();
    let file = sealed_file("bounce", shape.file_len() as u64).unwrap();
    rustix::io::pwrite(&file, &[byte; LEN], 0).unwrap();
    let mut regions = Regions::default();
    regions.insert(ADDRESS, LEN as u64, grant).unwrap();
    let (ours, theirs) = Socket::pair().unwrap();
    let moves = Moves::new(
        Mover::new(theirs),
        shape,
        file.as_fd(),
        Arc::new(regions.into()),
        Arc::default(),
    )
    .unwrap();
    let carrier = thread::spawn(move || gateway.carrier.run(&moves).to_string());

    let worker = Mover::new(ours);
    worker
        .send(Move {
            address: ADDRESS,
            offset: 0,
            len: LEN.try_into().unwrap(),
            to_client: 1,
        })
        .unwrap();
    let outcome = worker.receive();
    drop(worker);
    let reason = carrier.join().unwrap();
    outcome.map(drop).map_err(|_| reason)
}

fn a_key_opens_only_its_own_clients_live_memory(here: IpAddr) {
    let file = sealed_file("client", LEN as u64).unwrap();
    let memory = Mapping::of(file.as_fd(), 0, LEN).unwrap();
    let is_untouched = || {
        let mut bytes = [0; LEN];
        rustix::io::pread(&file, &mut bytes, 0).unwrap();
        bytes == [1; LEN]
    };
    let is_refused = |gateway, grant| {
        let reason = deliver(gateway, grant, 2).unwrap_err();
        assert!(
            reason.contains("remote access error") && is_untouched(),
            "{reason}"
        );
    };

    let (mut owner, gateway) = link(here);
    let grant = owner.exposure.expose(memory.span()).unwrap();
    deliver(gateway, grant, 1).unwrap();
    assert!(is_untouched());

    // By way of another client, while the owner lives and after it has closed.
    let (_other, gateway) = link(here);
    is_refused(gateway, grant);
    drop(owner);
    let (_other, gateway) = link(here);
    is_refused(gateway, grant);

    let (mut owner, gateway) = link(here);
    let grant = owner.exposure.expose(memory.span()).unwrap();
    owner.exposure.withdraw(memory.span()).unwrap();
    is_refused(gateway, grant);
}

fn a_caller_without_the_token_is_rejected(port: &Port) {
    let (token, answer, deadline) = ([7; 16], [8; 16], Instant::now() + Duration::from_secs(60));
    let (listener, domain) = (Listener::new(port).unwrap(), Domain::new(port, 16).unwrap());
    let connection = |endpoint| {
        Connection::new(
            endpoint,
            &domain,
            Depths {
                send: 1,
                receive: 1,
            },
        )
        .unwrap()
    };
    let call = |token| {
        let endpoint = Endpoint::resolve(port, listener.address(), deadline).unwrap();
        connection(endpoint).connect(&token, deadline)
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            let taken = connection(listener.await_caller(&token, deadline).unwrap());
            taken.accept(&answer, deadline).unwrap();
        });
        assert!(call([0; 16]).unwrap_err().to_string().contains("REJECTED"));
        assert_eq!(call(token).unwrap(), answer);
    });
}

/// Panics if anything opens that should not.
pub fn check() {
    let port = Port::all().unwrap().remove(0);
    a_key_opens_only_its_own_clients_live_memory(port.address());
    a_caller_without_the_token_is_rejected(&port);
}
