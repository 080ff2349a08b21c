//! From a table's text to its entries.

use rustc_hash::FxHashMap;

use crate::expression::Scope;
use crate::macros::{Definitions, Numbers, family};
use crate::tokens::{Fault, Tokens, split};
use crate::*;

/// What the lines so far have declared.
#[derive(Default)]
struct Parser {
    table: Table,
    definitions: Definitions,
    kinds: FxHashMap<String, &'static Kind>,
    cases: FxHashMap<String, &'static Cases>,
    /// The attributes that the last `with` line gives every entry.
    shared: String,
    /// The last `because` line.
    reason: String,
}

/// What differs between the entries that one line declares.
#[derive(Clone, Copy, Default)]
struct Variant {
    numbers: Numbers,
    /// Whether `int` has 64 bits.
    is_wide: bool,
}

pub fn table(text: &str) -> Result<Table, Fault> {
    let mut parser = Parser::default();
    for line in text.replace("\n  ", " ").lines() {
        if !line.is_empty() && !line.starts_with('#') {
            parser
                .line(line)
                .map_err(|fault| format!("{fault}, in: {line}"))?;
        }
    }
    Ok(parser.table)
}

impl Parser {
    fn line(&mut self, line: &str) -> Result<(), Fault> {
        let (word, rest) = line.split_once(' ').unwrap_or((line, ""));
        match word {
            "define" => return self.definitions.define(rest),
            "with" => rest.clone_into(&mut self.shared),
            "because" => rest.clone_into(&mut self.reason),
            "missing" => return self.missing(rest),
            "kind" => return self.kind(Tokens(&split(rest))),
            "cases" => return self.cases(Tokens(&split(&self.definitions.expand(rest)?))),
            "statuses" => return self.statuses(Tokens(&split(rest))),
            "codes" => return self.codes(rest),
            _ if word.starts_with('@') => {
                let expanded = self.definitions.expand(line)?;
                return expanded
                    .split(" && ")
                    .try_for_each(|line| self.line(line.trim()));
            }
            _ => return self.functions(line),
        }
        Ok(())
    }

    fn kind(&mut self, mut tokens: Tokens<'_>) -> Result<(), Fault> {
        let name = tokens.take()?;
        let mut kind = Kind {
            name: name.to_owned(),
            key: key(name),
            c_type: tokens.take()?.to_owned(),
            is_handle: tokens.eat("handle"),
            is_narrow: tokens.eat("narrow"),
            is_in_place: tokens.eat("in_place"),
            ..Kind::default()
        };
        if tokens.eat("or") {
            kind.substitute = Some(key(tokens.take()?));
        }
        if tokens.peek() == "(" {
            kind.fields = tokens
                .list()?
                .iter()
                .map(|field| field.peek().to_owned())
                .collect();
        }
        if kind.fields.len() > Fields::default().len() {
            return Err("it has too many fields".to_owned());
        }
        kind.stream_field = kind.fields.iter().position(|field| field == "stream");
        self.kinds
            .insert(name.to_owned(), Box::leak(Box::new(kind)));
        tokens.finish()
    }

    fn cases(&mut self, mut tokens: Tokens<'_>) -> Result<(), Fault> {
        let (name, mut cases) = (tokens.take()?, Vec::new());
        for mut case in tokens.list()? {
            let element = self.element(&mut case, Variant::default())?;
            while !case.is_empty() {
                let first = case.number()?;
                let last = if case.eat("..") {
                    case.number()?
                } else {
                    first
                };
                cases.push((first..=last, element));
            }
        }
        self.cases
            .insert(name.to_owned(), Box::leak(Box::new(Cases(cases))));
        tokens.finish()
    }

    /// Names follow one another from zero, or from the last number.
    fn statuses(&mut self, mut tokens: Tokens<'_>) -> Result<(), Fault> {
        let (prefix, mut code) = (tokens.take()?, 0);
        self.table.statuses.clear();
        prefix.clone_into(&mut self.table.status_prefix);
        while !tokens.is_empty() {
            let token = tokens.take()?;
            code = token.parse().unwrap_or_else(|_| {
                self.table.statuses.push((code, format!("{prefix}{token}")));
                code + 1
            });
        }
        Ok(())
    }

    fn codes(&mut self, names: &str) -> Result<(), Fault> {
        let Table {
            statuses,
            status_prefix,
            codes,
            ..
        } = &mut self.table;
        let mut names = names.split_whitespace();
        for code in codes {
            let name = format!("{status_prefix}{}", names.next().unwrap_or_default());
            let status = statuses.iter().find(|(_, other)| *other == name);
            *code = status.ok_or(format!("there is no {name}"))?.0;
        }
        Ok(())
    }

    fn missing(&mut self, patterns: &str) -> Result<(), Fault> {
        let mut names = patterns.split_whitespace().flat_map(family);
        names.try_for_each(|(name, _)| {
            self.add(Entry {
                key: key(&name),
                name,
                service: Service::Missing(self.reason.clone()),
                parameters: Vec::new(),
                returns: Returns::Status,
                effects: Effects::default(),
            })
        })
    }

    fn functions(&mut self, line: &str) -> Result<(), Fault> {
        let (pattern, rest) = line.split_at(line.find('(').ok_or("it is no declaration")?);
        let text = self.definitions.expand(rest)? + " " + &self.shared;
        let tokens = split(&text);
        let has_twin = tokens.contains(&"wide") && !tokens.contains(&"alone");
        for (name, numbers) in family(pattern) {
            let twin = has_twin.then(|| (format!("{name}_64"), true));
            for (name, is_wide) in [(name, false)].into_iter().chain(twin) {
                self.add(self.entry(name, Tokens(&tokens), Variant { numbers, is_wide })?)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, entry: Entry) -> Result<(), Fault> {
        let Table {
            entries, by_key, ..
        } = &mut self.table;
        if let Some(other) = by_key.insert(entry.key, entries.len()) {
            return Err(format!(
                "{} has the key of {}",
                entry.name, entries[other].name
            ));
        }
        entries.push(entry);
        Ok(())
    }

    fn entry(
        &self,
        name: String,
        mut tokens: Tokens<'_>,
        variant: Variant,
    ) -> Result<Entry, Fault> {
        let declarations = tokens.list()?;
        let kind = |declaration: &Tokens<'_>| self.kinds.get(*declaration.0.last()?).copied();
        let scope = Scope(
            declarations
                .iter()
                .map(|it| (it.peek(), kind(it)))
                .collect(),
        );
        let parameter = |mut tokens: Tokens<'_>| {
            let name = tokens.take()?.to_owned();
            tokens.expect(":")?;
            let form = self.form(&mut tokens, &scope, variant)?;
            tokens.finish().map(|()| Parameter { name, form })
        };
        let parameters: Vec<_> = declarations
            .iter()
            .copied()
            .map(parameter)
            .collect::<Result<_, _>>()?;
        let is_float = |it: &&Parameter| matches!(it.form, Form::Value(Element::Float(_)));
        let floats = parameters.iter().filter(is_float).count();
        if floats > MAX_FLOATS || parameters.len() - floats > MAX_WORDS {
            return Err("it has too many parameters".to_owned());
        }
        let returns = match tokens.eat("->") {
            false => Returns::Status,
            true if tokens.eat("str") => Returns::Text,
            true if tokens.eat("void") => Returns::Nothing,
            true => Returns::Value(self.element(&mut tokens, variant)?),
        };
        let service = match tokens.eat("local") {
            true => Service::Local(tokens.take()?.to_owned()),
            false => Service::Forwarded,
        };
        Ok(Entry {
            key: key(&name),
            name,
            service,
            parameters,
            returns,
            effects: effects(tokens, &scope)?,
        })
    }

    fn form(
        &self,
        tokens: &mut Tokens<'_>,
        scope: &Scope<'_>,
        variant: Variant,
    ) -> Result<Form, Fault> {
        if tokens.eat("new") {
            return self.named_kind(tokens.take()?).map(Form::New);
        }
        let access = match tokens.peek() {
            "dev" => Access::Device,
            "in" => Access::In,
            "scalar" => Access::Scalar,
            "out" => Access::Out,
            "inout" => Access::InOut,
            "scratch" => Access::Scratch,
            "static" => Access::Static,
            _ => return self.element(tokens, variant).map(Form::Value),
        };
        tokens.take()?;
        let is_array = tokens.eat("[");
        let target = if access == Access::Device && tokens.is_empty() {
            Target::Fixed(Element::Unsigned(1))
        } else if let Some(cases) = self.cases.get(tokens.peek()) {
            tokens.take()?;
            tokens.expect("(")?;
            let selector = scope.expression(tokens)?;
            tokens.expect(")")?;
            Target::Selected(cases, selector)
        } else {
            Target::Fixed(self.element(tokens, variant)?)
        };
        let (mut count, mut counts_bytes) =
            ((access != Access::Device).then_some(Expression::ONE), false);
        if is_array {
            tokens.expect(";")?;
            count = Some(scope.expression(tokens)?);
            counts_bytes = tokens.eat("bytes");
            tokens.expect("]")?;
        }
        let mut clause = |word| {
            tokens
                .eat(word)
                .then(|| scope.expression(tokens))
                .transpose()
        };
        Ok(Form::Pointer(Box::new(Pointer {
            access,
            target,
            is_late: count.as_ref().is_some_and(Expression::reads_memory),
            count,
            counts_bytes,
            on_device: clause("unless")?,
            written: clause("upto")?,
        })))
    }

    fn named_kind(&self, name: &str) -> Result<&'static Kind, Fault> {
        self.kinds
            .get(name)
            .copied()
            .ok_or_else(|| format!("`{name}` is no type"))
    }

    fn element(&self, tokens: &mut Tokens<'_>, variant: Variant) -> Result<Element, Fault> {
        let numbers = || variant.numbers.ok_or("only a family has `T` and `R`");
        Ok(match tokens.take()? {
            "T" => numbers()?.0,
            "R" => numbers()?.1,
            "int" if variant.is_wide => Element::Signed(8),
            "int" | "i32" | "enum" => Element::Signed(4),
            "i8" => Element::Signed(1),
            "i64" => Element::Signed(8),
            "u8" => Element::Unsigned(1),
            "u32" => Element::Unsigned(4),
            "u64" | "usize" => Element::Unsigned(8),
            "f32" => Element::Float(4),
            "f64" => Element::Float(8),
            "opaque" => Element::Opaque(tokens.number()?),
            "filled" => Element::Filled(self.named_kind(tokens.take()?)?),
            "Stream" => Element::Stream,
            "Graph" => Element::Graph,
            "address" => Element::Address,
            "either" => Element::Either,
            name => Element::Object(self.named_kind(name)?),
        })
    }
}

fn effects(mut tokens: Tokens<'_>, scope: &Scope<'_>) -> Result<Effects, Fault> {
    // An entry's own attributes come before those that it shares, and win.
    let (mut effects, mut waiting) = (Effects::default(), None);
    while !tokens.is_empty() {
        match tokens.take()? {
            "waits" => waiting = waiting.or(Some(Waiting::Always)),
            "repeat" => waiting = waiting.or(Some(Waiting::Repeat)),
            "fixed" => waiting = waiting.or(Some(Waiting::Fixed)),
            "work" => effects.is_work = true,
            "context" => effects.needs_context = true,
            "always" => effects.always_returns = true,
            "wide" | "alone" => {}
            "destroys" => effects.destroys = Some(scope.parameter(&mut tokens)?),
            "reads" => effects.reads = Some(scope.parameter(&mut tokens)?),
            "changes" => {
                let object = scope.parameter(&mut tokens)?;
                let attribute = tokens
                    .eat("at")
                    .then(|| scope.parameter(&mut tokens))
                    .transpose()?;
                effects.changes.push(Change { object, attribute });
            }
            "sets" => {
                let object = scope.parameter(&mut tokens)?;
                tokens.expect(".")?;
                let field = scope.field(object, &mut tokens)?;
                tokens.expect("=")?;
                let value = scope.expression(&mut tokens)?;
                effects.settings.push(Setting {
                    object,
                    field,
                    value,
                });
                if effects.changes.iter().all(|change| change.object != object) {
                    effects.changes.push(Change {
                        object,
                        attribute: None,
                    });
                }
            }
            other => return Err(format!("`{other}` is no attribute")),
        }
    }
    effects.waiting = waiting.unwrap_or_default();
    if effects.waiting == Waiting::Fixed && (effects.is_work || !effects.changes.is_empty()) {
        return Err("a call with effects cannot be answered from memory".to_owned());
    }
    Ok(effects)
}
