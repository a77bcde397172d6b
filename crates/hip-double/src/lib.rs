//! A stand-in HIP runtime for tests.
