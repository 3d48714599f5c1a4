# Gives compose.yaml the NVIDIA GPUs. The host needs the NVIDIA Container Toolkit.
services:
  finback:
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
