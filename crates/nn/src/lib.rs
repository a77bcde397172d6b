//! Operations, layers and the Model trait.
