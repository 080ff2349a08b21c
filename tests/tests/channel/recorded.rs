//! Programs run on a driver that writes down what reaches it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use margay_abi::{LaunchAttribute, LaunchAttributeId};
use margay_tests::{Compiler, Dist, Program, Result};
use tempfile::TempDir;

struct Recording {
    program: PathBuf,
    folder: TempDir,
    stdout: String,
    stderr: String,
}

impl Recording {
    fn of(compiler: Compiler, mode: &str, variables: &[(&str, &str)]) -> Result<Self> {
        let flags = ["-shared", "-Xcompiler", "-fPIC", "-cudart", "none"];
        let driver = Program::new("channel/recording_driver.c")
            .flags(flags)
            .build()?;
        let program = Program::new("channel/launches.cu")
            .compiler(compiler)
            .flags(["-cudart", "shared"])
            .build()?;
        let folder = TempDir::new().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        let output = Command::new(Dist::find()?.margay())
            .args([
                "run",
                "--gpu",
                &format!("driver:{}", driver.display()),
                "--",
            ])
            .arg(&program)
            .arg(mode)
            .env("RECORDING_FOLDER", folder.path())
            .env("MARGAY_SANDBOX_WRITE", folder.path())
            .env("RECORDING_PARAMS", "0:1 8:8 16:2 18:2002 2024:8")
            .envs(variables.iter().copied())
            .output()
            .unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{stderr}");
        Ok(Self {
            program,
            folder,
            stdout,
            stderr,
        })
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder.path().join(name)).unwrap()
    }
}

pub fn image_and_arguments_arrive_intact(compiler: Compiler) -> Result<()> {
    let recording = Recording::of(compiler, "plain", &[])?;
    assert_eq!((&*recording.stdout, &*recording.stderr), ("0 0 0 0 ", ""));

    let (image, program) = (
        recording.read("image"),
        fs::read(&recording.program).unwrap(),
    );
    assert!(image.len() > 500 && program.windows(image.len()).any(|bytes| bytes == image));
    assert_eq!(recording.read("name"), b"mixed");
    assert_eq!(
        recording.read("shape"),
        bytemuck::bytes_of(&[2_u32, 3, 4, 5, 6, 7, 8])
    );

    let mut expected = b"m\0\0\0\0\0\0\0".to_vec();
    expected.extend((-2.5_f64).to_le_bytes());
    expected.extend(0x1234_u16.to_le_bytes());
    expected.extend((0..1001_u16).flat_map(|index| (index * 61).to_le_bytes()));
    expected.extend([0; 4]);
    expected.extend(0x1122_3344_5566_7788_u64.to_le_bytes());
    assert_eq!(recording.read("arguments"), expected);
    Ok(())
}

pub fn launch_attributes_arrive() -> Result<()> {
    let recording = Recording::of(Compiler::Margay, "attributes", &[])?;
    assert_eq!(recording.stdout, "0 0 0 ");
    let [cluster, cooperative]: [LaunchAttribute; 2] =
        bytemuck::pod_read_unaligned(&recording.read("attributes"));
    assert_eq!(
        (cluster.id, cluster.value.member()),
        (LaunchAttributeId::CLUSTER_DIMENSION, [2_u32, 3, 4])
    );
    assert_eq!(
        (cooperative.id, cooperative.value.member()),
        (LaunchAttributeId::COOPERATIVE, 1_i32)
    );
    Ok(())
}

pub fn a_deferred_failure_is_named_and_stays() -> Result<()> {
    let recording = Recording::of(Compiler::Margay, "plain", &[("RECORDING_FAILURE", "2")])?;
    assert_eq!(recording.stdout, "0 0 701 701 ");
    assert_eq!(recording.stderr.lines().count(), 1, "{}", recording.stderr);
    assert!(
        recording
            .stderr
            .contains("margayLaunch failed with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")
    );
    Ok(())
}

pub fn margay_wait_gives_each_call_its_own_error() -> Result<()> {
    let recording = Recording::of(
        Compiler::Margay,
        "plain",
        &[("RECORDING_FAILURE", "2"), ("MARGAY_WAIT", "1")],
    )?;
    assert_eq!((&*recording.stdout, &*recording.stderr), ("0 701 0 0 ", ""));
    Ok(())
}
