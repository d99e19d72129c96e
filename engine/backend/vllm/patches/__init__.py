"""Every change to the internals of the GPU's vLLM. `targets` lists the names that they depend on.

Each patch says why it is needed and when it can go. What differs in the CPU's older vLLM is in `cpu/`.
"""
