//! NVML's part of the call table and `margay-nvml-abi`, compared with NVIDIA's header.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use margay_nvml_abi::{MemoryV2, SONAME, Temperature, layouts, status};
use margay_table::emit::{join, nvml};
use margay_tests::cache;

use crate::toolkit::Toolkit;
use crate::{assert_same, exports, member_offsets, param_predicate};

/// With this macro, each version of a function keeps its own name.
const INCLUDES: &str = "#define NVML_NO_UNVERSIONED_FUNC_DEFS\n#include <nvml.h>\n";

static HEADER: LazyLock<Toolkit> = LazyLock::new(|| {
    Toolkit::read_api(cache::nvml_dir().join("include"), INCLUDES, "nvmlReturn_t")
});

#[test]
fn the_guest_exports_the_declared_symbols() {
    let others = ["nvmlErrorString", "nvmlInternalGetExportTable"].map(str::to_owned);
    let mut declared: BTreeSet<_> = HEADER.symbols.iter().cloned().chain(others).collect();
    // A member of a structure, which reads like a function.
    declared.remove("nvmlReturn");
    assert_same(&exports(SONAME, "nvml"), &declared);
}

#[test]
fn signatures_and_constants_agree() {
    let signatures = join(nvml::functions(&margay_table::entries()), "\n", |entry| {
        let params = join(entry.c_params(), ", ", param_predicate);
        format!("static_assert(takes<{params}>({}));", entry.name)
    });
    let codes = status::VALUES
        .iter()
        .map(|&(name, code)| (format!("NVML_ERROR_{name}"), code));
    let versions = [
        ("nvmlMemory_v2", MemoryV2::VERSION),
        ("nvmlTemperature_v1", Temperature::VERSION),
    ];
    let constants = join(
        codes.chain(versions.map(|(name, value)| (name.to_owned(), value))),
        "\n",
        |(name, value)| format!("static_assert({name} == {value});"),
    );
    HEADER.compile(&[include_str!("signature.h"), &signatures, &constants].join("\n"));
}

#[test]
fn layouts_agree() {
    let records = HEADER.records(&Vec::from_iter(
        layouts().iter().map(|layout| layout.c_type),
    ));
    for layout in layouts() {
        let record = &records[layout.c_type];
        assert_eq!(
            (layout.size, &member_offsets(layout)),
            (record.size, &record.offsets),
            "{}",
            layout.name
        );
    }
}
