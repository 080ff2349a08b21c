//! The C source of a guest's library, which only hands each call's arguments to the interpreter.

use std::fmt::Write;

use crate::{Element, Entry, Form, Library};

/// What the definitions from [`definition`] need.
pub const PRELUDE: &str = "#include <stdint.h>
static uint64_t from_float(float value) { return (union { float value; uint32_t bits; }){value}.bits; }
static uint64_t from_double(double value) { return (union { double value; uint64_t bits; }){value}.bits; }
";

/// Defines an entry's function. It puts its arguments in the array `words`, and returns `result`.
///
/// Every integer and pointer takes a whole register or stack slot, so one type serves for all.
pub fn definition(entry: &Entry, result: &str) -> String {
    let (mut parameters, mut words) = (Vec::new(), String::new());
    for (index, parameter) in entry.parameters.iter().enumerate() {
        let (c_type, convert) = match parameter.form {
            Form::Value(Element::Float(4)) => ("float", "from_float"),
            Form::Value(Element::Float(_)) => ("double", "from_double"),
            _ => ("uint64_t", ""),
        };
        parameters.push(format!("{c_type} a{index}"));
        let _ = write!(words, "{convert}(a{index}), ");
    }
    if parameters.is_empty() {
        parameters.push("void".to_owned());
    }
    let (name, parameters) = (&entry.name, parameters.join(", "));
    format!(
        "uint64_t {name}({parameters}) {{ const uint64_t words[] = {{{words}0}}; return {result}; }}\n"
    )
}

/// The source of a library for one major version of CUDA, or for zero of whichever is in use.
pub fn source(library: &Library, major: u8) -> String {
    let declaration = "uint64_t margayForward_v1(uint8_t, uint8_t, uint32_t, const uint64_t *);\n";
    let export = |entry: &Entry| {
        let (number, key) = (library.number, entry.key);
        definition(
            entry,
            &format!("margayForward_v1({number}, {major}, {key}u, words)"),
        )
    };
    let exports: String = library.table().entries.iter().map(export).collect();
    format!("{PRELUDE}{declaration}{exports}")
}
