//! Damaged PTX is refused or runs, and never crashes the process.
//!
//! The file tests are the corpus. `MARGAY_FUZZ_ROUNDS` makes the run longer.

use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::time::Duration;

use fastrand::Rng;
use margay_ptx_machine::{Geometry, Program, Source, Standalone};

use crate::{HEADER, kernel};

const ODDITIES: &[&str] = &[
    "0",
    "-1",
    "4294967295",
    "4294967296",
    "0xffffffffffffffff",
    "0x8000000000000000",
    "1e999",
    "0f7fffffff",
    "_",
    "{}",
    "[]",
    "()",
    "{",
    "}",
    "|",
    "!",
    "%clock",
    "%tid.w",
    "v4",
    "pred",
    "b64",
    "u8",
    "f16x2",
    "\u{0}",
    "é",
];

/// Each module of the file tests, and each line of code in their tables as a kernel of its own.
fn corpus() -> Vec<String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("filetests/cases");
    let mut paths: Vec<_> = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.sort();
    let mut texts = Vec::new();
    for text in paths
        .iter()
        .map(|path| std::fs::read_to_string(path).unwrap())
    {
        let lines: Vec<_> = text
            .lines()
            .filter(|line| !line.starts_with(['/', '#']))
            .collect();
        if text.contains(".entry") {
            texts.push(lines.join("\n"));
            continue;
        }
        for pair in lines
            .windows(2)
            .filter(|pair| pair[0].ends_with(';') && pair[1].contains("->"))
        {
            let columns = pair[1].split(' ').filter_map(|word| word.split_once(':'));
            let registers: String = columns
                .map(|(name, ty)| format!(".reg .{ty} %{name}; "))
                .collect();
            texts.push(format!(
                "{HEADER}{}",
                kernel(&format!("{{ {registers} {} }}", pair[0]))
            ));
        }
    }
    texts
}

/// Words, and the single characters between them.
fn pieces(text: &str) -> Vec<&str> {
    let in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"%_".contains(byte);
    let runs = text.as_bytes().chunk_by(|a, b| in_word(a) && in_word(b));
    runs.map(|run| str::from_utf8(run).unwrap()).collect()
}

fn damage(random: &mut Rng, corpus: &[Vec<&str>]) -> String {
    let mut text = corpus[random.usize(..corpus.len())].clone();
    for _ in 0..random.u32(1..3) {
        let (at, donor) = (
            random.usize(..text.len()),
            &corpus[random.usize(..corpus.len())],
        );
        // A piece of the same sort often leaves the text valid, which takes the test deeper.
        let sort = |piece: &str| {
            piece
                .bytes()
                .next()
                .map(|c| (c.is_ascii_digit(), c.is_ascii_alphabetic(), c == b'%'))
        };
        let pool = if random.bool() { donor } else { &text };
        let alike = (0..50)
            .map(|_| pool[random.usize(..pool.len())])
            .find(|piece| sort(piece) == sort(text[at]));
        match random.u32(..20) {
            0 => text.truncate(at + 1),
            1 => text[at] = "",
            2..6 => text[at] = ODDITIES[random.usize(..ODDITIES.len())],
            _ => text[at] = alike.unwrap_or(""),
        }
    }
    text.concat()
}

/// Runs each kernel with a buffer for every argument, and ends any that takes long.
fn exercise(program: Program) {
    let small = |size| size < 1 << 20;
    let mut parameters = program
        .kernels()
        .iter()
        .flat_map(|kernel| &kernel.parameters);
    if !program
        .variables()
        .iter()
        .all(|variable| small(variable.size))
        || parameters.any(|p| p.size > 8)
    {
        return;
    }
    let device = Standalone::default();
    let (module, buffer) = (device.load(program), device.upload(&[1u32; 1024]));
    let (done, finished) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _done = done;
            for kernel in module.program().kernels() {
                let arguments = vec![buffer; kernel.parameters.len()];
                let _any_outcome =
                    device.run(&module, &kernel.name, Geometry::new(1, 64), &arguments);
            }
        });
        let _any_outcome = finished.recv_timeout(Duration::from_millis(20));
        device.cancel.store(true, Ordering::Relaxed);
    });
}

#[test]
fn damaged_ptx_never_crashes() {
    let rounds =
        std::env::var("MARGAY_FUZZ_ROUNDS").map_or(20_000, |rounds| rounds.parse().unwrap());
    let texts = corpus();
    let corpus: Vec<_> = texts.iter().map(|text| pieces(text)).collect();
    let mut loaded = 0;
    for seed in 0..rounds {
        let text = damage(&mut Rng::with_seed(seed), &corpus);
        let outcome = std::panic::catch_unwind(|| {
            match Program::link(&[Source {
                name: "",
                text: text.as_bytes(),
            }]) {
                Ok(program) => {
                    exercise(program);
                    1
                }
                Err(error) => {
                    assert!(error.line as usize <= text.lines().count() + 1, "{error}");
                    0
                }
            }
        });
        loaded += outcome.unwrap_or_else(|_| panic!("seed {seed}:\n{text}"));
    }
    assert!(
        (rounds / 50..rounds / 2).contains(&loaded),
        "{loaded} of {rounds} texts loaded"
    );
}
