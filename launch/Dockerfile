# From the repository's root: docker build --file launch/Dockerfile --tag hybrid-grpo .
# This file has never been built. The base needs Python 3.12 in apt, and the CUDA major version of torch's wheel.
ARG BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${BASE}

# Triton compiles against Python's headers as it runs, and NCCL needs the verbs libraries for InfiniBand.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        build-essential python3.12-dev python3.12-venv ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

RUN python3.12 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

WORKDIR /opt/hybrid-grpo
COPY pyproject.toml README.md ./
COPY hybrid_grpo hybrid_grpo
COPY kernels kernels
RUN pip install --no-cache-dir ".[wandb]"

WORKDIR /workspace
