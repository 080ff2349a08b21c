//! What the operator sees and does.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use margay_abi::Status;
use margay_node::{Applicant, Node, Operator, Origin};
use rustix::process::{Signal, Uid, geteuid};

use crate::rig::{Host, assert_has, eventually, failed, passed};

const OUT_OF_MEMORY: i64 = Status::OUT_OF_MEMORY.0 as i64;
const LOST: i64 = Status::DEVICE_UNAVAILABLE.0 as i64;

#[test]
fn a_reload_changes_limits_and_drops_no_client() {
    let host = Host::new("[tenant.a]\nmemory = '512M'");
    let mut client = host.client("a");
    assert_eq!(
        [client.ask("allocate", 1), client.ask("allocate", 400)],
        [0, 0]
    );
    host.rewrite("\u{feff}[tenant.a]\r\nmemory = \"64 MiB\"\r\nweight = 5\r\n");
    passed(host.operate(&["reload"]));
    assert_eq!(
        [client.ask("total", 0), client.ask("allocate", 1)],
        [64, OUT_OF_MEMORY]
    );
    // Long enough for several measurements to find it past its new quota.
    thread::sleep(Duration::from_secs(1));
    assert_eq!([client.ask("free", 0), client.ask("work", 2)], [0, 0]);
    assert_eq!(host.tenant("a").gpus[0].weight, 5);
    host.rewrite("[tenant.a]\nmemory = '1G'");
    host.signal(Signal::HUP);
    eventually(|| client.ask("total", 0) == 1024);
}

#[test]
fn a_bad_file_is_refused_by_line_and_the_running_one_stays() {
    let host = Host::new("[defaults]\nmemory = '64M'");
    for (config, parts) in [
        (
            "[defaults]\n\nmemroy = '1G'",
            ["line 3", "did you mean `memory`?", "stays"],
        ),
        (
            "[defaults]\nmemory = '1G'\ngpus = [7]",
            ["line 3", "one of 0 (GPU-", "stays"],
        ),
    ] {
        host.rewrite(config);
        assert_has(&failed(host.operate(&["reload"])), &parts);
        assert_has(&host.log(), &parts);
        assert_has(
            &failed(
                host.command(&["node", "--check", "--gpu=cpu", "--config=node.toml"])
                    .current_dir(&host.folder)
                    .output()
                    .unwrap(),
            ),
            &parts[..2],
        );
    }
    assert_eq!(host.client("a").ask("total", 0), 64);
}

#[test]
fn ps_and_top_show_who_uses_what() {
    let host = Host::new("[tenant.alice]\nmemory = '1G'\nweight = 7");
    let mut client = host.client("alice");
    assert_eq!(
        [
            client.ask("allocate", 512),
            client.ask("work", 4),
            client.ask("allocate", 600)
        ],
        [0, 0, OUT_OF_MEMORY]
    );
    eventually(|| host.tenant("alice").gpus[0].errors == 1);
    let json: serde_json::Value =
        serde_json::from_str(&passed(host.operate(&["ps", "--json"]))).unwrap();
    let (alice, gpu) = (&json["tenants"][0], &json["gpus"][0]);
    assert_eq!(json["version"], 1);
    assert_eq!(alice["clients"][0]["origin"]["kind"], "run");
    assert_eq!(alice["gpus"][0]["uuid"], gpu["uuid"]);
    let figures =
        ["memory", "memory_limit", "refusals", "copied"].map(|name| alice["gpus"][0][name].clone());
    assert_eq!(figures, [512 << 20, 1 << 30, 1, 4]);
    let program = fs::read_link(format!("/proc/{}/exe", alice["clients"][0]["pid"])).unwrap();
    assert_has(&program.to_string_lossy(), &["tenant"]);
    let id = alice["clients"][0]["id"].to_string();
    assert_has(
        &passed(host.operate(&["ps"])),
        &["alice", "512M/1G", &id, gpu["uuid"].as_str().unwrap()],
    );
    let top = passed(host.operate(&["top", "-n", "2", "-d", "0.1"]));
    assert_eq!(top.matches("512M/1G").count(), 2, "{top}");
}

fn get(address: &str, path: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.1\r\nHost: {address}\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn metrics_are_on_loopback_and_carry_dcgms_labels_and_inert_names() {
    let host = Host::new("[node]\nmetrics = 0");
    eventually(|| host.log().contains("/metrics"));
    let log = host.log();
    let address = log
        .split("http://")
        .nth(1)
        .unwrap()
        .split('/')
        .next()
        .unwrap();
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    let mut client = host.client(r#"a"} 1 \"#);
    assert_eq!(client.ask("allocate", 8), 0);
    // One that never finishes its request holds up no other.
    let _idle = TcpStream::connect(address).unwrap();
    let uuid = host.survey().gpus[0].gpu.uuid;
    let memory = format!(
        "\nmargay_memory_bytes{{tenant=\"a\\\"}} 1 \\\\\",gpu=\"0\",UUID=\"{uuid}\"}} 8388608\n"
    );
    assert_has(
        &get(address, "/metrics"),
        &[
            "200 OK",
            &memory,
            "# TYPE margay_gpu_seconds_total counter\n",
        ],
    );
    assert_has(&get(address, "/"), &["404"]);
    let refusal = host.try_client("a\x1b[2J\nb", &[]).unwrap_err();
    assert!(refusal.contains("no control") && !(refusal + &host.log()).contains('\x1b'));
}

#[test]
fn an_eviction_ends_only_whom_it_names() {
    let host = Host::new("");
    let mut first = host.client("a");
    let id = host.tenant("a").clients[0].id.to_string();
    let (mut second, mut bystander) = (host.client("a"), host.client("b"));
    assert_eq!(passed(host.operate(&["evict", &id])), "Evicted 1 client.\n");
    assert_eq!([first.ask("allocate", 1), second.ask("work", 1)], [LOST, 0]);
    passed(host.operate(&["evict", "a"]));
    assert_eq!(
        [second.ask("allocate", 1), bystander.ask("work", 1)],
        [LOST, 0]
    );
    assert_has(
        &failed(host.operate(&["evict", "nobody"])),
        &["no tenant \"nobody\"", "margay ps"],
    );
}

#[test]
fn a_drain_refuses_new_clients_and_waits_for_the_rest() {
    let host = Host::new("");
    let mut client = host.client("a");
    let mut drain = host.command(&["drain"]).spawn().unwrap();
    eventually(|| host.survey().draining);
    assert_has(&host.try_client("b", &[]).unwrap_err(), &["draining"]);
    assert_eq!(
        (client.ask("work", 1), drain.try_wait().unwrap()),
        (0, None)
    );
    drop(client);
    assert!(drain.wait().unwrap().success());
    passed(host.operate(&["drain", "--undo"]));
    let mut client = host.client("b");
    passed(host.operate(&["drain", "--evict-after", "0.1"]));
    assert_eq!(client.ask("allocate", 1), LOST);
}

#[test]
fn a_stopped_node_ends_its_clients_and_leaves_no_socket_or_folder() {
    let mut host = Host::new("");
    let mut client = host.client("a");
    assert_eq!(host.stop(), ["log", "node.lock", "node.toml"]);
    eventually(|| client.ask("allocate", 1) == LOST);
}

#[test]
fn only_the_operator_can_use_the_control_socket() {
    let host = Host::new("[tenant.alice]\nuid = 1000\n[tenant.nobody]\nuid = 65534");
    let control = host.folder.path().join("node.control");
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!([mode(&control), mode(&host.socket())], [0o600, 0o660]);
    if !geteuid().is_root() {
        return eprintln!("only root can try the rest, as another user");
    }
    for path in [host.folder.path(), &control, &host.socket()] {
        fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
    }
    let socket = host.socket();
    let as_nobody = thread::spawn(move || {
        rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
        assert_has(
            &Operator::of(&socket).survey().unwrap_err().to_string(),
            &["only root"],
        );
        let claim = |name| Node::connect(&socket, Applicant::new(name, Origin::Vm));
        assert_has(&claim("alice").unwrap_err().to_string(), &["another user"]);
        // It may not signal its worker, and can end it all the same.
        let (worker, _control) = claim("nobody")
            .unwrap()
            .admit_tenant()
            .unwrap()
            .start_worker()
            .unwrap();
        worker.id()
    });
    assert_eq!(state_of(as_nobody.join().unwrap()), None);
}

/// The letter for a process's state, unless it is gone.
fn state_of(pid: u32) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

#[test]
fn a_backend_pauses_its_workers_through_the_node_and_outlives_a_restart() {
    let mut host = Host::new("");
    let node = Node::connect(&host.socket(), Applicant::new("vm", Origin::Vm)).unwrap();
    let tenant = node.admit_tenant().unwrap();
    let (worker, _control) = tenant.start_worker().unwrap();
    worker.pause(Duration::from_secs(60)).unwrap();
    assert_eq!(
        (state_of(worker.id()), host.tenant("vm").clients[0].paused),
        (Some('T'), true)
    );
    worker.resume().unwrap();
    assert_ne!(state_of(worker.id()), Some('T'));
    host.kill_and_restart();
    eventually(|| matches!(state_of(worker.id()), None | Some('Z')));
    let (worker, _control) = tenant.start_worker().unwrap();
    passed(host.operate(&["evict", "vm"]));
    assert_eq!(worker.end_reason(), Some("the node's operator evicted it"));
}
