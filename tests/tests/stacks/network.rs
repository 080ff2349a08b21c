//! Programs with neither the module nor `margay run`, whose libraries reach a node by themselves.

use margay_tests::{Dist, Program, Result, Trial, trial};

use crate::lab::{Lab, assert_has, spell};

pub fn trials() -> Vec<Trial> {
    vec![
        trial("network::each_setting_names_gpus", each_setting_names_gpus),
        trial("network::processes_share_memory", processes_share_memory),
        trial("network::the_helper_is_unseen", the_helper_is_unseen),
        trial("network::mistakes_get_a_cure", mistakes_get_a_cure),
    ]
}

/// A node with two GPUs, and the start of a script that finds our libraries and its keys.
struct Cluster {
    lab: Lab,
    port: String,
    preface: String,
}

impl Cluster {
    fn start() -> Result<Self> {
        let lab = Lab::here()?;
        let node = lab.node(":0")?;
        let client = Program::new("guest/client.c").flags(["-cudart", "none"]);
        let (libraries, client) = (spell(Dist::find()?.libraries()), spell(client.build()?));
        lab.sh("mkdir margay; cp -r keys margay")?;
        Ok(Self {
            lab,
            port: node.rsplit(':').next().unwrap_or_default().to_owned(),
            preface: format!(
                "export LD_LIBRARY_PATH={libraries}; client={client}; gpu=tcp://{node}"
            ),
        })
    }

    fn sh(&self, script: &str) -> Result<String> {
        (self.lab).sh(&format!(
            "{}; port={}; exec 2>&1; {script}",
            self.preface, self.port
        ))
    }
}

fn each_setting_names_gpus() -> Result<()> {
    let cluster = Cluster::start()?;
    let uuids = |settings: &str| -> Result<Vec<String>> {
        let list = "margay smi --query-gpu=uuid --format=csv,noheader";
        // With no PATH, the library must find the `margay` that it was installed with.
        cluster.sh(&format!("{settings} PATH= $client works"))?;
        let said = cluster.sh(&format!("{settings} {list}"))?;
        Ok(said.lines().map(str::to_owned).collect())
    };
    let both = uuids(r#"MARGAY_GPUS="$gpu/0 $gpu/1,weight=2""#)?;
    assert!(both.len() == 2 && both[0] != both[1], "{both:?}");

    cluster.sh(r#"mv margay/keys margay/others
           printf 'version = 1\nkeys = "others"\ngpus = ["%s/1"]\n' $gpu >margay/guest.toml"#)?;
    assert_eq!(uuids("")?, both[1..]);
    assert_eq!(uuids("MARGAY_GPUS=$gpu/0 MARGAY_KEYS=keys")?, both[..1]);
    let rcuda = "RCUDA_DEVICE_COUNT=2 RCUDAPROTO=TCP \
        RCUDA_DEVICE_0=127.0.0.1@$port:1 RCUDA_DEVICE_1=127.0.0.1@$port";
    assert_eq!(uuids(rcuda)?, [&*both[1], &*both[0]]);
    assert_eq!(uuids(&format!("{rcuda} MARGAY_GPUS=$gpu/0"))?, both[..1]);
    Ok(())
}

fn processes_share_memory() -> Result<()> {
    let program = Program::new("driver/sharing.cpp").flags(["-cudart", "none"]);
    let script = format!(
        r#"MARGAY_TEST_REMOTE=1 MARGAY_GPUS="$gpu/0 $gpu/1" {}"#,
        spell(program.build()?)
    );
    Cluster::start()?.sh(&script).map(drop)
}

/// It is no child of the program's, keeps none of its descriptors, and ends with it.
fn the_helper_is_unseen() -> Result<()> {
    let said = Cluster::start()?.sh(
        r#"mkfifo said
           MARGAY_GPUS=$gpu/0 $client idles >said 2>errors 7>marker &
           read -r word <said; echo "$word, with children [$(cat /proc/$!/task/*/children)]"
           holders() { find /proc/[0-9]*/fd -lname "$PWD/$1" 2>/dev/null | cut -d/ -f3 | sort -u | wc -l; }
           echo "$(holders marker) has the marker, and $(holders errors) have standard error"
           kill -KILL $!
           while [ $(holders errors) != 0 ]; do sleep 0.1; done"#,
    )?;
    assert_has(&said, "ready, with children []");
    assert_has(&said, "1 has the marker, and 3 have standard error");
    Ok(())
}

fn mistakes_get_a_cure() -> Result<()> {
    let cluster = Cluster::start()?;
    for (settings, cure) in [
        ("MARGAY_GPUS=$gpu", "end it with /INDEX"),
        ("MARGAY_GPUS=$gpu/2", "not one of the GPUs"),
        ("MARGAY_GPUS=' '", "no GPU is named"),
        ("MARGAY_GPUS=$gpu/0 MARGAY_KEYS=none", "margay keys"),
        ("RCUDA_DEVICE_COUNT=1", "RCUDA_DEVICE_0 is not set"),
        (
            "mkdir alone; cp $LD_LIBRARY_PATH/libcuda.so.1 alone
             export LD_LIBRARY_PATH=$PWD/alone; MARGAY_GPUS=$gpu/0 PATH=/none",
            "put it on the PATH",
        ),
        ("echo 'version = 2' >margay/guest.toml;", "upgrade Margay"),
    ] {
        let said = cluster.sh(&format!("{settings} $client works || echo failed"))?;
        assert_has(&said, cure);
        assert_has(&said, "failed");
    }
    Ok(())
}
