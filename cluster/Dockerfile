# From the repository's root: docker build --file cluster/Dockerfile --tag offrl:0.1.0 .
FROM python:3.11-slim-bookworm

# torch's wheels bring CUDA, and the host its driver. Triton and DeepSpeed need a compiler,
# KubeRay's probes wget, and Ray's VM launcher rsync. NCCL reaches InfiniBand and RoCE through libibverbs.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ ibverbs-providers libibverbs1 librdmacm1 \
        openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

# On AWS, NCCL reaches EFA through Amazon's libfabric and plugin, which Debian lacks: --build-arg EFA_VERSION=latest
ARG EFA_VERSION=
WORKDIR /tmp/efa
RUN if [ -n "$EFA_VERSION" ]; then \
        wget --quiet --output-document=efa.tar.gz \
            "https://efa-installer.amazonaws.com/aws-efa-installer-$EFA_VERSION.tar.gz" \
        && tar --extract --strip-components=1 --file efa.tar.gz && apt-get update \
        && ./efa_installer.sh --yes --skip-kmod --skip-limit-conf --no-verify \
        && rm -rf /tmp/efa/* /var/lib/apt/lists/*; \
    fi

# Ray's VM launcher passes only --runtime=nvidia, which shows a container no GPU unless the image asks.
# GKE mounts the driver under /usr/local/nvidia. vLLM's FlashInfer sampler would compile with nvcc, which is not here.
ENV NVIDIA_VISIBLE_DEVICES=all \
    PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib \
    VLLM_USE_FLASHINFER_SAMPLER=0 \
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
