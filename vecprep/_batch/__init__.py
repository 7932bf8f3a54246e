"""What every part shares: backends, nested batches, checks, kernels and saved state."""
