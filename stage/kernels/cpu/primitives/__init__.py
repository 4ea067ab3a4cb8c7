"""What the CPU kernels are built from: compilation, SIMD types, tiles and thread tasks."""
