//! What each kernel needs, counting everything that it may call.

use std::collections::BTreeSet;

use super::builder::{Uses, lay_out_parameters};
use super::symbols::{Initializer, Located, Symbols, Term};
use crate::LoadErrorKind::Limit;
use crate::code::Function;
use crate::limits::{self, MAX_LOCAL_BYTES, MAX_SHARED_BYTES, MAX_THREADS_PER_BLOCK};
use crate::syntax::Linkage;
use crate::types::{index, low};
use crate::{Kernel, Region};

/// The start of shared memory belongs to NVIDIA's device libraries; variables come after it.
pub const RESERVED_SHARED_BYTES: u32 = limits::RESERVED_SHARED_BYTES_PER_BLOCK;

/// With more, registers would limit how many threads are resident, which here they do not.
const NOMINAL_REGISTERS: u32 = limits::MAX_REGISTERS / limits::MAX_THREADS_PER_MULTIPROCESSOR;

/// How to start a kernel.
#[derive(Debug)]
pub struct Entry {
    pub function: u32,
    /// The address of each static shared variable that it can reach, sorted by variable.
    shared: Vec<(u32, u32)>,
    dynamic_shared: u32,
    uses_reserved_shared: bool,
}

impl Entry {
    pub fn shared_address(&self, variable: u32) -> u32 {
        let position = self
            .shared
            .binary_search_by_key(&variable, |&(variable, _)| variable);
        position.map_or(self.dynamic_shared, |position| self.shared[position].1)
    }

    pub fn shared_region(&self, dynamic_bytes: u32) -> Region {
        let start = if self.uses_reserved_shared {
            0
        } else {
            RESERVED_SHARED_BYTES
        };
        let len = self.dynamic_shared + dynamic_bytes - start;
        Region {
            start: start.into(),
            len: len.into(),
            writable: true,
        }
    }
}

struct CallGraph<'a> {
    functions: &'a [Function],
    uses: &'a [Uses],
    /// The functions that an indirect call may reach.
    addressed: BTreeSet<u32>,
}

impl CallGraph<'_> {
    fn callees(&self, function: u32) -> Vec<u32> {
        let uses = &self.uses[function as usize];
        let indirect = uses
            .calls_indirectly
            .then_some(&self.addressed)
            .into_iter()
            .flatten();
        uses.callees.iter().chain(indirect).copied().collect()
    }

    /// The functions that a kernel can reach, and its deepest stack if none of them recurs.
    fn explore(&self, kernel: u32) -> (Vec<u32>, u64) {
        let mut depths = std::collections::BTreeMap::from([(kernel, 0)]);
        let mut open = vec![(kernel, self.callees(kernel), 0)];
        while let Some((function, pending, deepest)) = open.last_mut() {
            match pending.last().map(|&callee| (callee, depths.get(&callee))) {
                Some((_, Some(&depth))) => {
                    *deepest = depth.max(*deepest);
                    pending.pop();
                }
                Some((callee, None)) => {
                    depths.insert(callee, 0);
                    open.push((callee, self.callees(callee), 0));
                }
                None => {
                    let code = &self.functions[*function as usize];
                    let padding = if *function == kernel {
                        0
                    } else {
                        code.frame_align - 8
                    };
                    depths.insert(*function, *deepest + u64::from(code.frame_bytes + padding));
                    open.pop();
                }
            }
        }
        (depths.keys().copied().collect(), depths[&kernel])
    }
}

pub fn describe(
    symbols: &Symbols<'_>,
    functions: &[Function],
    uses: &[Uses],
    initializers: &[Initializer],
) -> Result<(Vec<Kernel>, Vec<Entry>), Located> {
    let terms = initializers
        .iter()
        .flat_map(|initializer| &initializer.elements);
    let in_data = terms.filter_map(|&(_, term)| match term {
        Term::Function { function, .. } => Some(function),
        _ => None,
    });
    let addressed = in_data.chain(uses.iter().flat_map(|uses| uses.addressed.iter().copied()));
    let addressed = addressed
        .filter(|&function| !functions[function as usize].is_kernel)
        .collect();
    let graph = CallGraph {
        functions,
        uses,
        addressed,
    };
    let constant_bytes = symbols.constant_bytes()?;
    let kernels = symbols
        .functions
        .iter()
        .enumerate()
        .filter(|(_, (_, f))| f.is_kernel);
    let describe =
        |(position, &(unit, function)): (usize, &(usize, &crate::syntax::Function<'_>))| {
            let (reached, local_bytes) = graph.explore(index(position));
            let entry = lay_out_shared(
                symbols,
                index(position),
                reached.iter().map(|&f| &uses[f as usize]),
            );
            let too_much = |what, limit| {
                (
                    unit,
                    Limit.at(
                        function.line,
                        format!("more than {limit} bytes of {what} memory"),
                    ),
                )
            };
            let entry = entry.ok_or_else(|| too_much("static shared", MAX_SHARED_BYTES))?;
            if local_bytes > MAX_LOCAL_BYTES.into() {
                return Err(too_much("local", MAX_LOCAL_BYTES));
            }
            let parameters = lay_out_parameters(function).map_err(|why| (unit, why))?;
            let bounds = function.max_block.iter().chain(&function.required_block);
            let max_threads = bounds
                .map(|block| block.volume())
                .fold(MAX_THREADS_PER_BLOCK.into(), u64::min);
            let kernel = Kernel {
                name: function.name.into(),
                parameter_bytes: parameters.last().map_or(0, |last| last.offset + last.size),
                parameters,
                static_shared_bytes: entry.dynamic_shared - RESERVED_SHARED_BYTES,
                local_bytes: low(local_bytes),
                constant_bytes,
                registers: index(functions[position].registers.len()).min(NOMINAL_REGISTERS),
                max_threads_per_block: low(max_threads),
                required_block: function.required_block,
                target: symbols.units[unit].target,
            };
            Ok((kernel, entry))
        };
    kernels.map(describe).collect()
}

/// Places the shared variables that some functions use, if they fit.
fn lay_out_shared<'a>(
    symbols: &Symbols<'_>,
    function: u32,
    mut uses: impl Iterator<Item = &'a Uses> + Clone,
) -> Option<Entry> {
    let variables: BTreeSet<u32> = uses
        .clone()
        .flat_map(|uses| &uses.shared)
        .copied()
        .collect();
    let within_limit =
        |end: u64| (end <= u64::from(RESERVED_SHARED_BYTES + MAX_SHARED_BYTES)).then_some(low(end));
    let (mut shared, mut end, mut dynamic_align) = (Vec::new(), RESERVED_SHARED_BYTES, 1);
    for variable in variables {
        let declared = symbols.shared[variable as usize].1;
        if declared.linkage == Linkage::Extern {
            dynamic_align = declared.align.max(dynamic_align).max(16);
        } else {
            let start = u64::from(end).next_multiple_of(declared.align);
            end = within_limit(start + declared.size)?;
            shared.push((variable, low(start)));
        }
    }
    Some(Entry {
        function,
        shared,
        dynamic_shared: within_limit(u64::from(end).next_multiple_of(dynamic_align))?,
        uses_reserved_shared: uses.any(|uses| uses.reserved_shared),
    })
}
