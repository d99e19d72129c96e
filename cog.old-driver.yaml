# cog.yaml, plus what runs CUDA 13 on a data-centre GPU whose driver is older than 580. See docs/install.md.
build:
  gpu: true
  cuda: "13.0"
  python_version: "3.12"
  sdk_version: "0.23.1"
  python_requirements: requirements/gpu.txt
  system_packages:
    - cuda-compat-13-0
  run:
    - python -m pip install --no-cache-dir --break-system-packages coglet==0.23.1
predict: "predict.py:Predictor"
