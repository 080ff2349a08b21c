//! Instructions that transfer control, and the guards that may skip any instruction.

use super::builder::{Binding, Builder};
use super::decoder::Decoder;
use super::symbols::Symbol;
use crate::code::{Call, Edge, Kind, Preset, Signature, Slot, Span, Target};
use crate::error::Checked;
use crate::exec::access;
use crate::isa::{self, Builtin};
use crate::syntax::{Declaration, Literal, Operand};
use crate::types::{Class, Space, Type};

impl Builder<'_> {
    pub fn load_local(&mut self, value: Slot, ty: Type, span: Span) {
        let frame = self.preset(Preset::Frame(0), Class::Narrow);
        let action = access::load(self.simd, (Space::Local, span.offset.into()), ty, 1);
        self.push(Kind::Compute(action), &[value], &[frame]);
    }

    fn store_local(&mut self, value: Slot, ty: Type, span: Span) {
        let frame = self.preset(Preset::Frame(0), Class::Narrow);
        let action = access::store(self.simd, (Space::Local, span.offset.into()), ty, 1);
        self.push(Kind::Compute(action), &[], &[frame, value]);
    }

    /// Ends the current block with a transfer that does not fall through.
    fn depart(&mut self, kind: Kind, inputs: &[Slot]) {
        let next = self.new_label();
        self.transfer(kind, inputs, next);
    }

    /// Returns from the function.
    pub fn leave(&mut self) {
        for (register, ty, span) in self.result_registers.clone() {
            self.store_local(register, ty, span);
        }
        self.depart(
            if self.is_kernel {
                Kind::Exit
            } else {
                Kind::Return
            },
            &[],
        );
    }
}

/// A call's argument or result.
struct Passed {
    span: Span,
    /// The register that it comes from or goes to, unless it is a `.param` variable.
    register: Option<(Slot, Type)>,
}

impl<'a> Decoder<'_, 'a> {
    /// Lowers the instruction, with its guard.
    pub(super) fn guarded(&mut self) -> Checked {
        let Some(guard) = &self.instruction.guard else {
            return self.unguarded();
        };
        let after = self.builder.new_label();
        if self.instruction.opcode == "bra" {
            let target = self.branch_target()?;
            return self.branch(guard, [target, after], after);
        }
        let body = self.builder.new_label();
        self.branch(guard, [body, after], body)?;
        self.unguarded()?;
        self.builder
            .transfer(Kind::Jump(Edge::to(after)), &[], after);
        Ok(())
    }

    fn branch(&mut self, guard: &Operand<'a>, mut targets: [Target; 2], next: Target) -> Checked {
        let condition = if let Operand::Not(name) = guard {
            targets.reverse();
            self.read(&Operand::Name(name, 0), Type::Pred)?
        } else {
            self.read(guard, Type::Pred)?
        };
        self.builder
            .transfer(Kind::Branch(targets.map(Edge::to)), &[condition], next);
        Ok(())
    }

    fn unguarded(&mut self) -> Checked {
        match self.instruction.opcode {
            "bra" => {
                let target = self.branch_target()?;
                self.builder.depart(Kind::Jump(Edge::to(target)), &[]);
            }
            "brx" => self.switch()?,
            "call" => self.call()?,
            "ret" => {
                self.flag("uni");
                self.builder.leave();
            }
            "exit" => self.builder.depart(Kind::Exit, &[]),
            _ => isa::lower(self)?,
        }
        Ok(())
    }

    fn name(&mut self, position: usize) -> Checked<&'a str> {
        match self.operand(position)? {
            Operand::Name(name, 0) => Ok(name),
            _ => Err(self.invalid("expected a name")),
        }
    }

    fn branch_target(&mut self) -> Checked<Target> {
        self.flag("uni");
        let name = self.name(0)?;
        self.builder.label(name)
    }

    fn switch(&mut self) -> Checked {
        self.require("idx")?;
        self.flag("uni");
        let (selector, list) = (self.input(0, Type::U32)?, self.name(1)?);
        let Some(Binding::BranchTargets(labels)) = self.builder.find(list) else {
            return Err(self.invalid(format!("`{list}` is not a list of branch targets")));
        };
        // Many branches can share one long list, and each gets a copy.
        self.builder.count_instructions(labels.len())?;
        let edges = labels
            .iter()
            .map(|name| self.builder.label(name).map(Edge::to));
        let edges = edges.collect::<Checked<_>>()?;
        self.builder.depart(Kind::Switch(edges), &[selector]);
        Ok(())
    }

    /// The list at `position`, if there is one, and the position after it.
    fn list(&mut self, position: usize) -> (&'a [Operand<'a>], usize) {
        match self.operand(position) {
            Ok(Operand::List(list)) => (list, position + 1),
            _ => (&[], position),
        }
    }

    fn call(&mut self) -> Checked {
        self.flag("uni");
        let (results, position) = self.list(0);
        let name = self.name(position)?;
        let (arguments, position) = self.list(position + 1);
        let callee = self.builder.resolve(name)?;
        let declared = match callee {
            Binding::Symbol(Symbol::Function(f)) => {
                Some(self.builder.symbols.functions[f as usize].1)
            }
            _ => None,
        };
        let arguments = self.pass(arguments, declared.map(|f| &f.parameters[..]))?;
        let results = self.pass(results, declared.map(|f| &f.results[..]))?;
        for passed in &arguments {
            passed
                .register
                .inspect(|&(value, ty)| self.builder.store_local(value, ty, passed.span));
        }
        let spans = |list: &[Passed]| list.iter().map(|passed| passed.span).collect();
        let signature = Signature {
            arguments: spans(&arguments),
            results: spans(&results),
        };
        match callee {
            Binding::Symbol(Symbol::Builtin(builtin)) => self.call_builtin(builtin, &signature)?,
            Binding::Symbol(Symbol::Function(callee)) if declared.is_some_and(|f| !f.is_kernel) => {
                self.builder.uses.callees.insert(callee);
                let call = Call {
                    callee: Some(callee),
                    signature,
                };
                self.builder.push(Kind::Call(Box::new(call)), &[], &[]);
            }
            Binding::Register { .. } => {
                self.name(position)?;
                self.builder.uses.calls_indirectly = true;
                let address = self.read(&Operand::Name(name, 0), Type::U64)?;
                let call = Call {
                    callee: None,
                    signature,
                };
                self.builder
                    .push(Kind::Call(Box::new(call)), &[], &[address]);
            }
            _ => return Err(self.invalid(format!("`{name}` cannot be called"))),
        }
        for passed in &results {
            if let Some((value, ty)) = passed.register {
                if self.builder.values[value as usize].preset.is_some() {
                    return Err(self.invalid("a result needs a register or a parameter"));
                }
                self.builder.load_local(value, ty, passed.span);
            }
        }
        Ok(())
    }

    /// Finds each operand a place in the frame, and checks it against the callee's declaration.
    fn pass(
        &mut self,
        operands: &[Operand<'a>],
        declared: Option<&[Declaration<'a>]>,
    ) -> Checked<Vec<Passed>> {
        const MISMATCH: &str = "the call does not match the function's parameters";
        if declared.is_some_and(|declared| declared.len() != operands.len()) {
            return Err(self.invalid(MISMATCH));
        }
        let pass = |(position, operand): (usize, &Operand<'a>)| {
            let declared = declared.map(|declared| &declared[position]);
            let binding = match operand {
                Operand::Name(name, 0) => self.builder.find(name),
                _ => None,
            };
            let ty = match (binding, operand) {
                (Some(Binding::Local(span)), _) => {
                    let fits =
                        |d: &Declaration<'_>| d.size.div_ceil(8) == span.size.div_ceil(8).into();
                    let passed = declared.is_none_or(fits).then_some(Passed {
                        span,
                        register: None,
                    });
                    return passed.ok_or_else(|| self.invalid(MISMATCH));
                }
                (Some(Binding::Register { ty, .. }), _) => ty,
                (_, Operand::Literal(Literal::Single(_))) => Type::F32,
                _ => declared.map_or(Type::B64, |declared| declared.ty),
            };
            if ty == Type::Pred || declared.is_some_and(|d| d.size.div_ceil(8) != 1) {
                return Err(self.invalid(MISMATCH));
            }
            let register = Some((self.read(operand, ty)?, ty));
            Ok(Passed {
                span: self.builder.reserve(ty.bytes().into(), 8)?,
                register,
            })
        };
        operands.iter().enumerate().map(pass).collect()
    }

    fn call_builtin(&mut self, builtin: Builtin, signature: &Signature) -> Checked {
        let (parameters, result) = builtin.signature();
        let fits = |(span, ty): (&Span, &Type)| span.size >= ty.bytes();
        if signature.arguments.len() != parameters.len()
            || signature.results.len() > result.iter().len()
            || !signature.arguments.iter().zip(parameters).all(fits)
            || !signature.results.iter().zip(&result).all(fits)
        {
            return Err(self.invalid("the call does not match the system call's parameters"));
        }
        let mut inputs = Vec::new();
        for (&span, &ty) in signature.arguments.iter().zip(parameters) {
            inputs.push(self.builder.new_value(ty.class()));
            self.builder.load_local(inputs[inputs.len() - 1], ty, span);
        }
        let output = self.apply(builtin.action(), result.unwrap_or(Type::B32), &inputs);
        if let (Some(&span), Some(ty)) = (signature.results.first(), result) {
            self.builder.store_local(output, ty, span);
        }
        Ok(())
    }
}
