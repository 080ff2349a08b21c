//! Turns a call's arguments into a request, and into the digest by which its repeats are known.
//!
//! The digest covers the values, the contents of descriptors and the inputs in host memory. Of a
//! device pointer it covers only the alignment, and of a factor such as `beta` whether it is zero.

use margay_abi::{Context, HostPtr, Stream};
use margay_library_table::{
    Access, Argument, Element, Form, HOST_SCALAR, Kind, MAX_HOST_SCALARS, Place, Refusal, Trouble,
    words,
};
use margay_wire::codec::Writer;
use margay_wire::libraries::{DeviceRange, Memory, RequestHeader};

use crate::Function;
use crate::channel::{self, Channel};
use crate::objects::{self, DESCRIPTORS, Digest, STATE, State};

/// Addresses below this are made up, to state an alignment.
const LOWEST_ADDRESS: u64 = 1 << 16;

/// A pointer into the program's memory that the reply fills.
pub struct Output {
    pub parameter: usize,
    pub len: usize,
    pub access: Access,
}

#[derive(Default)]
pub struct Request {
    pub bytes: Vec<u8>,
    /// For a new object the word is its id, and for a pointer the program's address.
    pub arguments: Vec<Argument<'static>>,
    pub outputs: Vec<Output>,
    /// The objects that the library fills in.
    pub filled: Vec<u64>,
    /// The scalars that the changed object points at from now on, if the call says.
    pub scalars: Option<Vec<u64>>,
    pub ranges: Vec<DeviceRange>,
    pub context: Context,
    pub stream: Option<Stream>,
    pub scope: [u32; 2],
    /// Covers the call without the contents of what it changes.
    pub change: Digest,
    /// Covers all of the call.
    pub whole: Digest,
    /// What `change` is made from.
    traits: Vec<u8>,
}

impl Request {
    pub fn new(channel: &Channel, function: Function, words: &[u64]) -> Result<Self, Refusal> {
        let entry = function.entry;
        let mut request = Self {
            bytes: Vec::with_capacity(512),
            traits: Vec::with_capacity(512),
            context: (channel.interface.context)(),
            ..Self::default()
        };
        let needs_context = request.take_values(function, words, &STATE.lock())?;
        if needs_context && request.context.is_null() {
            request.context = channel.ensure_context()?;
        }
        let header = RequestHeader {
            function: entry.key,
            library: function.library.number,
            major: if function.major == 0 {
                channel::major_in_use()
            } else {
                function.major
            },
            argument_count: words.len().try_into().unwrap_or(u16::MAX),
        };
        request.bytes.put(header);
        request.traits.put(header);
        request.traits.put(request.context);
        request.take_pointers(channel, function)?;
        if let Some(pack) = entry.effects.reads {
            request.take_scalars(request.arguments[pack].word);
        }
        request.change = Digest::of(&request.traits);
        request.whole = request.change.then(request.whole);
        Ok(request)
    }

    /// Takes all but what pointers point at. Returns whether the call needs a context.
    fn take_values(
        &mut self,
        Function { entry, .. }: Function,
        words: &[u64],
        state: &State,
    ) -> Result<bool, Refusal> {
        let mut needs_context = entry.effects.needs_context;
        self.arguments.reserve(words.len());
        for (index, (parameter, &word)) in entry.parameters.iter().zip(words).enumerate() {
            let mut argument = Argument {
                word: parameter.extend(word),
                ..Argument::default()
            };
            match parameter.form {
                Form::Value(Element::Object(kind)) if argument.word != 0 => {
                    let object = state.object(argument.word, kind)?;
                    argument.fields = object.fields;
                    self.use_object(argument.word, kind);
                    let is_destroyed = entry.effects.destroys == Some(index);
                    if is_destroyed || (kind.is_handle && self.context.is_null()) {
                        self.context = object.home;
                    }
                    if entry.changes(index) {
                        self.whole = self.whole.then(object.contents);
                    }
                    let is_read = !is_destroyed && !entry.changes(index);
                    self.traits.put(if is_read { object.contents.0 } else { 1 });
                    if let Some(stream) = kind
                        .stream(&object.fields)
                        .filter(|_| entry.effects.is_work)
                    {
                        self.stream = Some(Stream(stream));
                    }
                }
                Form::Value(element) => {
                    if element == Element::Stream {
                        self.stream = Some(Stream(argument.word));
                    }
                    self.traits.put(u128::from(argument.word));
                }
                Form::New(kind) => {
                    self.traits.put_flag(word != 0);
                    needs_context |= kind.is_handle;
                    if word != 0 {
                        argument.word = objects::mint(kind)?;
                        self.use_object(argument.word, kind);
                    }
                }
                Form::Pointer(_) => {}
            }
            self.arguments.push(argument);
        }
        Ok(needs_context)
    }

    fn use_object(&mut self, id: u64, kind: &Kind) {
        if kind.is_handle {
            self.scope[0] = objects::scope_number(id);
        } else {
            self.scope[1] = DESCRIPTORS;
        }
    }

    fn take_pointers(
        &mut self,
        channel: &Channel,
        Function { entry, .. }: Function,
    ) -> Result<(), Refusal> {
        let mut places = vec![Place::Null; self.arguments.len()];
        // The length of one array may follow from the contents of another.
        for late in [false, true] {
            for (index, pointer) in entry
                .pointers()
                .filter(|(_, pointer)| pointer.is_late == late)
            {
                places[index] = pointer.place(entry, index, &self.arguments)?;
                if let Place::Host {
                    len, is_sent: true, ..
                } = places[index]
                {
                    let argument = &mut self.arguments[index];
                    // SAFETY: see the crate's comment. The request does not outlive the call.
                    argument.bytes = unsafe { HostPtr::at(argument.word).slice(len) }
                        .map_err(channel::failure)?;
                }
            }
        }
        for (argument, place) in self.arguments.iter().zip(&places) {
            // The worker learns only whether a host pointer is null.
            self.bytes.put(if matches!(place, Place::Host { .. }) {
                1
            } else {
                argument.word
            });
        }
        for (index, pointer) in entry.pointers() {
            let Argument { word, bytes, .. } = self.arguments[index];
            match places[index] {
                Place::Null => self.take_address(0, None),
                Place::Device(len) => self.take_address(word, len),
                Place::Host {
                    element,
                    len,
                    is_returned,
                    ..
                } => {
                    if is_returned {
                        self.outputs.push(Output {
                            parameter: index,
                            len,
                            access: pointer.access,
                        });
                    }
                    self.take_input(channel, element, pointer.access, bytes)?;
                    continue;
                }
            }
            if pointer.access != Access::Device {
                self.bytes.put_list::<u8>(&[]);
            }
        }
        Ok(())
    }

    fn take_address(&mut self, address: u64, len: Option<usize>) {
        // Libraries choose their kernels by alignments of up to 256 bytes.
        self.traits.put(if address == 0 {
            u32::MAX
        } else {
            address.trailing_zeros().min(8)
        });
        if address != 0 {
            self.ranges.push(DeviceRange {
                address,
                len: len.unwrap_or(1),
            });
        }
    }

    fn take_input(
        &mut self,
        channel: &Channel,
        element: Element,
        access: Access,
        bytes: &[u8],
    ) -> Result<(), Refusal> {
        if element.is_plain() {
            match access {
                Access::Scalar => self
                    .traits
                    .put(u32::MAX - 1 - u32::from(bytes.iter().all(|&byte| byte == 0))),
                _ => self.traits.put_list(bytes),
            }
            self.bytes.put_list(bytes);
            return Ok(());
        }
        self.bytes.put(bytes.len());
        self.traits.put(bytes.len());
        if element == Element::Either {
            self.scalars = Some(Vec::new());
        }
        for mut word in words(bytes, 8) {
            match element {
                Element::Object(kind) | Element::Filled(kind) if word != 0 => {
                    self.traits.put(STATE.lock().object(word, kind)?.contents.0);
                    self.use_object(word, kind);
                    self.filled
                        .extend(matches!(element, Element::Filled(_)).then_some(word));
                }
                Element::Either => word = self.take_either(channel, word)?,
                Element::Address => self.take_address(word, None),
                _ => self.traits.put(u128::from(word)),
            }
            self.bytes.put(word);
        }
        Ok(())
    }

    /// Takes one of a variant pack's pointers, and returns what stands for it in the request.
    fn take_either(&mut self, channel: &Channel, address: u64) -> Result<u64, Refusal> {
        match (channel.interface.locate)(address) {
            Memory::Private if address >= LOWEST_ADDRESS => {
                let scalars = self.scalars.get_or_insert_default();
                if scalars.len() == MAX_HOST_SCALARS {
                    return Err(Trouble::Unsupported.because(format_args!("a variant pack may point at {MAX_HOST_SCALARS} scalars in host memory at most")));
                }
                scalars.push(address);
                self.traits.put(u32::MAX - 1);
                return Ok(HOST_SCALAR);
            }
            // It may be a scalar, which the library must read before the program changes it.
            Memory::Shared => self.traits.put(Digest::unique().0),
            _ => {}
        }
        self.take_address(address, None);
        Ok(address)
    }

    /// Takes the values that a variant pack's scalars have now, as the library would.
    fn take_scalars(&mut self, pack: u64) {
        let state = STATE.lock();
        let scalars = state
            .objects
            .get(&pack)
            .map_or(&[][..], |pack| &pack.scalars);
        self.bytes.put(scalars.len() * 8);
        for &address in scalars {
            // Only the plan knows a scalar's type. None has more than 8 bytes, and an aligned one
            // ends with the aligned word that it starts in.
            let (mut value, start) = ([0_u8; 8], HostPtr::at(address));
            // SAFETY: the program vouches for the first byte, and the rest is in the same page.
            unsafe {
                start
                    .cast::<u8>()
                    .copy_to(value.as_mut_ptr(), 8 - start.0 % 8)
            };
            self.bytes.put(value);
        }
    }
}
