//! Directives, declarations and statements.

use super::lexer::{Lexer, Token};
use super::{
    Alias, Declaration, Function, Initial, Instruction, Linkage, Literal, Statement, Unit,
};
use crate::Dim3;
use crate::LoadErrorKind::{Invalid, Limit, Target, Unsupported};
use crate::VariableKind::{Constant, Global, Managed, Surface, Texture};
use crate::error::Checked;
use crate::limits::{COMPUTE_CAPABILITY, MAX_NESTING, MAX_TEXT_BYTES, MAX_VARIABLE_BYTES};
use crate::types::{Space, Type};

/// The largest alignment that a declaration may ask for.
const MAX_ALIGN: u32 = 1 << 20;

/// Parses one text.
pub fn parse(text: &[u8]) -> Checked<Unit<'_>> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(Limit.at(1, format!("the text is longer than {MAX_TEXT_BYTES} bytes")));
    }
    let mut lexer = Lexer::new(text)?;
    let mut unit = Unit {
        target: lexer.header()?,
        ..Unit::default()
    };
    while !matches!(lexer.token, Token::End) {
        lexer.item(&mut unit)?;
    }
    Ok(unit)
}

impl<'a> Lexer<'a> {
    fn accept_directive(&mut self, name: &str) -> Checked<bool> {
        let found = matches!(self.token, Token::Directive(found) if found == name);
        if found {
            self.advance()?;
        }
        Ok(found)
    }

    fn skip_past(&mut self, mark: &str) -> Checked {
        while !self.at(mark) && !matches!(self.token, Token::End) {
            self.advance()?;
        }
        self.expect(mark)
    }

    /// Parses `.version`, `.target` and `.address_size`, and returns the architecture.
    fn header(&mut self) -> Checked<u32> {
        if !self.accept_directive("version")? {
            return Err(self.expected("`.version`, with which PTX text begins"));
        }
        if !matches!(self.token, Token::Number(Literal::Double(_))) {
            return Err(self.expected("a version such as 8.0"));
        }
        self.advance()?;
        let line = self.line;
        if !self.accept_directive("target")? {
            return Err(self.expected("`.target`"));
        }
        let name = self.word()?;
        let digits = name.strip_prefix("sm_").or(name.strip_prefix("compute_"));
        let target = digits.and_then(|digits| digits.trim_end_matches(['a', 'f']).parse().ok());
        let target = target.ok_or_else(|| Invalid.at(line, format!("unknown target `{name}`")))?;
        let newest = COMPUTE_CAPABILITY.0 * 10 + COMPUTE_CAPABILITY.1;
        if target > newest {
            return Err(Target.at(line, format!("compile for sm_{newest} or earlier")));
        }
        while self.accept(",")? {
            let option = self.word()?;
            if !matches!(option, "debug" | "texmode_unified" | "texmode_independent") {
                return Err(Unsupported.at(line, format!("the target option `{option}`")));
            }
        }
        let line = self.line;
        if !self.accept_directive("address_size")? || self.count()? != 64 {
            return Err(Unsupported.at(line, "only `.address_size 64` is supported"));
        }
        Ok(target)
    }

    /// Skips a directive that only informs debuggers and optimizers, if one is next.
    fn skip_annotation(&mut self) -> Checked<bool> {
        match self.token {
            Token::Directive("file" | "loc") => self.skip_line()?,
            Token::Directive("pragma") => self.skip_past(";")?,
            Token::Directive("section") => self.skip_past("}")?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn item(&mut self, unit: &mut Unit<'a>) -> Checked {
        let line = self.line;
        if self.skip_annotation()? || self.accept(";")? {
            return Ok(());
        }
        if self.accept_directive("alias")? {
            let name = self.word()?;
            self.expect(",")?;
            unit.aliases.push(Alias {
                line,
                name,
                target: self.word()?,
            });
            return self.expect(";");
        }
        let linkage = match self.token {
            Token::Directive("extern") => Linkage::Extern,
            Token::Directive("visible") => Linkage::Visible,
            Token::Directive("weak" | "common") => Linkage::Weak,
            _ => Linkage::Private,
        };
        if linkage != Linkage::Private {
            self.advance()?;
        }
        if let Token::Directive(kind @ ("entry" | "func")) = self.token {
            self.advance()?;
            unit.functions
                .push(self.function(linkage, kind == "entry")?);
        } else {
            unit.variables.extend(self.declarations(linkage)?);
        }
        Ok(())
    }

    fn function(&mut self, linkage: Linkage, is_kernel: bool) -> Checked<Function<'a>> {
        let line = self.line;
        let results = if is_kernel {
            Vec::new()
        } else {
            self.parameters()?
        };
        let mut function = Function {
            line,
            name: self.word()?,
            linkage,
            is_kernel,
            results,
            parameters: self.parameters()?,
            max_block: None,
            required_block: None,
            body: None,
        };
        while let Token::Directive(name) = self.token {
            if self.skip_annotation()? {
                continue;
            }
            match name {
                "maxntid" => function.max_block = Some(self.extent()?),
                "reqntid" => function.required_block = Some(self.extent()?),
                "minnctapersm" | "maxnctapersm" | "maxnreg" => drop(self.extent()?),
                "noreturn" => self.advance()?,
                // A declaration needs no semicolon.
                _ if linkage == Linkage::Extern => return Ok(function),
                _ => return Err(Unsupported.at(self.line, format!("the directive `.{name}`"))),
            }
        }
        if !self.accept(";")? {
            function.body = Some(self.block()?);
        }
        Ok(function)
    }

    /// The one to three numbers after the next directive.
    fn extent(&mut self) -> Checked<Dim3> {
        self.advance()?;
        let mut extent = [self.count()?, 1, 1];
        for size in &mut extent[1..] {
            if self.accept(",")? {
                *size = self.count()?;
            }
        }
        Ok(extent.into())
    }

    fn parameters(&mut self) -> Checked<Vec<Declaration<'a>>> {
        if !self.accept("(")? {
            return Ok(Vec::new());
        }
        self.list(")", |lexer| {
            let qualities = lexer.qualities(Linkage::Private)?;
            lexer.declarator(qualities)
        })
    }

    fn declarations(&mut self, linkage: Linkage) -> Checked<Vec<Declaration<'a>>> {
        let qualities = self.qualities(linkage)?;
        self.list(";", |lexer| lexer.declarator(qualities.clone()))
    }

    /// The directives that open a declaration, as a declaration without a name.
    fn qualities(&mut self, linkage: Linkage) -> Checked<Declaration<'a>> {
        let line = self.line;
        let space = match self.token {
            Token::Directive(name) => Space::from_name(name),
            _ => None,
        };
        let space = space.ok_or_else(|| self.expected("a declaration"))?;
        self.advance()?;
        let (mut ty, mut vector, mut align) = (None, 1, 1);
        let mut pointer = false;
        let mut kind = match space {
            Space::Const => Constant,
            _ => Global,
        };
        while let Token::Directive(name) = self.token {
            self.advance()?;
            match name {
                // After `.ptr`, alignment and space describe what the parameter points to.
                "ptr" => pointer = true,
                "align" if pointer => drop(self.count()?),
                _ if pointer && Space::from_name(name).is_some() => {}
                "align" => align = self.count()?,
                "v2" => vector = 2,
                "v4" => vector = 4,
                "attribute" => {
                    self.expect("(")?;
                    if self.accept_directive("managed")? && kind == Global {
                        kind = Managed;
                    }
                    self.expect(")")?;
                }
                "texref" if space == Space::Global => (ty, kind) = (Some(Type::B64), Texture),
                "surfref" if space == Space::Global => (ty, kind) = (Some(Type::B64), Surface),
                "texref" | "surfref" | "samplerref" => {
                    return Err(Unsupported.at(line, "use texture and surface objects instead"));
                }
                _ => {
                    let problem = || Unsupported.at(line, format!("the type `.{name}`"));
                    ty = Some(Type::from_name(name).ok_or_else(problem)?);
                }
            }
        }
        let ty = ty.ok_or_else(|| self.expected("a type"))?;
        if ty == Type::Pred && space != Space::Register {
            return Err(Invalid.at(line, "only registers can be predicates"));
        }
        if !align.is_power_of_two() || align > MAX_ALIGN {
            return Err(Invalid.at(
                line,
                format!("alignment is a power of two up to {MAX_ALIGN}"),
            ));
        }
        let size = ty.bytes() * vector;
        Ok(Declaration {
            line,
            name: "",
            linkage,
            space,
            ty,
            vector,
            align: align.max(size).into(),
            kind,
            family: None,
            size: size.into(),
            initial: Vec::new(),
        })
    }

    /// Completes a declaration with its name, dimensions and initializer.
    fn declarator(&mut self, mut declared: Declaration<'a>) -> Checked<Declaration<'a>> {
        let line = declared.line;
        declared.name = self.word()?;
        if declared.space == Space::Register {
            if self.accept("<")? {
                declared.family = Some(self.count()?);
                self.expect(">")?;
            }
            return Ok(declared);
        }
        let (mut dimensions, mut open) = (Vec::new(), false);
        while dimensions.len() < MAX_NESTING && self.accept("[")? {
            let unsized_here = dimensions.is_empty() && self.at("]");
            open |= unsized_here;
            dimensions.push(if unsized_here { 1 } else { self.integer()? });
            self.expect("]")?;
        }
        if declared.vector > 1 {
            dimensions.push(declared.vector.into());
        }
        let element = u64::from(declared.ty.bytes());
        let within_limit = |count: u64, size: u64| {
            let product = count
                .checked_mul(size)
                .filter(|&bytes| bytes <= MAX_VARIABLE_BYTES);
            product.ok_or_else(|| Limit.at(line, "the variable is too large"))
        };
        // Innermost first, so that every partial product is within the limit too.
        declared.size = dimensions
            .iter()
            .rev()
            .try_fold(element, |size, &n| within_limit(n, size))?;
        let mut rows = 0;
        if self.accept("=")? {
            if !matches!(declared.space, Space::Global | Space::Const) {
                return Err(
                    Invalid.at(line, "only global and constant variables have initializers")
                );
            }
            let elements = declared.size / element;
            let room = if open { MAX_VARIABLE_BYTES } else { elements };
            let end = self.initializer(&dimensions, 0..room, &mut declared.initial)?;
            rows = end.div_ceil(elements.max(1));
        }
        if open {
            declared.size = within_limit(rows, declared.size)?;
        }
        if declared
            .initial
            .last()
            .is_some_and(|&(last, _)| last >= declared.size / element)
        {
            return Err(Invalid.at(line, "too many initial values"));
        }
        Ok(declared)
    }

    /// Parses the values of the elements in `room`, and returns the end of those that it covers.
    fn initializer(
        &mut self,
        dimensions: &[u64],
        room: std::ops::Range<u64>,
        values: &mut Vec<(u64, Initial<'a>)>,
    ) -> Checked<u64> {
        let Some((_, inner)) = dimensions.split_first() else {
            values.push((room.start, self.initial()?));
            return Ok(room.start + 1);
        };
        self.expect("{")?;
        let row: u64 = inner.iter().rev().product();
        let mut next = room.start;
        self.list("}", |lexer| {
            // The braces of inner dimensions may be left out.
            let (inner, step) = if lexer.at("{") {
                (inner, row)
            } else {
                (&[][..], 1)
            };
            if next + step > room.end {
                return Err(Invalid.at(lexer.line, "too many initial values"));
            }
            lexer.initializer(inner, next..next + step, values)?;
            next += step;
            Ok(())
        })?;
        Ok(next)
    }

    fn block(&mut self) -> Checked<Vec<Statement<'a>>> {
        self.expect("{")?;
        let mut statements = Vec::new();
        while !self.accept("}")? {
            if self.skip_annotation()? || self.accept(";")? {
                continue;
            }
            match self.token {
                Token::Mark("{") => statements.push(Statement::Block(self.nested(Self::block)?)),
                Token::Directive(_) => {
                    let is_extern = self.accept_directive("extern")?;
                    let linkage = if is_extern {
                        Linkage::Extern
                    } else {
                        Linkage::Private
                    };
                    let declared = self.declarations(linkage)?.into_iter();
                    statements.extend(declared.map(|one| Statement::Declaration(Box::new(one))));
                }
                _ => statements.extend(self.statement()?),
            }
        }
        Ok(statements)
    }

    fn statement(&mut self) -> Checked<Option<Statement<'a>>> {
        let line = self.line;
        let guard = if self.accept("@")? {
            Some(self.guard()?)
        } else {
            None
        };
        let Token::Word(name) = self.token else {
            return Err(self.expected("an instruction or `}`"));
        };
        self.advance()?;
        if guard.is_none() && self.accept(":")? {
            return self.labelled(line, name);
        }
        let mut parts = name.split('.');
        let opcode = parts.next().unwrap_or_default();
        let mut modifiers: Vec<_> = parts.collect();
        while let Token::Directive(modifier) = self.token {
            modifiers.push(modifier);
            self.advance()?;
        }
        let operands = self.list(";", |lexer| lexer.operand(opcode == "call"))?;
        Ok(Some(Statement::Instruction(Instruction {
            line,
            guard,
            opcode,
            modifiers,
            operands,
        })))
    }

    fn guard(&mut self) -> Checked<super::Operand<'a>> {
        let negated = self.accept("!")?;
        let name = self.word()?;
        Ok(if negated {
            super::Operand::Not(name)
        } else {
            super::Operand::Name(name, 0)
        })
    }

    fn labelled(&mut self, line: u32, name: &'a str) -> Checked<Option<Statement<'a>>> {
        if self.accept_directive("branchtargets")? {
            let labels = self.list(";", Self::word)?;
            return Ok(Some(Statement::BranchTargets { line, name, labels }));
        }
        // An indirect call is checked against its actual callee instead.
        if self.accept_directive("callprototype")? || self.accept_directive("calltargets")? {
            return self.skip_past(";").map(|()| None);
        }
        Ok(Some(Statement::Label { line, name }))
    }
}
