//! The call table and `margay-abi`, compared with NVIDIA's headers of CUDA 12.9 and 13.0.

mod nvml;
mod runtime;
mod toolkit;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::process::Command;
use std::sync::LazyLock;

use margay_abi::declare::{Layout, constants, layouts};
use margay_abi::{HANDLE_TYPES, LaunchAttributeValue};
use margay_table::{Entry, Mode, Param, Service};
use margay_tests::{Dist, cache};
use toolkit::Toolkit;

static TOOLKITS: LazyLock<[Toolkit; 2]> =
    LazyLock::new(|| [12, 13].map(|major| Toolkit::read(cache::include_dir(major))));

fn public_entries() -> Vec<Entry> {
    let mut entries = margay_table::entries();
    entries.retain(|entry| !entry.is_internal());
    entries
}

fn declared_symbols() -> BTreeSet<String> {
    let all = TOOLKITS.iter().flat_map(|toolkit| &toolkit.symbols);
    all.cloned().collect()
}

fn is_declared(name: &str) -> bool {
    TOOLKITS.iter().any(|toolkit| toolkit.names.contains(name))
}

#[track_caller]
fn assert_same(ours: &BTreeSet<String>, theirs: &BTreeSet<String>) {
    let lacking: Vec<_> = theirs.difference(ours).collect();
    let surplus: Vec<_> = ours.difference(theirs).collect();
    assert!(
        lacking.is_empty() && surplus.is_empty(),
        "only in the headers: {lacking:?}\nonly in Margay: {surplus:?}"
    );
}

/// The names that `cudaTypedefs.h` gives the types of an entry's symbols.
fn typedefs(entry: &Entry) -> impl Iterator<Item = String> {
    /// The release that brought the per-thread default stream.
    const FIRST_TWIN: u32 = 7000;
    let (base, since) = (entry.base_name(), entry.since);
    let twin = (entry.twin).map(|twin| format!("PFN_{base}_v{}{twin}", since.max(FIRST_TWIN)));
    [format!("PFN_{base}_v{since}")].into_iter().chain(twin)
}

#[test]
fn the_table_has_exactly_the_declared_symbols() {
    let ours = public_entries().iter().flat_map(Entry::symbols).collect();
    assert_same(&ours, &declared_symbols());
}

/// The symbols with a prefix that one of the distribution's libraries defines.
fn exports(library: &str, prefix: &str) -> BTreeSet<String> {
    let mut nm = Command::new("nm");
    nm.args(["--dynamic", "--defined-only", "--format=just-symbols"]);
    let listing = nm
        .arg(Dist::find().unwrap().libraries().join(library))
        .output()
        .unwrap();
    assert!(listing.status.success(), "nm cannot read {library}");
    let names = String::from_utf8(listing.stdout).unwrap();
    let ours = names.lines().filter(|name| name.starts_with(prefix));
    ours.map(str::to_owned).collect()
}

#[test]
fn both_libraries_export_exactly_the_declared_symbols() {
    for library in ["libcuda.so.1", "cpu/libcuda.so.1"] {
        assert_same(&exports(library, "cu"), &declared_symbols());
    }
}

#[test]
fn each_version_begins_where_its_typedef_says() {
    let is_versioned_typedef = |name: &&String| {
        // Macros such as PFN_cuMemAdvise_v2 carry a revision, and not a version of CUDA.
        let version = name.split_once("_v").map_or("", |(_, version)| version);
        let is_for_windows = name.starts_with("PFN_cuWGL");
        name.starts_with("PFN_") && version.len() >= 4 && !is_for_windows
    };
    let names = TOOLKITS.iter().flat_map(|toolkit| &toolkit.names);
    let theirs = names.filter(is_versioned_typedef).cloned().collect();
    let ours = public_entries().iter().flat_map(typedefs).collect();
    assert_same(&ours, &theirs);
}

/// The predicate of `signature.h` for a type that the table names.
fn predicate(type_name: &str) -> String {
    if let Some((_, c_type)) = HANDLE_TYPES.iter().find(|(name, _)| *name == type_name) {
        return format!("Exactly<{c_type}>");
    }
    let size = match type_name {
        "HostPtr" => return "AnyPointer".to_owned(),
        "DevicePtr" | "u64" => return "Word".to_owned(),
        "Gpu" => return "Exactly<nvmlDevice_t>".to_owned(),
        "f32" => return "Plain<4, true>".to_owned(),
        "u8" => 1,
        "u16" => 2,
        "i32" | "u32" | "Device" => 4,
        "usize" => 8,
        "LaunchAttributeValue" => size_of::<LaunchAttributeValue>(),
        _ if constants().any(|group| group.name == type_name) => 4,
        _ => match layouts()
            .chain(margay_nvml_abi::layouts())
            .find(|layout| layout.name == type_name)
        {
            Some(layout) => layout.size,
            None => panic!("the test does not know the size of {type_name}"),
        },
    };
    format!("Plain<{size}>")
}

fn param_predicate(param: &Param) -> String {
    match param.mode {
        Mode::Value => predicate(&param.type_name),
        Mode::Str => "Exactly<const char *>".to_owned(),
        Mode::In => format!("Pointer<{}, false>", predicate(&param.type_name)),
        Mode::Out | Mode::InOut | Mode::New => {
            format!("Pointer<{}, true>", predicate(&param.type_name))
        }
    }
}

#[test]
fn signatures_agree() {
    let mut entries = public_entries();
    entries.retain(|entry| !matches!(entry.service, Service::Unsupported(..)));
    for toolkit in &*TOOLKITS {
        let mut source = include_str!("signature.h").to_owned();
        for entry in &entries {
            let params: Vec<_> = entry.c_params().map(param_predicate).collect();
            let params = params.join(", ");
            for symbol in entry
                .symbols()
                .filter(|name| toolkit.symbols.contains(name))
            {
                writeln!(source, "#undef {symbol}").unwrap();
                writeln!(source, "static_assert(takes<{params}>({symbol}));").unwrap();
            }
            for name in typedefs(entry).filter(|name| toolkit.names.contains(name)) {
                writeln!(
                    source,
                    "static_assert(takes<{params}>({name}()), {name:?});"
                )
                .unwrap();
            }
        }
        toolkit.compile(&source);
    }
}

#[test]
fn constants_agree() {
    let mut all = Vec::new();
    for group in constants() {
        for (name, value) in group.values {
            let c_name = format!("{}{name}", group.prefix);
            // The one status that is not an error lacks the others' prefix.
            let c_name = c_name.replace("CUDA_ERROR_SUCCESS", "CUDA_SUCCESS");
            all.push((c_name, value));
        }
    }
    let unknown: Vec<_> = all.iter().filter(|(name, _)| !is_declared(name)).collect();
    assert!(unknown.is_empty(), "no header has {unknown:?}");
    for toolkit in &*TOOLKITS {
        let known = all.iter().filter(|(name, _)| toolkit.names.contains(name));
        let check = |(name, value): &(String, _)| {
            format!("static_assert((unsigned){name} == {value}u, {name:?});\n")
        };
        toolkit.compile(&known.map(check).collect::<String>());
    }
}

/// Where C must have members: at each field but padding, and within the runs that C spells out.
fn member_offsets(layout: &Layout) -> BTreeSet<usize> {
    let ends = layout.fields.iter().skip(1).map(|(_, offset)| *offset);
    let fields = layout.fields.iter().zip(ends.chain([layout.size]));
    let mut offsets = BTreeSet::new();
    for (&(_, start), end) in fields.filter(|((name, _), _)| !name.starts_with("padding")) {
        let is_copy = layout.name.starts_with("Memcpy") && layout.name.ends_with('D');
        let run = layouts().find(|run| is_copy && run.c_type.is_empty() && run.size == end - start);
        let inner = run.map_or(BTreeSet::from([0]), member_offsets);
        offsets.extend(inner.into_iter().map(|offset| start + offset));
    }
    offsets
}

#[test]
fn layouts_agree() {
    let named: Vec<_> = layouts()
        .filter(|layout| !layout.c_type.is_empty())
        .collect();
    let c_types: Vec<_> = named.iter().map(|layout| layout.c_type).collect();
    let mut faults = Vec::new();
    for toolkit in &*TOOLKITS {
        let records = toolkit.records(&c_types);
        for layout in &named {
            let (record, offsets) = (&records[layout.c_type], member_offsets(layout));
            // A union's member may stand for the whole union, with padding after it.
            let whole_union = layout.c_type.contains('.') && layout.size > record.size;
            if offsets != record.offsets || !(layout.size == record.size || whole_union) {
                faults.push(format!("{layout:?} is not {record:?}"));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
