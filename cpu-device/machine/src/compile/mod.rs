//! From syntax trees to executable code.
//!
//! [`symbols`] resolves names across texts. [`builder`] walks each function, and has [`crate::isa`]
//! turn each instruction into ops through a [`Decoder`]. [`order`] lays the ops out, [`allocate`]
//! gives their values registers, and [`entry`] works out what each kernel needs.

mod allocate;
mod builder;
mod control;
mod decoder;
mod entry;
mod liveness;
mod order;
mod special;
mod symbols;

pub use decoder::Decoder;
pub use entry::Entry;
pub use symbols::Initializer;

use self::symbols::Symbols;
use crate::{LoadError, Program, Simd, Source, syntax};

/// Compiles and links texts.
pub fn link(sources: &[Source<'_>], simd: Simd) -> Result<Program, LoadError> {
    let units = sources
        .iter()
        .map(|source| syntax::parse(source.text).map_err(|why| why.locate(source)));
    let units = units.collect::<Result<Vec<_>, _>>()?;
    let locate = |(unit, why): symbols::Located| why.locate(&sources[unit]);
    let symbols = Symbols::resolve(&units).map_err(locate)?;
    let (mut functions, mut uses) = (Vec::new(), Vec::new());
    for &(unit, function) in &symbols.functions {
        let (code, used) =
            builder::build(&symbols, unit, function, simd).map_err(|why| locate((unit, why)))?;
        functions.push(code);
        uses.push(used);
    }
    let (variables, initializers) = symbols.variables().map_err(locate)?;
    let (kernels, entries) =
        entry::describe(&symbols, &functions, &uses, &initializers).map_err(locate)?;
    let kernel_names = kernels.iter().enumerate().rev();
    let kernel_names = kernel_names
        .map(|(index, kernel)| (kernel.name.clone(), index))
        .collect();
    Ok(Program {
        kernels,
        kernel_names,
        entries,
        functions,
        variables,
        initializers,
    })
}
