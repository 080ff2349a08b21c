//! Every way for a link to fail is an error at both ends, and frees the worker.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, RwLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use margay_abi::Context;
use margay_fabric::Proxy;
use margay_fabric::link::SILENCE_LIMIT;
use margay_tests::{RemoteNode, Result};
use margay_wire::calls;
use rustix::process::{Pid, Signal, kill_process};

use super::{Copier, LEN, node, options};
use crate::raw::{PATIENCE, arguments, await_end};

/// Waits until the node's last worker is dead, which is what frees its memory.
pub fn await_no_worker(node: &RemoteNode) -> Result<()> {
    let line = node.await_log(" serves ")?;
    let id = line.split(' ').nth(2).unwrap();
    // A dead process has no program, even if nobody has yet reaped it.
    let (program, deadline) = (
        Path::new("/proc").join(id).join("exe"),
        Instant::now() + PATIENCE,
    );
    while program.exists() {
        assert!(Instant::now() < deadline, "the worker goes on");
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

fn signal(id: u32, signal: Signal) {
    kill_process(Pid::from_raw(id.cast_signed()).unwrap(), signal).unwrap();
}

/// What a proxy's tap does once a mebibyte has crossed the data connections.
fn midway(
    node: &RemoteNode,
    mischief: impl Fn(usize, &mut [u8]) + Send + Sync + 'static,
) -> (Proxy, Copier) {
    let carried = AtomicUsize::new(0);
    let proxy = Proxy::tapped(node.address(), Duration::ZERO, move |connection, piece| {
        let len = if connection == 0 { 0 } else { piece.len() };
        if carried.fetch_add(len, Ordering::Relaxed) > 1 << 20 {
            mischief(connection, piece);
        }
    });
    let proxy = proxy.unwrap();
    let copier = Copier::new(&options(node, proxy.address()));
    (proxy, copier)
}

pub fn a_link_that_closes_mid_copy_fails_the_copy() -> Result<()> {
    for is_upload in [true, false] {
        let (node, gate) = (node(&[])?, Arc::new(RwLock::new(())));
        let (_closed, (sender, is_midway)) = (gate.write().unwrap(), mpsc::channel());
        let behind = Arc::clone(&gate);
        let (proxy, mut copier) = midway(&node, move |_, _| {
            let _ = sender.send(());
            drop(behind.read());
        });
        let position = match is_upload {
            true => copier.start_copy(copier.device, copier.host, LEN),
            false => copier.start_copy(copier.host, copier.device, LEN),
        };
        is_midway.recv_timeout(PATIENCE).unwrap();
        drop(proxy);
        assert_eq!(copier.client.receive(position), None);
        await_end(&copier.client.worker);
        await_no_worker(&node)?;
    }
    Ok(())
}

pub fn a_changed_byte_fails_the_copy() -> Result<()> {
    let node = node(&[])?;
    let (_proxy, mut copier) = midway(&node, |_, piece| {
        // Only the data is as long as this.
        if let Some(byte) = piece.get_mut(1000) {
            *byte ^= 1;
        }
    });
    assert!(!copier.copy(copier.device, copier.host, LEN));
    node.await_log("TLS failed")?;
    await_no_worker(&node)
}

pub fn a_killed_node_or_worker_ends_the_client() -> Result<()> {
    for is_node in [true, false] {
        let node = node(&[])?;
        let copier = Copier::new(&options(&node, node.address()));
        let line = node.await_log(" serves ")?;
        let worker = line.split(' ').nth(2).unwrap().parse().unwrap();
        signal(if is_node { node.id() } else { worker }, Signal::KILL);
        await_end(&copier.client.worker);
        await_no_worker(&node)?;
    }
    Ok(())
}

/// Each case takes as long as silence is borne, so they run side by side.
pub fn silence_ends_a_link_unless_it_is_idle_or_paused() -> Result<()> {
    let cases: [fn() -> Result<()>; _] = [
        || a_link_goes_dark_mid_copy(|_| true),
        || a_link_goes_dark_mid_copy(|connection| connection != 0),
        a_link_goes_dark_while_idle,
        a_node_freezes,
        a_relay_freezes,
        || a_link_outlasts_the_limit(false),
        || a_link_outlasts_the_limit(true),
    ];
    let threads = cases.map(thread::spawn);
    threads
        .into_iter()
        .try_for_each(|case| case.join().unwrap())
}

fn a_link_goes_dark_mid_copy(is_dark: fn(usize) -> bool) -> Result<()> {
    let (node, gate) = (node(&[])?, Arc::new(RwLock::new(())));
    let (_closed, behind) = (gate.write().unwrap(), Arc::clone(&gate));
    let (_proxy, mut copier) = midway(&node, move |connection, _| {
        if is_dark(connection) {
            drop(behind.read());
        }
    });
    assert!(!copier.copy(copier.host, copier.device, LEN));
    node.await_log("has stopped answering")?;
    await_no_worker(&node)
}

fn a_link_goes_dark_while_idle() -> Result<()> {
    let (node, gate) = (node(&[])?, Arc::new(RwLock::new(())));
    let behind = Arc::clone(&gate);
    let proxy = Proxy::tapped(node.address(), Duration::ZERO, move |_, _| {
        drop(behind.read())
    });
    let proxy = proxy.unwrap();
    let copier = Copier::new(&options(&node, proxy.address()));
    let _closed = gate.write().unwrap();
    await_end(&copier.client.worker);
    await_no_worker(&node)
}

fn a_node_freezes() -> Result<()> {
    let node = node(&[])?;
    let copier = Copier::new(&options(&node, node.address()));
    signal(node.id(), Signal::STOP);
    await_end(&copier.client.worker);
    signal(node.id(), Signal::CONT);
    await_no_worker(&node)
}

fn a_relay_freezes() -> Result<()> {
    let node = node(&[])?;
    let copier = Copier::new(&options(&node, node.address()));
    signal(copier.client.worker.id(), Signal::STOP);
    await_no_worker(&node)?;
    signal(copier.client.worker.id(), Signal::CONT);
    await_end(&copier.client.worker);
    Ok(())
}

fn a_link_outlasts_the_limit(is_paused: bool) -> Result<()> {
    let node = node(&[])?;
    let mut copier = Copier::new(&options(&node, node.address()));
    let client = &mut copier.client;
    if is_paused {
        client.worker.pause(PATIENCE).unwrap();
    }
    let position = client.send(calls::cuCtxSynchronize_v2.number, arguments![Context::NULL]);
    thread::sleep(SILENCE_LIMIT + Duration::from_secs(1));
    if is_paused {
        assert!(!client.producer.is_answered(position));
        client.worker.resume().unwrap();
    }
    assert!(client.receive(position).is_some());
    copier.round_trip();
    Ok(())
}
