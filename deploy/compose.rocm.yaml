# Gives compose.yaml the AMD GPUs, and the build of PyTorch for them.
services:
  finback:
    build:
      args:
        TORCH_INDEX: ${TORCH_INDEX:?set it to the ROCm index in docs/install.md}
    devices:
      - /dev/kfd
      - /dev/dri
    group_add:
      - ${RENDER_GID:?set it to the number of the group that owns /dev/kfd}
