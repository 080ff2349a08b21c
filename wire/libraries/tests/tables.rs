//! The tables' own rules.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use margay_library_table::*;

/// What a parameter puts in a request and a reply.
fn shape(parameter: &Parameter) -> String {
    let element = |element: Element| match element {
        Element::Object(kind) | Element::Filled(kind) => kind.c_type.clone(),
        _ if element.is_plain() => element.size().to_string(),
        _ => format!("{element:?}"),
    };
    match &parameter.form {
        Form::Value(value) => element(*value),
        Form::New(kind) => format!("new {}", kind.c_type),
        Form::Pointer(pointer) => match (pointer.access, &pointer.target) {
            (Access::Device, _) => "*".to_owned(),
            (access, Target::Fixed(target)) => format!("{access:?} {}", element(*target)),
            (access, Target::Selected(..)) => format!("{access:?}"),
        },
    }
}

/// Guest images outlive hosts, so a released function keeps its library's number and its parameters.
/// At a release, `MARGAY_BLESS=1` writes the record anew.
#[test]
fn released_functions_keep_their_parameters() {
    let record = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released.txt");
    let mut current = String::new();
    for (library, entry) in forwarded() {
        let shapes: Vec<_> = entry.parameters.iter().map(shape).collect();
        writeln!(
            current,
            "{} {} {:08x}",
            library.number,
            entry.name,
            key(&shapes.join(","))
        )
        .unwrap();
    }
    if env::var_os("MARGAY_BLESS").is_some() {
        fs::write(&record, &current).unwrap();
    }
    let released = fs::read_to_string(record).unwrap();
    let current: Vec<_> = current.lines().collect();
    let broken: Vec<_> = released
        .lines()
        .filter(|line| !current.contains(line))
        .collect();
    assert!(!released.is_empty());
    assert!(
        broken.is_empty(),
        "older guests still make these calls:\n{}",
        broken.join("\n")
    );
}

#[test]
fn keys_never_change() {
    // Two of FNV-1a's published test values.
    assert_eq!((key("a"), key("foobar")), (0xe40c_292c, 0xbf9c_f968));
}

/// Where a parameter points when the named integers have these values, and all else is 1.
fn place(function: &str, parameter: &str, values: &[(&str, i64)]) -> Result<Place, Trouble> {
    let (_, entry) = forwarded()
        .find(|(_, entry)| entry.name == function)
        .unwrap();
    let argument = |parameter: &Parameter| {
        let value = values.iter().find(|(name, _)| *name == parameter.name);
        let word = value.map_or(1, |(_, value)| value.cast_unsigned());
        Argument {
            word,
            ..Argument::default()
        }
    };
    let arguments: Vec<_> = entry.parameters.iter().map(argument).collect();
    let is_wanted = |(index, _): &(usize, _)| entry.parameters[*index].name == parameter;
    let (index, pointer) = entry.pointers().find(is_wanted).unwrap();
    pointer
        .place(entry, index, &arguments)
        .map_err(|refusal| refusal.trouble)
}

#[test]
fn a_matrix_ends_with_its_last_element_not_its_last_column() {
    let sizes = |trans| [("transa", trans), ("m", 3), ("k", 5), ("lda", 10)];
    let bytes = |elements: usize| Ok(Place::Device(Some(elements * 4)));
    assert_eq!(place("cublasSgemm_v2", "A", &sizes(0)), bytes(4 * 10 + 3));
    assert_eq!(place("cublasSgemm_v2", "A", &sizes(1)), bytes(2 * 10 + 5));
    assert_eq!(place("cublasSgemm_v2", "A", &[("k", 0)]), bytes(0));
    assert_eq!(place("cublasSgemm_v2", "A", &[("m", -1)]), bytes(0));
    assert_eq!(
        place("cublasSaxpy_v2", "x", &[("n", 4), ("incx", -3)]),
        bytes(10)
    );
    let batch = [("strideA", 100), ("batch", 3)];
    assert_eq!(place("cublasSgemmStridedBatched", "A", &batch), bytes(201));
}

#[test]
fn sizes_that_overflow_or_pass_the_limit_are_invalid() {
    let huge = ["m", "k", "lda", "strideA", "batch"].map(|name| (name, i64::MAX));
    assert_eq!(
        place("cublasZgemmStridedBatched_64", "A", &huge),
        Err(Trouble::Invalid)
    );
    assert_eq!(
        place("curandGenerate", "output", &[("count", 1 << 29)]),
        Err(Trouble::Invalid)
    );
}

#[test]
fn a_factor_has_the_size_of_the_compute_type() {
    for (compute, c_type, expected) in [
        (64, 2, 2),
        (68, 2, 4),
        (74, 0, 4),
        (72, 10, 4),
        (70, 1, 8),
        (68, 4, 8),
        (70, 5, 16),
        (1, 1, 8),
    ] {
        let place = place(
            "cublasGemmEx",
            "alpha",
            &[("compute", compute), ("Ctype", c_type)],
        );
        assert!(
            matches!(place, Ok(Place::Host { len, .. }) if len == expected),
            "{compute} {c_type}: {place:?}"
        );
    }
}

#[test]
fn attributes_that_may_hold_host_pointers_are_refused() {
    // The overridden shapes of a variant pack are C++ vectors.
    for name in [3, 15, 910, 1011, 1012, 1641] {
        let place = place(
            "cudnnBackendSetAttribute",
            "values",
            &[("name", name), ("type", 6)],
        );
        assert_eq!(place, Err(Trouble::Unsupported), "{name}");
    }
    assert_eq!(
        place("cublasLtMatmulDescSetAttribute", "buf", &[("attr", 99)]),
        Err(Trouble::Unsupported)
    );
    assert_eq!(
        place(
            "cublasLtMatmulDescSetAttribute",
            "buf",
            &[("attr", 8), ("size", 7)]
        ),
        Err(Trouble::Invalid)
    );
}

#[test]
fn no_arguments_make_a_size_panic_or_pass_the_limit() {
    const EDGES: [i64; 8] = [i64::MIN, -1, 0, 1, 2, 6, i32::MAX as i64, i64::MAX];
    let arrays = EDGES.map(|edge| [edge.to_le_bytes(); 3]);
    let mut seed = 1_u32;
    let mut choose = || {
        seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        seed as usize >> 29
    };
    for (_, entry) in forwarded().flat_map(|function| [function; 16]) {
        let argument = |parameter: &Parameter| Argument {
            word: parameter.extend(EDGES[choose()].cast_unsigned()),
            fields: Fields::default().map(|_| EDGES[choose()]),
            bytes: arrays[choose()].as_flattened(),
        };
        let mut arguments: Vec<_> = entry.parameters.iter().map(argument).collect();
        for (index, pointer) in entry.pointers() {
            if let Ok(Place::Host { len, .. }) = pointer.place(entry, index, &arguments) {
                assert!(len <= MAX_HOST_LEN, "{}", entry.name);
            }
        }
        apply_settings(entry, &mut arguments);
    }
}
