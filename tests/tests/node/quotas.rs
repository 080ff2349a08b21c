//! Device memory, pinned memory and clients.

use margay_abi::Status;

use crate::rig::{Host, assert_has, eventually, margay, run_cases};

const OUT_OF_MEMORY: i64 = Status::OUT_OF_MEMORY.0 as i64;
const LOST: i64 = Status::DEVICE_UNAVAILABLE.0 as i64;

#[test]
fn the_memory_quota_holds_on_every_route_and_across_processes() {
    let cases = [
        "every_route_is_charged_and_refunded",
        "a_stream_reuses_what_it_has_just_freed",
        "the_quota_is_the_total",
        "a_context_takes_its_charges_with_it",
        "the_quota_spans_processes_and_a_killed_one_is_refunded",
        "racing_threads_never_get_more_than_the_quota",
    ];
    for case in cases {
        run_cases(margay().args(["run", "--gpu=cpu,memory=64M"]), &[case]);
    }
}

#[test]
fn pinned_memory_has_a_quota() {
    let host = Host::new("[defaults]\npinned = '8 MiB'");
    run_cases(&mut host.command(&["run"]), &["pinned_memory_has_a_quota"]);
}

#[test]
fn a_name_has_one_quota_which_a_tenant_can_lower_but_not_raise() {
    let host = Host::new("[defaults]\nmemory = '64M'\n[tenant.big]\nmemory = '128M'");
    let mut first = host.try_client("a", &["--gpu=cpu,memory=1G"]).unwrap();
    let mut modest = host.try_client("b", &["--gpu=cpu,memory=32M"]).unwrap();
    let (mut second, mut big) = (host.client("a"), host.client("big"));
    let totals = [&mut first, &mut modest, &mut big].map(|client| client.ask("total", 0));
    assert_eq!(totals, [64, 32, 128]);
    assert_eq!(first.ask("allocate", 40), 0);
    assert_eq!(second.ask("allocate", 40), OUT_OF_MEMORY);
    assert_eq!(big.ask("allocate", 128), 0);
    assert_has(&second.finish(), &["64 MiB of device memory"]);
}

#[test]
fn tenants_share_the_cpu_devices_memory_as_they_would_a_gpus() {
    let host = Host::with("", |node| {
        node.arg("--gpu=cpu").env("MARGAY_CPU_MEMORY", "100MiB")
    });
    let (mut first, mut second) = (host.client("a"), host.client("b"));
    assert_eq!(first.ask("allocate", 70), 0);
    assert_eq!(second.ask("room", 0), 30);
    assert_eq!(second.ask("allocate", 40), OUT_OF_MEMORY);
    drop(first);
    assert_eq!(second.ask("allocate", 100), 0);
}

#[test]
fn memory_that_no_worker_counts_is_measured_and_its_taker_is_ended() {
    let host = Host::new("[defaults]\nmemory = '64M'");
    let (mut greedy, mut sibling, mut bystander) =
        (host.client("a"), host.client("a"), host.client("b"));
    assert_eq!(sibling.ask("allocate", 16), 0);
    assert_eq!(greedy.ask("load", 32), 0);
    eventually(|| sibling.ask("room", 0) == 16);
    assert_eq!(sibling.ask("allocate", 17), OUT_OF_MEMORY);
    greedy.ask("load", 200);
    eventually(|| host.tenant("a").clients.len() == 1);
    assert_eq!(greedy.ask("allocate", 1), LOST);
    assert_has(
        &host.log(),
        &["a: ended worker", "248 MiB", "quota of 64 MiB"],
    );
    assert_eq!([sibling.ask("work", 3), bystander.ask("work", 3)], [0, 0]);
}

#[test]
fn a_client_past_the_limit_is_told_so_and_gets_in_once_another_ends() {
    let host = Host::new("[tenant.a]\nclients = 1");
    let first = host.client("a");
    assert_has(
        &host.try_client("a", &[]).unwrap_err(),
        &["limit of 1", "`clients`"],
    );
    assert_eq!(host.client("b").ask("work", 1), 0);
    assert_eq!(host.tenant("a").clients_refused, 1);
    drop(first);
    assert_eq!(host.client("a").ask("work", 1), 0);
}

#[test]
fn a_tenant_gets_only_its_gpus() {
    let config =
        "[node]\ngpus = ['cpu', 'cpu']\nadmit_unlisted = false\n[tenant.a]\ngpus = [1]\n[tenant.b]";
    let host = Host::with(config, |node| node);
    let mut client = host.client("a");
    assert_eq!(
        [client.ask("devices", 0), client.ask("allocate", 8)],
        [1, 0]
    );
    assert_eq!(host.client("b").ask("devices", 0), 2);
    let uses: Vec<_> = host
        .tenant("a")
        .gpus
        .iter()
        .map(|row| (row.gpu, row.memory))
        .collect();
    assert_eq!(uses, [(1, 8 << 20)]);
    assert_has(
        &host
            .try_client("a", &["--gpu=cpu", "--gpu=cpu"])
            .unwrap_err(),
        &["choose among 1 (GPU-"],
    );
    assert_has(
        &host.try_client("c", &[]).unwrap_err(),
        &["no tenant \"c\""],
    );
}

#[test]
fn new_memory_is_cleared_on_a_driver_that_leaves_it_dirty() {
    let dirty = |config| {
        Host::with(config, |node| {
            node.arg("--gpu=cpu").env("MARGAY_CPU_DIRTY", "1")
        })
    };
    let look = |host: &Host| run_cases(&mut host.command(&["run"]), &["look_into_new_memory"]);
    // Managed memory is the client's own.
    assert_eq!(look(&dirty("")).matches("dirty: ").count(), 8);
    let clearing = dirty("[node]\nclear_memory = true");
    assert_eq!(look(&clearing), "ok look_into_new_memory\n");
    run_cases(
        &mut clearing.command(&["run"]),
        &["a_graph_keeps_what_it_writes_to_new_memory"],
    );
}
