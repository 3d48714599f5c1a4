"""Fixtures and settings for every test. Needs only pytest, torch, numpy, hypothesis and gguf."""

import gc
import os
from pathlib import Path

import hypothesis
import pytest
import torch

from finback.core.collector import COLLECTOR_PAUSED
from finback.ops.reference.blocks import Decoder
from finback.weights.synth import write_synthetic
from finback.weights.synth.drafters import write_synthetic_drafter

SHARED = Path(__file__).resolve().parents[2] / "shared"
HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    # Triton reads this when `triton.language` is first imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=1, help="games that tests/system plays")
    parser.addoption(
        "--sample", action="store_true", help="compile few variants of each kernel, for any GPU"
    )


def pytest_configure(config):
    if HAS_GPU:
        from support.compile_once import take_turns

        monkeypatch = pytest.MonkeyPatch()
        take_turns(monkeypatch)
        config.add_cleanup(monkeypatch.undo)


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """What the test files import lasts the whole run, so the garbage collector may pass it over."""
    with COLLECTOR_PAUSED:
        collected = yield
        gc.freeze()
    session.config.add_cleanup(gc.unfreeze)  # or Triton reports its own objects as leaks
    return collected


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def meta_default_device():
    """An allocation that does not name its device gets no storage, and so fails its test."""
    with torch.device("meta"):
        yield


@pytest.fixture(autouse=True)
def no_default_expert_profile(monkeypatch):
    """A hybrid stage would otherwise start from the user's own profile, and write to it."""
    monkeypatch.setattr("finback.stage.assemble.default_profile", lambda: None)


@pytest.fixture(autouse=True)
def no_card_records(monkeypatch):
    """A load on a GPU would otherwise check its kernels, and take the user's tuned settings."""
    monkeypatch.setattr("finback.doctor.card_record.Card.of", lambda device: None)


@pytest.fixture
def decode_once(monkeypatch):
    """Remembers decoded weights, which would otherwise take most of a short reference step."""
    decode, decoded = Decoder.decode, {}

    def remembered(self, format, rows):
        key = (rows.data_ptr(), rows.shape)
        if key not in decoded:
            decoded[key] = (decode(self, format, rows), rows)  # so the address is not reused
        return decoded[key][0]

    monkeypatch.setattr(Decoder, "decode", remembered)


def synthesize_mini(tmp_path_factory, mix):
    path = tmp_path_factory.mktemp("models") / f"mini-{mix}.gguf"
    write_synthetic(path, "mini", mix)
    return path


@pytest.fixture(scope="session")
def mini_q2(tmp_path_factory):
    return synthesize_mini(tmp_path_factory, "q2")


@pytest.fixture(scope="session")
def mini_q4(tmp_path_factory):
    return synthesize_mini(tmp_path_factory, "q4")


@pytest.fixture(scope="session")
def v41_mini(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "v41-mini.gguf"
    write_synthetic(path, "v41-mini")
    return path


@pytest.fixture(scope="session")
def v41_tiny(tmp_path_factory):
    from support.scripts import write_v41_model

    return write_v41_model(tmp_path_factory.mktemp("models") / "v41-tiny.gguf")


@pytest.fixture(scope="session")
def slice_q2(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "slice-q2.gguf"
    write_synthetic(path, "slice")
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def mini_drafters(tmp_path_factory):
    paths = {kind: tmp_path_factory.mktemp("models") / f"{kind}.gguf" for kind in ("mtp", "dspark")}
    for kind, path in paths.items():
        write_synthetic_drafter(path, "mini", kind)
    return paths


def outside_data(folder):
    if not folder.is_dir():
        pytest.skip(f"needs outside test data in {folder}")
    return folder


@pytest.fixture(scope="session")
def vectors():
    """Prompts, token ids and samples of the real weights, which are not ours to distribute."""
    return outside_data(SHARED / "vectors")


@pytest.fixture(scope="session")
def listings():
    """The metadata and tensor tables of the published model files."""
    return outside_data(SHARED / "spec" / "headers")
