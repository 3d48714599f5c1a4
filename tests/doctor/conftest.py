import pytest

from finback.weights.synth import Preset, write_synthetic

# The smallest that has each kind of layer, and that the kernels and the q2 mix allow.
TINY = Preset(
    layers=4, hidden_size=256, vocab=512, heads=1, q_rank=128, out_rank=128, out_groups=1,
    experts=8, expert_size=256, index_heads=2, index_top_k=16,
)  # fmt: skip


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "tiny.gguf"
    write_synthetic(path, TINY)
    return path


@pytest.fixture(autouse=True)
def no_card_records(tmp_path, monkeypatch):
    """Here loads do check their cards, but each test starts with a cache folder of its own."""
    monkeypatch.setattr("finback.doctor.card_record.cache_folder", lambda: tmp_path / "cache")
