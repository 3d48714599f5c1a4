"""Opens the backend with a GPU's own kernels, or with plainer ones where those have gone wrong."""

from dataclasses import replace
from typing import get_args

import torch

from finback.core.config import Config
from finback.core.placement import KernelChoice, KernelSet
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.launcher import Target
from finback.ops.triton.tunables import Tunables


def open_ops(config: Config, device: torch.device, choice: KernelChoice) -> TritonOps:
    ops = TritonOps(config, device, _restricted(Target.of(device), choice.kernels))
    ops.launch.tunables = Tunables(choice.settings)
    return ops


def kernel_sets(device: str) -> list[KernelSet]:
    """Returns the sets of kernels that differ on a device, the quickest first."""
    target = Target.of(torch.device(device))
    names: dict[Target, KernelSet] = {}
    for name in get_args(KernelSet):
        names.setdefault(_restricted(target, name), name)
    return list(names.values())


def _restricted(target: Target, kernels: KernelSet) -> Target:
    if kernels == "generic":
        return replace(target, hopper_kernels=False, hopper_tiles=False, mmas_agree=False)
    return Target.named("any", None) if kernels == "portable" else target
