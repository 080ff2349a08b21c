//! The names of functions and variables, within each text and across them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use crate::LoadErrorKind::{Invalid, Limit, Link};
use crate::Variable;
use crate::error::{Checked, Problem};
use crate::exec::memory::FUNCTION_WINDOW;
use crate::isa::Builtin;
use crate::limits::MAX_CONSTANT_BYTES;
use crate::syntax::{Declaration, Function, Initial, Linkage, Statement, Unit};
use crate::types::{Space, index};

/// A problem, with the index of its text.
pub type Located = (usize, Problem);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symbol {
    Function(u32),
    Builtin(Builtin),
    /// A global or constant variable.
    Variable(u32),
    Shared(u32),
}

/// The initial contents of a variable, where they are not zero.
#[derive(Debug, Default)]
pub struct Initializer {
    pub element_bytes: usize,
    /// Values, each with its byte offset.
    pub elements: Vec<(u64, Term)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Term {
    Bits(u64),
    /// A variable's address plus an offset, shifted right.
    Variable {
        variable: u32,
        offset: u64,
        shift: u32,
    },
    /// A function's address, shifted right.
    Function {
        function: u32,
        shift: u32,
    },
}

impl Term {
    pub fn value(self, addresses: &[u64]) -> u64 {
        match self {
            Self::Bits(bits) => bits,
            Self::Variable {
                variable,
                offset,
                shift,
            } => addresses[variable as usize].wrapping_add(offset) >> shift,
            Self::Function { function, shift } => (FUNCTION_WINDOW + u64::from(function)) >> shift,
        }
    }
}

#[derive(Clone, Copy)]
enum Definition<'a> {
    Function(&'a Function<'a>),
    Variable(&'a Declaration<'a>),
}

impl<'a> Definition<'a> {
    fn identity(self) -> (&'a str, Linkage, u32) {
        match self {
            Self::Function(function) => (function.name, function.linkage, function.line),
            Self::Variable(variable) => (variable.name, variable.linkage, variable.line),
        }
    }
}

/// Everything that is defined, each with the index of its text.
#[derive(Default)]
pub struct Symbols<'a> {
    pub units: &'a [Unit<'a>],
    pub functions: Vec<(usize, &'a Function<'a>)>,
    pub variables: Vec<(usize, &'a Declaration<'a>)>,
    /// An `.extern` one stands for the start of dynamic shared memory.
    pub shared: Vec<(usize, &'a Declaration<'a>)>,
    /// Keyed by text, or by `None` for names that all texts see.
    names: HashMap<(Option<usize>, &'a str), Symbol>,
    /// Variables declared inside functions, by the address of the declaration.
    statics: HashMap<*const Declaration<'a>, Symbol>,
}

impl<'a> Symbols<'a> {
    pub fn resolve(units: &'a [Unit<'a>]) -> Result<Self, Located> {
        let mut symbols = Self {
            units,
            ..Self::default()
        };
        for (unit, definition) in winners(units)? {
            let (name, linkage, _) = definition.identity();
            let symbol = match definition {
                Definition::Variable(variable) => symbols.add_variable(unit, variable)?,
                Definition::Function(function) => {
                    symbols.functions.push((unit, function));
                    Symbol::Function(index(symbols.functions.len() - 1))
                }
            };
            symbols.names.insert(
                ((linkage == Linkage::Private).then_some(unit), name),
                symbol,
            );
        }
        for (unit, text) in units.iter().enumerate() {
            for variable in &text.variables {
                if variable.space == Space::Shared && symbols.find(unit, variable.name).is_none() {
                    let symbol = symbols.add_variable(unit, variable)?;
                    symbols.names.insert((Some(unit), variable.name), symbol);
                }
            }
            for alias in &text.aliases {
                let target = symbols
                    .get(unit, alias.target, alias.line)
                    .map_err(|why| (unit, why))?;
                symbols.names.insert((Some(unit), alias.name), target);
                symbols.names.entry((None, alias.name)).or_insert(target);
            }
        }
        for (unit, function) in symbols.functions.clone() {
            symbols.add_statics(unit, function.body.as_deref().unwrap_or_default())?;
        }
        Ok(symbols)
    }

    fn add_variable(
        &mut self,
        unit: usize,
        variable: &'a Declaration<'a>,
    ) -> Result<Symbol, Located> {
        let (list, symbol): (_, fn(u32) -> Symbol) = match variable.space {
            Space::Global | Space::Const => (&mut self.variables, Symbol::Variable),
            Space::Shared => (&mut self.shared, Symbol::Shared),
            _ => {
                return Err((
                    unit,
                    Invalid.at(variable.line, "this belongs inside a function"),
                ));
            }
        };
        list.push((unit, variable));
        Ok(symbol(index(list.len() - 1)))
    }

    fn add_statics(&mut self, unit: usize, statements: &'a [Statement<'a>]) -> Result<(), Located> {
        for statement in statements {
            match statement {
                Statement::Block(inner) => self.add_statics(unit, inner)?,
                Statement::Declaration(variable)
                    if matches!(variable.space, Space::Global | Space::Const | Space::Shared) =>
                {
                    let symbol = self.add_variable(unit, variable)?;
                    self.statics.insert(&raw const **variable, symbol);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The symbol of a variable that is declared inside a function but outlives it.
    pub fn of_static(&self, variable: &Declaration<'a>) -> Option<Symbol> {
        self.statics.get(&std::ptr::from_ref(variable)).copied()
    }

    fn find(&self, unit: usize, name: &'a str) -> Option<Symbol> {
        let named = self
            .names
            .get(&(Some(unit), name))
            .or_else(|| self.names.get(&(None, name)));
        named.copied()
    }

    /// What a name means at the top level of a text.
    pub fn get(&self, unit: usize, name: &'a str, line: u32) -> Checked<Symbol> {
        let builtin = || Builtin::from_name(name).map(Symbol::Builtin);
        self.find(unit, name).or_else(builtin).ok_or_else(|| {
            let text = &self.units[unit];
            let functions = text.functions.iter().map(|function| function.name);
            match functions
                .chain(text.variables.iter().map(|v| v.name))
                .any(|known| known == name)
            {
                true => Link.at(
                    line,
                    format!("`{name}` is declared, but no text defines it"),
                ),
                false => Invalid.at(line, format!("`{name}` is not declared")),
            }
        })
    }

    /// The bytes of constant memory, which must be within the limit.
    pub fn constant_bytes(&self) -> Result<u32, Located> {
        let mut constants = self
            .variables
            .iter()
            .filter(|(_, v)| v.space == Space::Const);
        constants.try_fold(0, |total: u32, &(unit, variable)| {
            let end = u64::from(total).next_multiple_of(variable.align) + variable.size;
            let message = || format!("more than {MAX_CONSTANT_BYTES} bytes of constant memory");
            let end = u32::try_from(end)
                .ok()
                .filter(|&end| end <= MAX_CONSTANT_BYTES);
            end.ok_or_else(|| (unit, Limit.at(variable.line, message())))
        })
    }

    /// The global and constant variables, and their initial contents.
    pub fn variables(&self) -> Result<(Vec<Variable>, Vec<Initializer>), Located> {
        let describe = |&(unit, declared): &(usize, &'a Declaration<'a>)| {
            let Declaration {
                name,
                kind,
                size,
                align,
                ..
            } = *declared;
            let initializer = self
                .initializer(unit, declared)
                .map_err(|why| (unit, why))?;
            Ok((
                Variable {
                    name: name.into(),
                    kind,
                    size,
                    align,
                },
                initializer,
            ))
        };
        self.variables.iter().map(describe).collect()
    }

    fn initializer(&self, unit: usize, declared: &Declaration<'a>) -> Checked<Initializer> {
        let Declaration { line, ty, .. } = *declared;
        let term = |initial| match initial {
            Initial::Literal(literal) => literal
                .encode(ty)
                .map(Term::Bits)
                .ok_or_else(|| Invalid.at(line, "a float cannot initialize an integer")),
            Initial::Address {
                name,
                offset,
                shift,
            } => match self.get(unit, name, line)? {
                Symbol::Variable(variable) => Ok(Term::Variable {
                    variable,
                    offset,
                    shift,
                }),
                Symbol::Function(function) => Ok(Term::Function { function, shift }),
                Symbol::Builtin(Builtin::PureVirtual) => Ok(Term::Bits(0)),
                _ => Err(Invalid.at(line, format!("`{name}` has no constant address"))),
            },
        };
        let elements = declared
            .initial
            .iter()
            .map(|&(position, initial)| Ok((position * u64::from(ty.bytes()), term(initial)?)));
        let elements = elements.collect::<Checked<_>>()?;
        Ok(Initializer {
            element_bytes: ty.bytes() as usize,
            elements,
        })
    }
}

/// The definitions that count, in the order of the texts: a weak one yields to any other.
fn winners<'a>(units: &'a [Unit<'a>]) -> Result<Vec<(usize, Definition<'a>)>, Located> {
    let mut chosen: Vec<(usize, Definition<'a>)> = Vec::new();
    let mut positions = HashMap::new();
    for (unit, text) in units.iter().enumerate() {
        let functions = text
            .functions
            .iter()
            .filter(|function| function.body.is_some());
        let variables = text
            .variables
            .iter()
            .filter(|variable| variable.linkage != Linkage::Extern);
        for definition in functions
            .map(Definition::Function)
            .chain(variables.map(Definition::Variable))
        {
            let (name, linkage, line) = definition.identity();
            match positions.entry(((linkage == Linkage::Private).then_some(unit), name)) {
                Entry::Vacant(vacant) => {
                    vacant.insert(chosen.len());
                    chosen.push((unit, definition));
                }
                Entry::Occupied(_) if linkage == Linkage::Weak => {}
                Entry::Occupied(earlier) => {
                    let earlier = &mut chosen[*earlier.get()];
                    if earlier.1.identity().1 != Linkage::Weak {
                        return Err((unit, Link.at(line, format!("`{name}` is defined twice"))));
                    }
                    *earlier = (unit, definition);
                }
            }
        }
    }
    Ok(chosen)
}
