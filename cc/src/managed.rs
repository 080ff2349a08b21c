//! `__managed__` variables, which clang lacks for CUDA.
//!
//! The prelude makes each a device variable in a section of its own. In the PTX it then gets the
//! `.managed` attribute. In the host's IR it gives way to a function that returns its address, and
//! that has the runtime load the module first, so a program does not start CUDA before it must.

use crate::error::Error;

const SECTION: &str = ", section \"margay.managed\"";
/// Begins the names of the values that this module adds to functions.
const VALUE: &str = "%managed.";

/// The operators of constant expressions that can hold an address, and their modifiers.
const OPERATORS: [&str; 9] = [
    "getelementptr",
    "ptrtoint",
    "ptrtoaddr",
    "inttoptr",
    "bitcast",
    "trunc",
    "add",
    "sub",
    "xor",
];
const MODIFIERS: [&str; 4] = ["inbounds", "nusw", "nuw", "nsw"];

/// The name, and the rest of the line, if the line declares or defines a managed variable.
fn variable(line: &str) -> Option<(&str, &str)> {
    let (name, rest) = line.strip_prefix('@')?.split_once(" = ")?;
    rest.contains(SECTION).then_some((name, rest))
}

pub fn any_in(ir: &str) -> bool {
    ir.contains(SECTION)
}

/// Gives the attribute to the variables that are managed in `ir`, from which `ptx` was made.
pub fn mark_in_ptx(ptx: &str, ir: &str) -> String {
    let names: Vec<_> = ir
        .lines()
        .filter_map(variable)
        .map(|(name, _)| name)
        .collect();
    let mark = |line: &str| {
        let declared = line.split(['=', '[', ';']).next().unwrap_or(line);
        let name = declared.split_whitespace().last();
        if line.starts_with('.') && name.is_some_and(|name| names.contains(&name)) {
            line.replacen(".global ", ".global .attribute(.managed) ", 1)
        } else {
            line.to_owned()
        }
    };
    ptx.split_inclusive('\n').map(mark).collect()
}

/// Replaces each use of the global `@name`, outside string constants.
pub fn replace_symbol(ir: &str, name: &str, replacement: &str) -> String {
    let symbol = format!("@{name}");
    let continues = |c: char| c.is_ascii_alphanumeric() || "_.$-".contains(c);
    let mut result = String::with_capacity(ir.len());
    let mut copied = 0;
    for (start, _) in ir.match_indices(&symbol) {
        let line = ir[..start].rsplit('\n').next().unwrap_or_default();
        let quoted = line.matches('"').count() % 2 == 1;
        if !quoted && !ir[start + symbol.len()..].starts_with(continues) {
            result += &ir[copied..start];
            result += replacement;
            copied = start + symbol.len();
        }
    }
    result + &ir[copied..]
}

/// Makes the host's code reach each managed variable through its address function.
pub fn redirect_on_host(ir: &str) -> Result<String, Error> {
    let variables: Vec<_> = ir.lines().filter_map(variable).collect();
    if variables.is_empty() {
        return Ok(ir.to_owned());
    }
    let names: Vec<_> = variables.iter().map(|(name, _)| *name).collect();
    let mut rewriter = Rewriter::default();
    for line in ir.lines().filter(|line| variable(line).is_none()) {
        rewriter.add(line, &names)?;
    }
    let mut output = rewriter.lines.join("\n");
    output += "\ndeclare i8 @__cudaInitModule(ptr)\n";
    for (name, definition) in variables {
        output += &address_function(name, definition);
    }
    Ok(output)
}

fn address_function(name: &str, definition: &str) -> String {
    let linkage = match definition.split(' ').next() {
        Some("external") => return format!("declare ptr @{name}.address()\n"),
        Some("internal") => "internal",
        _ => "weak",
    };
    format!(
        "@{name}.pointer = {linkage} global ptr null
@{name}.module = {linkage} global ptr null
define {linkage} ptr @{name}.address() {{
  %module = load ptr, ptr @{name}.module
  %loaded = call i8 @__cudaInitModule(ptr %module)
  %address = load ptr, ptr @{name}.pointer
  ret ptr %address
}}
"
    )
}

#[derive(Default)]
struct Rewriter {
    lines: Vec<String>,
    /// Where in `lines` the current function's first instruction is.
    entry: usize,
    values: u32,
}

impl Rewriter {
    fn add(&mut self, line: &str, names: &[&str]) -> Result<(), Error> {
        let uses = |name: &&&str| replace_symbol(line, name, "") != line;
        let used: Vec<&str> = names.iter().filter(uses).copied().collect();
        match used.first() {
            _ if line.starts_with("declare void @__cudaRegisterManagedVar(") => {
                // clang declares it with the parameters of HIP's.
                let parameters = "(ptr, ptr, ptr, ptr, i32, i64, i32, i32)";
                self.lines.push(format!(
                    "declare void @__cudaRegisterManagedVar{parameters}"
                ));
            }
            None => self.lines.push(line.to_owned()),
            Some(name) if line.contains("call void @__cudaRegisterVar(") => {
                self.register(line, name)?
            }
            // These lists only keep symbols alive.
            Some(_) if line.starts_with("@llvm.") || line.starts_with("@__clang_") => {
                let keep = |line: String, name: &&str| {
                    replace_symbol(&line, name, &format!("@{name}.address"))
                };
                self.lines.push(used.iter().fold(line.to_owned(), keep));
            }
            Some(name) if !line.starts_with(' ') => {
                return Err(Error::ManagedAddressInConstant((*name).to_owned()));
            }
            Some(_) => self.redirect(line, &used),
        }
        if line.starts_with("define ") || line == "entry:" {
            self.entry = self.lines.len();
        }
        Ok(())
    }

    fn register(&mut self, call: &str, name: &str) -> Result<(), Error> {
        let module = call.split(['(', ',']).nth(1);
        let module = module.ok_or(Error::UnexpectedIr("the registration of a variable"))?;
        self.lines
            .push(format!("  store {module}, ptr @{name}.module"));
        let call = call.replace("@__cudaRegisterVar(", "@__cudaRegisterManagedVar(");
        self.lines
            .push(replace_symbol(&call, name, &format!("@{name}.pointer")));
        Ok(())
    }

    fn redirect(&mut self, instruction: &str, names: &[&str]) {
        let mut line = instruction.to_owned();
        let mut before = Vec::new();
        let mut define = |operation: String| {
            self.values += 1;
            let value = format!("{VALUE}{}", self.values);
            before.push(format!("  {value} = {operation}"));
            value
        };
        for name in names {
            line = replace_symbol(&line, name, &define(format!("call ptr @{name}.address()")));
        }
        while let Some((span, operation)) = innermost_expression(&line) {
            line.replace_range(span, &define(operation));
        }
        // Nothing may precede a phi in its block.
        let at = if line.contains(" = phi ") {
            self.entry
        } else {
            self.lines.len()
        };
        self.lines.splice(at..at, before);
        self.lines.push(line);
    }
}

/// Finds a constant expression that is constant no longer, and spells it as an instruction.
fn innermost_expression(line: &str) -> Option<(std::ops::Range<usize>, String)> {
    let mut opened = Vec::new();
    for (at, character) in line.char_indices() {
        if character == '(' {
            opened.push(at);
        }
        if character != ')' {
            continue;
        }
        let open = opened.pop()?;
        let operands = &line[open + 1..at];
        let mut head = line[..open].trim_end();
        while let Some(shorter) = MODIFIERS.iter().find_map(|word| head.strip_suffix(word)) {
            head = shorter.trim_end();
        }
        let operator = head.rsplit(' ').next().unwrap_or_default();
        if operands.contains(VALUE) && OPERATORS.contains(&operator) {
            let start = head.len() - operator.len();
            let mut operands = operands.to_owned();
            if matches!(operator, "add" | "sub" | "xor") {
                // As an instruction, it names the type of its first operand only.
                let second = last_operand(&operands);
                let type_length = operands[second..].find(' ')? + 1;
                operands.replace_range(second..second + type_length, "");
            }
            return Some((start..at + 1, format!("{}{operands}", &line[start..open])));
        }
    }
    None
}

/// Where the last of the comma-separated operands begins.
fn last_operand(operands: &str) -> usize {
    let is_outermost =
        |at: &usize| operands[*at..].matches('(').count() == operands[*at..].matches(')').count();
    let mut starts = operands.rmatch_indices(", ").map(|(at, _)| at + 2);
    starts.find(is_outermost).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const X: &str = "@x = internal global i32 undef, section \"margay.managed\", align 4\n";

    #[test]
    fn a_symbol_is_replaced_neither_as_a_prefix_nor_in_a_string() {
        let ir = "@s = constant c\"a@x \"\n  call @xy(ptr @x, ptr @x.1)";
        let expected = "@s = constant c\"a@x \"\n  call @xy(ptr %v, ptr @x.1)";
        assert_eq!(replace_symbol(ir, "x", "%v"), expected);
    }

    #[test]
    fn nested_constant_expressions_become_instructions() {
        let store = "  store i64 add nsw (i64 ptrtoint (ptr @x to i64), i64 4), ptr %0";
        let ir = redirect_on_host(&format!("{X}define void @f() {{\n{store}\n}}")).unwrap();
        let expected = "  %managed.1 = call ptr @x.address()
  %managed.2 = ptrtoint ptr %managed.1 to i64
  %managed.3 = add nsw i64 %managed.2, 4
  store i64 %managed.3, ptr %0";
        assert!(ir.contains(expected), "{ir}");
    }

    #[test]
    fn an_address_in_a_static_initialiser_is_refused() {
        let result = redirect_on_host(&format!("{X}@p = global ptr @x"));
        assert!(matches!(result, Err(Error::ManagedAddressInConstant(name)) if name == "x"));
    }

    #[test]
    fn only_managed_variables_get_the_attribute() {
        let ptx = ".global .align 4 .u32 x = 5;\n.global .align 8 .u64 p = x;\n";
        let expected =
            ".global .attribute(.managed) .align 4 .u32 x = 5;\n.global .align 8 .u64 p = x;\n";
        assert_eq!(mark_in_ptx(ptx, X), expected);
    }
}
