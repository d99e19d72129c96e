"""Everything that only a CPU needs: patches to vLLM's CPU worker, and matrix kernels."""
