//! The worker's side of each forwarded call: decode, check, call, encode.

use super::join;
use crate::{Entry, Length, Mode, Param, Trait};

/// `dispatch`, which runs one command, and a function for each call.
///
/// The including module supplies `Frame`, `Failure`, `hooks` and the `raw` functions.
pub fn dispatch(entries: &[Entry]) -> String {
    let forwarded = || {
        entries
            .iter()
            .filter_map(|entry| Some((entry.number()?, entry)))
    };
    let arms = join(forwarded(), "\n", |(number, entry)| {
        format!("{number} => {}(frame),", entry.name)
    });
    let handlers = join(forwarded(), "\n", |(_, entry)| handler(entry));
    format!(
        "/// Runs the call with this number on the arguments in `frame`.
        pub fn dispatch(number: u16, frame: &mut Frame<'_>) -> Result<(), Failure> {{
            match number {{ {arms} _ => Err(Failure::UnknownCall) }}
        }}
        {handlers}"
    )
}

fn handler(entry: &Entry) -> String {
    let decode = join(&entry.params, "\n", |param| decode(entry, param));
    let size = join(&entry.params, "\n", |param| size(entry, param));
    let call = if entry.is(Trait::Host) {
        let args = join(&entry.params, "", |param| {
            format!(", {}", borrowed(entry, param))
        });
        format!("hooks::{}(frame{args})", entry.name)
    } else {
        let args = join(&entry.params, ", ", |param| raw(entry, param));
        format!(
            "\n// SAFETY: handles came from the driver, and pointers are null or to storage of the checked length.
            unsafe {{ frame.driver().{}({args}) }}",
            entry.name
        )
    };
    let record = join(&entry.params, "\n", |param| record(entry, param));
    let destroy = join(&entry.destroys, "", |name| {
        format!("frame.objects().destroy({name}_id);")
    });
    let encode = join(&entry.params, "\n", |param| encode(entry, param));
    let finish = match entry.is(Trait::Always) {
        true => format!("{encode}\noutcome?;\n{record}\n{destroy}"),
        false => format!("outcome?;\n{record}\n{destroy}\n{encode}"),
    };
    format!(
        "#[allow(non_snake_case, unused_mut, reason = \"generated\")]
        fn {}(frame: &mut Frame<'_>) -> Result<(), Failure> {{
            {decode} frame.finish()?; {size}
            let outcome = {call};
            {finish} Ok(())
        }}",
        entry.name
    )
}

/// Binds the parameter. The channel's own calls have no null pointers, and so no `Option`s.
fn decode(entry: &Entry, param: &Param) -> String {
    let Param {
        name, type_name, ..
    } = param;
    let is_named = entry.destroys.as_ref() == Some(name)
        || entry.params.iter().any(|other| other.owners.contains(name));
    let id = if is_named {
        format!("let {name}_id = frame.peek_id()?;")
    } else {
        String::new()
    };
    let value = match (param.mode, &param.len) {
        (Mode::Value, _) => return format!("{id} let {name}: {type_name} = frame.argument()?;"),
        (Mode::Str, _) => return format!("let {name} = frame.string()?;"),
        (Mode::New, _) => format!("frame.newborn::<{type_name}>()?"),
        (Mode::Out, None) => format!("<{type_name}>::default()"),
        (Mode::Out, Some(_)) => format!("Room::<{type_name}>::new()"),
        (_, None) => format!("frame.argument::<{type_name}>()?"),
        (_, Some(_)) if type_name == "u8" => "frame.bytes()?".to_owned(),
        (_, Some(_)) => format!("frame.list::<{type_name}>()?"),
    };
    match entry.is_internal() {
        true => format!("let mut {name} = {value};"),
        false => format!("let mut {name} = if frame.flag()? {{ Some({value}) }} else {{ None }};"),
    }
}

/// Runs `statement` on the parameter, bound by reference as `it`, unless it is null.
fn if_present(entry: &Entry, param: &Param, statement: &str) -> String {
    match entry.is_internal() {
        true => format!("{{ let it = &mut {}; {statement}; }}", param.name),
        false => format!("if let Some(it) = &mut {} {{ {statement}; }}", param.name),
    }
}

/// Makes an array as long as the driver will be told that it is.
fn size(entry: &Entry, param: &Param) -> String {
    let len = match &param.len {
        None => return String::new(),
        Some(Length::Value(len)) => len.clone(),
        Some(Length::Pointee(pointer)) => format!("{pointer}.unwrap_or(0)"),
    };
    match param.mode {
        Mode::Out => if_present(entry, param, &format!("make_room(it, {len})?")),
        _ => if_present(entry, param, &format!("expect_len(it, {len})?")),
    }
}

fn borrowed(entry: &Entry, param: &Param) -> String {
    let name = &param.name;
    match (param.mode, entry.is_internal(), param.len.is_some()) {
        (Mode::Value, ..) => name.clone(),
        // Bytes are borrowed from the command as it is.
        (Mode::In, false, true) if param.type_name == "u8" => name.clone(),
        (Mode::Str, ..) | (Mode::In, false, true) => format!("{name}.as_deref()"),
        (Mode::In, true, true) if param.type_name == "u8" => name.clone(),
        (Mode::In, true, _) => format!("&{name}"),
        (Mode::In, false, false) => format!("{name}.as_ref()"),
        (Mode::New, true, _) => format!("&mut {name}.handle"),
        (Mode::New, false, _) => format!("{name}.as_mut().map(|it| &mut it.handle)"),
        (_, true, _) => format!("&mut {name}"),
        (_, false, true) => format!("{name}.as_deref_mut()"),
        (_, false, false) => format!("{name}.as_mut()"),
    }
}

fn raw(entry: &Entry, param: &Param) -> String {
    let convert = match param.mode {
        Mode::Value => return param.name.clone(),
        Mode::Str => "raw_str",
        Mode::In if param.len.is_some() => "raw_list",
        Mode::In => "raw",
        _ => "raw_mut",
    };
    format!("{convert}({})", borrowed(entry, param))
}

fn owners(param: &Param) -> String {
    let owner = |index: usize| match param.owners.get(index).map(String::as_str) {
        None => "0".to_owned(),
        Some("context") => "frame.context.0".to_owned(),
        Some(name) => format!("{name}_id"),
    };
    format!("[{}, {}]", owner(0), owner(1))
}

fn record(entry: &Entry, param: &Param) -> String {
    match param.mode {
        Mode::New => if_present(
            entry,
            param,
            &format!("frame.objects().adopt(it, {})", owners(param)),
        ),
        _ => String::new(),
    }
}

fn encode(entry: &Entry, param: &Param) -> String {
    let method = match (param.mode, &param.len) {
        (Mode::Out, None) => "Outcome::encode",
        (Mode::Out, Some(_)) => "Outcome::encode_all",
        (Mode::InOut, _) => "Update::encode",
        _ => return String::new(),
    };
    if_present(
        entry,
        param,
        &format!("{method}(it, frame, {})?", owners(param)),
    )
}
