import os

# These tests run transformers before the engine forks. If that asked CUDA itself for a GPU, the fork couldn't use one.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
