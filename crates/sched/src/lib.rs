//! Sequences, batches and the pages of the KV cache.
