"""Cases for the fused kernels, and harnesses that check them with or without a GPU."""
