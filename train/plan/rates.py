"""The rates of the cost model: what an H100 or H200 sustains. `docs/gpu.md` says how they were checked."""

PRODUCT_FLOPS = 700e12  # in 16-bit matrix products
ATTENTION_FLOPS = 300e12  # in flash attention, counted at the width that the kernel is given
TRITON_ATTENTION_FLOPS = 290e12  # in ours: what its prototype reached, forward and backward together
FLOAT32_FLOPS = 50e12  # in any of these, without tensor cores: 3/4 of the data sheet's figure
MEMORY_SPEED = 2.6e12  # bytes a second
PINNED_COPY_SPEED, PAGEABLE_COPY_SPEED = 50e9, 6.1e9  # between the host and the GPU

# These two were fitted to decoding on an H200: to a step in a CUDA graph, and to an eager round.
LAUNCH_SECONDS = 3.1e-6  # that an operation takes on the GPU beyond its arithmetic and bytes
HOST_SECONDS = 32e-6  # that Python takes to issue an operation, outside a graph
