//! Launches under competition. How well shares follow weights is for `margay bench --shares`.

use crate::rig::{Client, Host, assert_has, eventually, margay, passed};

fn work_together(clients: &mut [&mut Client], launches: u64) {
    clients
        .iter_mut()
        .for_each(|client| client.tell("work", launches));
    assert!(clients.iter_mut().all(|client| client.answer() == Some(0)));
}

#[test]
fn a_lone_tenants_launches_are_neither_timed_nor_held_back() {
    let host = Host::new("");
    let (mut first, mut second) = (host.client("a"), host.client("a"));
    work_together(&mut [&mut first, &mut second], 200);
    let used = &host.tenant("a").gpus[0];
    // Each has also launched once into a capture.
    assert_eq!(
        (used.launches, used.timed_launches, used.gated_seconds),
        (402, 0, 0.0)
    );
    // Its time comes from NVML.
    eventually(|| first.ask("work", 50) == 0 && host.tenant("a").gpus[0].gpu_seconds > 0.0);
}

#[test]
fn rivals_are_timed_and_take_turns_and_get_right_answers() {
    let host = Host::new("[tenant.heavy]\nweight = 3");
    let (mut light, mut heavy) = (host.client("light"), host.client("heavy"));
    eventually(|| {
        work_together(&mut [&mut light, &mut heavy], 500);
        let uses = ["light", "heavy"].map(|name| host.tenant(name).gpus.remove(0));
        uses.iter().all(|used| {
            used.timed_launches > 0 && used.gated_seconds > 0.0 && used.gpu_seconds > 0.0
        })
    });
    // The events that timed them end with their context.
    assert_eq!(light.ask("reset", 0), 0);
    work_together(&mut [&mut light, &mut heavy], 100);
}

#[test]
fn launches_that_wait_for_their_own_program_stop_neither_it_nor_its_rival() {
    let host = Host::new("");
    let (mut waiter, mut rival) = (host.client("a"), host.client("b"));
    rival.tell("work", 3000);
    eventually(|| host.tenant("b").gpus[0].launches > 0);
    assert_eq!(waiter.ask("hold", 200), 0);
    assert_eq!(rival.answer(), Some(0));
}

#[test]
#[ignore = "it keeps every core busy for twenty seconds"]
fn the_benchmark_of_shares_runs() {
    let report = passed(
        margay()
            .args(["bench", "--shares", "--quick", "--gpu=cpu"])
            .output()
            .unwrap(),
    );
    assert_has(&report, &["Ratio"]);
    assert_eq!(
        report.lines().filter(|line| line.ends_with('%')).count(),
        4,
        "{report}"
    );
}
