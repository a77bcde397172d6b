//! CubeCL kernels and their launches.
