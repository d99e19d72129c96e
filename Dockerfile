# The RunPod worker. Cog builds its own image from cog.yaml.
# The devel image has the compilers that vLLM's kernels need at run time.
# cuda-compat runs CUDA 13 on a data-centre GPU whose driver is older than 580.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends cuda-compat-13-0 python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
# The worker starts as root, and becomes this user unless only root can use its volume.
RUN useradd --create-home --uid 10001 --user-group spout
ENV WORKER_USER=spout

WORKDIR /src
COPY requirements/gpu.txt requirements/
RUN pip install --no-cache-dir -r requirements/gpu.txt
# Any user can read these, whatever their modes in the checkout.
COPY --chmod=755 engine engine
COPY --chmod=755 templates templates
COPY --chmod=644 pyproject.toml .

ENTRYPOINT ["python", "-m", "engine"]
CMD ["runpod"]
