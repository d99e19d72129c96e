build:
  gpu: true
  # Without this, Cog silently picks 11.8. vLLM 0.32's wheels are built for 13.0.
  cuda: "13.0"
  python_version: "3.12"
  # Cancelling leans on this version's internals: see engine/frontends/cog/cancel.py.
  sdk_version: "0.23.1"
  python_requirements: requirements/gpu.txt
predict: "predict.py:Predictor"
