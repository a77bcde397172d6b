//! Device choice, the memory plan and the run loop.
