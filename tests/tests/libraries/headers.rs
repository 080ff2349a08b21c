//! The tables, compared with NVIDIA's headers.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::process::Command;

use margay_library_table::*;
use margay_tests::{Error, OnFile, Result, cache, programs_dir};
use tempfile::NamedTempFile;

use crate::{compile, library_headers};

/// What the names of the libraries' functions start with.
const PREFIXES: [&str; 6] = ["cublas", "cufft", "curand", "cudnn", "cusparse", "cusolver"];

/// A function's result and its parameters, as C declares them.
struct Prototype {
    result: String,
    parameters: Vec<String>,
}

fn clang(major: u8) -> Result<Command> {
    let mut clang = Command::new("clang-22");
    clang.args([
        "-w",
        "-ferror-limit=0",
        "-fno-caret-diagnostics",
        "-include",
    ]);
    clang.arg(programs_dir().join("libraries/signatures.h"));
    clang.args([
        "-DDISABLE_CUSPARSE_DEPRECATED",
        "-DDISABLE_CUSOLVER_DEPRECATED",
    ]);
    clang.arg("-I").arg(library_headers(major)?);
    clang.arg("-I").arg(cache::include_dir(major.into()));
    Ok(clang)
}

fn last_word(text: &str) -> &str {
    let mut words = text.rsplit(|letter: char| !letter.is_alphanumeric() && letter != '_');
    words.find(|word| !word.is_empty()).unwrap_or_default()
}

fn prototypes(major: u8) -> Result<BTreeMap<String, Prototype>> {
    let text =
        compile(clang(major)?.args(["-xc++", "-E", "-P", "-D__attribute__(x)=", "/dev/null"]))?;
    let prototype = |statement: &str| {
        let (head, parameters) = statement.trim().strip_suffix(')')?.split_once('(')?;
        let name = last_word(head);
        let result = head
            .rsplit(['{', '}'])
            .next()?
            .trim()
            .strip_suffix(name)?
            .trim()
            .to_owned();
        let is_statement = result.is_empty()
            || ["=", "return", "static", "typedef"]
                .iter()
                .any(|word| result.contains(word));
        let parameters = parameters
            .split(',')
            .map(|it| it.split_whitespace().collect::<Vec<_>>().join(" "));
        let parameters = parameters
            .filter(|it| !it.is_empty() && it != "void")
            .collect();
        let is_ours = PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        (is_ours && !is_statement).then(|| (name.to_owned(), Prototype { result, parameters }))
    };
    let lines: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
    Ok(lines.join(" ").split(';').filter_map(prototype).collect())
}

fn entries() -> impl Iterator<Item = &'static Entry> {
    LIBRARIES
        .iter()
        .flat_map(|library| &library.table().entries)
}

/// The class in `signatures.h` that a value of this type belongs to.
fn class(element: Element) -> String {
    match element {
        Element::Signed(size) => format!("Signed<{size}>"),
        Element::Unsigned(size) => format!("Unsigned<{size}>"),
        Element::Float(size) => format!("Float<{size}>"),
        Element::Opaque(size) => format!("Opaque<{size}>"),
        Element::Object(kind) | Element::Filled(kind) => format!("Handle<{}>", kind.c_type),
        Element::Stream => "Handle<cudaStream_t>".to_owned(),
        Element::Graph => "Handle<cudaGraph_t>".to_owned(),
        Element::Address | Element::Either => "Address".to_owned(),
    }
}

fn parameter_class(parameter: &Parameter) -> String {
    let pointer = match &parameter.form {
        Form::Value(element) => return class(*element),
        Form::New(kind) => return format!("Written<Handle<{}>>", kind.c_type),
        Form::Pointer(pointer) => pointer,
    };
    let target = match pointer.target {
        Target::Fixed(Element::Unsigned(1)) if pointer.count.is_none() => "Anything".to_owned(),
        Target::Fixed(Element::Unsigned(1)) | Target::Selected(..) => "Bytes".to_owned(),
        Target::Fixed(element) => class(element),
    };
    match pointer.access {
        Access::Device | Access::In | Access::Scalar => format!("Pointer<{target}>"),
        Access::Out | Access::InOut | Access::Scratch => format!("Written<{target}>"),
        Access::Static => "Written<Address>".to_owned(),
    }
}

fn result_class(returns: Returns) -> String {
    match returns {
        Returns::Status => "Status".to_owned(),
        Returns::Value(element) => class(element),
        Returns::Text => "Pointer<Bytes>".to_owned(),
        Returns::Nothing => "Nothing".to_owned(),
    }
}

/// Parameters of one type are told apart by their names, where the table uses the header's.
fn misplaced(entry: &Entry, prototype: &Prototype) -> Option<String> {
    let theirs: Vec<_> = prototype
        .parameters
        .iter()
        .map(|it| last_word(it))
        .collect();
    let is_misplaced = |(ours, same_place): &(&Parameter, &&str)| {
        ours.name != **same_place && theirs.contains(&ours.name.as_str())
    };
    let (ours, _) = entry.parameters.iter().zip(&theirs).find(is_misplaced)?;
    Some(format!(
        "{} has `{}` in another place",
        entry.name, ours.name
    ))
}

/// Every declared function is exported, each signature agrees, and so does each status.
pub fn agree(major: u8) -> Result<()> {
    let ours: BTreeMap<_, _> = entries()
        .map(|entry| (entry.name.as_str(), entry))
        .collect();
    let (mut faults, mut claims, mut compared) = (Vec::new(), BTreeMap::new(), 0);
    for (name, prototype) in prototypes(major)? {
        match ours.get(name.as_str()) {
            None => faults.push(format!("{name} is in no table")),
            Some(entry) if matches!(entry.service, Service::Missing(_)) => {}
            Some(entry) if entry.parameters.len() != prototype.parameters.len() => {
                faults.push(format!(
                    "{name} has {} parameters",
                    prototype.parameters.len()
                ));
            }
            Some(entry) => {
                compared += 1;
                faults.extend(misplaced(entry, &prototype));
                let result = format!(
                    "{}::fits<{}>",
                    result_class(entry.returns),
                    prototype.result
                );
                let fits = |(ours, theirs)| {
                    format!("{}::fits<Only<void({theirs})>>", parameter_class(ours))
                };
                let parameters = entry.parameters.iter().zip(&prototype.parameters).map(fits);
                claims.extend(
                    parameters
                        .chain([result])
                        .map(|claim| (claim, name.clone())),
                );
            }
        }
    }
    assert!(
        compared > 1000,
        "only {compared} functions were found in the headers"
    );
    if major == MAJORS[0] {
        let statuses = LIBRARIES
            .iter()
            .flat_map(|library| &library.table().statuses);
        claims.extend(statuses.map(|(code, name)| (format!("{name} == {code}"), name.clone())));
    }
    let mut source = String::new();
    for (claim, name) in claims {
        writeln!(source, "static_assert({claim}, \"{name}\");").unwrap();
    }
    let file = NamedTempFile::new().on_file("a temporary file")?;
    fs::write(&file, source).on_file(&file)?;
    let checked = compile(
        clang(major)?
            .args(["-xc++", "-std=c++20", "-fsyntax-only"])
            .arg(file.path()),
    );
    faults.extend(checked.err().map(|error| error.to_string()));
    faults
        .is_empty()
        .then_some(())
        .ok_or_else(|| Error::Failed(faults.join("\n")))
}

/// Every function that is served has been compared with some header.
pub fn nothing_is_invented() -> Result<()> {
    let mut declared = BTreeSet::new();
    for major in MAJORS {
        declared.extend(prototypes(major)?.into_keys());
    }
    let served = entries().filter(|entry| !matches!(entry.service, Service::Missing(_)));
    let invented: Vec<_> = served
        .map(|entry| &entry.name)
        .filter(|name| !declared.contains(*name))
        .collect();
    assert!(invented.is_empty(), "no header declares {invented:?}");
    Ok(())
}
