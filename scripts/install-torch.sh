#!/bin/sh
# Install the build of torch that suits this machine, unless the given Python has one already.
# Left to itself, pip takes the newest CUDA build on any Linux machine: several gigabytes that
# are useless without an NVIDIA GPU and a recent driver.
set -eu

python=$1
index=https://download.pytorch.org/whl
cpu_build="torch==2.13.0+cpu"
gpu_build="torch==2.11.*" # its Triton is the one that the kernels were tuned with

pip_install() {
    "$python" -m pip install --disable-pip-version-check "$@"
}

# A new Python may have no wheel of that release.
install_for_gpu() {
    pip_install "$gpu_build" "$@" || pip_install torch "$@"
}

if "$python" -c "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))"; then
    exit 0
fi

if driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null); then
    echo "Installing torch for an NVIDIA GPU"
    if [ "${driver%%.*}" -ge 580 ]; then
        install_for_gpu
    elif [ "${driver%%.*}" -ge 570 ]; then
        install_for_gpu --index-url "$index/cu128" # the first build for Blackwell
    else
        install_for_gpu --index-url "$index/cu126"
    fi
elif [ -e /dev/kfd ]; then
    echo "Installing torch for an AMD GPU"
    install_for_gpu --index-url "$index/rocm7.2"
else
    # Try pip's own sources, then PyTorch's index without waiting long for it. The default
    # build comes last, and on macOS it is the CPU build.
    echo "Installing torch for the CPU"
    pip_install --quiet "$cpu_build" 2>/dev/null ||
        pip_install --quiet --retries 0 --timeout 15 "$cpu_build" --index-url "$index/cpu" ||
        pip_install torch
fi
