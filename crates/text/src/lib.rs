//! Tokenizers, chat templates, stop strings and sampling settings.
