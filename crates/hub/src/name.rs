//! What a user calls a model on the hub: `owner/model`, then perhaps `@revision`, then perhaps `:file`.

use std::fmt;
use std::path::Path;

pub(crate) const MAIN: &str = "main";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub(crate) repository: String,
    /// A branch, a tag or a commit.
    pub(crate) revision: String,
    /// A GGUF file's name, or its type such as `Q4_K_M`.
    pub(crate) wanted: Option<String>,
}

impl Name {
    /// `None` for what cannot be a hub name, and for what exists on this machine, which comes first.
    pub fn parse(model: &str) -> Option<Self> {
        let (name, wanted) = model.split_once(':').map_or((model, None), |(name, rest)| (name, Some(rest)));
        let (repository, revision) = name.split_once('@').unwrap_or((name, MAIN));
        // The colon in `C:\models` is a drive's.
        let is_file = |wanted: &str| !wanted.is_empty() && !wanted.starts_with(['/', '\\']);
        let is_hub_name = repository.split('/').count() <= 2
            && are_words(repository, "-_.")
            // `models/tiny.gguf` is far more often a mistyped path than a repository.
            && !name.ends_with(".gguf")
            && are_words(revision, "-_.+=,")
            && wanted.is_none_or(is_file);
        (is_hub_name && !Path::new(model).exists() && !Path::new(name).is_dir()).then(|| Self {
            repository: repository.into(),
            revision: revision.into(),
            wanted: wanted.map(String::from),
        })
    }
}

/// Words between slashes. They become paths in the cache, so none is empty or begins with a dot.
fn are_words(text: &str, signs: &str) -> bool {
    text.split('/').all(|word| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || signs.contains(c))
    })
}

/// Without the choice of a file.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.revision {
            MAIN => f.write_str(&self.repository),
            revision => write!(f, "{}@{revision}", self.repository),
        }
    }
}
