//! nvcc's command line: one table of flags, and the parser that applies it.

use std::collections::VecDeque;
use std::fs;
use std::path::Path;

use crate::error::{Error, OnFile};
use crate::options::{Architecture, Goal, Input, Language, Options, Runtime};

/// More options files than any build uses; reaching it means that they name each other.
const MAX_OPTIONS_FILES: usize = 256;

enum Action {
    Switch(fn(&mut Options)),
    /// Fails with a description of the values that it takes.
    Value(fn(&mut Options, &str) -> Result<(), &'static str>),
    /// Takes a comma-separated list, and is applied to each item.
    List(fn(&mut Options, &str)),
    Text(fn(&mut Options, &str)),
    OptionsFile,
    /// Tunes a tool that is not run, or asks for what clang does anyway.
    Ignored,
    IgnoredValue,
    Unsupported(&'static str),
}

use Action::{Ignored, IgnoredValue, List, OptionsFile, Switch, Text, Unsupported, Value};

const ONLY_PTX: &str = "margay cc writes PTX text only; use -ptx or -fatbin, or nvcc";

/// Each flag's short name, long name and effect.
#[rustfmt::skip]
const FLAGS: &[(&str, &str, Action)] = &[
    ("c", "compile", Switch(|o| o.goal = Goal::Objects)),
    ("dc", "device-c", Switch(|o| (o.goal, o.relocatable) = (Goal::Objects, true))),
    ("dw", "device-w", Switch(|o| (o.goal, o.relocatable) = (Goal::Objects, false))),
    ("dlink", "device-link", Switch(|o| o.goal = Goal::DeviceLinkedObject)),
    ("lib", "lib", Switch(|o| o.goal = Goal::Archive)),
    ("link", "link", Switch(|o| o.goal = Goal::Program)),
    ("ptx", "ptx", Switch(|o| o.goal = Goal::Ptx)),
    ("fatbin", "fatbin", Switch(|o| o.goal = Goal::Fatbin)),
    ("E", "preprocess", Switch(|o| o.goal = Goal::Preprocessed)),
    ("shared", "shared", Switch(|o| o.shared = true)),
    ("o", "output-file", Text(|o, v| o.output = Some(v.into()))),
    ("odir", "output-directory", Text(|o, v| o.output_dir = Some(v.into()))),
    ("x", "x", Value(set_language)),
    ("std", "std", Text(|o, v| o.standard = Some(v.into()))),

    ("M", "generate-dependencies", Switch(|o| (o.goal, o.dependencies.flag) = (Goal::Dependencies, Some("-M")))),
    ("MM", "generate-nonsystem-dependencies", Switch(|o| (o.goal, o.dependencies.flag) = (Goal::Dependencies, Some("-MM")))),
    ("MD", "generate-dependencies-with-compile", Switch(|o| o.dependencies.flag = Some("-MD"))),
    ("MMD", "generate-nonsystem-dependencies-with-compile", Switch(|o| o.dependencies.flag = Some("-MMD"))),
    ("MF", "dependency-output", Text(|o, v| o.dependencies.file = Some(v.into()))),
    ("MT", "dependency-target-name", Text(|o, v| o.dependencies.target = Some(v.into()))),
    ("MP", "generate-dependency-targets", Switch(|o| o.dependencies.phony_targets = true)),

    ("I", "include-path", List(|o, v| o.include_flags.push(format!("-I{v}")))),
    ("isystem", "system-include", List(|o, v| o.include_flags.push(format!("-isystem{v}")))),
    ("include", "pre-include", List(|o, v| o.include_flags.push(format!("--include={v}")))),
    ("D", "define-macro", Text(|o, v| o.common_flags.push(format!("-D{v}")))),
    ("U", "undefine-macro", List(|o, v| o.common_flags.push(format!("-U{v}")))),
    ("w", "disable-warnings", Switch(|o| o.common_flags.push("-w".into()))),
    ("Werror", "Werror", List(|o, v| if v == "all-warnings" { o.common_flags.push("-Werror".into()) })),
    ("default-stream", "default-stream", Value(set_default_stream)),

    ("O", "optimize", Text(|o, v| o.host_flags.push(format!("-O{v}")))),
    ("g", "debug", Switch(|o| o.host_flags.push("-g".into()))),
    ("pg", "profile", Switch(|o| o.host_flags.push("-pg".into()))),
    ("m", "machine", Value(|_, v| if v == "64" { Ok(()) } else { Err("64") })),
    ("ccbin", "compiler-bindir", Text(|o, v| o.host_compiler = Some(v.into()))),
    ("Xcompiler", "compiler-options", Text(|o, v| o.host_flags.extend(tool_flags(v)))),
    ("forward-unknown-to-host-compiler", "forward-unknown-to-host-compiler", Switch(|o| o.forward_unknown = true)),
    ("forward-unknown-opts", "forward-unknown-opts", Switch(|o| o.forward_unknown = true)),

    ("arch", "gpu-architecture", Value(add_architecture)),
    ("gencode", "generate-code", Value(add_code)),
    ("rdc", "relocatable-device-code", Value(|o, v| boolean(v).map(|on| o.relocatable = on))),
    ("use_fast_math", "use_fast_math", Switch(|o| o.device_flags.extend(FAST_MATH.map(Into::into)))),
    ("ftz", "ftz", Value(|o, v| choose(o, v, "-fgpu-flush-denormals-to-zero", "-fno-gpu-flush-denormals-to-zero"))),
    ("fmad", "fmad", Value(|o, v| choose(o, v, "-ffp-contract=fast", "-ffp-contract=off"))),

    ("l", "library", List(|o, v| o.inputs.push(Input::Library(v.into())))),
    ("L", "library-path", List(|o, v| o.library_dirs.push(v.into()))),
    ("Xlinker", "linker-options", Text(|o, v| o.inputs.extend(tool_flags(v).into_iter().map(Input::LinkerFlag)))),
    ("cudart", "cudart", Value(set_runtime)),
    ("nodlink", "no-device-link", Switch(|o| o.no_device_link = true)),

    ("cuda-path", "cuda-path", Text(|o, v| o.sdk = Some(v.into()))),
    ("optf", "options-file", OptionsFile),
    ("v", "verbose", Switch(|o| o.verbose = true)),
    ("V", "version", Switch(|o| o.version = true)),
    ("h", "help", Switch(|o| o.help = true)),

    ("G", "device-debug", Ignored),
    ("lineinfo", "generate-line-info", Ignored),
    ("src-in-ptx", "source-in-ptx", Ignored),
    ("res-usage", "resource-usage", Ignored),
    ("dlto", "dlink-time-opt", Ignored),
    ("ewp", "extensible-whole-program", Ignored),
    ("restrict", "restrict", Ignored),
    ("extended-lambda", "extended-lambda", Ignored),
    ("expt-extended-lambda", "expt-extended-lambda", Ignored),
    ("expt-relaxed-constexpr", "expt-relaxed-constexpr", Ignored),
    ("extra-device-vectorization", "extra-device-vectorization", Ignored),
    ("allow-unsupported-compiler", "allow-unsupported-compiler", Ignored),
    ("forward-unknown-to-host-linker", "forward-unknown-to-host-linker", Ignored),
    ("Wno-deprecated-gpu-targets", "Wno-deprecated-gpu-targets", Ignored),
    ("Wno-deprecated-declarations", "Wno-deprecated-declarations", Switch(|o| o.common_flags.push("-Wno-deprecated-declarations".into()))),
    ("Wreorder", "Wreorder", Ignored),
    ("no-compress", "no-compress", Ignored),
    ("compress-mode", "compress-mode", IgnoredValue),
    ("code", "gpu-code", IgnoredValue),
    ("t", "threads", IgnoredValue),
    ("split-compile", "split-compile", IgnoredValue),
    ("maxrregcount", "maxrregcount", IgnoredValue),
    ("prec-div", "prec-div", IgnoredValue),
    ("prec-sqrt", "prec-sqrt", IgnoredValue),
    ("dopt", "dopt", IgnoredValue),
    ("cudadevrt", "cudadevrt", IgnoredValue),
    ("diag-suppress", "diag-suppress", IgnoredValue),
    ("Xptxas", "ptxas-options", IgnoredValue),
    ("Xnvlink", "nvlink-options", IgnoredValue),
    ("Xfatbin", "fatbin-options", IgnoredValue),
    ("Xcudafe", "Xcudafe", IgnoredValue),

    ("cubin", "cubin", Unsupported(ONLY_PTX)),
    ("optix-ir", "optix-ir", Unsupported(ONLY_PTX)),
    ("ltoir", "ltoir", Unsupported(ONLY_PTX)),
    ("run", "run", Unsupported("build the program, then start it with `margay run`")),
];

const FAST_MATH: [&str; 3] = [
    "-fgpu-approx-transcendentals",
    "-fgpu-flush-denormals-to-zero",
    "-fapprox-func",
];

/// The flags whose value may follow without a separator, as in `-O2`.
const JOINABLE: [char; 8] = ['I', 'L', 'l', 'D', 'U', 'O', 'm', 't'];

fn boolean(value: &str) -> Result<bool, &'static str> {
    value.parse().map_err(|_| "true or false")
}

fn choose(options: &mut Options, value: &str, on: &str, off: &str) -> Result<(), &'static str> {
    let flag = if boolean(value)? { on } else { off };
    options.device_flags.push(flag.to_owned());
    Ok(())
}

fn set_language(options: &mut Options, value: &str) -> Result<(), &'static str> {
    options.language = Some(match value {
        "c" => Language::C,
        "c++" => Language::Cxx,
        "cu" => Language::Cuda,
        _ => return Err("c, c++ or cu"),
    });
    Ok(())
}

fn set_runtime(options: &mut Options, value: &str) -> Result<(), &'static str> {
    options.runtime = match value {
        "none" => Runtime::None,
        "shared" => Runtime::Shared,
        "static" => Runtime::Static,
        _ => return Err("none, shared or static"),
    };
    Ok(())
}

fn set_default_stream(options: &mut Options, value: &str) -> Result<(), &'static str> {
    let flag = match value {
        "per-thread" => "-DCUDA_API_PER_THREAD_DEFAULT_STREAM=1",
        "legacy" | "null" => "-UCUDA_API_PER_THREAD_DEFAULT_STREAM",
        _ => return Err("legacy or per-thread"),
    };
    options.common_flags.push(flag.to_owned());
    Ok(())
}

fn add_architecture(options: &mut Options, value: &str) -> Result<(), &'static str> {
    let architecture = Architecture::parse(value).ok_or("a name such as sm_80 or compute_80")?;
    options.architectures.push(architecture);
    Ok(())
}

fn add_code(options: &mut Options, value: &str) -> Result<(), &'static str> {
    let mut fields = value.split(',').map(|field| field.trim_matches('"'));
    let name = fields.find_map(|field| field.strip_prefix("arch="));
    add_architecture(options, name.unwrap_or_default())
        .map_err(|_| "a pair such as arch=compute_80,code=sm_80")
}

/// Splits the value of `-Xcompiler` or `-Xlinker` at spaces and commas, but for the commas that
/// belong to a flag such as `-Wl,-z,now` or follow a backslash.
fn tool_flags(value: &str) -> Vec<String> {
    let mut flags = Vec::new();
    for word in split_words(&value.replace("\\,", "\0")) {
        if ["-Wl,", "-Wa,", "-Wp,"].iter().any(|w| word.starts_with(w)) {
            flags.push(word.replace('\0', ","));
        } else {
            let parts = word.split(',').filter(|part| !part.is_empty());
            flags.extend(parts.map(|part| part.replace('\0', ",")));
        }
    }
    flags
}

/// Splits text at white space outside quotes, as a shell would, and expands nothing.
pub fn split_words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match (character, quote) {
            ('\\', None | Some('"')) => word.get_or_insert_default().extend(characters.next()),
            ('"' | '\'', None) => quote = Some(character),
            _ if Some(character) == quote => quote = None,
            (_, None) if character.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    words
}

/// Finds the flag that a word names, and the value that the word carries.
fn look_up(word: &str) -> Option<(&'static Action, Option<&str>)> {
    let named = |name: &str| {
        let mut flags = FLAGS.iter();
        let flag = flags.find(|(short, long, _)| name == *short || name == *long);
        flag.map(|(_, _, action)| action)
    };
    let bare = word.strip_prefix("--").unwrap_or(&word[1..]);
    let (name, value) = match bare.split_once('=') {
        Some((name, value)) => (name, Some(value)),
        None => (bare, None),
    };
    if let Some(action) = named(name) {
        return Some((action, value));
    }
    let value = word[1..].strip_prefix(JOINABLE)?;
    // Without this, -march=native and -traditional would pass for -m and -t.
    let needs_number = bare.starts_with(['m', 't']);
    if needs_number && value.parse::<u32>().is_err() {
        return None;
    }
    Some((named(&bare[..1])?, Some(value)))
}

/// Parses a command line.
pub fn parse(words: Vec<String>) -> Result<Options, Error> {
    let mut options = Options::default();
    let mut words = VecDeque::from(words);
    let mut unknown = Vec::new();
    let mut options_files = 0;
    while let Some(flag) = words.pop_front() {
        if !flag.starts_with('-') {
            options.inputs.push(Input::File(flag.into()));
            continue;
        }
        let Some((action, joined)) = look_up(&flag) else {
            options.host_flags.push(flag.clone());
            unknown.push(flag);
            continue;
        };
        let mut value = || {
            let value = joined.map(str::to_owned).or_else(|| words.pop_front());
            value.ok_or_else(|| Error::MissingValue(flag.clone()))
        };
        let bad_value = |value: &str, expected| Error::BadValue {
            flag: flag.split('=').next().unwrap_or_default().to_owned(),
            value: value.to_owned(),
            expected,
        };
        match (action, joined) {
            (Switch(_) | Ignored, Some(value)) => return Err(bad_value(value, "no value")),
            (Switch(apply), None) => apply(&mut options),
            (Ignored, None) => {}
            (IgnoredValue, _) => drop(value()?),
            (Text(apply), _) => apply(&mut options, &value()?),
            (List(apply), _) => value()?.split(',').for_each(|v| apply(&mut options, v)),
            (Value(apply), _) => {
                let value = value()?;
                apply(&mut options, &value).map_err(|expected| bad_value(&value, expected))?;
            }
            (OptionsFile, _) => {
                options_files += 1;
                if options_files > MAX_OPTIONS_FILES {
                    return Err(Error::OptionsFileCycle(MAX_OPTIONS_FILES));
                }
                for path in value()?.rsplit(',').map(Path::new) {
                    let more = split_words(&fs::read_to_string(path).on_file(path)?);
                    words = more.into_iter().chain(words).collect();
                }
            }
            (&Unsupported(reason), _) => return Err(Error::Unsupported { flag, reason }),
        }
    }
    match unknown.into_iter().next() {
        Some(flag) if !options.forward_unknown => Err(Error::UnknownFlag(flag)),
        _ => Ok(options),
    }
}

/// The text of `--help`.
pub fn help() -> String {
    let mut honoured = String::new();
    let mut ignored = String::new();
    for (short, long, action) in FLAGS {
        let (list, value) = match action {
            Switch(_) => (&mut honoured, ""),
            Value(_) | List(_) | Text(_) | OptionsFile => (&mut honoured, " VALUE"),
            Ignored => (&mut ignored, ""),
            IgnoredValue => (&mut ignored, " VALUE"),
            Unsupported(_) => continue,
        };
        *list += &format!("  -{short}, --{long}{value}\n");
    }
    format!(
        "Builds CUDA source with clang into programs that carry PTX text.\n\n\
         Usage: margay cc [FLAG]... FILE... [-o OUTPUT]\n\n\
         Flags, with the meaning that nvcc gives them:\n{honoured}\n\
         Accepted without effect:\n{ignored}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Result<Options, Error> {
        parse(split_words(line))
    }

    #[test]
    fn a_value_may_be_joined_separate_or_after_an_equals_sign() {
        let options = parsed("-Ia -I b -I=c --include-path d,e -DN=1 -D M=2 -O2 -m64").unwrap();
        let expected = ["-Ia", "-Ib", "-Ic", "-Id", "-Ie"];
        assert_eq!(options.include_flags, expected);
        assert_eq!(options.common_flags, ["-DN=1", "-DM=2"]);
        assert_eq!(options.host_flags, ["-O2"]);
    }

    #[test]
    fn flags_that_begin_like_a_library_are_not_libraries() {
        let options = parsed("-lib -lineinfo -lm").unwrap();
        assert_eq!(options.goal, Goal::Archive);
        assert_eq!(options.inputs, [Input::Library("m".into())]);
    }

    #[test]
    fn host_flags_split_at_commas_that_are_not_their_own() {
        let line = r"-Xcompiler -fPIC,-Wall -Xcompiler '-Wl,-z,now -fsanitize=a\,b'";
        let expected = ["-fPIC", "-Wall", "-Wl,-z,now", "-fsanitize=a,b"];
        assert_eq!(parsed(line).unwrap().host_flags, expected);
    }

    #[test]
    fn the_architecture_is_the_newest_that_the_cpu_device_runs() {
        for (line, expected) in [
            ("", "sm_80"),
            ("-arch=sm_35", "sm_50"),
            ("-arch sm_90a -arch sm_100", "sm_90a"),
            (
                "-gencode arch=compute_60,code=sm_60 -arch=sm_75 -arch=sm_86",
                "sm_75",
            ),
            (
                "--generate-code=arch=compute_70,code=[compute_70,sm_70]",
                "sm_70",
            ),
        ] {
            assert_eq!(parsed(line).unwrap().architecture(), expected, "{line}");
        }
    }

    #[test]
    fn bad_command_lines_name_the_flag() {
        for (line, expected) in [
            ("--frobnicate a.cu", "unknown flag `--frobnicate`"),
            ("-march=native", "unknown flag `-march=native`"),
            ("-", "unknown flag `-`"),
            ("-é", "unknown flag `-é`"),
            ("a.cu -o", "`-o` needs a value"),
            ("-c=1", "`-c` cannot be `1`"),
            ("-arch=ampere", "`-arch` cannot be `ampere`"),
            ("-rdc yes", "true or false"),
            ("-cubin", "PTX text only"),
        ] {
            let message = parsed(line).unwrap_err().to_string();
            assert!(message.contains(expected), "{line}: {message}");
        }
    }

    #[test]
    fn unknown_flags_go_to_the_host_compiler_on_request() {
        let options = parsed("-fPIC -forward-unknown-to-host-compiler").unwrap();
        assert_eq!(options.host_flags, ["-fPIC"]);
    }

    #[test]
    fn an_options_file_is_read_in_place_and_a_cycle_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let line = format!("-Ia -optf {} -Id", file.path().display());
        fs::write(&file, "-I\"b c\"\n").unwrap();
        assert_eq!(
            parsed(&line).unwrap().include_flags,
            ["-Ia", "-Ib c", "-Id"]
        );
        fs::write(&file, &line).unwrap();
        assert!(matches!(parsed(&line), Err(Error::OptionsFileCycle(_))));
    }
}
