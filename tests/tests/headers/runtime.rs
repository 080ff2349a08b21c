//! The runtime's table, types and libraries, compared with the same headers.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use margay_abi::declare::{self, Layout};
use margay_cudart_abi as abi;
use margay_cudart_table::{Function, MAJORS, functions, symbols};
use margay_table::{Mode, Param, Service};
use margay_tests::{Dist, cache};

use crate::assert_same;
use crate::toolkit::Toolkit;

const LEGACY: &str = "#include <cuda_runtime_api.h>
#include <cuda_profiler_api.h>
";
const PER_THREAD: &str = "#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include <cuda_runtime_api.h>
#include <cuda_profiler_api.h>
";

/// Headers that cannot be compiled alone, so their functions are found in their text.
const READ_AS_TEXT: [&str; 3] = [
    "cuda_gl_interop.h",
    "cuda_egl_interop.h",
    "cuda_vdpau_interop.h",
];

/// Functions that return no error code.
const WITHOUT_STATUS: [&str; 3] = [
    "cudaGetErrorName",
    "cudaGetErrorString",
    "cudaCreateChannelDesc",
];

/// What CUDA 12's headers rename to `_v2`, and its library still exports.
const RENAMED_IN_12: [&str; 7] = [
    "cudaGetDeviceProperties",
    "cudaStreamGetCaptureInfo",
    "cudaStreamGetCaptureInfo_ptsz",
    "cudaSignalExternalSemaphoresAsync",
    "cudaSignalExternalSemaphoresAsync_ptsz",
    "cudaWaitExternalSemaphoresAsync",
    "cudaWaitExternalSemaphoresAsync_ptsz",
];

static TOOLKITS: LazyLock<[(u32, Toolkit); 2]> =
    LazyLock::new(|| MAJORS.map(|major| (major, read(major, LEGACY))));

fn read(major: u32, includes: &'static str) -> Toolkit {
    Toolkit::read_api(cache::include_dir(major), includes, "cudaError_t")
}

fn public_symbols(major: u32) -> BTreeSet<String> {
    symbols(major)
        .into_iter()
        .map(|symbol| symbol.public)
        .collect()
}

#[test]
fn the_table_has_exactly_the_declared_symbols() {
    for (major, toolkit) in &*TOOLKITS {
        let mut theirs = &toolkit.symbols | &read(*major, PER_THREAD).symbols;
        theirs.extend(WITHOUT_STATUS.map(str::to_owned));
        theirs.extend(
            RENAMED_IN_12
                .iter()
                .filter(|_| *major == 12)
                .map(|&name| name.to_owned()),
        );
        for header in READ_AS_TEXT {
            let text = fs::read_to_string(cache::include_dir(*major).join(header)).unwrap();
            let declarations = text.split("CUDARTAPI ").skip(1);
            let names = declarations.filter_map(|rest| Some(rest.split_once('(')?.0));
            // WGL is for Windows.
            let is_ours = |name: &&str| name.starts_with("cuda") && !name.contains("WGL");
            theirs.extend(names.filter(is_ours).map(str::to_owned));
        }
        let mut ours = public_symbols(*major);
        ours.retain(|name| !name.starts_with("__"));
        assert_same(&ours, &theirs);
    }
}

#[test]
fn each_library_defines_exactly_the_tables_symbols() {
    let folder = Dist::find().unwrap().libraries();
    let defined = |flag: &str, library: &str| -> BTreeSet<String> {
        let mut nm = Command::new("nm");
        nm.args([flag, "--defined-only", "--format=just-symbols"]);
        let listing = nm.arg(folder.join(library)).output().unwrap();
        assert!(listing.status.success(), "nm cannot read {library}");
        let names = String::from_utf8(listing.stdout).unwrap();
        names.lines().map(str::to_owned).collect()
    };
    for (major, archive) in [
        (12, "libcudart_static.a"),
        (13, "cuda13/libcudart_static.a"),
    ] {
        let (names, soname) = (public_symbols(major), format!("libcudart.so.{major}"));
        assert_same(&defined("--extern-only", archive), &names);
        let versioned = names.iter().map(|name| format!("{name}@@{soname}"));
        let expected = versioned.chain([soname.clone()]).collect();
        assert_same(&defined("--dynamic", &soname), &expected);
    }
}

/// The predicate of `signature.h` for a type that the table names.
fn predicate(type_name: &str) -> String {
    let size = match type_name {
        "str" => 1,
        "f64" => 8,
        "PointerAttributes13" => size_of::<abi::PointerAttributes13>(),
        "Resource13" => size_of::<abi::Resource13>(),
        "DeviceProp12" => size_of::<abi::DeviceProp12>(),
        "DeviceProp13" => size_of::<abi::DeviceProp13>(),
        _ if abi::constants().any(|group| group.name == type_name) => 4,
        _ => match abi::layouts()
            .iter()
            .find(|layout| layout.name == type_name)
        {
            Some(layout) => layout.size,
            // The runtime has its own names for the driver's handles.
            None if crate::predicate(type_name).starts_with("Exactly") => {
                return "AnyPointer".into();
            }
            None => return crate::predicate(type_name),
        },
    };
    format!("Plain<{size}>")
}

fn param_predicate(param: &Param, major: u32) -> String {
    let pointee = match (param.type_name.as_str(), major) {
        // What CUDA 13 adds to these is reserved, and not read.
        ("Resource", 13) => predicate("Resource13"),
        ("View", 13) => predicate("ResourceViewDesc"),
        (name, _) => predicate(name),
    };
    match param.mode {
        Mode::Value => pointee,

        Mode::In | Mode::Str => format!("Pointer<{pointee}, false>"),
        Mode::Out | Mode::InOut | Mode::New => format!("Pointer<{pointee}, true>"),
    }
}

#[test]
fn signatures_agree() {
    let mut functions = functions();
    functions.retain(|function| !matches!(function.entry.service, Service::Unsupported(..)));
    for (major, toolkit) in &*TOOLKITS {
        let mut source = include_str!("signature.h").to_owned();
        let is_declared = |function: &&Function| {
            function.is_in(*major) && toolkit.symbols.contains(&function.name)
        };
        for Function { name, entry, .. } in functions.iter().filter(is_declared) {
            let params: Vec<_> = entry
                .c_params()
                .map(|param| param_predicate(param, *major))
                .collect();
            writeln!(
                source,
                "static_assert(takes<{}>({name}));",
                params.join(", ")
            )
            .unwrap();
        }
        toolkit.compile(&source);
    }
}

/// The driver's enumerations that pass through the runtime as they are, by the runtime's prefix.
const SHARED_ENUMS: [(&str, &str); 24] = [
    ("Status", "cudaError"),
    ("DeviceAttribute", "cudaDevAttr"),
    ("PeerAttribute", "cudaDevP2PAttr"),
    ("Limit", "cudaLimit"),
    ("CacheConfig", "cudaFuncCachePrefer"),
    ("FunctionAttribute", "cudaFuncAttribute"),
    ("JitOption", "cudaJit"),
    ("LaunchAttributeId", "cudaLaunchAttribute"),
    ("CaptureMode", "cudaStreamCaptureMode"),
    ("CaptureStatus", "cudaStreamCaptureStatus"),
    ("NodeType", "cudaGraphNodeType"),
    ("UpdateResult", "cudaGraphExecUpdate"),
    ("InstantiateResult", "cudaGraphInstantiate"),
    ("GraphMemAttribute", "cudaGraphMemAttr"),
    ("MemAdvice", "cudaMemAdvise"),
    ("RangeAttribute", "cudaMemRangeAttribute"),
    ("PoolAttribute", "cudaMemPoolAttr"),
    ("LocationType", "cudaMemLocationType"),
    ("ResourceType", "cudaResourceType"),
    ("AddressMode", "cudaAddressMode"),
    ("FilterMode", "cudaFilterMode"),
    ("array", "cudaArray"),
    ("event", "cudaEvent"),
    ("host_register", "cudaHostRegister"),
];

#[test]
fn constants_agree() {
    let fold = |name: &str| name.replace('_', "").to_lowercase();
    for (_, toolkit) in &*TOOLKITS {
        let mut source = String::new();
        let mut check = |name: &str, value: u32| {
            writeln!(
                source,
                "static_assert((unsigned){name} == {value}u, {name:?});"
            )
            .unwrap();
        };
        for group in abi::constants() {
            for &(name, value) in group.values {
                check(&format!("{}{name}", group.prefix), value);
            }
        }
        for (ours, prefix) in SHARED_ENUMS {
            let group = declare::constants()
                .find(|group| group.name == ours)
                .unwrap();
            let mut compared = 0;
            for name in toolkit.names.iter().filter(|name| !name.contains('_')) {
                let Some(theirs) = name.strip_prefix(prefix).map(fold) else {
                    continue;
                };
                if let Some(&(_, value)) =
                    group.values.iter().find(|(ours, _)| fold(ours) == theirs)
                {
                    check(name, value);
                    compared += 1;
                }
            }
            assert!(
                compared > 0,
                "no value of {ours} has a namesake in {prefix}"
            );
        }
        toolkit.compile(&source);
    }
}

/// The driver's structures that pass through the runtime as they are, by the runtime's names.
const SHARED_STRUCTS: [(&str, &str); 17] = [
    ("Location", "cudaMemLocation"),
    ("AccessDesc", "cudaMemAccessDesc"),
    ("PoolProperties", "cudaMemPoolProps"),
    ("CopyAttributes", "cudaMemcpyAttributes"),
    ("CopyOperand", "cudaMemcpy3DOperand"),
    ("BatchCopy3D", "cudaMemcpy3DBatchOp"),
    ("SparseProperties", "cudaArraySparseProperties"),
    ("MemoryRequirements", "cudaArrayMemoryRequirements"),
    ("AccessPolicyWindow", "cudaAccessPolicyWindow"),
    ("LaunchAttribute", "cudaLaunchAttribute"),
    ("MemsetNodeParams", "cudaMemsetParams"),
    ("HostNodeParams", "cudaHostNodeParams"),
    ("MemAllocNodeParams", "cudaMemAllocNodeParams"),
    ("NodeParams", "cudaGraphNodeParams"),
    ("EdgeData", "cudaGraphEdgeData"),
    ("InstantiateParams", "cudaGraphInstantiateParams"),
    ("UpdateResultInfo", "cudaGraphExecUpdateResultInfo"),
];

/// The structures to which CUDA 13 adds reserved space.
const GROWN_IN_13: [&str; 3] = ["PointerAttributes", "Resource", "View"];

/// Where C must have members. It spells out the fields of a copy's two operands.
fn member_offsets(layout: &Layout) -> BTreeSet<usize> {
    let mut offsets = crate::member_offsets(layout);
    if layout.name.ends_with("Copy3D") && layout.c_type.starts_with("cuda") {
        let operand = abi::layouts()
            .iter()
            .find(|run| run.c_type.is_empty())
            .unwrap();
        let is_operand = |(name, _): &&(&str, usize)| ["source", "destination"].contains(name);
        for (_, start) in layout.fields.iter().filter(is_operand) {
            offsets.extend(operand.fields.iter().map(|(_, offset)| start + offset));
        }
    }
    offsets
}

#[test]
fn layouts_agree() {
    let own = abi::layouts()
        .iter()
        .filter(|layout| !layout.c_type.is_empty());
    let shared = SHARED_STRUCTS.map(|(name, c_type)| {
        (
            declare::layouts()
                .find(|layout| layout.name == name)
                .unwrap(),
            c_type,
        )
    });
    let named: Vec<_> = own
        .map(|layout| (layout, layout.c_type))
        .chain(shared)
        .collect();
    let mut faults = Vec::new();
    for (major, toolkit) in &*TOOLKITS {
        // C needs the keyword for a structure that has no typedef.
        let is_typedef =
            |name: &str| name.ends_with("_t") || toolkit.names.contains(&format!("{name}_st"));
        let keyword = |name: &str| if is_typedef(name) { "" } else { "struct " };
        let c_types: Vec<_> = named
            .iter()
            .map(|(_, name)| format!("{}{name}", keyword(name)))
            .collect();
        let records = toolkit.records(&c_types.iter().map(String::as_str).collect::<Vec<_>>());
        for ((layout, _), c_type) in named.iter().zip(&c_types) {
            let record = &records[c_type.as_str()];
            let has_grown = *major == 13 && GROWN_IN_13.contains(&layout.name);
            let start: BTreeSet<_> = record.offsets.range(..layout.size).copied().collect();
            if member_offsets(layout) != start || (layout.size != record.size && !has_grown) {
                faults.push(format!("{layout:?} is not CUDA {major}'s {record:?}"));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn device_properties_are_all_in_their_places() {
    for (major, toolkit) in &*TOOLKITS {
        let mut source = String::new();
        let mut check = |name: &str, offset: usize, size: Option<usize>| {
            let size = size.map(|size| format!(" && sizeof(cudaDeviceProp::{name}) == {size}"));
            let (place, size) = (
                format!("offsetof(cudaDeviceProp, {name}) == {offset}"),
                size.unwrap_or_default(),
            );
            writeln!(source, "static_assert({place}{size}, {name:?});").unwrap();
        };
        check("uuid", abi::properties::NAME_LEN, Some(16));
        check("totalGlobalMem", abi::properties::TOTAL_MEMORY, Some(8));
        let mut end = 0;
        for (offset, field) in abi::properties::layout(*major) {
            let size = field.width * field.attributes.len();
            check(field.name, offset, Some(size));
            end = offset + size;
        }
        check("reserved", end, None);
        toolkit.compile(&source);
    }
}
