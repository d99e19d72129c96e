build:
  gpu: true
  # Without this, Cog silently picks 11.8. vLLM's wheels are built for 13.0.
  cuda: "13.0"
  python_version: "3.12"
  sdk_version: "0.23.1"
  python_requirements: requirements/gpu.txt
  run:
    # Cog drops coglet's line from the requirements, and installs the newest. Cancelling leans on this version's
    # internals: see engine/frontends/cog/cancel.py.
    - python -m pip install --no-cache-dir --break-system-packages coglet==0.23.1
predict: "predict.py:Predictor"
