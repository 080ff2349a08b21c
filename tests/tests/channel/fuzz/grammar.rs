//! Commands that are nearly right, so that most get past the decoder and reach the driver.

use std::collections::HashMap;

use fastrand::Rng;
use margay_abi::HANDLE_TYPES;
use margay_table::{Entry, Length, Mode, Param};
use margay_wire::codec::Writer;
use margay_wire::queue::QUEUE_LEN;

use crate::raw::window;

const PTX: &str = "
    .version 7.0 .target sm_70 .address_size 64
    .global .u32 k_data[4];
    .global .texref k_texture;
    .global .surfref k_surface;
    .visible .entry k(.param .u64 to) {
        .reg .b64 %rd<2>;
        ld.param.u64 %rd1, [to];
        st.global.u32 [%rd1], 1;
        ret;
    }\0";
const NAMES: [&str; 6] = ["k", "k", "k_data", "k_texture", "k_surface", ""];

const SIZES: [u64; 12] = [0, 1, 1, 2, 4, 8, 16, 64, 64, 512, 4096, 2 << 20];
/// None is between what is quick to fill and what cannot be allocated.
const ABSURD: [u64; 6] = [1 << 44, 1 << 62, 1 << 63, !0 >> 1, !4095, !0];

/// The fields of a structure, or its alternatives between `|`. A number is a 32-bit field that
/// usually has that value, and `#N` a 64-bit one. `zN` is N zero bytes, and `[T]` a list of one.
#[rustfmt::skip]
const SHAPES: &[(&str, &str)] = &[
    ("AccessDesc", "Location 3"),
    ("AllocationProperties", "1 0 Location #0 #0 | 1 1 Location #0 #0"),
    ("Array3DDescriptor", "usize usize #0 Format u32 0 | #8 #8 usize Format u32 0"),
    ("ArrayDescriptor", "#16 usize Format"),
    ("Callback", "u64 u64 Stream 0 u32"),
    ("CopySide", "Corner 2 0 #0 DevicePtr #0 #0 #64 #4 | Corner 1 0 Host #0 #0 #0 #64 #4 \
        | Corner 3 0 #0 #0 Array #0 #0 #0"),
    ("Corner", "#0 #0 #0 #0 | usize usize #0 #0"),
    ("Device", "0"),
    ("EdgeData", "#0"),
    ("ExecAffinity", "0 u32"),
    ("Format", "1 1 | 3 4 | 32 2 | u32 u32"),
    ("HostNodeParams", "u64 u64"),
    ("InstantiateParams", "#0 #0 | u64 Stream"),
    ("IpcEventHandle", "z64"),
    ("IpcMemHandle", "z64"),
    ("JitOptions", "#0 #0 #0 #0 | [Enum] [usize] #0 #0 | #2 5 6 #2 #1 usize #0 #0"),
    ("KernelNodeParams", "Launch #0 #0 #0 #0 #8 DevicePtr"),
    ("Launch", "Function 1 1 1 32 1 1 0 0"),
    ("LaunchAttribute", "Enum 0 u32 u32 u64 z48 | Enum 0 Event z56"),
    ("LaunchConfig", "1 1 1 32 1 1 0 0 Stream #0 1 0 [LaunchAttribute]"),
    ("LinearCopy", "Address Address usize #0 #0 u64 | DevicePtr DevicePtr usize Context Context #0"),
    ("Location", "1 0"),
    ("MemAllocNodeParams", "PoolProperties #0 #1 usize #0 [AccessDesc]"),
    ("MemOp", "2 0 DevicePtr u64 0 0 #0 #0 | Enum 0 DevicePtr #0 0 0 #0 #0"),
    ("MemOpNodeParams", "Context 1 0 #0 0 0 [MemOp]"),
    ("Memcpy3D", "CopySide CopySide #16 #2 #1 | CopySide CopySide usize usize usize"),
    ("MemsetNodeParams", "Address #64 u32 1 #16 #2 | DevicePtr usize u32 4 usize usize"),
    ("NodeParams", "0 KernelNodeParams | 1 0 0 Context Memcpy3D | 2 MemsetNodeParams Context \
        | 3 HostNodeParams | 4 Graph u32 0 | 5 | 6 Event | 7 Event | 10 MemAllocNodeParams \
        | 11 DevicePtr | 12 MemOpNodeParams"),
    ("PoolPointerHandle", "z64"),
    ("PoolProperties", "1 u32 Location #0 usize z56"),
    ("ResourceDesc", "0 0 Array z120 0 0 | 1 0 MipmappedArray z120 0 0 \
        | 2 0 DevicePtr Format usize z104 0 0 | 3 0 DevicePtr Format usize usize #512 z88 0 0"),
    ("ResourceViewDesc", "Enum 0 usize usize #0 u32 u32 u32 u32 z64"),
    ("TextureDesc", "u32 u32 u32 0 u32 0 0 f32 f32 f32 z64"),
];

/// Makes commands, and learns from their results what later ones can name.
pub struct Grammar {
    pub random: Rng,
    /// One field in this many is absurd. With zero, none is.
    pub wildness: u32,
    /// Ids by their kind's place in [`HANDLE_TYPES`]. Some have been destroyed.
    handles: HashMap<usize, Vec<u64>>,
    pointers: Vec<u64>,
    /// The ids that the last command gave to new objects.
    newborn: Vec<u64>,
    minted: u64,
    bytes: Vec<u8>,
}

fn kind_named(name: &str) -> Option<usize> {
    HANDLE_TYPES.iter().position(|&(rust, _)| rust == name)
}

impl Grammar {
    pub fn new(random: Rng, context: u64) -> Self {
        let mut grammar = Self {
            random,
            wildness: 0,
            handles: HashMap::new(),
            pointers: Vec::new(),
            newborn: Vec::new(),
            minted: 0,
            bytes: Vec::new(),
        };
        grammar.note(context);
        grammar
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn is_wild(&mut self) -> bool {
        self.wildness > 0 && self.random.u32(..self.wildness) == 0
    }

    /// The arguments of a call, as its line in the table has them.
    pub fn command(&mut self, entry: &Entry) -> Vec<u8> {
        self.newborn.clear();
        let has_image =
            (entry.params.iter()).any(|param| ["image", "data"].contains(&&*param.name));
        let has_bytes = (entry.params.iter()).any(|param| param.name == "args");
        let count = self.random.usize(..3);
        let len = |name: &str| match name {
            "len" if has_image => PTX.len(),
            "args_len" if has_bytes => 8,
            name => name.parse().unwrap_or(count),
        };
        let counts = |name: &str| (entry.params.iter()).any(|param| length(param) == Some(name));
        for param in &entry.params {
            let is_pointer = param.mode != Mode::Value;
            if param.mode == Mode::Str || (is_pointer && !entry.is_internal()) {
                let is_present = !self.is_wild();
                self.bytes.put_flag(is_present);
                if !is_present {
                    continue;
                }
            }
            match (param.mode, length(param)) {
                (Mode::Out, _) => {}
                (Mode::New, _) => self.mint(&param.type_name),
                (Mode::Str, _) => {
                    let name = self.pick(&NAMES);
                    self.bytes.put_list(name.as_bytes());
                }
                (_, Some(name)) => self.list(param, len(name)),
                _ if counts(&param.name) => match &*param.type_name {
                    "usize" | "u64" => self.field(&format!("#{}", len(&param.name))),
                    _ => self.field(&len(&param.name).to_string()),
                },
                _ if param.name == "flags" && self.random.bool() => match &*param.type_name {
                    "u64" => self.field("#0"),
                    _ => self.field("0"),
                },
                _ if param.name == "address" && param.type_name == "u64" => self.field("Host"),
                _ => self.field(&param.type_name),
            }
        }
        std::mem::take(&mut self.bytes)
    }

    fn list(&mut self, param: &Param, len: usize) {
        self.bytes.put(len);
        match (&*param.name, &*param.type_name) {
            ("image" | "data", "u8") => {
                let mut image = PTX.as_bytes().to_vec();
                while self.is_wild() {
                    image[self.random.usize(..PTX.len())] = self.random.u8(..);
                }
                self.bytes.put_raw(&image);
            }
            ("args", "u8") => self.field("DevicePtr"),
            (_, element) => (0..len).for_each(|_| self.field(element)),
        }
    }

    fn mint(&mut self, kind: &str) {
        self.minted += 1;
        let kind = kind_named(kind).map_or(0, |index| index as u64 + 1);
        let id = self.minted << 12 | kind << 6;
        self.newborn.push(id);
        self.bytes.put(id);
    }

    fn field(&mut self, name: &str) {
        if let Some((_, shapes)) = SHAPES.iter().find(|(known, _)| *known == name) {
            let shape = self.pick(&shapes.split('|').collect::<Vec<_>>());
            return shape.split_whitespace().for_each(|part| self.field(part));
        }
        if let Some(element) = name.strip_prefix('[') {
            self.bytes.put(1_usize);
            return self.field(element.trim_end_matches(']'));
        }
        if let Some(len) = name.strip_prefix('z').and_then(|len| len.parse().ok()) {
            return self.bytes.put_raw(&vec![0; len]);
        }
        let (width, value) = self.scalar(name);
        self.bytes.put_raw(&value.to_le_bytes()[..width]);
    }

    /// A value for a field that is no structure.
    pub fn word(&mut self, name: &str) -> u64 {
        self.scalar(name).1
    }

    fn scalar(&mut self, name: &str) -> (usize, u64) {
        let (width, usual) = self.usual(name);
        (width, if self.is_wild() { self.wild() } else { usual })
    }

    /// The width of a field, and a likely value.
    fn usual(&mut self, name: &str) -> (usize, u64) {
        if let Some(kind) = kind_named(name) {
            return (8, self.handle(kind));
        }
        if let Some(value) = name.strip_prefix('#') {
            return (8, value.parse().unwrap());
        }
        match name {
            "u8" => (1, self.random.u64(..256)),
            "u32" | "i32" => (4, self.pick(&[0, 0, 1, 1, 2, 3, 4, 32])),
            "f32" => (4, self.pick(&[0.0, 1.0, f32::NAN]).to_bits().into()),
            "u64" => (8, self.random.u64(..4)),
            "usize" => (8, self.pick(&SIZES)),
            "Host" => (8, shared_page()),
            "Address" if self.random.bool() => (8, shared_page()),
            "Address" | "DevicePtr" => (8, latest(&mut self.random, &self.pointers)),
            // What is left is a number, or an enumeration.
            _ => {
                let end = self.pick(&[3, 3, 20, 150]);
                (4, name.parse().unwrap_or(self.random.u64(..end)))
            }
        }
    }

    fn handle(&mut self, kind: usize) -> u64 {
        latest(&mut self.random, self.handles.entry(kind).or_default())
    }

    fn wild(&mut self) -> u64 {
        match self.random.u8(..6) {
            0 => 0,
            1 => self.pick(&SIZES),
            2 => {
                let kind = self.random.usize(..HANDLE_TYPES.len());
                self.handle(kind)
            }
            3 => latest(&mut self.random, &self.pointers) + self.pick(&SIZES),
            4 => shared_page() + self.pick(&SIZES),
            _ => self.pick(&ABSURD),
        }
    }

    /// Notes the ids and addresses that came of the last command, which succeeded.
    pub fn learn(&mut self, results: &[u8]) {
        let words = results.windows(8).step_by(4).take(16);
        let words = words.map(bytemuck::pod_read_unaligned);
        for word in words.chain(std::mem::take(&mut self.newborn)) {
            self.note(word);
        }
    }

    fn note(&mut self, word: u64) {
        let kind = usize::try_from(word >> 6 & 63).unwrap();
        if window().device().contains(&word) {
            self.pointers.push(word);
        } else if kind > 0 && (1..1 << 16).contains(&(word >> 12)) && word.is_multiple_of(16) {
            self.handles.entry(kind - 1).or_default().push(word);
        }
    }
}

/// Mostly one of the newest, which are the likeliest to be alive.
fn latest(random: &mut Rng, values: &[u64]) -> u64 {
    let among = if random.u8(..4) == 0 { values.len() } else { 2 };
    let recent = &values[values.len().saturating_sub(among)..];
    random.choice(recent).copied().unwrap_or(0)
}

fn length(param: &Param) -> Option<&str> {
    let (Length::Value(name) | Length::Pointee(name)) = param.len.as_ref()?;
    Some(name)
}

fn shared_page() -> u64 {
    window().host().start + QUEUE_LEN as u64
}
