//! Runs the file tests on the PTX machine, with each set of vector instructions that the host has.

use std::path::{Path, PathBuf};

use margay_ptx_filetests::{Argument, Case, Device, Error, Launch, Result, run_files};
use margay_ptx_machine::{Geometry, Program, Simd, Source, Standalone};

struct Machine(Simd);

impl Device for Machine {
    fn run(&mut self, ptx: &str, launch: &Launch, arguments: &mut [Argument]) -> Result {
        let program = Program::link_for(
            &[Source {
                name: "test",
                text: ptx.as_bytes(),
            }],
            self.0,
        );
        let device = Standalone::default();
        let module = device.load(program.map_err(|why| Error::Device(why.to_string()))?);
        let pass = |argument: &Argument| match argument {
            Argument::Value(bits) => *bits,
            Argument::Buffer(bytes) => device.upload(bytes),
        };
        let values: Vec<_> = arguments.iter().map(pass).collect();
        let geometry = Geometry {
            dynamic_shared_bytes: launch.shared_bytes,
            cooperative: launch.cooperative,
            ..Geometry::new(launch.grid, launch.block)
        };
        device
            .run(&module, &launch.kernel, geometry, &values)
            .map_err(|why| Error::Device(why.to_string()))?;
        for (argument, &address) in arguments.iter_mut().zip(&values) {
            if let Argument::Buffer(bytes) = argument {
                *bytes = device.read(address, bytes.len());
            }
        }
        Ok(())
    }
}

fn files() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("cases");
    folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

#[test]
fn every_file_passes() {
    for simd in Simd::available() {
        let (count, failures) = run_files(&files(), &mut Machine(simd));
        assert!(
            count > 0 && failures.is_empty(),
            "with {simd:?}:\n{}",
            failures.join("\n")
        );
    }
}

#[test]
fn every_case_fails_on_a_device_that_does_nothing() {
    struct Idle;
    impl Device for Idle {
        fn run(&mut self, _: &str, _: &Launch, _: &mut [Argument]) -> Result {
            Ok(())
        }
    }
    for case in files().iter().flat_map(|path| Case::read(path).unwrap()) {
        assert!(
            matches!(case.run(&mut Idle), Err(Error::Mismatch { .. })),
            "{}",
            case.name
        );
    }
}
