"""Files that release 0.1 left on users' disks, and the digests by which they are found."""

import shutil

import pytest

import finback
from finback.stage.offload.profile import read_profile
from finback.weights.checkpoint import open_checkpoint
from finback.weights.drafters.opening import with_drafter
from finback.weights.identity import drafter_identity, layer_identity, part_identities
from release.pins import DATA, assert_kept, command

QUESTION = f"Remember the word otter. {'We like the old house. ' * 22}What was the word?"


@pytest.fixture(scope="module")
def synthetic(tmp_path_factory):
    """Made with the default mix and seed, so the digests pin those too."""
    folder = tmp_path_factory.mktemp("synthetic")
    assert command("synth", "mini", folder / "mini.gguf") == 0
    for kind in ("mtp", "dspark"):
        assert command("synth", "mini", folder / f"{kind}.gguf", "--drafter", kind) == 0
    return folder


def ask(folder, backend):
    options = {"devices": ["cpu"], "ctx": 512, "backend": backend, "kv_disk_dir": folder}
    with finback.load("demo", **options) as model:
        messages = [{"role": "user", "content": QUESTION}]
        stream = model.chat(messages, thinking=False, temperature=0, max_tokens=20)
        return finback.Reply.join(stream).content, stream.generation.cached_tokens


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_cache_folder_is_reused(backend, tmp_path, decode_once):
    folder = shutil.copytree(DATA / "cache", tmp_path / "cache")
    assert ask(folder, backend) == ("The word was otter.", 128)


@pytest.mark.long
def test_the_names_of_cache_files_under_other_options(synthetic, tmp_path, decode_once):
    """A name starts with the format and the key, which these options change."""
    facts = []
    for name, model, options in [
        ("demo without roundings", "demo", {"roundings": False}),
        ("mini with mtp", synthetic / "mini.gguf", {"draft": synthetic / "mtp.gguf"}),
        ("mini with dspark", synthetic / "mini.gguf", {"draft": synthetic / "dspark.gguf"}),
    ]:
        options |= {"devices": ["cpu"], "backend": "reference", "kv_disk_dir": tmp_path / name}
        with finback.load(model, ctx=256, **options) as loaded:
            list(loaded.submit(range(10, 140), max_tokens=1))
        for path in (tmp_path / name).iterdir():
            facts.append(f"{name}: {path.name.rpartition('-')[0]}")
    assert_kept("cache-names", facts)


def test_the_identities_of_models_and_drafters(synthetic):
    demo, mini = open_checkpoint("demo"), open_checkpoint(synthetic / "mini.gguf")
    facts = [f"demo, {part}: {digest}" for part, digest in part_identities(demo).items()]
    facts += [f"mini, {part}: {digest}" for part, digest in part_identities(mini).items()]
    for kind in ("mtp", "dspark"):
        drafter = with_drafter(mini, synthetic / f"{kind}.gguf").drafter
        facts.append(f"{kind}: {drafter_identity(drafter)}")
    assert_kept("identities", facts)


def test_an_expert_profile_gives_each_layer_its_counts(synthetic, tmp_path):
    """Only a GPU reads the counts for a user, so this goes beneath `load`."""
    path, mini = tmp_path / "hot.json", open_checkpoint(synthetic / "mini.gguf")
    shutil.copy(DATA / "expert-profile.json", path)
    finback.load("demo", devices=["cpu"], ctx=256, expert_profile=path).close()
    counts = read_profile(path)
    for layer in range(6):
        assert counts[layer_identity(mini, layer)] == [100 * layer + n for n in range(16)]
