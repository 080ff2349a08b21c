//! Margay's libraries win over NVIDIA's copies, however those are installed, and the ones that only
//! refuse do so in each library's own way.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use margay_tests::{Dist, programs_dir};
use tempfile::TempDir;

/// Sonames, a function of each, and whether its symbols have a version.
const LIBRARIES: [(&str, &str, bool); 6] = [
    ("libcudart.so.13", "cudaGetDeviceCount", true),
    ("libcublasLt.so.12", "cublasLtMatmul", true),
    ("libcudnn.so.9", "cudnnCreate", true),
    ("libcupti.so.13", "cuptiSubscribe", true),
    ("libnccl.so.2", "ncclGetUniqueId", false),
    ("libnvidia-ml.so.1", "nvmlInit_v2", false),
];

fn succeed(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{command:?}: {stderr}");
    (stdout, stderr)
}

/// Stands in for NVIDIA's copy, or for a library that uses it.
fn make_library(path: &Path, source: &str, flags: &[String]) {
    let file = path.with_added_extension("c");
    fs::write(&file, source).unwrap();
    succeed(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-o"])
            .args([path, &file])
            .args(flags),
    );
}

fn loader(folder: &Path) -> impl Fn() -> Command {
    let program = folder.join("loader");
    succeed(
        Command::new("cc")
            .arg(programs_dir().join("loading/loader.c"))
            .arg("-o")
            .arg(&program),
    );
    move || {
        let mut command = Command::new(&program);
        command.env_clear();
        command
    }
}

#[test]
fn ours_win_in_each_layout() {
    let (ours, root) = (Dist::find().unwrap().libraries(), TempDir::new().unwrap());
    let (folder, loader) = (root.path(), loader(root.path()));
    for (soname, function, has_versions) in LIBRARIES {
        let (stem, major) = soname.split_once(".so").unwrap();
        let theirs = |file: &str, own_name: &str| {
            let mut flags = vec![format!("-Wl,-soname,{own_name}")];
            if has_versions {
                let script = folder.join("versions");
                fs::write(&script, format!("{soname} {{ global: *; }};")).unwrap();
                flags.push(format!("-Wl,--version-script={}", script.display()));
            }
            make_library(
                &folder.join(file),
                &format!("void {function}(void) {{}}"),
                &flags,
            );
        };
        let user = |name: &str, needs: &str, tag: &str| {
            let source = format!("void {function}(void); void *used = {function};");
            let flags = [
                format!("{}/{needs}", folder.display()),
                format!("-Wl,-rpath,$ORIGIN,{tag}"),
            ];
            make_library(&folder.join(name), &source, &flags);
            folder.join(name)
        };
        let (release, renamed) = (
            format!("{soname}.4.2"),
            format!("{stem}-5da016da.so{major}"),
        );
        theirs(&release, soname);
        theirs(&renamed, &renamed);
        for link in [soname, &format!("{stem}.so")] {
            symlink(&release, folder.join(link)).unwrap();
        }
        let by_path = folder.join(soname);
        let with_renamed = user("vendoring.so", &renamed, "--disable-new-dtags");
        let layouts = [
            vec![user("wheel.so", soname, "--disable-new-dtags")],
            vec![user("conda.so", soname, "--enable-new-dtags")],
            vec![by_path.clone(), folder.join("wheel.so")],
            vec![folder.join(&release)],
            vec![folder.join(format!("{stem}.so"))],
            vec![soname.into()],
            vec![with_renamed.clone()],
            vec![by_path, with_renamed],
        ];
        for files in layouts {
            let mut command = loader();
            command
                .arg(function)
                .args(&files)
                .env("LD_LIBRARY_PATH", folder);
            let is_in = |command: &mut Command, place: &Path| {
                let (found, said) = succeed(command);
                assert_eq!(said, "", "{files:?}");
                found.lines().all(|line| Path::new(line).starts_with(place))
            };
            assert!(
                is_in(&mut command, folder),
                "{files:?} do not load the copy"
            );
            command.env("LD_AUDIT", ours.join("libmargay-audit.so"));
            assert!(is_in(&mut command, &ours), "{files:?} load the copy");
        }
    }
}

#[test]
fn libraries_that_we_lack_are_left_alone() {
    let (ours, root) = (Dist::find().unwrap().libraries(), TempDir::new().unwrap());
    let loader = loader(root.path());
    for name in ["libnvrtc.so.13", "libcudart.so.11.0", "libcurl.so.4"] {
        let path = root.path().join(name);
        make_library(&path, "void own(void) {}", &[]);
        let mut command = loader();
        command
            .arg("own")
            .arg(&path)
            .env("LD_AUDIT", ours.join("libmargay-audit.so"));
        assert_eq!(Path::new(succeed(&mut command).0.trim()), path);
    }
}

#[test]
fn what_only_refuses_gives_its_own_code_and_one_line() {
    let (ours, root) = (Dist::find().unwrap().libraries(), TempDir::new().unwrap());
    let loader = loader(root.path());
    for (library, function, code) in [
        ("libnccl.so.2", "ncclAllReduce", "5"),
        ("libcupti.so.12", "cuptiActivityEnable", "27"),
        ("libcufile.so.0", "cuFileDriverOpen", "5007"),
        ("libcufile.so.0", "cuFileRead", "-5007"),
        ("libcusparseLt.so.0", "cusparseLtInit", "10"),
        ("libnvshmem_host.so.3", "nvshmemx_get_uniqueid", "3"),
        ("libnvidia-ml.so.1", "nvmlInternalGetExportTable", "3"),
    ] {
        let (codes, said) = succeed(loader().args(["--call", function]).arg(ours.join(library)));
        assert_eq!(codes, format!("{code} {code}\n"), "{function}");
        assert!(
            said.starts_with(&format!("margay: {function} is not supported: ")),
            "{said}"
        );
        assert_eq!(said.lines().count(), 1, "{said}");
    }
}
