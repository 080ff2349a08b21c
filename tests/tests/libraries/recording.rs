//! Calls every forwarded function, on a library that compares what arrives with what was passed.
//!
//! A script lists the calls. It goes through the tables four times: with scalars on the host and on
//! the device, and each way a second time, when most calls are deferred.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use margay_library_table::*;
use margay_tests::{Dist, Job, OnFile, Result, Runner, cache, programs_dir};

use crate::{StandIns, compile};

/// `enum role` in script.h.
#[derive(Clone, Copy)]
enum Role {
    Value,
    Floating,
    Object,
    New,
    Stream,
    Graph,
    Device,
    Host,
    GetStream,
    Constants,
}

/// What a function returns if that is no status.
const RETURNED_VALUE: u64 = 42;

/// `len` bytes that differ with `seed`. Integers stay small, since some are sizes.
fn pattern(element: Element, len: usize, seed: usize) -> &'static [u8] {
    let is_integer = matches!(element, Element::Signed(_) | Element::Unsigned(2..));
    let byte = |index: usize| match (is_integer, index % element.size()) {
        (true, 0) => 2 + (seed + index / element.size()) % 3,
        (true, _) => 0,
        (false, _) => 1 + (seed * 16 + index) % 100,
    };
    Vec::leak(
        (0..len)
            .map(|index| u8::try_from(byte(index)).unwrap())
            .collect(),
    )
}

#[derive(Default)]
struct Script {
    bytes: Vec<u8>,
    steps: usize,
    /// The pointer mode.
    mode: u8,
    /// What is remembered of each object.
    objects: Vec<Fields>,
    /// The object for each kind and parameter's place, so that no two arguments are alike.
    usual: BTreeMap<(u32, usize), usize>,
}

impl Script {
    fn whole() -> Self {
        let mut script = Self::default();
        // The recorder can return a stream only once it has been given one.
        let (library, entry) = forwarded()
            .find(|(_, entry)| entry.name == "cublasSetStream_v2")
            .unwrap();
        script.call(library, entry);
        for mode in [0, 1] {
            (script.mode, script.usual) = (mode, BTreeMap::new());
            for (library, entry) in forwarded().chain(forwarded()) {
                script.call(library, entry);
            }
        }
        script
    }

    /// Adds a call that makes an object, and returns the object's number.
    fn create(&mut self, kind: &Kind) -> usize {
        let makes = |parameter: &Parameter| matches!(parameter.form, Form::New(made) if made.key == kind.key);
        let makers: Vec<_> = forwarded()
            .filter(|(_, entry)| entry.parameters.iter().any(makes))
            .collect();
        let (library, entry) = makers[usize::from(self.mode) % makers.len()];
        self.call(library, entry);
        self.objects.len() - 1
    }

    /// The number of the object for each parameter that names or receives one.
    fn choose_objects(&mut self, entry: &Entry) -> Vec<usize> {
        let mut choose = |(index, parameter): (usize, &Parameter)| match parameter.form {
            Form::Value(Element::Object(kind)) if entry.effects.destroys == Some(index) => {
                self.create(kind)
            }
            Form::Value(Element::Object(kind)) => {
                let earlier = entry.parameters[..index]
                    .iter()
                    .filter(|other| other.kind() == Some(kind));
                let key = (kind.key, earlier.count());
                let number = self
                    .usual
                    .get(&key)
                    .copied()
                    .unwrap_or_else(|| self.create(kind));
                *self.usual.entry(key).or_insert(number)
            }
            Form::New(_) => {
                self.objects.push(Fields::default());
                self.objects.len() - 1
            }
            _ => 0,
        };
        entry
            .parameters
            .iter()
            .enumerate()
            .map(&mut choose)
            .collect()
    }

    /// A small value that no other parameter has, unless the value chooses a mode or a type.
    fn word(&self, entry: &Entry, index: usize) -> u64 {
        let selects = entry
            .pointers()
            .any(|(_, pointer)| matches!(pointer.target, Target::Selected(..)));
        match entry.parameters[index].name.as_str() {
            "mode" if entry.name.contains("SetPointerMode") => self.mode.into(),
            "attr" if entry.name.contains("Transform") => 1,
            "attr" => 2,
            "attribute" => 1,
            "type" if selects => 3,
            "size" if selects => 4,
            _ => index as u64 + 2,
        }
    }

    /// Works out where the pointers point, and fills the inputs.
    fn places(
        &self,
        entry: &Entry,
        arguments: &mut [Argument<'static>],
    ) -> BTreeMap<usize, Option<Place>> {
        let mut places = BTreeMap::new();
        // The second round sees the arrays from which other lengths follow.
        for (index, pointer) in entry.pointers().chain(entry.pointers()) {
            let place = pointer.place(entry, index, arguments).ok();
            if let Some(Place::Host {
                element,
                len,
                is_sent: true,
                ..
            }) = place
            {
                let sets_mode = entry.name.starts_with("cublasLtMat")
                    && entry.name.ends_with("DescSetAttribute");
                let is_layout = entry.name.contains("Layout");
                arguments[index].bytes = match sets_mode || is_layout {
                    true => Vec::leak(vec![if is_layout { 3 } else { self.mode }, 0, 0, 0]),
                    false => pattern(element, len, index),
                };
            }
            places.insert(index, place);
        }
        places
    }

    fn call(&mut self, library: &Library, entry: &Entry) {
        let objects = self.choose_objects(entry);
        let argument = |(index, parameter): (usize, &Parameter)| Argument {
            word: self.word(entry, index),
            fields: parameter
                .kind()
                .map(|_| self.objects[objects[index]])
                .unwrap_or_default(),
            bytes: &[],
        };
        let mut arguments: Vec<_> = entry.parameters.iter().enumerate().map(argument).collect();
        let places = self.places(entry, &mut arguments);
        // A value on which no size depends can show that all its bytes arrive.
        for (index, parameter) in entry.parameters.iter().enumerate() {
            if let (Form::Value(element), []) = (&parameter.form, &entry.effects.settings[..]) {
                let mut tried = arguments.clone();
                tried[index].word = element.extend(tried[index].word | 0x4847_4645_4443_4240);
                if element.is_plain() && self.places(entry, &mut tried) == places {
                    arguments = tried;
                }
            }
        }
        let inputs = arguments.clone();
        for (&index, place) in &places {
            if let Some(Place::Host {
                element,
                len,
                is_returned: true,
                ..
            }) = *place
            {
                arguments[index].bytes = pattern(element, len, index + 1);
            }
        }
        let mut body = Vec::new();
        for index in 0..arguments.len() {
            let place = places
                .get(&index)
                .map(|place| place.unwrap_or_else(|| panic!("{} is refused", entry.name)));
            let (role, value, len) = describe(entry, index, place, &arguments, objects[index]);
            let is_sent = matches!(place, Some(Place::Host { is_sent: true, .. }));
            body.extend(
                [role as u64, value, len as u64, is_sent.into()]
                    .map(u64::to_le_bytes)
                    .as_flattened(),
            );
            for bytes in [inputs[index].bytes, arguments[index].bytes]
                .iter()
                .filter(|_| matches!(role, Role::Host))
            {
                let end = body.len() + len.next_multiple_of(8);
                body.extend(*bytes);
                body.resize(end, 0);
            }
        }
        apply_settings(entry, &mut arguments);
        for setting in &entry.effects.settings {
            self.objects[objects[setting.object]] = arguments[setting.object].fields;
        }
        self.add_step(library, entry, &body);
    }

    fn add_step(&mut self, library: &Library, entry: &Entry, arguments: &[u8]) {
        let mut name = [0; 64];
        name[..entry.name.len()].copy_from_slice(entry.name.as_bytes());
        let step = [
            library.number.into(),
            (entry.effects.waiting == Waiting::Fixed).into(),
            if matches!(entry.returns, Returns::Value(_)) {
                RETURNED_VALUE
            } else {
                0
            },
            entry.parameters.len() as u64,
            (name.len() + 5 * 8 + arguments.len()) as u64,
        ];
        self.bytes
            .extend([&name, step.map(u64::to_le_bytes).as_flattened(), arguments].concat());
        self.steps += 1;
    }
}

/// The first three members of `struct argument`.
fn describe(
    entry: &Entry,
    index: usize,
    place: Option<Place>,
    after: &[Argument<'_>],
    object: usize,
) -> (Role, u64, usize) {
    match (&entry.parameters[index].form, place) {
        (Form::Value(element @ Element::Object(_)), _) => {
            (Role::Object, object as u64, element.size())
        }
        (Form::New(kind), _) => (Role::New, object as u64, Element::Object(kind).size()),
        (Form::Value(Element::Stream), _) => (Role::Stream, 0, 0),
        (Form::Value(Element::Graph), _) => (Role::Graph, 0, 0),
        (Form::Value(Element::Float(size)), _) => (Role::Floating, after[index].word, *size),
        (Form::Value(element), _) => (Role::Value, after[index].word, element.size()),
        (
            _,
            Some(Place::Host {
                element: Element::Stream,
                ..
            }),
        ) => (Role::GetStream, 0, 0),
        (Form::Pointer(pointer), Some(Place::Host { len, .. }))
            if pointer.access == Access::Static =>
        {
            (Role::Constants, 0, len)
        }
        (
            Form::Pointer(pointer),
            Some(Place::Host {
                element,
                len,
                is_returned,
                ..
            }),
        ) => {
            let written = pointer
                .written
                .as_ref()
                .map(|count| count.evaluate(&entry.parameters, after));
            let written = written.map_or(len, |count| {
                len.min(usize::try_from(count).unwrap() * element.size())
            });
            (
                Role::Host,
                if is_returned { written as u64 } else { 0 },
                len,
            )
        }
        _ => (Role::Device, 256 * (index as u64 + 1), 0),
    }
}

pub fn each_argument_arrives() -> Result<()> {
    let (script, folder) = (Script::whole(), StandIns::new()?);
    let record = |(_, entry): (_, &Entry)| {
        exports::definition(entry, &format!("record(\"{}\", words)", entry.name))
    };
    let exports = exports::PRELUDE.to_owned() + &forwarded().map(record).collect::<String>();
    let gcc = |source: &str| -> Result<Command> {
        let mut gcc = Command::new("gcc");
        gcc.arg(programs_dir().join("libraries").join(source));
        gcc.arg("-I").arg(cache::include_dir(12));
        gcc.arg(format!("-DSCRIPT={:?}", folder.path("script")));
        gcc.arg(format!("-DEXPORTS={:?}", folder.path("exports.c")));
        gcc.arg(Dist::find()?.libraries().join("libcuda.so.1"));
        Ok(gcc)
    };
    fs::write(folder.path("script"), &script.bytes).on_file("the script")?;
    fs::write(folder.path("exports.c"), exports).on_file("the exports")?;
    let sonames: Vec<_> = LIBRARIES
        .iter()
        .flat_map(|library| library.sonames)
        .collect();
    folder.build(&mut gcc("recorder.c")?, &sonames)?;
    compile(
        gcc("caller.c")?
            .args(["-Wall", "-Wextra", "-Werror", "-o"])
            .arg(folder.path("caller")),
    )?;
    for (release, major) in MAJORS.into_iter().enumerate() {
        let runner = Runner::new(margay_tests::Place::Margay, 1)?.options([folder.option(major)]);
        let job = Job::new(folder.path("caller"))
            .args(LIBRARIES.iter().map(|library| library.sonames[release]));
        runner
            .run(&job)?
            .passed()?
            .printed(&format!("{} calls", script.steps))?;
    }
    Ok(())
}
