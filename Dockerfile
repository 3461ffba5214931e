# One image for the CPU and for `docker run --gpus all`: PyTorch's wheels bring the CUDA libraries.
# The base may be any Debian or Ubuntu with Python 3.14 and its headers as python3.
#
# crispseg is Apache-2.0, but the image contains pillow-heif, whose wheels are GPLv2: see docs/deployment.md.
ARG BASE=python:3.14-slim
FROM ${BASE}

# Triton compiles a C helper at run time, which takes gcc and Python.h.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl gcc libc6-dev tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp crispseg \
    && python3 -m venv /opt/crispseg/venv
ENV PATH=/opt/crispseg/venv/bin:$PATH \
    HF_HOME=/opt/crispseg/huggingface

# The dependencies come first, so that a change to the code doesn't download them again.
COPY pyproject.toml /opt/crispseg/source/
RUN cd /opt/crispseg/source \
    && python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > requirements.txt \
    && pip install --no-cache-dir --requirement requirements.txt

COPY . /opt/crispseg/source/
RUN pip install --no-cache-dir --no-deps /opt/crispseg/source \
    && install --mode 755 /opt/crispseg/source/deploy/entrypoint.sh /opt/crispseg/entrypoint \
    && install --mode 755 /opt/crispseg/source/deploy/healthcheck.sh /opt/crispseg/healthcheck \
    && NUMBA_CACHE_DIR=/opt/crispseg/numba python /opt/crispseg/source/deploy/prepare_image.py \
    && chmod -R a+rX /opt/crispseg/numba "$HF_HOME" \
    && rm -rf /opt/crispseg/source /tmp/*

# Only /tmp is written to. USER gives PyTorch a user name when the uid isn't in /etc/passwd.
# LD_LIBRARY_PATH is where GKE mounts the NVIDIA driver's libraries.
ENV CRISPSEG_HOST=0.0.0.0 \
    CRISPSEG_PORT=8000 \
    HF_HUB_OFFLINE=1 \
    HOME=/tmp \
    USER=crispseg \
    NUMBA_CACHE_DIR=/tmp/cache/numba \
    TRITON_CACHE_DIR=/tmp/cache/triton \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
WORKDIR /tmp
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["/opt/crispseg/healthcheck"]
ENTRYPOINT ["tini", "--", "/opt/crispseg/entrypoint"]
CMD ["serve"]
