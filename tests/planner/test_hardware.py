"""Known cards, the probe of a GPU that shares the host's RAM, and the timing of a disk."""

from types import SimpleNamespace

import pytest
import torch

from finback.core.units import GIB, MIB
from finback.hardware import disk
from finback.hardware.assumed import assume
from finback.hardware.cards import CARDS, find_card
from finback.hardware.devices import probe
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.weights.hub.sketch import sketch


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("RTX-3090", "rtx3090"),
        ("NVIDIA GeForce RTX 3090 Ti", "rtx3090ti"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "rtx4070tisuper"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtxpro6000"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA GB10", "dgxspark"),
        ("AMD Radeon RX 7900 XTX", "rx7900xtx"),
        ("Radeon 8060S Graphics", "strixhalo"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA H100 PCIe", None),
        ("AMD Radeon Graphics", None),
    ],
)
def test_a_card_is_known_by_its_drivers_name(name, key):
    assert find_card(name) is CARDS.get(key)


def test_every_card_can_be_assumed():
    for key, card in CARDS.items():
        (gpu,) = assume([f"cuda:0={key}"]).gpus
        assert (find_card(gpu.name), gpu.free) == (card, card.memory)
        assert gpu.unified == (key in ("dgxspark", "strixhalo"))


@pytest.mark.parametrize(
    ("integrated", "hip", "driver_gib", "available_gib", "free_gib"),
    [
        (True, None, 12, 116, 116),
        (True, None, 12, 200, 122),
        (True, None, 0, 116, 0),  # no context could be opened
        (False, None, 12, 116, 12),
        (True, "7.2", 62, 116, 62),  # the GTT limit is real
    ],
)
def test_the_page_cache_is_free_memory_on_a_dgx_spark(
    monkeypatch, integrated, hip, driver_gib, available_gib, free_gib
):
    properties = SimpleNamespace(
        name="NVIDIA GB10",
        is_integrated=integrated,
        major=12,
        minor=1,
        gcnArchName="gfx1151",
        total_memory=122 * GIB,
    )
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (driver_gib * GIB, 122 * GIB))
    monkeypatch.setattr("finback.hardware.host.available_bytes", lambda: available_gib * GIB)
    hardware = probe()
    assert hardware.gpus[0].free == free_gib * GIB
    if free_gib > 100:
        assert plan(sketch("q2"), hardware, Options()).mode == "monolithic"


def test_a_disk_is_timed_only_by_a_file_that_lies_on_it(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "SECONDS", 0.01)
    file = tmp_path / "model"
    assert disk.read_bandwidth(file) is None
    file.write_bytes(b"short")
    assert disk.read_bandwidth(file) is None
    with file.open("r+b") as hollow:
        hollow.truncate(GIB)
    assert disk.read_bandwidth(file) is None
    file.write_bytes(b"\1" * 17 * MIB)
    if (rate := disk.read_bandwidth(file)) is None:
        pytest.skip("this file system refuses direct reads")
    assert 1e5 < rate < 1e12
