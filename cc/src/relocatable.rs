//! Separate compilation of device code.
//!
//! With `-dc`, an object carries its device code as LLVM IR behind a header line, and its
//! constructor calls `__cudaRegisterLinkedBinary_margay_<unit>`. The device link finds the IR in
//! objects and archives, makes one PTX module of it all, and defines those functions.

use std::collections::BTreeSet;
use std::fmt::Write;

use memchr::memmem;

use crate::managed::replace_symbol;

/// Begins a unit: the format's version, the unit's id and the length of its IR follow.
const UNIT: &str = "margay relocatable device code ";
/// Begins the note by which a device-linked object claims a unit: its id follows.
const LINKED: &str = "margay linked device code ";
const FORMAT_VERSION: &str = "1";

/// What the driver provides to every module.
const SYSTEM_CALLS: [&str; 5] = [
    "vprintf",
    "malloc",
    "free",
    "__assertfail",
    "__cxa_pure_virtual",
];

/// The device code of one source file.
#[derive(Debug, PartialEq, Eq)]
pub struct Unit {
    id: u64,
    pub ir: String,
}

/// A unit as an object carries it.
pub fn pack(id: u64, ir: &str) -> String {
    format!("{UNIT}{FORMAT_VERSION} {id:x} {}\n{ir}", ir.len())
}

/// The units found in a link's inputs.
#[derive(Default)]
pub struct Collection {
    units: Vec<Unit>,
    linked: BTreeSet<u64>,
}

impl Collection {
    /// Adds what an object or archive holds. `None` if that is damaged or in another format.
    pub fn scan(&mut self, file: &[u8]) -> Option<()> {
        let line_at = |start: usize| {
            let length = memchr::memchr(b'\n', &file[start..])?;
            Some((
                str::from_utf8(&file[start..][..length]).ok()?,
                &file[start + length + 1..],
            ))
        };
        for start in memmem::find_iter(file, UNIT) {
            let (header, rest) = line_at(start + UNIT.len())?;
            let [FORMAT_VERSION, id, length] = header.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let id = u64::from_str_radix(id, 16).ok()?;
            let ir = str::from_utf8(rest.get(..length.parse().ok()?)?)
                .ok()?
                .to_owned();
            if self.units.iter().all(|unit| unit.id != id) {
                self.units.push(Unit { id, ir });
            }
        }
        for start in memmem::find_iter(file, LINKED) {
            let (id, _) = line_at(start + LINKED.len())?;
            self.linked.insert(u64::from_str_radix(id, 16).ok()?);
        }
        Some(())
    }

    pub fn into_unlinked(mut self) -> Vec<Unit> {
        self.units.retain(|unit| !self.linked.contains(&unit.id));
        self.units
    }
}

/// Renames a unit's hooks in its host IR. clang names them after the source's path as typed, which
/// two files in different folders can share.
pub fn name_unit(host_ir: &str, id: u64) -> String {
    const HOOK: &str = "@__cudaRegisterLinkedBinary";
    let Some((_, rest)) = host_ir.split_once(HOOK) else {
        // The file has device functions only, and so nothing to register.
        return format!("{host_ir}\n@__fatbinwrap_margay_{id:x} = constant i8 0\n");
    };
    let clangs_name = rest.split('(').next().unwrap_or(rest);
    let ours = format!("_margay_{id:x}");
    (host_ir.replace(&format!("{HOOK}{clangs_name}"), &format!("{HOOK}{ours}"))).replace(
        &format!("@__fatbinwrap{clangs_name}"),
        &format!("@__fatbinwrap{ours}"),
    )
}

/// Mends a fault of clang's: when the host names a `static` device variable, clang defines it
/// under a unique name, but leaves the kernels referring to the plain one.
pub fn unify_static_variables(ir: String) -> String {
    let defined = ir
        .lines()
        .filter_map(|line| line.strip_prefix('@')?.split_once(" = "));
    let renamed: Vec<(String, String)> = defined
        .filter_map(|(name, _)| Some((name.split_once("__static__")?.0.into(), name.into())))
        .collect();
    renamed.into_iter().fold(ir, |ir, (plain, unique)| {
        let declaration = format!("@{plain} = external ");
        let lines = ir
            .split_inclusive('\n')
            .filter(|line| !line.starts_with(&declaration));
        replace_symbol(&lines.collect::<String>(), &plain, &format!("@{unique}"))
    })
}

/// The newest architecture that any function in the IR was compiled for.
pub fn architecture_of(ir: &str) -> Option<&str> {
    let attributes = ir.lines().filter(|line| line.starts_with("attributes #"));
    let names =
        attributes.filter_map(|line| line.split_once("\"target-cpu\"=\"")?.1.split('"').next());
    names.max_by_key(|name| (name.trim_end_matches(['a', 'f']).len(), *name))
}

/// The functions and variables that linked PTX still expects from elsewhere.
pub fn undefined_symbols(ptx: &str) -> Vec<&str> {
    let declarations = ptx.lines().filter(|line| line.starts_with(".extern"));
    declarations
        // Dynamic shared memory is declared like this, and never defined.
        .filter(|line| !line.contains(".shared"))
        .filter_map(|line| {
            line.split_whitespace()
                .last()?
                .split(['(', '[', ';'])
                .next()
        })
        .filter(|name| !SYSTEM_CALLS.contains(name))
        .collect()
}

/// C source that registers `ptx` once, and with it the kernels and variables of each unit.
pub fn registration(units: &[Unit], ptx: &str) -> String {
    let mut source = String::from("static const char image[] __attribute__((aligned(8))) =\n\"");
    for byte in ptx.bytes() {
        match byte {
            b'\n' => source.push_str("\\n\"\n\""),
            b'"' | b'\\' | b'?' | ..b' ' | 0x7f.. => drop(write!(source, "\\{byte:03o}")),
            _ => source.push(byte.into()),
        }
    }
    source.push_str("\";\n");
    source.push_str(include_str!("../include/registration.c"));
    for Unit { id, .. } in units {
        let _ = writeln!(source, "UNIT({id:x}, \"{LINKED}{id:x}\\n\")");
    }
    source
}

#[cfg(test)]
mod tests {
    use super::*;

    fn units_in(file: &str) -> Option<Vec<Unit>> {
        let mut found = Collection::default();
        found.scan(file.as_bytes())?;
        Some(found.into_unlinked())
    }

    #[test]
    fn each_unit_is_found_once_unless_it_is_linked_already() {
        let (one, two) = (pack(1, "one\n"), pack(0x2f, "two"));
        let found = units_in(&format!("\0{one}\0{two}{two}{LINKED}1\n")).unwrap();
        let ir = "two".to_owned();
        assert_eq!(found, [Unit { id: 0x2f, ir }]);
    }

    #[test]
    fn a_cut_unit_or_a_later_format_is_refused() {
        let unit = pack(1, "code");
        assert_eq!(units_in(&unit[..unit.len() - 1]), None);
        assert_eq!(units_in(&format!("{UNIT}2 1 4\ncode")), None);
    }

    #[test]
    fn only_what_the_driver_lacks_is_undefined() {
        let ptx = ".extern .func  (.param .b32 func_retval0) vprintf\n\
                   .extern .func _Z1fv\n\
                   .extern .shared .align 4 .b8 tile[];\n\
                   .extern .global .align 4 .b8 table[32];\n";
        assert_eq!(undefined_symbols(ptx), ["_Z1fv", "table"]);
    }
}
