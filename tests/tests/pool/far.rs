//! Far memory on nodes that the pool chooses.

use margay_tests::far;

use crate::cluster::{Cluster, LONG_LEASE};
use crate::node::eventually;

#[test]
fn the_pool_gives_far_memory_where_there_is_room() {
    let cluster = Cluster::new(&[1], LONG_LEASE);
    let _lenders = ["m", "n"].map(|name| cluster.lender(name, "3MiB"));
    eventually(|| cluster.node_names().len() == 3);
    let mut run = cluster.run("job", "pool:1");
    run.arg("--far=pool")
        .arg(far::build("far/scenes.cpp").unwrap());
    let output = run.arg("takes_what_the_pool_has").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{said}");
    assert!(
        said.contains("3 nodes, 2 of them in reach and lending memory"),
        "{said}"
    );
}
