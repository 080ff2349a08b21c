//! `.table` files: short pieces of code, each with rows of operands and results.
//!
//! Each piece is wrapped in a kernel and launched three ways, which take different paths through
//! the interpreter: a row for each thread, the same with some threads branching around the code,
//! and a row for each block.

use crate::value::{Expected, Kind};
use crate::{Argument, Case, Check, Launch, Result, syntax};

/// Every operand and result has a cell of this size.
const CELL: usize = 8;
/// What results hold before the code runs, and so in the threads that go around it.
const UNTOUCHED: u64 = 0x5a5a_5a5a_5a5a_5a5a;

struct Column<'a> {
    name: &'a str,
    kind: Kind,
    /// The type of its register.
    ty: &'a str,
}

struct Table<'a> {
    code: Vec<&'a str>,
    inputs: Vec<Column<'a>>,
    outputs: Vec<Column<'a>>,
    rows: Vec<(&'a str, Vec<Expected>)>,
    operands: Vec<u8>,
}

pub fn parse(text: &str) -> Result<Vec<Case>> {
    let lines = text
        .lines()
        .map(str::trim)
        .filter(|line| !line.starts_with('#'));
    let lines: Vec<_> = lines.collect();
    let mut cases = Vec::new();
    for paragraph in lines
        .split(|line| line.is_empty())
        .filter(|lines| !lines.is_empty())
    {
        let table = Table::parse(paragraph)?;
        let rows = u32::try_from(table.rows.len()).map_err(|_| syntax(paragraph[0]))?;
        cases.push(table.case("by thread", [1, 300], [0, 1, 3]));
        cases.push(table.case("diverged", [1, 300], [0, 1, 1]));
        cases.push(table.case("by block", [rows, 40], [1, 0, 3]));
    }
    Ok(cases)
}

fn columns(text: &str) -> Result<Vec<Column<'_>>> {
    let columns = text.split_whitespace().map(|word| {
        let (name, ty) = word.split_once(':').ok_or_else(|| syntax(word))?;
        Ok(Column {
            name,
            kind: Kind::parse(ty)?,
            ty,
        })
    });
    columns.collect()
}

impl<'a> Table<'a> {
    fn parse(lines: &[&'a str]) -> Result<Self> {
        let code: Vec<_> = lines
            .iter()
            .copied()
            .take_while(|line| !line.contains("->"))
            .collect();
        let split = |line: &'a str| line.split_once("->").ok_or_else(|| syntax(line));
        let [heading, rows @ ..] = &lines[code.len()..] else {
            return Err(syntax(lines[0]));
        };
        let (inputs, outputs) = split(heading)?;
        let (inputs, outputs) = (columns(inputs)?, columns(outputs)?);
        let mut table = Self {
            code,
            inputs,
            outputs,
            rows: Vec::new(),
            operands: Vec::new(),
        };
        for &row in rows {
            let [operands, results] = <[&str; 2]>::from(split(row)?).map(str::split_whitespace);
            if (operands.clone().count(), results.clone().count())
                != (table.inputs.len(), table.outputs.len())
            {
                return Err(syntax(row));
            }
            for (column, operand) in table.inputs.iter().zip(operands) {
                table
                    .operands
                    .extend(column.kind.bits(operand)?.to_le_bytes());
            }
            let results = table.outputs.iter().zip(results);
            let results = results.map(|(column, result)| Expected::parse(column.kind, result));
            table.rows.push((row, results.collect::<Result<_>>()?));
        }
        if table.rows.is_empty() || table.code.is_empty() {
            Err(syntax(lines[0]))
        } else {
            Ok(table)
        }
    }

    /// A thread takes row `block * per_block + thread * per_thread`, and goes around the code if
    /// its index is `skipped` modulo 3.
    fn case(&self, manner: &str, [blocks, threads]: [u32; 2], selection: [u32; 3]) -> Case {
        let [per_block, per_thread, skipped] = selection;
        let mut elements = Vec::new();
        for (block, thread) in
            (0..blocks).flat_map(|block| (0..threads).map(move |thread| (block, thread)))
        {
            let (row, results) =
                &self.rows[(block * per_block + thread * per_thread) as usize % self.rows.len()];
            for (column, &result) in self.outputs.iter().zip(results) {
                let untouched = if column.kind == Kind::Predicate {
                    1
                } else {
                    column.kind.truncate(UNTOUCHED)
                };
                let expected = if thread % 3 == skipped {
                    Expected::Bits(untouched)
                } else {
                    result
                };
                elements.push((
                    column.kind,
                    expected,
                    format!("%{} of `{row}` in thread {thread}", column.name),
                ));
            }
        }
        let buffers = [self.operands.clone(), vec![0; elements.len() * CELL]].map(Argument::Buffer);
        let values = selection.map(|value| Argument::Value(value.into()));
        Case {
            name: format!("{} ({manner})", self.code.join(" ")),
            ptx: self.ptx(),
            launch: Launch {
                kernel: "table".into(),
                grid: [blocks, 1, 1],
                block: [threads, 1, 1],
                ..Launch::default()
            },
            arguments: buffers.into_iter().chain(values).collect(),
            checks: vec![Check {
                argument: 1,
                stride: CELL,
                elements,
            }],
        }
    }

    fn ptx(&self) -> String {
        let (mut before, mut after) = (String::new(), String::new());
        for (offset, Column { name, kind, ty }) in (0..).step_by(CELL).zip(&self.inputs) {
            before += &format!(".reg .{ty} %{name};\n");
            before += &match kind {
                Kind::Predicate => {
                    format!("ld.global.u32 %word, [%in+{offset}]; setp.ne.u32 %{name}, %word, 0;\n")
                }
                _ => format!("ld.global.{ty} %{name}, [%in+{offset}];\n"),
            };
        }
        for (offset, Column { name, kind, ty }) in (0..).step_by(CELL).zip(&self.outputs) {
            let (bits, untouched) = (8 * kind.bytes(), kind.truncate(UNTOUCHED));
            before += &format!(".reg .{ty} %{name};\n");
            if *kind == Kind::Predicate {
                before += &format!("mov.pred %{name}, 1;\n");
                after += &format!(
                    "selp.u32 %word, 1, 0, %{name}; st.global.u32 [%out+{offset}], %word;\n"
                );
            } else {
                before += &format!("mov.b{bits} %{name}, {untouched:#x};\n");
                after += &format!("st.global.{ty} [%out+{offset}], %{name};\n");
            }
        }
        let (rows, code) = (self.rows.len(), self.code.join("\n"));
        let (input_bytes, output_bytes) = (self.inputs.len() * CELL, self.outputs.len() * CELL);
        format!(
            ".version 7.8
            .target sm_80
            .address_size 64
            .visible .entry table(.param .u64 operands, .param .u64 results,
                .param .u32 per_block, .param .u32 per_thread, .param .u32 skipped)
            {{
                .reg .u64 %in, %out;
                .reg .u32 %block, %thread, %row, %word;
                .reg .pred %skips;
                mov.u32 %block, %ctaid.x;
                mov.u32 %thread, %tid.x;
                ld.param.u32 %word, [per_block];
                mul.lo.u32 %row, %block, %word;
                ld.param.u32 %word, [per_thread];
                mad.lo.u32 %row, %thread, %word, %row;
                rem.u32 %row, %row, {rows};
                ld.param.u64 %in, [operands];
                mad.wide.u32 %in, %row, {input_bytes}, %in;
                mov.u32 %word, %ntid.x;
                mad.lo.u32 %row, %block, %word, %thread;
                ld.param.u64 %out, [results];
                mad.wide.u32 %out, %row, {output_bytes}, %out;
                {before}
                rem.u32 %row, %thread, 3;
                ld.param.u32 %word, [skipped];
                setp.eq.u32 %skips, %row, %word;
                @%skips bra JOIN;
                {{ {code} }}
            JOIN:
                {after}
                ret;
            }}"
        )
    }
}
