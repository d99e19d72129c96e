import os

# These tests run transformers before the engine forks. If it initialised CUDA, the forked core could not use the GPU.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
