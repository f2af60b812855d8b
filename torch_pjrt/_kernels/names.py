"""The names of the ops that `stablehlo_op`, `jax_op` and Triton's launches have defined."""

defined: set[str] = set()

# The library that holds an op for each Triton kernel.
TRITON = "triton_kernel"
# Scripts launch a few programs for each of a GPU's multiprocessors, and those run here as lanes.
MULTIPROCESSORS = 128
