//! Walks one function: its scopes, names and labels, and the ops made so far.

use std::collections::{BTreeSet, HashMap};

use super::allocate::{self, Value};
use super::decoder::Decoder;
use super::order;
use super::symbols::{Symbol, Symbols};
use crate::LoadErrorKind::{Invalid, Limit};
use crate::code::{Edge, Function, Kind, Op, Preset, Signature, Slot, Span, Target};
use crate::error::Checked;
use crate::limits::{MAX_INSTRUCTIONS, MAX_LIVE_VALUES, MAX_LOCAL_BYTES, MAX_PARAMETER_BYTES};
use crate::syntax::{self, Declaration, Statement};
use crate::types::{Class, Space, Type, index, low};
use crate::{Parameter, Simd, tight};

/// The least stack that a call takes, as for a return address, so that all recursion ends.
const MIN_FRAME_BYTES: u32 = 16;

/// What a function refers to outside itself.
#[derive(Default)]
pub struct Uses {
    pub callees: BTreeSet<u32>,
    pub calls_indirectly: bool,
    /// The functions whose addresses it takes.
    pub addressed: BTreeSet<u32>,
    pub shared: BTreeSet<u32>,
    pub reserved_shared: bool,
}

/// What a name stands for.
#[derive(Clone, Copy)]
pub enum Binding<'a> {
    /// A scalar register, or all of a vector register if `width` is more than 1.
    Register {
        id: RegisterId,
        ty: Type,
        width: u32,
    },
    /// A local variable, or a parameter of a call or of a function.
    Local(Span),
    KernelParameter(Parameter),
    Label(Target),
    BranchTargets(&'a [&'a str]),
    Symbol(Symbol),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RegisterId {
    declaration: u32,
    member: u32,
    component: u32,
}

impl RegisterId {
    /// Declarations are numbered from 1.
    pub const CARRY: Self = Self {
        declaration: 0,
        member: 0,
        component: 0,
    };

    pub fn component(self, component: u32) -> Self {
        Self { component, ..self }
    }
}

#[derive(Default)]
struct Scope<'a> {
    names: HashMap<&'a str, Binding<'a>>,
    /// Families such as `%r<10>`, by prefix, each with its size.
    families: HashMap<&'a str, (Binding<'a>, u32)>,
}

pub struct Builder<'a> {
    pub symbols: &'a Symbols<'a>,
    unit: usize,
    pub simd: Simd,
    pub is_kernel: bool,
    /// The line of the statement at hand.
    pub line: u32,
    pub ops: Vec<Op>,
    pub values: Vec<Value>,
    pub uses: Uses,
    /// The registers that hold the function's results, and where they go on return.
    pub result_registers: Vec<(Slot, Type, Span)>,
    scopes: Vec<Scope<'a>>,
    registers: HashMap<RegisterId, Slot>,
    presets: HashMap<(Preset, Class), Slot>,
    declarations: u32,
    labels: u32,
    instructions: usize,
    /// The local memory of the scopes that are open.
    frame_used: u32,
    frame_bytes: u32,
    frame_align: u32,
}

/// Where a kernel's arguments lie.
pub fn lay_out_parameters(kernel: &syntax::Function<'_>) -> Checked<Vec<Parameter>> {
    let mut end = 0u64;
    let place = |declared: &Declaration<'_>| {
        let offset = end.next_multiple_of(declared.align);
        end = offset + declared.size;
        if declared.space != Space::Param {
            return Err(Invalid.at(declared.line, "a kernel's parameters are in `.param`"));
        }
        if end > MAX_PARAMETER_BYTES.into() {
            let message = format!("more than {MAX_PARAMETER_BYTES} bytes of parameters");
            return Err(Limit.at(declared.line, message));
        }
        Ok(Parameter {
            offset: low(offset),
            size: low(declared.size),
        })
    };
    kernel.parameters.iter().map(place).collect()
}

/// Compiles one function.
pub fn build<'a>(
    symbols: &'a Symbols<'a>,
    unit: usize,
    function: &'a syntax::Function<'a>,
    simd: Simd,
) -> Checked<(Function, Uses)> {
    let mut builder = Builder {
        symbols,
        unit,
        simd,
        is_kernel: function.is_kernel,
        line: function.line,
        ops: Vec::new(),
        values: Vec::new(),
        uses: Uses::default(),
        result_registers: Vec::new(),
        scopes: vec![Scope::default()],
        registers: HashMap::new(),
        presets: HashMap::new(),
        declarations: 0,
        labels: 1,
        instructions: 0,
        frame_used: 0,
        frame_bytes: if function.is_kernel {
            0
        } else {
            MIN_FRAME_BYTES
        },
        frame_align: 16,
    };
    let signature = builder.declare_parameters(function)?;
    builder.block(function.body.as_deref().unwrap_or_default())?;
    builder.leave();

    let Builder {
        mut ops, values, ..
    } = builder;
    allocate::propagate_presets(&mut ops, &values);
    allocate::demote_unread_polls(&mut ops, values.len());
    let mut ops = order::lay_out(ops, builder.labels as usize);
    let allocation = allocate::allocate(&mut ops, &values);
    if allocation.registers.len() > MAX_LIVE_VALUES {
        let message = format!("more than {MAX_LIVE_VALUES} constants and live values");
        return Err(Limit.at(function.line, message));
    }
    tight::annotate(&mut ops, &allocation.registers, &allocation.presets, simd);
    let (call_presets, launch_presets) = allocation
        .presets
        .into_iter()
        .partition(|(_, preset)| preset.is_per_call());
    let code = Function {
        ops,
        registers: allocation.registers,
        launch_presets,
        call_presets,
        signature,
        frame_bytes: builder.frame_bytes,
        frame_align: builder.frame_align,
        is_kernel: function.is_kernel,
    };
    Ok((code, builder.uses))
}

impl<'a> Builder<'a> {
    fn declare_parameters(&mut self, function: &'a syntax::Function<'a>) -> Checked<Signature> {
        let mut signature = Signature::default();
        if function.is_kernel {
            for (declared, place) in function
                .parameters
                .iter()
                .zip(lay_out_parameters(function)?)
            {
                self.bind(declared.name, Binding::KernelParameter(place))?;
            }
            return Ok(signature);
        }
        let results = function.results.iter().map(|declared| (declared, true));
        for (declared, is_result) in results.chain(function.parameters.iter().map(|d| (d, false))) {
            self.declare(declared)?;
            let span = match self.find(declared.name) {
                Some(Binding::Local(span)) => span,
                Some(Binding::Register { id, ty, width: 1 }) if ty != Type::Pred => {
                    let (register, span) = (self.register(id, ty), self.reserve(declared.size, 8)?);
                    if is_result {
                        self.result_registers.push((register, ty, span));
                    } else {
                        self.load_local(register, ty, span);
                    }
                    span
                }
                _ => return Err(Invalid.at(declared.line, "this cannot be a parameter")),
            };
            if is_result {
                &mut signature.results
            } else {
                &mut signature.arguments
            }
            .push(span);
        }
        Ok(signature)
    }

    fn block(&mut self, statements: &'a [Statement<'a>]) -> Checked {
        let frame_used = self.frame_used;
        self.scopes.push(Scope::default());
        for statement in statements {
            let (line, name, binding) = match statement {
                Statement::Label { line, name } => (line, name, Binding::Label(self.new_label())),
                Statement::BranchTargets { line, name, labels } => {
                    (line, name, Binding::BranchTargets(labels))
                }
                _ => continue,
            };
            self.line = *line;
            self.bind(name, binding)?;
        }
        for statement in statements {
            match statement {
                Statement::Block(inner) => self.block(inner)?,
                Statement::Declaration(declared) => self.declare(declared)?,
                Statement::BranchTargets { .. } => {}
                Statement::Label { name, .. } => {
                    let label = self.label(name)?;
                    self.transfer(Kind::Jump(Edge::to(label)), &[], label);
                }
                Statement::Instruction(instruction) => {
                    self.line = instruction.line;
                    self.count_instructions(1)?;
                    Decoder::lower(self, instruction)?;
                }
            }
        }
        self.scopes.pop();
        self.frame_used = frame_used;
        Ok(())
    }

    /// Counts work against the limit on a function's size.
    pub fn count_instructions(&mut self, count: usize) -> Checked {
        self.instructions += count;
        if self.instructions > MAX_INSTRUCTIONS {
            let message = format!("more than {MAX_INSTRUCTIONS} instructions");
            return Err(Limit.at(self.line, message));
        }
        Ok(())
    }

    fn declare(&mut self, declared: &'a Declaration<'a>) -> Checked {
        self.line = declared.line;
        let binding = match (declared.space, self.symbols.of_static(declared)) {
            (_, Some(symbol)) => Binding::Symbol(symbol),
            (Space::Register, _) => {
                self.declarations += 1;
                let id = RegisterId {
                    declaration: self.declarations,
                    member: 0,
                    component: 0,
                };
                Binding::Register {
                    id,
                    ty: declared.ty,
                    width: declared.vector,
                }
            }
            _ => Binding::Local(self.reserve(declared.size, declared.align)?),
        };
        match (declared.family, self.scopes.last_mut()) {
            (Some(size), Some(scope)) => {
                scope.families.insert(declared.name, (binding, size));
            }
            _ => self.bind(declared.name, binding)?,
        }
        Ok(())
    }

    fn bind(&mut self, name: &'a str, binding: Binding<'a>) -> Checked {
        match self
            .scopes
            .last_mut()
            .and_then(|scope| scope.names.insert(name, binding))
        {
            Some(_) => Err(Invalid.at(self.line, format!("`{name}` is declared twice"))),
            None => Ok(()),
        }
    }

    /// Takes local memory until the end of the current scope.
    pub fn reserve(&mut self, size: u64, align: u64) -> Checked<Span> {
        let offset = u64::from(self.frame_used).next_multiple_of(align);
        let end = (offset + size).next_multiple_of(8);
        if end.max(align) > MAX_LOCAL_BYTES.into() {
            let message = format!("more than {MAX_LOCAL_BYTES} bytes of local memory");
            return Err(Limit.at(self.line, message));
        }
        self.frame_used = low(end);
        self.frame_bytes = self.frame_bytes.max(self.frame_used);
        self.frame_align = self.frame_align.max(low(align));
        Ok(Span {
            offset: low(offset),
            size: low(size),
        })
    }

    /// What a name means inside the function, if it is declared there.
    pub fn find(&self, name: &str) -> Option<Binding<'a>> {
        if let Some((vector, selector)) = name.split_once('.') {
            let component = ["x", "y", "z", "w", "r", "g", "b", "a"]
                .iter()
                .position(|&s| s == selector);
            let component = index(component? % 4);
            return match self.find(vector)? {
                Binding::Register { id, ty, width } if width > 1 && component < width => {
                    Some(Binding::Register {
                        id: id.component(component),
                        ty,
                        width: 1,
                    })
                }
                _ => None,
            };
        }
        let digits = name.trim_end_matches(|c: char| c.is_ascii_digit()).len();
        self.scopes.iter().rev().find_map(|scope| {
            // A family's prefix may itself end in digits.
            let member = (digits..name.len()).take(10).find_map(|split| {
                let &(binding, size) = scope.families.get(&name[..split])?;
                let member = name[split..].parse().ok().filter(|&member| member < size)?;
                let Binding::Register { id, ty, width } = binding else {
                    return None;
                };
                Some(Binding::Register {
                    id: RegisterId { member, ..id },
                    ty,
                    width,
                })
            });
            member.or_else(|| scope.names.get(name).copied())
        })
    }

    /// What a name means, inside the function or outside it.
    pub fn resolve(&self, name: &'a str) -> Checked<Binding<'a>> {
        let outside = || {
            self.symbols
                .get(self.unit, name, self.line)
                .map(Binding::Symbol)
        };
        self.find(name).map_or_else(outside, Ok)
    }

    pub fn label(&self, name: &str) -> Checked<Target> {
        match self.find(name) {
            Some(Binding::Label(label)) => Ok(label),
            _ => Err(Invalid.at(self.line, format!("there is no label `{name}`"))),
        }
    }

    pub fn new_label(&mut self) -> Target {
        self.labels += 1;
        self.labels - 1
    }

    pub fn new_value(&mut self, class: Class) -> Slot {
        self.values.push(Value {
            class,
            preset: None,
        });
        index(self.values.len() - 1)
    }

    pub fn register(&mut self, id: RegisterId, ty: Type) -> Slot {
        if let Some(&value) = self.registers.get(&id) {
            return value;
        }
        let value = self.new_value(ty.class());
        self.registers.insert(id, value);
        value
    }

    pub fn preset(&mut self, preset: Preset, class: Class) -> Slot {
        *self.presets.entry((preset, class)).or_insert_with(|| {
            self.values.push(Value {
                class,
                preset: Some(preset),
            });
            index(self.values.len() - 1)
        })
    }

    pub fn push(&mut self, kind: Kind, outputs: &[Slot], inputs: &[Slot]) {
        self.ops.push(Op::new(kind, outputs, inputs, self.line));
    }

    /// Ends the current block with a transfer of control, and starts the block `next`.
    pub fn transfer(&mut self, kind: Kind, inputs: &[Slot], next: Target) {
        self.push(kind, &[], inputs);
        self.push(Kind::Label(next), &[], &[]);
    }
}
