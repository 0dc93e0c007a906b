# From the repository's root: docker build --file launch/Dockerfile --tag hybrid-grpo .
# --build-arg EXTENSIONS=without leaves out Transformer Engine and apex, whose compilation takes most of the time.
# This file has never been built. The base needs Python 3.12 in apt, and for apex the very CUDA version of torch's wheel.
ARG BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG EXTENSIONS=with

FROM ${BASE} AS without

# Triton compiles against Python's headers as it runs, and NCCL needs the verbs libraries for InfiniBand.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        build-essential git python3.12-dev python3.12-venv ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

RUN python3.12 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# The dependencies first, so that a change to the source compiles nothing again. vLLM's pin decides the torch.
WORKDIR /opt/hybrid-grpo
COPY pyproject.toml ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        >/tmp/requirements.txt \
    && pip install --no-cache-dir --requirement /tmp/requirements.txt \
    && pip freeze | grep -E '^(torch|triton)==' >/opt/constraints.txt

FROM without AS with

ARG TRANSFORMER_ENGINE_VERSION=2.21.0
ARG APEX_TAG=26.09
# A100, H100 and H200, B200. The build sees no GPU to ask.
ARG TORCH_CUDA_ARCH_LIST="8.0;9.0;10.0"
ARG MAX_JOBS=8
ARG WHEELS=/opt/venv/lib/python3.12/site-packages/nvidia

# Without build isolation, both compile against the installed torch, and the cuDNN and NCCL that came with it.
ENV CUDNN_PATH=${WHEELS}/cudnn
RUN pip install --no-cache-dir --constraint /opt/constraints.txt ninja pybind11 setuptools wheel \
    && CPATH=${WHEELS}/cudnn/include:${WHEELS}/nccl/include NVTE_FRAMEWORK=pytorch \
        pip install --no-cache-dir --no-build-isolation --constraint /opt/constraints.txt \
        "transformer-engine[core_cu13,pytorch]==${TRANSFORMER_ENGINE_VERSION}"
RUN APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-cache-dir --no-build-isolation --constraint /opt/constraints.txt \
        "git+https://github.com/NVIDIA/apex.git@${APEX_TAG}"

FROM ${EXTENSIONS}

COPY README.md ./
COPY hybrid_grpo hybrid_grpo
COPY kernels kernels
RUN pip install --no-cache-dir --constraint /opt/constraints.txt ".[wandb]"

WORKDIR /workspace
