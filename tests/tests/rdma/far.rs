//! Far memory and direct copies, with one more node in each guest.

use margay_tests::soft_roce::NODE;
use margay_tests::{Job, Result, far};

use crate::SLOW;
use crate::rig::{Rig, ensure};

const CLIENT: &str = "192.0.2.2";
const MEBIBYTES: u64 = 3;

/// The round goes from the client to one memory node, to another, to the rig's GPU, to a GPU beside
/// the first memory node, and back through that.
pub fn bytes_between_nodes_go_one_sided(rig: &mut Rig) -> Result<()> {
    let program = far::build("far/scenes.cpp")?;
    let [first, second] = [format!("{CLIENT}:7452"), format!("{NODE}:7452")];
    let start = |address: &str, name: &str, gpus: &str| {
        format!(
            "MARGAY_LOG=info setsid margay node --listen={address} --keys=keys --socket=/run/{name} \
             --lend-memory=64MiB {gpus} >{name}.log 2>&1 & echo $! >/run/lender"
        )
    };
    let gpus = "--gpu=cpu --gpu=cpu";
    rig.pair.client.sh(&start(&first, "first", gpus))?;
    rig.pair.node.sh(&start(&second, "second", "--gpu=none"))?;
    for log in ["first.log", "second.log"] {
        rig.await_text(log, |text| text.contains("listens at"))?;
    }
    let run = [
        "margay run".to_owned(),
        format!("--keys={}", rig.pair.folder().join("keys").display()),
        format!("--gpu=rdma://{NODE}/0 --gpu=rdma://{first}/1"),
        format!("--far=rdma://{first} --far=rdma://{second} --"),
    ];
    let job = Job::new(program)
        .args(["makes_a_round"])
        .behind(run.join(" ").split(' '))
        .env("FAR_1", &first)
        .env("FAR_2", &second)
        .env("ROUND_MIB", &MEBIBYTES.to_string())
        .timeout(SLOW);
    let outcome = rig.pair.client.run(&job)?.passed()?;
    ensure(outcome.stderr.is_empty(), &outcome.to_string())?;

    let len = MEBIBYTES << 20;
    for (log, peer, [read, written]) in [
        ("second.log", &first, [len, 0]),
        ("node.log", &second, [len, 0]),
        ("node.log", &first, [0, len]),
        ("first.log", &first, [0, len]),
    ] {
        rig.await_text(log, |text| {
            text.contains(&format!("://{peer} read")) && text.ends_with('\n')
        })?;
        let line = format!("rdma://{peer} read {read} bytes and wrote {written}\n");
        ensure(rig.read(log).contains(&line), &rig.read(log))?;
    }
    ensure(
        rig.await_ends(1)? == [[0; 2]; 2],
        "the client's link carried a copy",
    )?;
    rig.pair.on_both("kill $(cat /run/lender)")
}
