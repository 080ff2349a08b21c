//! `margay cc` as build systems use it.

use std::fs;
use std::path::Path;
use std::process::Command;

use margay_tests::{Dist, Job, Place, Runner, programs_dir};
use tempfile::TempDir;

const KERNEL: &str = "extern \"C\" __global__ void mark(int *flag) { *flag = VALUE; }\n";

/// A folder with the files of tests/programs/compiler/separate, and `kernel.cu`.
struct Project(TempDir);

impl Project {
    fn new() -> Self {
        let folder = TempDir::with_prefix("a project.").unwrap();
        for name in ["main.cu", "scale.cu", "square.cu"] {
            let source = programs_dir().join("compiler/separate").join(name);
            fs::copy(source, folder.path().join(name)).unwrap();
        }
        fs::copy(
            programs_dir().join("check.h"),
            folder.path().join("check.h"),
        )
        .unwrap();
        fs::write(folder.path().join("kernel.cu"), KERNEL).unwrap();
        Self(folder)
    }

    /// Runs a shell script in which `nvcc` is `margay cc`; its output, or on failure its errors.
    fn try_build(&self, script: &str) -> Result<String, String> {
        let dist = Dist::find().unwrap();
        let mut shell = Command::new("sh");
        shell.args([
            "-ec",
            &format!("nvcc() {{ \"$MARGAY\" cc \"$@\"; }}\n{script}"),
        ]);
        shell
            .env("MARGAY", dist.margay())
            .env("LIBRARIES", dist.libraries());
        let output = shell.current_dir(&self.0).output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        match output.status.success() {
            true => Ok(text(&output.stdout)),
            false => Err(text(&output.stderr)),
        }
    }

    fn build(&self, script: &str) -> String {
        self.try_build(script)
            .unwrap_or_else(|errors| panic!("{errors}"))
    }

    fn assert_runs(&self, program: &str) {
        let job = Job::new(Path::new(".").join(program)).with_files(self.0.path());
        let outcome = Runner::new(Place::Native, 1).unwrap().run(&job).unwrap();
        outcome.passed().map_err(|error| error.to_string()).unwrap();
    }
}

#[test]
fn separately_compiled_device_code_links_in_each_of_nvccs_ways() {
    let project = Project::new();
    project.build(
        "nvcc -dc main.cu scale.cu square.cu
         nvcc -lib scale.o square.o -o libparts.a
         nvcc main.o scale.o square.o -o from_objects
         nvcc main.o -L. -lparts -cudart static -o from_archive
         nvcc -dlink main.o libparts.a -o device.o
         g++ main.o device.o libparts.a -L\"$LIBRARIES\" -Wl,-rpath-link,\"$LIBRARIES\" -lcudart -o by_gcc
         nvcc device.o main.o libparts.a -o linked_before",
    );
    for program in ["from_objects", "from_archive", "by_gcc", "linked_before"] {
        project.assert_runs(program);
    }
    let errors = project.try_build("nvcc main.o scale.o").unwrap_err();
    assert!(
        errors.contains("refers to _Z7squaredi, which no input defines"),
        "{errors}"
    );
}

#[test]
fn a_fatbin_is_the_ptx_as_a_c_string() {
    let project = Project::new();
    let ptx = project.build("nvcc -DVALUE=4242 -ptx kernel.cu; cat kernel.ptx");
    assert!(
        ptx.contains(".entry mark(") && ptx.contains("4242"),
        "{ptx}"
    );
    let fatbin = project.build("nvcc -DVALUE=4242 -fatbin kernel.cu; cat kernel.fatbin");
    assert_eq!(fatbin, ptx + "\0");
}

#[test]
fn dependency_rules_name_only_files_that_exist() {
    let rules = Project::new().build(
        "nvcc -MM -MT goal main.cu >alone.d
         nvcc -dc -MD -MP main.cu -o object.o
         make -s -f alone.d -f object.d goal object.o >&2
         cat alone.d object.d",
    );
    assert!(
        rules.starts_with("goal:") && rules.contains("\nobject.o:"),
        "{rules}"
    );
    assert!(rules.contains("\ncheck.h:"), "{rules}");
}

#[test]
fn a_program_needs_the_shared_runtime_and_has_no_search_path_of_its_own() {
    let script = "nvcc -rdc=true main.cu scale.cu square.cu; readelf --dynamic a.out";
    let dynamic = Project::new().build(script);
    assert!(dynamic.contains("[libcudart.so.12]"), "{dynamic}");
    assert!(
        !dynamic.contains("RPATH") && !dynamic.contains("RUNPATH"),
        "{dynamic}"
    );
}

#[test]
fn mistakes_are_named_with_their_cure() {
    let project = Project::new();
    for (script, expected) in [
        ("nvcc", "no input files"),
        ("nvcc absent.cu", "absent.cu: No such file"),
        ("nvcc check.h", "name its language with -x"),
        ("nvcc -Wall kernel.cu", "with -Xcompiler"),
        ("nvcc -c main.cu scale.cu -o both.o", "one by one"),
        ("nvcc --cuda-path . -c kernel.cu", "run `cargo xtask setup`"),
        ("nvcc -c kernel.cu", "undeclared identifier 'VALUE'"),
    ] {
        let errors = project.try_build(script).unwrap_err();
        assert!(errors.contains(expected), "{script}: {errors}");
    }
}
