//! Test data, devices that need a script to exist, and the command.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use portfire::{Engine, LogProb, Options, Settings, Speculate, Split};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;

pub const PORTFIRE: &str = env!("CARGO_BIN_EXE_portfire");
const INSIDE: &str = "PORTFIRE_TEST_INSIDE_SCRIPT";

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// A test model's path. An absolute one stays as it is.
pub fn data(name: impl AsRef<Path>) -> String {
    let folder = std::env::var("PORTFIRE_TEST_DATA").expect("run the tests with scripts/test");
    Path::new(&folder).join(name).to_str().unwrap().into()
}

pub fn example(name: &str) -> PathBuf {
    Path::new(PORTFIRE).with_file_name("examples").join(name)
}

/// The perplexity that llama.cpp measures, in windows of 64 tokens.
pub fn llama_perplexity(model: impl AsRef<Path>) -> f64 {
    let mut peer = Command::new(data("../llama/bin/llama-perplexity"));
    peer.args(["-m", &data(model), "-c", "64", "-b", "64", "-f"]);
    let peer = run(peer.arg(repository().join("tests/reference/long_prompt.txt")), "");
    let log = peer.ok() + &peer.err;
    log.split("PPL = ").nth(1).expect(&log).split(' ').next().unwrap().parse().unwrap()
}

#[derive(Clone, Copy)]
pub enum On {
    Cpu,
    Lavapipe,
    /// Simulated cards, as `scripts/on-amd` takes them.
    Amd(&'static str),
    /// A real card.
    Cuda,
    /// The same, which the driver shows twice.
    TwinCuda,
    /// These devices of another, split by tensors.
    Ranks(&'static On, &'static str),
}

impl On {
    pub fn device(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Lavapipe => "vulkan:0",
            Self::Amd(_) => "hip:0",
            Self::Cuda | Self::TwinCuda => "cuda:0",
            Self::Ranks(_, devices) => devices,
        }
    }

    pub fn has_graphs(self) -> bool {
        !matches!(self, Self::Cpu | Self::Ranks(Self::Cpu | Self::Lavapipe, _))
    }

    /// `program`, in an environment that has this device, and a kernel cache that is not the user's.
    pub fn command(self, program: impl AsRef<Path>) -> Command {
        let script = |name: &str| Command::new(repository().join("scripts").join(name));
        let mut command = match self {
            Self::Cpu | Self::Cuda => Command::new("env"),
            Self::TwinCuda => script("on-twin-cuda"),
            Self::Lavapipe => script("on-lavapipe"),
            Self::Amd(_) => script("on-amd"),
            Self::Ranks(machine, _) => return machine.command(program),
        };
        command.args(if let Self::Amd(cards) = self { Some(cards) } else { None });
        command
            .arg(program.as_ref())
            .env("XDG_CACHE_HOME", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"));
        // A busy machine compiles slowly for the simulated cards.
        command.env("PORTFIRE_RANK_TIMEOUT", "600");
        command
    }

    /// The command, with `words` split at spaces.
    pub fn portfire(self, words: &str) -> Command {
        let mut command = self.command(PORTFIRE);
        command.args(words.split_whitespace());
        command
    }

    /// Runs `body` where this device exists, by starting the calling test again under the device's script.
    pub fn test(self, body: impl FnOnce(Self)) {
        if matches!(self, Self::Cpu | Self::Ranks(Self::Cpu, _)) || std::env::var_os(INSIDE).is_some() {
            return body(self);
        }
        let name = std::thread::current().name().unwrap().to_owned();
        let mut again = self.command(std::env::current_exe().unwrap());
        let out =
            run(again.args(["--exact", &name, "--include-ignored", "--nocapture"]).env(INSIDE, "1"), "").ok();
        assert!(out.contains("1 passed"), "{out}");
        print!("{}", out.replace("test result", "inner result"));
    }

    /// With no guesses, since their number depends on timing.
    pub fn options(self) -> Options {
        let mut options = Options::default();
        (options.device, options.speculate) = (self.device().parse().unwrap(), Speculate::Off);
        options.split = if matches!(self, Self::Ranks(..)) { Split::Tensor } else { Split::Auto };
        options
    }

    pub fn load(self, model: &str) -> Engine {
        Engine::load(&data(model), &self.options()).unwrap()
    }
}

/// Makes each function of an `On` a test on the CPU, on lavapipe, and on a simulated RDNA3 and RDNA4 card;
/// and, when asked for, on an NVIDIA card. After `slow:`, the repeat on RDNA4 is left to the slow tier. After
/// `real:`, all but that on the CPU are.
#[macro_export]
macro_rules! on_every_device {
    (real: $($test:ident),+) => {$($crate::on_every_device!(@ $test [ignore = "slow"] [ignore = "slow"]);)+};
    (slow: $($test:ident),+) => {$($crate::on_every_device!(@ $test [] [ignore = "slow"]);)+};
    ($($test:ident),+) => {$($crate::on_every_device!(@ $test [] []);)+};
    (@ $test:ident [$($first:meta)?] [$($rdna4:meta)?]) => {
        mod $test {
            use $crate::support::On;

            #[test]
            fn cpu() { On::Cpu.test(super::$test) }
            #[test]
            $(#[$first])?
            fn lavapipe() { On::Lavapipe.test(super::$test) }
            #[test]
            $(#[$first])?
            fn gfx1100() { On::Amd("gfx1100").test(super::$test) }
            #[test]
            $(#[$rdna4])?
            fn gfx1201() { On::Amd("gfx1201").test(super::$test) }
            #[test]
            #[ignore = "needs an NVIDIA card"]
            fn cuda() { On::Cuda.test(super::$test) }
        }
    };
}

pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

pub fn run(command: &mut Command, input: impl AsRef<[u8]>) -> Ran {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // A command that fails early does not read its input.
    let _ = child.stdin.take().unwrap().write_all(input.as_ref());
    let output = child.wait_with_output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { code: output.status.code(), out, err }
}

impl Ran {
    #[track_caller]
    pub fn ok(&self) -> String {
        assert_eq!(self.code, Some(0), "{}\n{}", self.out, self.err);
        self.out.clone()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// Failed with a message that holds each of `parts`, and not with a panic.
    #[track_caller]
    pub fn fails(&self, parts: &[&str]) {
        assert!(matches!(self.code, Some(1 | 2)), "status {:?}: {}\n{}", self.code, self.out, self.err);
        assert!(!self.err.contains("panicked") && !self.err.contains("internal fault"), "{}", self.err);
        self.says(parts);
    }

    #[track_caller]
    pub fn says(&self, parts: &[&str]) {
        for part in parts {
            assert!(self.err.contains(part), "no `{part}` in: {}", self.err);
        }
    }
}

/// A command on the CPU, with a model from the test data or a path.
pub fn on_cpu(words: &str, model: impl AsRef<Path>) -> Command {
    let mut command = On::Cpu.portfire(words);
    command.args(["--device", "cpu", "--model"]).arg(data(model));
    command
}

/// A folder of links to a test model's files, whose `file` has had `edit` applied.
pub fn edited(model: &str, file: &str, edit: impl FnOnce(&mut Vec<u8>)) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in
        std::fs::read_dir(data(model)).unwrap().map(Result::unwrap).filter(|entry| entry.file_name() != file)
    {
        std::os::unix::fs::symlink(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let mut bytes = std::fs::read(data(format!("{model}/{file}"))).unwrap();
    edit(&mut bytes);
    std::fs::write(folder.path().join(file), bytes).unwrap();
    folder
}

pub fn with_setting(model: &str, file: &str, key: &str, value: Value) -> TempDir {
    edited(model, file, |bytes| {
        let mut settings: Value = serde_json::from_slice(bytes).unwrap();
        settings[key] = value;
        *bytes = serde_json::to_vec(&settings).unwrap();
    })
}

/// What `transformers` computed: see `tests/reference`.
#[derive(Deserialize)]
pub struct Expected {
    pub model: String,
    pub cases: Vec<Case>,
}

#[derive(Deserialize)]
pub struct Case {
    pub name: String,
    pub chat: Option<String>,
    pub prompt: Option<String>,
    pub prompt_tokens: Vec<u32>,
    pub tokens: Vec<u32>,
    pub logprobs: Vec<Vec<(u32, f32)>>,
}

pub fn expected(name: &str) -> Expected {
    recorded(name)
}

pub fn recorded<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(
        &std::fs::read(repository().join(format!("tests/reference/expected/{name}.json"))).unwrap(),
    )
    .unwrap()
}

/// Greedy, for exactly `tokens` tokens, with enough log-probabilities to hold any that are compared.
pub fn exactly(tokens: usize) -> Settings {
    let mut settings = Settings::greedy();
    (settings.max_tokens, settings.ignore_eos, settings.logprobs) = (Some(tokens), true, 60);
    settings
}

/// The largest difference over the tokens of `want`, or NaN if one is.
pub fn difference(got: &[LogProb], want: impl IntoIterator<Item = (u32, f32)>) -> f32 {
    let logprob = |token| got.iter().find(|got| got.token == token).map_or(f32::INFINITY, |got| got.logprob);
    want.into_iter().map(|(token, want)| (logprob(token) - want).abs()).max_by(f32::total_cmp).unwrap()
}
