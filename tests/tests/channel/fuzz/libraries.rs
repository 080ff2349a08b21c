//! Requests for the maths libraries, from their own tables.

use std::collections::HashMap;

use margay_library_table::{
    Access, Argument, Element, Entry, Form, LIBRARIES, Place, Service, key,
};
use margay_wire::codec::Writer;
use margay_wire::libraries::RequestHeader;

use super::grammar::Grammar;

/// The libraries that the CPU device has come first. The others are refused before decoding.
const ON_THE_CPU_DEVICE: usize = 4;
const MAX_SENT_LEN: usize = 4096;

/// The ids that have been given to objects, by their kind's key.
#[derive(Default)]
pub struct Requests {
    objects: HashMap<u32, Vec<u64>>,
    minted: u64,
}

impl Requests {
    /// The arguments of one `margayLibraryCall`.
    pub fn next(&mut self, grammar: &mut Grammar) -> Vec<u8> {
        let library = &LIBRARIES[grammar.random.usize(..=ON_THE_CPU_DEVICE)];
        let entries = library.table().entries.iter();
        let entries: Vec<_> = entries
            .filter(|entry| entry.service == Service::Forwarded)
            .collect();
        let wanted = grammar.random.choice(&entries).unwrap();
        let entry = self.prerequisite(wanted, &entries).unwrap_or(wanted);

        let mut request = Vec::new();
        request.put(RequestHeader {
            function: key(&entry.name),
            library: library.number,
            major: 12,
            argument_count: entry.parameters.len().try_into().unwrap(),
        });
        let mut arguments = Vec::new();
        for parameter in &entry.parameters {
            let word = parameter.extend(self.word(grammar, &parameter.form));
            request.put(word);
            arguments.push(Argument {
                word,
                ..Argument::default()
            });
        }
        for (index, pointer) in entry.pointers() {
            let len = match pointer.place(entry, index, &arguments) {
                _ if pointer.access == Access::Device => continue,
                Ok(Place::Host { len, is_sent, .. }) if is_sent => len.min(MAX_SENT_LEN),
                _ => 0,
            };
            let words: Vec<_> = (0..len.div_ceil(8)).map(|_| grammar.word("u32")).collect();
            request.put_list(&bytemuck::cast_slice::<_, u8>(&words)[..len]);
        }
        let mut command = Vec::new();
        command.put_list(&request);
        command.put(request.len());
        command.put(0_u32);
        command
    }

    /// A function that makes an object which `entry` takes, if there is none of its kind yet.
    fn prerequisite<'a>(&self, entry: &Entry, entries: &[&'a Entry]) -> Option<&'a Entry> {
        let taken = |form: &Form| match form {
            Form::Value(Element::Object(kind)) => Some(kind.key),
            _ => None,
        };
        let mut kinds = entry.parameters.iter().filter_map(|it| taken(&it.form));
        let lacking = kinds.find(|kind| !self.objects.contains_key(kind))?;
        let makes = |form: &Form| matches!(form, Form::New(kind) if kind.key == lacking);
        let is_maker = |entry: &&Entry| entry.parameters.iter().any(|it| makes(&it.form));
        entries.iter().copied().find(is_maker)
    }

    fn word(&mut self, grammar: &mut Grammar, form: &Form) -> u64 {
        match form {
            Form::New(kind) => {
                self.minted += 1;
                self.objects
                    .entry(kind.key)
                    .or_default()
                    .push(self.minted << 4);
                self.minted << 4
            }
            Form::Value(Element::Object(kind)) => {
                let ids = self.objects.get(&kind.key).map_or(&[][..], Vec::as_slice);
                grammar.random.choice(ids).copied().unwrap_or(0)
            }
            Form::Value(Element::Stream) => grammar.word("Stream"),
            Form::Value(_) => grammar.word("u32"),
            Form::Pointer(_) => grammar.word("DevicePtr"),
        }
    }
}
