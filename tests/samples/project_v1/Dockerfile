# The RunPod worker. Cog builds its own image from cog.yaml.
# vLLM compiles kernels as it starts, so it needs the devel image. cuda-compat is for drivers that are too old.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends cuda-compat-13-0 python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1

WORKDIR /src
COPY requirements.txt .
COPY vendor vendor
RUN pip install --no-cache-dir -r requirements.txt
COPY . .

ENTRYPOINT ["python", "handler.py"]
