//! The client's side of each forwarded call: encode, send, decode.

use super::{join, safe_type};
use crate::{Entry, Mode, Param, Trait};

/// A function for each forwarded call, with the call's name.
///
/// The including module supplies `Pending`, `Wait`, the marshalling traits, `mint`, `born_at`,
/// `before_submit` and `forget_repeats`.
pub fn stubs(entries: &[Entry]) -> String {
    join(
        entries.iter().filter(|entry| entry.number().is_some()),
        "\n",
        stub,
    )
}

fn stub(entry: &Entry) -> String {
    let name = &entry.name;
    let params = join(&entry.params, ", ", |param| {
        format!("{}: {}", param.name, stub_type(entry, param))
    });
    let (wait_param, wait) = match (entry.is(Trait::Defer), entry.is(Trait::Repeat)) {
        (true, _) => ("wait: Wait, ", "wait"),
        (false, true) => ("", "Wait::UnlessRepeated"),
        (false, false) if entry.is(Trait::Fixed) => ("", "Wait::UnlessRemembered"),
        (false, false) => ("", "Wait::Yes"),
    };
    let minted = || {
        entry
            .params
            .iter()
            .filter(|param| param.mode == Mode::New && !entry.is(Trait::Defer))
    };
    let mint = join(minted(), "", |param| {
        format!("let {}_id: {} = mint();", param.name, param.type_name)
    });
    let deliver = join(minted(), "", |param| match entry.is_internal() {
        true => format!("*{0} = born_at(site, {0}_id);", param.name),
        false => format!("{0}.offer(born_at(site, {0}_id));", param.name),
    });
    let submit = if entry.is(Trait::Submits) {
        "before_submit()?;"
    } else {
        ""
    };
    // No repeated call names an event, and programs destroy events in their inner loops.
    let ends_repeats = entry
        .destroys
        .as_ref()
        .is_some_and(|destroyed| destroyed != "event");
    let forget = if ends_repeats {
        "forget_repeats();"
    } else {
        ""
    };
    let encode = join(&entry.params, "\n", |param| encode(entry, param));
    let unname = if entry.is(Trait::Prepared) {
        "request.route.forget_named();"
    } else {
        ""
    };
    let decode = join(&entry.params, "\n", |param| decode(entry, param));
    format!(
        "#[allow(dead_code, non_snake_case, unused_variables, clippy::too_many_arguments, reason = \"generated\")]
        pub fn {name}({wait_param}{params}) -> Result {{
            {submit} {mint}
            let mut pending = Pending::begin(calls::{name})?;
            let request = pending.request();
            {encode} {unname}
            let site = pending.complete({wait}, &mut |results| {{ {decode} Ok(()) }})?;
            {forget} {deliver} Ok(())
        }}"
    )
}

/// The channel's own calls take plain references, since the client never passes them null.
fn stub_type(entry: &Entry, param: &Param) -> String {
    let name = &param.type_name;
    let target = if param.len.is_some() {
        format!("[{name}]")
    } else {
        name.clone()
    };
    match param.mode {
        // A deferred call's caller chooses the id, because it must remember the object.
        Mode::New if entry.is(Trait::Defer) => target,
        Mode::In if entry.is_internal() => format!("&{target}"),
        Mode::Out | Mode::InOut | Mode::New if entry.is_internal() => format!("&mut {target}"),
        _ => safe_type(param),
    }
}

fn encode(entry: &Entry, param: &Param) -> String {
    let name = &param.name;
    let put = if param.len.is_some() {
        "Argument::encode_all"
    } else {
        "Argument::encode"
    };
    let optional = |value: &str| {
        format!("if let Some(it) = request.present({value}) {{ {put}(it, request)?; }}")
    };
    match (param.mode, entry.is_internal()) {
        (Mode::Value, _) if param.type_name == "Device" => format!("request.device({name})?;"),
        // The channel's own calls are given host memory only once it has been made ready.
        (Mode::Value, true) if param.type_name == "DevicePtr" => {
            format!("request.device_address({name})?;")
        }
        (Mode::Value, false) if param.type_name == "DevicePtr" => {
            format!("request.address({name})?;")
        }
        (Mode::Value, _) => format!("{put}(&{name}, request)?;"),
        (Mode::Str, _) => format!("request.string({name});"),
        (Mode::New, _) if entry.is(Trait::Defer) => optional(&format!("Some(&{name})")),
        (Mode::New, true) => format!("request.newborn({name}_id);"),
        (Mode::New, false) => format!(
            "if request.present({name}.require().ok()).is_some() {{ request.newborn({name}_id); }}"
        ),
        (Mode::In | Mode::InOut, true) => format!("{put}({name}, request)?;"),
        (Mode::In, false) => optional(name),
        (Mode::InOut, false) => optional(&format!("{name}.get().ok().as_ref()")),
        (Mode::Out, true) => String::new(),
        (Mode::Out, false) if param.len.is_some() => format!("request.present({name});"),
        (Mode::Out, false) => format!("request.present({name}.require().ok());"),
    }
}

fn decode(entry: &Entry, param: &Param) -> String {
    let name = &param.name;
    match (param.mode, entry.is_internal(), param.len.is_some()) {
        (Mode::Out, true, false) => format!("*{name} = Outcome::decode(results)?;"),
        (Mode::Out, true, true) => format!("results.fill({name})?;"),
        (Mode::InOut, true, _) => format!("Update::decode({name}, results)?;"),
        (Mode::Out, false, false) => {
            format!("if !{name}.is_null() {{ {name}.offer(Outcome::decode(results)?); }}")
        }
        (Mode::Out, false, true) => {
            format!("for it in {name}.unwrap_or_default() {{ it.set(Outcome::decode(results)?); }}")
        }
        (Mode::InOut, false, _) => format!(
            "if let Ok(mut it) = {name}.get() {{ Update::decode(&mut it, results)?; {name}.offer(it); }}"
        ),
        _ => String::new(),
    }
}
