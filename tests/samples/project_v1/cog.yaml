# The model and its settings are in predict.py.
build:
  gpu: true
  # vLLM's wheels are built for this CUDA. Cog would otherwise pick an older one.
  cuda: "13.0"
  python_version: "3.12"
  sdk_version: "0.23.1"
  python_requirements: requirements.txt
  run:
    # Cog installs the newest coglet whatever the requirements say, and Spout's cancelling needs this one.
    - python -m pip install --no-cache-dir --break-system-packages coglet==0.23.1
predict: "predict.py:Predictor"
