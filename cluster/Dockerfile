# From the repository's root: docker build --file cluster/Dockerfile --tag offrl:0.1.0 .
FROM python:3.11-slim-bookworm

# torch's wheels bring CUDA, and the host its driver. Triton and DeepSpeed need a compiler,
# KubeRay's probes wget, and Ray's VM launcher rsync.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

# Ray's VM launcher passes only --runtime=nvidia, which shows a container no GPU unless the image asks.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    VLLM_NO_USAGE_STATS=1

WORKDIR /opt/offrl
COPY cluster/requirements.txt ./
RUN pip install --no-cache-dir --requirement requirements.txt
COPY pyproject.toml README.md ./
COPY offrl offrl
COPY jobs jobs
RUN pip install --no-cache-dir --no-deps . && rm -rf offrl build && useradd --create-home --uid 1000 offrl

USER 1000
WORKDIR /home/offrl
