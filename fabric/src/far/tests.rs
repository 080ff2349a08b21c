//! Who can reach a store, and what a visitor finds there.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use margay_wire::far::{Peer, Place};
use tempfile::TempDir;

use super::host::Listing;
use super::store::Keeper;
use super::{Host, Introduction, Roads, Store, Way};
use crate::keys::{Authority, Keys, Name, NodeKeys, Role};
use crate::link::LinkError;
use crate::memory::Mapping;
use crate::opening::{Opening, Token};
use crate::{Setup, Transport};

const LEN: usize = 4096;

/// A node that serves only visits.
struct Rig {
    folder: TempDir,
    host: Arc<Host>,
    address: std::net::SocketAddr,
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

fn peer() -> Peer {
    Peer::lenders().next().unwrap()
}

impl Rig {
    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let authority = Authority::create(folder.path()).unwrap();
        authority.issue(Role::Client, &name("other")).unwrap();
        let keys = NodeKeys::load(folder.path()).unwrap();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let rig = Self {
            folder,
            host: Host::new(keys.clone(), true),
            address: listener.local_addr().unwrap(),
        };
        let host = Arc::clone(&rig.host);
        std::thread::spawn(move || {
            for socket in listener.incoming() {
                let (host, mut setup) = (
                    Arc::clone(&host),
                    Setup::accept(socket.unwrap(), &keys).unwrap(),
                );
                let Ok(Opening::Visit(calling)) = Opening::parse(&setup.receive().unwrap()) else {
                    panic!("no visit");
                };
                let visitor = setup.client_name();
                std::thread::spawn(move || host.receive(setup, visitor, &calling));
            }
        });
        rig
    }

    /// A store of the default client's, with a page of `byte`.
    fn store(&self, byte: u8) -> Listing {
        let keeper = Keeper::Lease(self.node("default"));
        let store = Store::new(name("default"), keeper);
        store.add(Arc::new(page(byte)), LEN, None).unwrap();
        self.host
            .list(store, (self.address, Transport::Tcp))
            .unwrap()
    }

    /// Another node's roads, on a client's behalf.
    fn node(&self, client: &str) -> Roads {
        self.host.roads(&name(client), Transport::Tcp)
    }

    fn client(&self, folder: &str) -> Roads {
        Roads::of_client(Keys::load(&self.folder.path().join(folder)).unwrap())
    }
}

fn page(byte: u8) -> Mapping {
    let page = Mapping::lent(LEN).unwrap();
    // SAFETY: the mapping is live, and nobody else has it.
    unsafe { page.span().bytes() }.fill(byte);
    page
}

/// The last byte of the page at an offset.
fn read(roads: &Roads, offset: u64) -> Result<u8, LinkError> {
    let page = page(0);
    roads.transfer(Place::memory(peer(), offset), page.span().into(), Way::Read)?;
    // SAFETY: as in `page`.
    Ok(unsafe { page.span().bytes() }[LEN - 1])
}

#[test]
fn an_introduction_opens_only_its_own_clients_store() {
    let rig = Rig::start();
    let (first, second) = (rig.store(1), rig.store(2));
    for stranger in [rig.node("other"), rig.client("clients/other")] {
        let refusal = stranger.connect(&first.introduction, peer(), peer());
        assert!(refusal.unwrap_err().contains("no such memory"));
    }
    for (roads, store, byte) in [
        (rig.node("default"), &first, 1),
        (rig.client("."), &second, 2),
    ] {
        roads.connect(&store.introduction, peer(), peer()).unwrap();
        assert_eq!(read(&roads, 0).unwrap(), byte);
        assert!(read(&roads, 1).is_err() && read(&roads, LEN as u64).is_err());
    }
}

#[test]
fn what_is_freed_is_refused_and_a_closed_store_is_lost() {
    let rig = Rig::start();
    let (listing, roads) = (rig.store(1), rig.node("default"));
    roads
        .connect(&listing.introduction, peer(), peer())
        .unwrap();
    listing.store.free(0).unwrap();
    let later = listing.store.add(Arc::new(page(2)), LEN, None).unwrap();
    let written = roads.transfer(Place::memory(peer(), 0), page(3).span().into(), Way::Write);
    assert!(written.is_err() && read(&roads, 0).is_err());
    assert_eq!(read(&roads, later).unwrap(), 2);
    drop(listing);
    assert!(read(&roads, later).is_err());
    assert!(roads.get(peer()).unwrap().check().is_err());
}

#[test]
fn nothing_is_dialled_but_what_a_node_of_the_cluster_has_signed() {
    let (rig, foreign) = (Rig::start(), Rig::start());
    let target = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let wish = Introduction {
        address: target.local_addr().unwrap(),
        transport: Transport::Tcp,
        token: Token::random(),
    };
    let seal = |rig: &Rig| {
        wish.seal(&NodeKeys::load(rig.folder.path()).unwrap())
            .unwrap()
    };
    let keys = Keys::load(rig.folder.path()).unwrap();
    let genuine = seal(&rig);
    assert_eq!(Introduction::open(&genuine, &keys).unwrap(), wish);

    let changed = (0..genuine.len()).step_by(31).map(|at| {
        let mut changed = genuine.clone();
        changed[at] ^= 1;
        changed
    });
    for sealed in changed.chain([seal(&foreign), Vec::new()]) {
        let refusal = rig.node("default").connect(&sealed, peer(), peer());
        assert!(
            refusal
                .unwrap_err()
                .contains("no node of this cluster signed")
        );
    }
    target.set_nonblocking(true).unwrap();
    assert!(target.accept().is_err());
}
