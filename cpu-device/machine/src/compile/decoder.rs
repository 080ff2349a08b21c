//! One instruction's modifiers and operands, and the means to turn it into ops.
//!
//! A definition takes the modifiers and operands that it knows. Any that is left over is an error,
//! so nothing in an instruction is ever ignored by accident.

use super::builder::{Binding, Builder, RegisterId};
use super::symbols::Symbol;
use crate::LoadErrorKind::{Invalid, Unsupported};
use crate::Simd;
use crate::code::{Action, Kind, Preset, Role, Slot};
use crate::error::{Checked, Problem};
use crate::exec::access::Displacement;
use crate::exec::lanewise::logic;
use crate::exec::memory::{FUNCTION_WINDOW, LOCAL_WINDOW, PARAMETER_WINDOW, SHARED_WINDOW};
use crate::isa;
use crate::syntax::{Instruction, Literal, Operand};
use crate::types::{Class, Space, Type, low};

pub struct Decoder<'b, 'a> {
    pub(super) builder: &'b mut Builder<'a>,
    pub(super) instruction: &'a Instruction<'a>,
    pub simd: Simd,
    /// The modifiers that are not yet taken.
    modifiers: Vec<&'a str>,
    operands_taken: usize,
    /// The values that this instruction made for its own use.
    scratch: Vec<Slot>,
}

/// Modifiers and errors.
impl<'b, 'a> Decoder<'b, 'a> {
    pub(super) fn lower(builder: &'b mut Builder<'a>, instruction: &'a Instruction<'a>) -> Checked {
        let (simd, modifiers) = (builder.simd, instruction.modifiers.clone());
        let mut decoder = Self {
            builder,
            instruction,
            simd,
            modifiers,
            operands_taken: 0,
            scratch: Vec::new(),
        };
        decoder.guarded()?;
        if let Some(modifier) = decoder.modifiers.first() {
            return Err(decoder.unsupported(format!("the modifier `.{modifier}` here")));
        }
        if decoder.operands_taken < instruction.operands.len() {
            return Err(decoder.invalid("too many operands"));
        }
        Ok(())
    }

    pub fn opcode(&self) -> &'a str {
        self.instruction.opcode
    }

    pub fn invalid(&self, message: impl Into<String>) -> Problem {
        Invalid.at(self.builder.line, message)
    }

    pub fn unsupported(&self, message: impl Into<String>) -> Problem {
        Unsupported.at(self.builder.line, message)
    }

    pub fn unknown(&self) -> Problem {
        self.unsupported(format!("the instruction `{}`", self.opcode()))
    }

    /// Whether a modifier is there, without taking it.
    pub fn has(&self, name: &str) -> bool {
        self.modifiers.contains(&name)
    }

    /// Takes the first modifier that `parse` understands.
    pub fn take<T>(&mut self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let mut parsed = self.modifiers.iter().enumerate();
        let (position, value) =
            parsed.find_map(|(position, name)| Some((position, parse(name)?)))?;
        self.modifiers.remove(position);
        Some(value)
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.choice(&[name]).is_some()
    }

    pub fn choice(&mut self, names: &[&str]) -> Option<&'a str> {
        self.take(|name| names.contains(&name).then_some(name))
    }

    pub fn require(&mut self, name: &str) -> Checked {
        self.one_of(&[name]).map(drop)
    }

    pub fn one_of(&mut self, names: &[&str]) -> Checked<&'a str> {
        let chosen = self.choice(names);
        chosen.ok_or_else(|| self.invalid(format!("expected `.{}`", names.join("` or `."))))
    }

    /// The first type that is not yet taken.
    pub fn next_type(&self) -> Option<Type> {
        self.modifiers.iter().find_map(|name| Type::from_name(name))
    }

    /// Takes the next type, which must be one of `allowed`.
    pub fn ty(&mut self, allowed: &[Type]) -> Checked<Type> {
        match self.take(Type::from_name) {
            Some(ty) if allowed.contains(&ty) => Ok(ty),
            Some(ty) => Err(self.invalid(format!("the type .{ty:?} here").to_lowercase())),
            None => Err(self.unsupported("the type is missing or unknown")),
        }
    }

    /// Takes the state space.
    pub fn space(&mut self) -> Space {
        let named = self.take(|name| Space::from_name(name).filter(|&s| s != Space::Register));
        named.unwrap_or(Space::Generic)
    }
}

/// Operands.
impl<'a> Decoder<'_, 'a> {
    pub fn operand_count(&self) -> usize {
        self.instruction.operands.len()
    }

    pub fn operand(&mut self, position: usize) -> Checked<&'a Operand<'a>> {
        let operand = self.instruction.operands.get(position);
        self.operands_taken = self.operands_taken.max(position + 1);
        operand.ok_or_else(|| self.invalid("too few operands"))
    }

    pub fn input(&mut self, position: usize, ty: Type) -> Checked<Slot> {
        let operand = self.operand(position)?;
        self.read(operand, ty)
    }

    /// Operands 1 to `N`.
    pub fn inputs<const N: usize>(&mut self, types: [Type; N]) -> Checked<[Slot; N]> {
        let mut values = [0; N];
        for (position, ty) in types.into_iter().enumerate() {
            values[position] = self.input(position + 1, ty)?;
        }
        Ok(values)
    }

    pub fn is_predicate(&self, position: usize) -> bool {
        let Some(Operand::Name(name, _) | Operand::Not(name)) =
            self.instruction.operands.get(position)
        else {
            return false;
        };
        matches!(
            self.builder.find(name),
            Some(Binding::Register { ty: Type::Pred, .. })
        )
    }

    pub fn immediate(&mut self, position: usize) -> Checked<u64> {
        match self.operand(position)? {
            Operand::Literal(Literal::Integer(value)) => Ok(*value),
            _ => Err(self.invalid("expected an integer constant")),
        }
    }

    /// The value of an operand as a `ty`. A larger register gives its low bits.
    pub fn read(&mut self, operand: &Operand<'a>, ty: Type) -> Checked<Slot> {
        match *operand {
            Operand::Literal(literal) => {
                let bits = literal
                    .encode(ty)
                    .ok_or_else(|| self.invalid("expected an integer"))?;
                Ok(self.constant(bits, ty))
            }
            Operand::Not(name) if ty == Type::Pred => {
                let value = self.read(&Operand::Name(name, 0), ty)?;
                Ok(self.apply(logic(|a, _| !a), ty, &[value]))
            }
            Operand::Name(name, offset) => {
                let value = self.named(name, ty)?;
                if offset == 0 {
                    return Ok(value);
                }
                if ty == Type::Pred || ty.is_float() {
                    return Err(self.invalid("only an integer can have an offset"));
                }
                Ok(self.offset(value, offset))
            }
            Operand::Vector(ref elements) if elements.len() == 1 => self.read(&elements[0], ty),
            _ => Err(self.invalid("expected a register or a constant")),
        }
    }

    fn named(&mut self, name: &'a str, ty: Type) -> Checked<Slot> {
        let found = self.builder.find(name);
        if let Some(Binding::Register {
            id,
            ty: declared,
            width: 1,
        }) = found
        {
            self.check_fit(name, declared, ty)?;
            let value = self.builder.register(id, declared);
            return Ok(self.resize(value, declared, ty.class()));
        }
        if let Some(value) = found.is_none().then(|| self.special(name, ty)).flatten() {
            return Ok(value);
        }
        let (preset, space) = self.symbol(name)?;
        if ty.is_float()
            || ty.bits()
                < if matches!(space, Space::Shared | Space::Local) {
                    32
                } else {
                    64
                }
        {
            return Err(self.invalid(format!("the address of `{name}` does not fit this type")));
        }
        Ok(self.builder.preset(preset, ty.class()))
    }

    fn check_fit(&self, name: &str, declared: Type, ty: Type) -> Checked {
        if declared.bits() < ty.bits() || (declared == Type::Pred) != (ty == Type::Pred) {
            return Err(self.invalid(format!("`{name}` does not fit the instruction's type")));
        }
        Ok(())
    }

    /// The address of a variable or a function, and the space that it is an address in.
    fn symbol(&mut self, name: &'a str) -> Checked<(Preset, Space)> {
        Ok(match self.builder.resolve(name)? {
            Binding::Local(span) => (Preset::Frame(span.offset), Space::Local),
            Binding::KernelParameter(parameter) => (
                Preset::Constant(PARAMETER_WINDOW + u64::from(parameter.offset)),
                Space::Generic,
            ),
            Binding::Symbol(Symbol::Variable(variable)) => {
                (Preset::Variable(variable), Space::Global)
            }
            Binding::Symbol(Symbol::Shared(variable)) => {
                self.builder.uses.shared.insert(variable);
                (Preset::Shared(variable), Space::Shared)
            }
            Binding::Symbol(Symbol::Function(function)) => {
                self.builder.uses.addressed.insert(function);
                (
                    Preset::Constant(FUNCTION_WINDOW + u64::from(function)),
                    Space::Generic,
                )
            }
            _ => return Err(self.invalid(format!("`{name}` is not a value"))),
        })
    }

    /// Visits the elements of a vector operand, or the operand itself if `count` is 1.
    fn elements<T>(
        &mut self,
        operand: &Operand<'a>,
        count: usize,
        mut each: impl FnMut(&mut Self, Element<'_, 'a>) -> Checked<T>,
    ) -> Checked<Vec<T>> {
        let binding = match operand {
            Operand::Name(name, 0) => self.builder.find(name),
            _ => None,
        };
        let elements: Vec<_> = match (operand, binding) {
            (Operand::Vector(elements), _) => elements.iter().map(Element::Operand).collect(),
            (
                _,
                Some(Binding::Register {
                    id,
                    ty,
                    width: width @ 2..,
                }),
            ) => (0..width)
                .map(|component| Element::Register(id.component(component), ty))
                .collect(),
            _ => vec![Element::Operand(operand)],
        };
        if elements.len() != count {
            return Err(self.invalid(format!("expected {count} elements, not {}", elements.len())));
        }
        elements
            .into_iter()
            .map(|element| each(self, element))
            .collect()
    }

    /// The values of a vector operand.
    pub fn read_vector(
        &mut self,
        operand: &Operand<'a>,
        ty: Type,
        count: usize,
    ) -> Checked<Vec<Slot>> {
        self.elements(operand, count, |this, element| match element {
            Element::Operand(operand) => this.read(operand, ty),
            Element::Register(id, declared) => {
                this.check_fit("the vector", declared, ty)?;
                let value = this.builder.register(id, declared);
                Ok(this.resize(value, declared, ty.class()))
            }
        })
    }

    pub fn input_vector(&mut self, position: usize, ty: Type, count: usize) -> Checked<Vec<Slot>> {
        let operand = self.operand(position)?;
        self.read_vector(operand, ty, count)
    }

    /// Sets operand 0.
    pub fn finish(&mut self, ty: Type, value: Slot) -> Checked {
        let operand = self.operand(0)?;
        self.write(operand, ty, &[value])
    }

    /// Sets operand 0 to the result of an action.
    pub fn compute(&mut self, action: Action, ty: Type, inputs: &[Slot]) -> Checked {
        let value = self.apply(action, ty, inputs);
        self.finish(ty, value)
    }

    /// Sets operand 0, a vector, to the results of an action.
    pub fn compute_vector(
        &mut self,
        action: Action,
        ty: Type,
        count: usize,
        inputs: &[Slot],
    ) -> Checked {
        let outputs: Vec<_> = (0..count).map(|_| self.temporary(ty)).collect();
        self.emit(Kind::Compute(action), &outputs, inputs);
        let operand = self.operand(0)?;
        self.write(operand, ty, &outputs)
    }

    /// Operand 0 and, if it has the form `a|b`, the operand after the bar.
    pub fn output_pair(&mut self) -> Checked<(&'a Operand<'a>, Option<&'a Operand<'a>>)> {
        Ok(match self.operand(0)? {
            Operand::Pair(pair) => (&pair[0], Some(&pair[1])),
            operand => (operand, None),
        })
    }

    /// Sets a scalar or vector operand. A wide register gets a narrow value extended as a `ty`.
    pub fn write(&mut self, operand: &Operand<'a>, ty: Type, values: &[Slot]) -> Checked {
        let targets = self.elements(operand, values.len(), |this, element| {
            let (name, binding) = match element {
                Element::Operand(Operand::Sink) => return Ok(None),
                Element::Operand(Operand::Name(name, 0)) => {
                    (*name, this.builder.resolve(name).ok())
                }
                Element::Operand(_) => ("the destination", None),
                Element::Register(id, ty) => {
                    ("the vector", Some(Binding::Register { id, ty, width: 1 }))
                }
            };
            let Some(Binding::Register {
                id,
                ty: declared,
                width: 1,
            }) = binding
            else {
                return Err(this.invalid(format!("`{name}` is not a declared register")));
            };
            this.check_fit(name, declared, ty)?;
            Ok(Some(this.builder.register(id, declared)))
        })?;
        let mut moves = Vec::new();
        for (&value, &target) in values.iter().zip(&targets) {
            let Some(target) = target else { continue };
            // The value of one element may be the target of another.
            let shadowed = values.len() > 1 && targets.contains(&Some(value));
            let value = if shadowed {
                self.apply(self.simd.copy(ty.class()), ty, &[value])
            } else {
                value
            };
            moves.push((self.resize(value, ty, self.class(target)), target));
        }
        moves
            .into_iter()
            .for_each(|(value, target)| self.assign(value, target));
        Ok(())
    }

    /// Copies a value, if possible by having the op that made it write to the target instead.
    fn assign(&mut self, value: Slot, target: Slot) {
        let ops = &mut self.builder.ops;
        let touches = |op: &crate::code::Op| {
            let mut operands = op.inputs.iter().chain(&op.outputs);
            operands.any(|operand| [value, target].contains(operand))
        };
        if self.scratch.contains(&value)
            && let Some(op) = ops.iter_mut().rev().find(|op| touches(op))
            && !op.outputs.contains(&target)
            && let Some(output) = op.outputs.iter_mut().find(|output| **output == value)
        {
            *output = target;
            return;
        }
        self.emit(
            Kind::Compute(self.simd.copy(self.class(target))),
            &[target],
            &[value],
        );
        self.set_role(Role::Copy);
    }

    /// The operands inside the brackets at `position`.
    pub fn bracketed(&mut self, position: usize) -> Checked<&'a [Operand<'a>]> {
        match self.operand(position)? {
            Operand::Address(operands) => Ok(operands),
            _ => Err(self.invalid("expected an address in brackets")),
        }
    }

    /// The address at `position`, in a space that the instruction names.
    pub fn address(&mut self, position: usize, space: Space) -> Checked<(Slot, Displacement)> {
        // A function's parameters are local; the address of a kernel's is generic.
        let effective = match space {
            Space::Param if self.builder.is_kernel => Space::Generic,
            Space::Param => Space::Local,
            Space::Const => Space::Global,
            other => other,
        };
        let (name, offset) = match *self.bracketed(position)? {
            [Operand::Name(name, offset)] => (name, offset),
            [Operand::Literal(Literal::Integer(address))] => {
                return Ok((self.constant(0, Type::U64), (effective, address)));
            }
            _ => return Err(self.invalid("expected a name or a number in the brackets")),
        };
        if let Some(Binding::Register { ty, .. }) = self.builder.find(name) {
            let ty = if ty.bits() == 64 {
                Type::U64
            } else {
                Type::U32
            };
            return Ok((self.named(name, ty)?, (effective, offset)));
        }
        let (preset, home) = self.symbol(name)?;
        if ![Space::Generic, Space::Param].contains(&space) && effective != home {
            return Err(self.invalid(format!("`{name}` is in another state space")));
        }
        let (preset, offset) = match preset {
            Preset::Frame(start) => (Preset::Frame(0), offset.wrapping_add(start.into())),
            other => (other, offset),
        };
        let class = if home == Space::Local {
            Class::Narrow
        } else {
            Class::Wide
        };
        Ok((self.builder.preset(preset, class), (home, offset)))
    }

    /// If the address at `position` lies `size` bytes within a kernel's parameter, its offset.
    pub fn parameter_offset(&mut self, position: usize, size: u32) -> Checked<Option<u32>> {
        let [Operand::Name(name, offset)] = *self.bracketed(position)? else {
            return Ok(None);
        };
        let Some(Binding::KernelParameter(parameter)) = self.builder.find(name) else {
            return Ok(None);
        };
        let within = offset.saturating_add(size.into()) <= parameter.size.into();
        Ok(within.then(|| parameter.offset + low(offset)))
    }

    /// Where a space's addresses appear among generic ones.
    pub fn window(&self, space: Space) -> u64 {
        match space {
            Space::Shared => SHARED_WINDOW,
            Space::Local => LOCAL_WINDOW,
            Space::Param if !self.builder.is_kernel => LOCAL_WINDOW,
            _ => 0,
        }
    }
}

enum Element<'o, 'a> {
    Operand(&'o Operand<'a>),
    Register(RegisterId, Type),
}

/// Values and ops.
impl Decoder<'_, '_> {
    pub fn class(&self, value: Slot) -> Class {
        self.builder.values[value as usize].class
    }

    pub fn preset(&mut self, preset: Preset, ty: Type) -> Slot {
        self.builder.preset(preset, ty.class())
    }

    pub fn constant(&mut self, bits: u64, ty: Type) -> Slot {
        let bits = if ty.class() == Class::Wide {
            bits
        } else {
            low(bits).into()
        };
        self.preset(Preset::Constant(bits), ty)
    }

    /// The bits of a value, if it is a constant.
    pub fn known(&self, value: Slot) -> Option<u64> {
        match self.builder.values[value as usize].preset {
            Some(Preset::Constant(bits)) => Some(bits),
            _ => None,
        }
    }

    /// The carry of extended-precision arithmetic.
    pub fn carry_flag(&mut self) -> Slot {
        self.builder.register(RegisterId::CARRY, Type::U32)
    }

    /// A value for one op of this instruction to set.
    pub fn temporary(&mut self, ty: Type) -> Slot {
        let value = self.builder.new_value(ty.class());
        self.scratch.push(value);
        value
    }

    pub fn emit(&mut self, kind: Kind, outputs: &[Slot], inputs: &[Slot]) {
        self.builder.push(kind, outputs, inputs);
    }

    /// Adds an action without outputs.
    pub fn perform(&mut self, action: Action, inputs: &[Slot]) {
        self.emit(Kind::Compute(action), &[], inputs);
    }

    /// Adds an action, and returns its result.
    pub fn apply(&mut self, action: Action, ty: Type, inputs: &[Slot]) -> Slot {
        let value = self.temporary(ty);
        self.emit(Kind::Compute(action), &[value], inputs);
        value
    }

    /// Notes that a loop around the latest op may be waiting for another thread.
    pub fn mark_polling(&mut self) {
        self.set_role(Role::Poll);
    }

    fn set_role(&mut self, role: Role) {
        if let Some(op) = self.builder.ops.last_mut() {
            op.role = role;
        }
    }

    /// An integer plus a constant.
    pub fn offset(&mut self, value: Slot, offset: u64) -> Slot {
        let ty = if self.class(value) == Class::Wide {
            Type::U64
        } else {
            Type::U32
        };
        let offset = self.constant(offset, ty);
        self.apply(isa::add(self.simd, ty), ty, &[value, offset])
    }

    /// A value in another class: cut short, or extended from 32 bits by the sign of `ty`.
    pub fn resize(&mut self, value: Slot, ty: Type, class: Class) -> Slot {
        if self.class(value) == class {
            return value;
        }
        let result = if class == Class::Wide {
            Type::B64
        } else {
            Type::B32
        };
        if let Some(Preset::Parameter(offset, loaded)) = self.builder.values[value as usize].preset
            && loaded == ty
        {
            return self.preset(Preset::Parameter(offset, loaded), result);
        }
        self.apply(
            isa::resize(self.simd, class, ty.is_signed()),
            result,
            &[value],
        )
    }
}
