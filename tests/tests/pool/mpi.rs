//! NVIDIA's simpleMPI across two guests, each of which uses the other's GPU through the pool.

use std::fs;
use std::process::Command;
use std::time::Duration;

use margay_tests::soft_roce::{NODE, Pair};
use margay_tests::{Compiler, Job, etcd, samples};

use crate::node::{assert_has, passed};

const OTHER: &str = "192.0.2.2";
/// MPI's own messages go over TCP.
const UCX: &str = "UCX_TLS=tcp,self UCX_NET_DEVICES=eth0";
/// There Debian 12's MPICH hangs if one rank finalizes while another is still in an earlier call,
/// with or without Margay. Through MPI's profiling interface, this lets all leave those first.
const FINALIZE_TOGETHER: &str = "#include <mpi.h>
#include <unistd.h>
int MPI_Finalize(void) {
    PMPI_Barrier(MPI_COMM_WORLD);
    sleep(10);
    return PMPI_Finalize();
}";
/// Only a hang should reach this.
const PATIENCE: Duration = Duration::from_secs(900);

#[test]
#[ignore = "boots two guests, which run etcd and MPI in emulation"]
fn simple_mpi_runs_across_two_guests_over_tcp_and_soft_roce() {
    let sample = samples::find("simpleMPI").unwrap();
    let program = sample.build(Compiler::Margay).unwrap().join(sample.name);
    let pair = Pair::boot(1).unwrap();
    let (folder, keys) = (pair.folder(), pair.folder().join("keys"));
    fs::write(folder.join("finalize.c"), FINALIZE_TOGETHER).unwrap();
    let mut compile = Command::new("mpicc.mpich");
    compile.args(["-shared", "-fPIC", "finalize.c", "-o", "finalize.so"]);
    passed(compile.current_dir(folder).output().unwrap());
    let flags = etcd::make_keys(&keys, NODE, 2379).unwrap().join(" ");
    let config = format!("[node]\nkeys = \"keys\"\n[pool]\netcd = \"{NODE}\"\nlease = 600\n");
    fs::write(folder.join("pool.toml"), config).unwrap();
    let etcd = format!("setsid etcd --data-dir=/run/etcd {flags} >etcd.log 2>&1 &");
    pair.node.sh(&etcd).unwrap();
    for (guest, address) in [(&pair.node, NODE), (&pair.client, OTHER)] {
        let script = format!(
            "busybox hostname {address}
             MARGAY_LOG=info setsid margay node --config=pool.toml --listen={address} --gpu=cpu >{address}.log 2>&1 &
             until grep -qs 'in the pool as' {address}.log; do sleep 1; done"
        );
        guest
            .run(&Job::new("sh").args(["-ec", &script]).timeout(PATIENCE))
            .unwrap()
            .passed()
            .unwrap();
    }

    for (transport, logged) in [("tcp", "(tcp+tls "), ("rdma", "(rdma ")] {
        // Each rank must find RDMA by itself.
        let only = if transport == "tcp" {
            ",transport=tcp"
        } else {
            ""
        };
        let rank = |node| {
            let program = program.display();
            format!(
                "-n 1 margay run --config=pool.toml --gpu=pool:1,node={node}{only} env LD_PRELOAD=./finalize.so {program}"
            )
        };
        // The guests have no ssh, so mpiexec prints what to start on each.
        let launch = format!(
            "{UCX} setsid sh -c 'mpiexec.mpich -launcher manual \
             -localhost {NODE} -hosts {NODE},{OTHER} -genv MARGAY_NODE /none {} : {}; echo status $?' >{transport}.out 2>&1 &
             until grep -qs HYDRA_LAUNCH_END {transport}.out; do sleep 1; done",
            rank(OTHER),
            rank(NODE)
        );
        pair.node.sh(&launch).unwrap();
        let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap();
        let output = read(&format!("{transport}.out"));
        let mut proxies = output
            .lines()
            .filter_map(|line| line.strip_prefix("HYDRA_LAUNCH: "));
        let first = format!("setsid {} >/run/proxy.log 2>&1 &", proxies.next().unwrap());
        pair.node.sh(&first).unwrap();
        let second = Job::new("sh").args(["-c", proxies.next().unwrap()]);
        pair.client.run(&second.timeout(PATIENCE)).unwrap();
        pair.node
            .sh(&format!(
                "until grep -q ^status {transport}.out; do sleep 1; done"
            ))
            .unwrap();

        let output = read(&format!("{transport}.out"));
        assert_has(&output, &["Running on 2 nodes", "PASSED", "status 0"]);
        // It checks nothing itself. Its input is uniform between 0 and 1, so the mean root is 2/3.
        let mean = output
            .lines()
            .find_map(|line| line.strip_prefix("Average of square roots is: "));
        let mean: f64 = mean.unwrap().parse().unwrap();
        assert!((mean - 2.0 / 3.0).abs() < 0.005, "{output}");
        for (node, client) in [(NODE, OTHER), (OTHER, NODE)] {
            assert_has(
                &read(&format!("{node}.log")),
                &[&format!("{logged}{client}:")],
            );
        }
    }
    let ps = pair.client.sh("margay ps --config=pool.toml").unwrap();
    assert_has(&ps, &["Nodes: 2. GPUs: 2, ", "Claims: 0.", "tcp,rdma"]);
}
