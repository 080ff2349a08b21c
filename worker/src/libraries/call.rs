//! One call: from the request's words and bytes to the library's arguments, and back.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use margay_abi::{Graph, HostPtr, Stream};
use margay_library_table::{
    Access, Argument, Element, Entry, Form, HOST_SCALAR, Library, MAX_HOST_LEN, Place, Pointer,
    Refusal, Returns, Trouble, apply_settings, words,
};
use margay_wire::codec::{Malformed, Reader, Writer};
use margay_wire::libraries::ReplyHeader;

use super::addresses;
use super::objects::{Object, Objects};
use crate::client::Client;

pub enum Failure {
    Refused(Refusal),
    Malformed(Malformed),
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Malformed> for Failure {
    fn from(malformed: Malformed) -> Self {
        Self::Malformed(malformed)
    }
}

/// Host memory for one parameter. It is aligned for any type, and has room for any scalar.
struct Buffer {
    parameter: usize,
    storage: Vec<u128>,
    len: usize,
    /// The type of its elements, if they go back to the client.
    returned: Option<Element>,
}

impl Buffer {
    fn new(parameter: usize, len: usize, returned: Option<Element>) -> Result<Self, Refusal> {
        let storage = bytemuck::allocation::try_zeroed_vec(len / size_of::<u128>() + 1)
            .map_err(|()| Trouble::Exhausted.because("the host is out of memory"))?;
        Ok(Self {
            parameter,
            storage,
            len,
            returned,
        })
    }

    fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.storage)[..self.len]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.storage)[..self.len]
    }

    /// Its elements, if they have 64 bits.
    fn words_mut(&mut self) -> &mut [u64] {
        bytemuck::cast_slice_mut(self.bytes_mut())
    }

    fn first_word(&self) -> u64 {
        bytemuck::cast_slice(&self.storage)[0]
    }
}

/// What the library is given.
#[derive(Default)]
struct Prepared {
    words: Vec<u64>,
    buffers: Vec<Buffer>,
    /// The objects that it names, by parameter, kept from being destroyed.
    objects: Vec<(usize, Arc<Object>)>,
    /// A variant pack, and the device addresses that the call gives it.
    pack: Option<(Arc<Object>, Vec<u64>)>,
    /// The driver's handle of the stream on which it works.
    stream: Stream,
}

impl Prepared {
    fn object(&self, parameter: usize) -> Option<&Arc<Object>> {
        let found = self.objects.iter().find(|(index, _)| *index == parameter);
        found.map(|(_, object)| object)
    }

    fn lend(&mut self, mut buffer: Buffer) {
        self.words[buffer.parameter] = HostPtr::new(buffer.storage.as_mut_ptr()).address();
        self.buffers.push(buffer);
    }
}

pub struct Call {
    pub client: &'static Client,
    pub library: &'static Library,
    pub entry: &'static Entry,
    pub major: u8,
}

impl Call {
    /// Makes the call, writes its reply, and returns what the function returned.
    pub fn run(
        &self,
        count: u16,
        mut request: Reader<'_>,
        reply: &mut Vec<u8>,
    ) -> Result<u64, Failure> {
        let entry = self.entry;
        let function = self
            .client
            .libraries
            .loader
            .function(self.library, self.major, entry)?;
        let mut arguments = self.read(count, &mut request)?;
        let mut prepared = Prepared::default();
        self.prepare_values(&mut arguments, &mut prepared)?;
        self.prepare_pointers(&arguments, &mut prepared)?;
        if let Some(pack) = entry.effects.reads {
            let scalars = request.bytes()?;
            prepared
                .object(pack)
                .map(|pack| self.refresh(pack, scalars))
                .transpose()?;
        }
        request.finish()?;
        let doomed = entry
            .effects
            .destroys
            .and_then(|index| Some((arguments[index].word, prepared.object(index)?)));
        if let Some((id, object)) = doomed {
            self.objects().withdraw(id, object)?;
        }
        // SAFETY: a test holds the entry to NVIDIA's header, and each argument has been checked or
        // replaced as the module's comment says.
        let invoke = || unsafe { function.call(entry, &prepared.words) };
        let word = match entry.effects.is_work {
            true => crate::share::launch(self.client, prepared.stream, entry.key.into(), invoke),
            false => invoke(),
        };
        let value = match (word, entry.returns) {
            (word, Returns::Status) => Element::Unsigned(4).extend(word),
            (word, Returns::Value(element)) => element.extend(word),
            _ => 0,
        };
        if let Some((id, object)) = doomed.filter(|_| !entry.succeeded(value)) {
            self.objects().restore(id, Arc::clone(object));
        }
        reply.put(ReplyHeader { value, refusal: 0 });
        if entry.succeeded(value) || entry.effects.always_returns {
            self.conclude(arguments, &prepared, entry.succeeded(value), reply);
        }
        Ok(value)
    }

    fn objects(&self) -> &'static Objects {
        &self.client.libraries.objects
    }

    /// Takes a word for each argument, and a list of bytes for each pointer.
    fn read<'a>(
        &self,
        count: u16,
        request: &mut Reader<'a>,
    ) -> Result<Vec<Argument<'a>>, Malformed> {
        if usize::from(count) != self.entry.parameters.len() {
            return Err(Malformed::Impossible("number of arguments"));
        }
        let mut arguments = vec![Argument::default(); count.into()];
        for (argument, parameter) in arguments.iter_mut().zip(&self.entry.parameters) {
            argument.word = parameter.extend(request.get()?);
        }
        for (index, pointer) in self.entry.pointers() {
            if pointer.access != Access::Device {
                arguments[index].bytes = request.bytes()?;
            }
        }
        Ok(arguments)
    }

    fn prepare_values(
        &self,
        arguments: &mut [Argument<'_>],
        prepared: &mut Prepared,
    ) -> Result<(), Refusal> {
        prepared.words = vec![0; arguments.len()];
        for (index, (parameter, argument)) in
            self.entry.parameters.iter().zip(arguments).enumerate()
        {
            match parameter.form {
                Form::Value(element) => {
                    prepared.words[index] =
                        self.translate(index, element, argument.word, prepared)?;
                    if let Some(object) = prepared.object(index) {
                        argument.fields = *object.fields.lock();
                    }
                    // The library would use its handle's stream even if that had been destroyed.
                    let own = parameter
                        .kind()
                        .and_then(|kind| kind.stream(&argument.fields));
                    let stream = own.or((element == Element::Stream).then_some(argument.word));
                    if let Some(id) = stream.filter(|_| self.entry.effects.is_work) {
                        prepared.stream = self.stream(id)?;
                    }
                }
                Form::New(_) if argument.word != 0 => {
                    self.objects().expect(argument.word)?;
                    prepared.lend(Buffer::new(index, 8, None)?);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn prepare_pointers(
        &self,
        arguments: &[Argument<'_>],
        prepared: &mut Prepared,
    ) -> Result<(), Failure> {
        let mut total = 0;
        for (index, pointer) in self.entry.pointers() {
            let Argument { word, bytes, .. } = arguments[index];
            let name = &self.entry.parameters[index].name;
            let place = pointer.place(self.entry, index, arguments)?;
            let expected = match place {
                Place::Host {
                    len, is_sent: true, ..
                } => len,
                _ => 0,
            };
            // Two threads that change one object at once can make the two ends disagree.
            if bytes.len() != expected {
                return Err(Trouble::Invalid
                    .because(format_args!(
                        "`{name}` does not have the size or the place that its handle says"
                    ))
                    .into());
            }
            match place {
                Place::Null => {}
                Place::Device(len) => {
                    prepared.words[index] = addresses::check(self.client, name, word, len)?
                }
                Place::Host {
                    element,
                    len,
                    is_sent,
                    is_returned,
                } => {
                    total += len;
                    if total > MAX_HOST_LEN {
                        return Err(Trouble::Invalid
                            .because("it names more than 1 GiB of host memory")
                            .into());
                    }
                    let mut buffer = Buffer::new(index, len, is_returned.then_some(element))?;
                    if is_sent {
                        buffer.bytes_mut().copy_from_slice(bytes);
                        self.translate_all(&mut buffer, element, prepared)?;
                    }
                    prepared.lend(buffer);
                }
            }
        }
        Ok(())
    }

    /// Gives a variant pack's scalars their present values.
    fn refresh(&self, pack: &Object, values: &[u8]) -> Result<(), Refusal> {
        for (scalar, value) in pack.scalars().iter().zip(words(values, 8)) {
            scalar.0.store(value, Ordering::Relaxed);
        }
        // Only the plan knows which pointers the library reads on the host, and this process may
        // have put something at an address since the pack was given it.
        let check = |&address| addresses::check(self.client, "a tensor", address, None).map(drop);
        pack.addresses.lock().iter().try_for_each(check)
    }

    fn translate_all(
        &self,
        buffer: &mut Buffer,
        element: Element,
        prepared: &mut Prepared,
    ) -> Result<(), Refusal> {
        if element.is_plain() {
            return Ok(());
        }
        let owner = self
            .entry
            .effects
            .changes
            .first()
            .and_then(|change| prepared.object(change.object))
            .cloned();
        if let (Element::Either, Some(pack)) = (element, &owner) {
            let addresses = words(buffer.bytes(), 8).filter(|&word| word != HOST_SCALAR);
            prepared.pack = Some((Arc::clone(pack), addresses.collect()));
        }
        let (index, mut next_scalar) = (buffer.parameter, 0);
        for word in buffer.words_mut() {
            *word = if element == Element::Either && *word == HOST_SCALAR {
                next_scalar += 1;
                let scalar = owner
                    .as_ref()
                    .and_then(|pack| pack.scalars().get(next_scalar - 1));
                let scalar = scalar.ok_or_else(|| {
                    Trouble::Invalid.because("it has no room for that many host scalars")
                })?;
                HostPtr::new(ptr::from_ref(scalar)).address()
            } else {
                self.translate(index, element, *word, prepared)?
            };
        }
        Ok(())
    }

    /// What the library gets for one of the client's values.
    fn translate(
        &self,
        parameter: usize,
        element: Element,
        word: u64,
        prepared: &mut Prepared,
    ) -> Result<u64, Refusal> {
        match element {
            // A library's `int` handles may well start from zero.
            Element::Object(kind) | Element::Filled(kind) if word != 0 || kind.is_narrow => {
                let object = self.objects().get(word, kind)?;
                let handle = object.handle;
                prepared.objects.push((parameter, object));
                Ok(handle)
            }
            Element::Stream => self.stream(word).map(|stream| stream.0),
            Element::Graph => {
                let graph = self.client.objects.handle(Graph(word));
                graph
                    .map(|graph| graph.0)
                    .map_err(|_| Trouble::Invalid.because("its graph does not exist"))
            }
            Element::Address | Element::Either => addresses::check(
                self.client,
                &self.entry.parameters[parameter].name,
                word,
                None,
            ),
            _ => Ok(word),
        }
    }

    fn stream(&self, id: u64) -> Result<Stream, Refusal> {
        let stream = Stream(id);
        let found = if stream.is_builtin() {
            Ok(stream)
        } else {
            self.client.objects.handle(stream)
        };
        found.map_err(|_| {
            Trouble::Invalid.because("its stream has been destroyed, or never was one")
        })
    }

    /// Sends the outputs back, and after a success records what became of the objects.
    fn conclude<'a>(
        &self,
        mut arguments: Vec<Argument<'a>>,
        prepared: &'a Prepared,
        succeeded: bool,
        reply: &mut Vec<u8>,
    ) {
        let parameters = &self.entry.parameters;
        for buffer in &prepared.buffers {
            arguments[buffer.parameter].bytes = buffer.bytes();
        }
        for buffer in &prepared.buffers {
            if let (Form::Pointer(pointer), Some(element)) =
                (&parameters[buffer.parameter].form, buffer.returned)
            {
                self.send_back(buffer, pointer, element, &arguments, reply);
            }
        }
        if !succeeded {
            return;
        }
        if let Some((pack, addresses)) = &prepared.pack {
            pack.addresses.lock().clone_from(addresses);
        }
        apply_settings(self.entry, &mut arguments);
        for setting in &self.entry.effects.settings {
            if let Some(object) = prepared.object(setting.object) {
                object.fields.lock()[setting.field] =
                    arguments[setting.object].fields[setting.field];
            }
        }
        for buffer in &prepared.buffers {
            if let Form::New(kind) = parameters[buffer.parameter].form {
                let Argument { word, fields, .. } = arguments[buffer.parameter];
                self.objects()
                    .create(word, kind, buffer.first_word(), fields);
            }
        }
    }

    fn send_back(
        &self,
        buffer: &Buffer,
        pointer: &Pointer,
        element: Element,
        arguments: &[Argument<'_>],
        reply: &mut Vec<u8>,
    ) {
        let written = pointer
            .written
            .as_ref()
            .map(|count| count.evaluate(&self.entry.parameters, arguments));
        let unit = if pointer.counts_bytes {
            1
        } else {
            element.size()
        };
        let written = written.and_then(|count| usize::try_from(count.max(0)).ok());
        let bytes = &buffer.bytes()[..written
            .unwrap_or(usize::MAX)
            .saturating_mul(unit)
            .min(buffer.len)];
        let id = |handle| match element {
            Element::Object(kind) => self.objects().id(handle, kind),
            _ if Stream(handle).is_builtin() => handle,
            _ => self.client.objects.id(Stream(handle)).unwrap_or_default().0,
        };
        match element {
            _ if pointer.access == Access::Static => {
                // SAFETY: the library has stored the address of as many constants as the table says.
                let constants = unsafe { HostPtr::at(buffer.first_word()).slice::<u8>(buffer.len) };
                reply.put_list(constants.unwrap_or_default());
            }
            Element::Object(_) | Element::Stream => reply.put_list(
                &words(bytes, 8)
                    .map(id)
                    .flat_map(u64::to_le_bytes)
                    .collect::<Vec<_>>(),
            ),
            _ => reply.put_list(bytes),
        }
    }
}
