# Build from the repository's root: docker build -f deploy/Dockerfile -t finback .
# PyTorch's wheels bring CUDA's or ROCm's libraries, so one base image serves both vendors.
FROM python:3.12-slim-bookworm

# Triton compiles a launcher for each kernel when the model loads.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# The default build of PyTorch is for CUDA. docs/install.md has the index for ROCm.
ARG TORCH_INDEX=""
RUN pip install --no-cache-dir "torch==2.11.*" ${TORCH_INDEX:+--index-url "$TORCH_INDEX"}

COPY LICENSE README.md pyproject.toml /tmp/finback/
COPY src /tmp/finback/src
RUN pip install --no-cache-dir /tmp/finback && rm -rf /tmp/finback

# The home keeps compiled kernels, pulled models and the prefix cache.
RUN useradd --uid 1000 --create-home --home-dir /var/lib/finback finback
USER 1000
WORKDIR /var/lib/finback

# A published port cannot reach the container's own loopback.
ENV FINBACK_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["finback"]
CMD ["serve", "demo"]
