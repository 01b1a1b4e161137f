# One image for every node. From the repository's root:
#   docker build --file clusters/Dockerfile --tag REGISTRY/ray-fair:0.1.0 .
# PyPI's torch includes CUDA 13, so a host needs only NVIDIA driver 580 or newer.
FROM python:3.14-slim-bookworm

# The cluster launcher reaches workers with ssh and rsync; KubeRay's probes use wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY ray_fair /src/ray_fair
COPY search_spaces /src/search_spaces
# The autoscaler on the head needs its cloud's SDK.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint /src/constraints.txt \
    /src boto3 cryptography google-api-python-client

# GKE mounts the host's driver at /usr/local/nvidia. NVIDIA_VISIBLE_DEVICES is set by the launcher
# files and by Kubernetes: set here, it would expose every GPU to pods that requested none.
ENV RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
WORKDIR /root
