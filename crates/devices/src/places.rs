//! Where a machine keeps libraries: the system's folders, conda's and Python's.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

static INTERPRETER_PATH: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Inside Python, has drivers' packages sought in these folders first. A virtual environment that is not activated
/// cannot be told otherwise, since the program is then the system's interpreter.
pub fn search_python_packages(folders: Vec<PathBuf>) {
    INTERPRETER_PATH.get_or_init(|| folders);
}

/// A file system and an environment: this process's, or a test's.
pub struct Places {
    pub root: PathBuf,
    pub variables: HashMap<OsString, OsString>,
    pub program: Option<PathBuf>,
    /// Where this process imports from, if it is Python.
    pub interpreter_path: Vec<PathBuf>,
    pub windows: bool,
}

/// A shared library's file, with the numbers in its name: `[6, 3, 42134]` for `libhiprtc.so.6.3.42134`.
#[derive(Clone, Debug, PartialEq)]
pub struct LibraryFile {
    pub path: PathBuf,
    pub version: Vec<u32>,
}

impl Places {
    pub fn here() -> Self {
        let windows = cfg!(windows);
        let name = |name: OsString| if windows { name.to_ascii_uppercase() } else { name };
        let variables = env::vars_os().map(|(key, value)| (name(key), value)).collect();
        let interpreter_path = INTERPRETER_PATH.get().cloned().unwrap_or_default();
        Self { root: "/".into(), variables, program: env::current_exe().ok(), interpreter_path, windows }
    }

    pub fn path(&self, from_root: &str) -> PathBuf {
        self.root.join(from_root)
    }

    /// The existing paths that fit `patterns`, which start from the root.
    pub fn matching(&self, patterns: &[&str]) -> Vec<PathBuf> {
        under(std::slice::from_ref(&self.root), patterns)
    }

    /// The folders that `variables` name, each with one path or a list.
    pub fn named_by(&self, variables: &[&str]) -> Vec<PathBuf> {
        let values = variables.iter().filter_map(|&name| self.variables.get(&OsString::from(name)));
        values.flat_map(env::split_paths).filter_map(|path| std::path::absolute(path).ok()).collect()
    }

    /// The folders in which the system's loader looks.
    pub fn loader_folders(&self) -> Vec<PathBuf> {
        if self.windows {
            return self.named_by(&["PATH"]);
        }
        let multiarch = format!("usr/lib/{}-linux-gnu", env::consts::ARCH);
        let system = self.matching(&["usr/local/lib", "usr/local/lib64", &multiarch, "usr/lib64", "usr/lib"]);
        [self.named_by(&["LD_LIBRARY_PATH"]), system].concat()
    }

    /// The active conda and Python environments, then those of this program and of the `PATH`.
    pub fn environments(&self) -> Vec<PathBuf> {
        let mut commands = self.named_by(&["PATH"]);
        commands.splice(..0, self.program.as_deref().and_then(Path::parent).map(Path::to_owned));
        // On Windows, Python itself lies at the top of its environment.
        let prefixes = commands.iter().filter_map(|folder| match folder.file_name()?.to_str()? {
            "bin" | "Scripts" => folder.parent(),
            _ => self.windows.then_some(folder.as_path()),
        });
        let mut environments = self.named_by(&["VIRTUAL_ENV", "CONDA_PREFIX"]);
        environments.extend(prefixes.map(Path::to_owned));
        distinct(environments)
    }

    /// The folders into which `pip` installs.
    pub fn python_packages(&self) -> Vec<PathBuf> {
        let user = [
            under(&self.named_by(&["HOME"]), &[".local"]),
            under(&self.named_by(&["APPDATA"]), &["Python/*"]),
        ];
        let layouts = [
            "lib/python3*/site-packages",
            "lib/python3*/dist-packages",
            "Lib/site-packages",
            "site-packages",
        ];
        let installed = under(&[self.environments(), user.concat()].concat(), &layouts);
        distinct([self.interpreter_path.clone(), self.named_by(&["PYTHONPATH"]), installed].concat())
    }

    /// The newest library called `stem` in `folder`, under a plain or a versioned name.
    pub fn library(&self, folder: &Path, stem: &str) -> Option<LibraryFile> {
        let prefix = if self.windows { stem.into() } else { format!("lib{stem}.so") };
        let version_of = |name: &str| {
            let rest = name.strip_prefix(&prefix)?;
            let version = if self.windows { rest.strip_suffix(".dll")? } else { rest.split('-').next()? };
            version.chars().all(|c| c.is_ascii_digit() || c == '.' || c == '_').then(|| numbers(version))
        };
        let file = |name: String| Some(LibraryFile { version: version_of(&name)?, path: folder.join(name) });
        let files = names_in(folder).filter_map(file).filter(|file| file.path.is_file());
        files.max_by(|a, b| a.version.cmp(&b.version))
    }
}

/// The existing paths that fit `patterns` below each of `folders`. A name in a pattern may end in `*`, whose
/// matches come newest first: `rocm-6.10` before `rocm-6.4`.
pub fn under(folders: &[PathBuf], patterns: &[&str]) -> Vec<PathBuf> {
    let expand = |folder: &PathBuf, pattern: &str| {
        let parts = pattern.split('/').filter(|part| !part.is_empty());
        parts.fold(vec![folder.clone()], |paths, part| {
            paths.iter().flat_map(|path| children(path, part)).collect()
        })
    };
    let paths =
        folders.iter().flat_map(|folder| patterns.iter().flat_map(move |pattern| expand(folder, pattern)));
    paths.filter(|path| path.exists()).collect()
}

fn children(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let Some(prefix) = pattern.strip_suffix('*') else { return vec![folder.join(pattern)] };
    let mut names: Vec<_> = names_in(folder).filter(|name| name.starts_with(prefix)).collect();
    names.sort_by_cached_key(|name| (Reverse(numbers(name)), name.clone()));
    names.iter().map(|name| folder.join(name)).collect()
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
}

fn numbers(text: &str) -> Vec<u32> {
    text.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

/// `folders` without those that are missing, or lead to an earlier one.
pub fn distinct(mut folders: Vec<PathBuf>) -> Vec<PathBuf> {
    let mut seen = HashSet::new();
    folders.retain(|folder| folder.canonicalize().is_ok_and(|real| seen.insert(real)));
    folders
}
