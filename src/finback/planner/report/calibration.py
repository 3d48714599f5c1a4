"""The measured constants behind the estimates of speed. They follow the engine.

They fit the H200's and H100's figures in docs/performance.md, and tests/planner/test_estimate.py
holds them to those.
"""

from typing import NamedTuple

from finback.core.units import GB

# A whole model on one GPU.
BANDWIDTH_REACHED = 0.8  # the fraction of a GPU's bandwidth at which it reads weights


class KernelEfficiency(NamedTuple):
    """How much of a GPU one family of kernels puts to use."""

    layer_seconds: float  # of decode: launches, and kernels too small to fill the device
    flops_reached: float  # the fraction of its FLOPS that prefill spends on the weights' products


PORTABLE = KernelEfficiency(50e-6, 0.3)  # from an H200 with older kernels; today's are untimed
HOPPER = KernelEfficiency(25e-6, 0.435)

# Expert offload.
BUS_REACHED = 0.85  # of the bus, by a prefill's cold experts: it also carries those of lent slots
PAGE_CACHE_BANDWIDTH = 15 * GB  # from the page cache into pinned memory
CORE_BANDWIDTH = 3 * GB  # of cold experts that one core multiplies
MAX_CORES = 16  # more are taken to wait for the RAM
SHARING_SECONDS = 90e-6  # of a layer whose few misses the bus and the CPU divide unevenly

# The share of a layer's choices that go to its most used experts, against the fraction of all that
# they are. The first four are of `synth --routing skewed`, whose curve is that of real code, and
# the next two are of real prose.
ROUTING = (
    (0, 0.0),
    (14 / 256, 0.26),
    (28 / 256, 0.41),
    (56 / 256, 0.61),
    (112 / 256, 0.83),
    (168 / 256, 0.93),
    (224 / 256, 0.985),
    (1, 1.0),
)

# Engram's tables on the disk. These are assumed, and have not been measured on an SSD.
ROW_READ_BYTES = 8192  # a scattered read takes a disk as long as so many bytes in order
ROW_WAIT_SECONDS = 400e-6  # of a decoded token, for one table's rows

# Tensor splits.
SHARDED = KernelEfficiency(58e-6, 0.22)  # from one of four ranks alone on an H200
# By the number of ranks. These are assumed: others report 15 to 22 µs for four GPUs on PCIe.
EXCHANGE_SECONDS = {2: 18e-6, 4: 25e-6, 8: 35e-6}
EXCHANGE_REACHED = 0.7  # the fraction of the bus at which each rank sends a prompt's parts

# Workers.
CROSSING_SECONDS = 0.8e-3  # of a decoded token, from one process to the next
NETWORK_BANDWIDTH = 1.25 * GB  # 10 Gb/s, which is also about what loopback reaches
