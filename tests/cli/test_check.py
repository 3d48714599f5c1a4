"""`finback check` on sound and damaged models, and with answers recorded from the demo model."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import finback
from finback.chat.prompt import encode_chat
from finback.cli.inputs import file_text
from finback.cli.main import main
from finback.evaluation.recorded import read_cases
from finback.weights.checkpoint import DEMO_PATH, open_checkpoint
from support.gguf_files import listing, pack, write_hollow
from support.layouts import random_model, write_gguf, write_official
from support.vocabularies import real_vocabulary

CPU = ("--devices", "cpu", "--ctx", "512")


@pytest.fixture
def check(capsys):
    def run(*argv, status):
        assert main(["check", *map(str, argv)]) == status
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def recorded():
    records = []
    with finback.load("demo", devices=["cpu"], ctx=512) as model:
        for prompt, most in [("What is the capital of France?", 64), ("Who are you?", 5)]:
            asked = [{"role": "user", "content": prompt}]
            tokens = encode_chat(model.tokenizer, asked, thinking=False).tokens
            generation = model.submit(tokens, max_tokens=most, temperature=0)
            ids = [token.id for token in generation]
            records.append(
                {
                    "id": f"case_{len(records)}",
                    "prompt": prompt,
                    "prompt_tokens": len(tokens),
                    "text": model.tokenizer.decode(ids),
                    "token_ids": ids,
                    "finish_reason": generation.finish_reason,
                }
            )
    assert [record["finish_reason"] for record in records] == ["stop", "length"]
    return records


def write_answers(folder, records, encoding="utf-8", end="\n"):
    path = folder / "réponses 1.jsonl"
    path.write_bytes("".join(json.dumps(each) + end for each in records).encode(encoding))
    return path


def test_a_sound_model_is_described_without_torch(mini_q2):
    program = (
        "import sys; from finback.cli.main import main; status = main(sys.argv[1:]);"
        "assert 'torch' not in sys.modules; sys.exit(status)"
    )
    command = [sys.executable, "-c", program, "check", mini_q2]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    for fact in (
        "mini-q2",
        "6; width 512",
        "6 of 16",
        "routed  IQ2_XXS 6.2 MiB, Q2_K 3.9",
        "\nok ",
    ):
        assert fact in result.stdout
    assert "Checking weights" in result.stderr


def test_each_damaged_tensor_is_named(check, tmp_path):
    path = Path(shutil.copy(DEMO_PATH, tmp_path))
    tensors = open_checkpoint(path).tensors
    names = ("blk.0.ffn_gate_tid2eid.weight", "blk.1.ffn_down_exps.weight", "output_norm.weight")
    with path.open("r+b") as file:
        for name in names:
            file.seek(tensors[name].offset + tensors[name].nbytes - 300)
            file.write(b"\xff" * 300)
    out, err = check(path, status=1)
    faults = [line for line in out.splitlines() if line.startswith("FAULT")]
    assert [line.partition(f"{path}: tensor ")[2].split()[0] for line in faults] == list(names)
    assert "\nok " not in out
    assert f"damaged, in 3 of its {len(tensors)} tensors" in err


def test_a_range_of_the_layers_is_said_to_be_one_and_must_be_whole(check, tmp_path):
    metadata, tensors = listing()
    held = {name: each for name, each in tensors.items() if name.startswith(("blk.4", "blk.5"))}
    out, _ = check(write_hollow(tmp_path / "m.gguf", metadata, pack(held)), status=1)
    assert "holds only 4:5" in out
    assert out.count("is all zeros") == 6
    for lost in ("blk.4.attn_sinks.weight", "output.weight"):
        rest = {name: each for name, each in tensors.items() if name != lost}
        path = write_hollow(tmp_path / "m.gguf", metadata, pack(rest))
        assert f"{lost} is missing" in check(path, status=1).err


def test_a_folder_that_lacks_its_later_shards_is_not_taken_for_a_layer_range(check, tmp_path):
    for shard in sorted(write_official(tmp_path, random_model()).glob("*.safetensors"))[3:]:
        shard.unlink()
    assert "00004-of-00006.safetensors: the file does not exist" in check(tmp_path, status=1).err


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("layers.0.attn.wq_b.scale", "attn_q_b.weight has a NaN or infinite FP8 scale"),
        ("layers.0.attn.wq_b.weight", "attn_q_b.weight has a NaN or infinite FP8 value"),
        ("layers.0.ffn.experts.5.w2.scale", "MXFP4 scale in expert 5, row 127"),
    ],
)
def test_nan_in_safetensors_is_found_and_gives_no_answer(check, tmp_path, capsys, name, fault):
    model = random_model()
    model.stored[name][1][-1, -1] = 0xFF
    assert fault in check(write_official(tmp_path, model), status=1).out
    assert main(["run", str(tmp_path), "-p", "Hello", "-n", "1", "--no-think", *CPU]) == 1
    out, err = capsys.readouterr()
    assert (out, "NaN or infinite" in err) == ("", True)


def test_a_nan_scale_is_found_in_a_type_that_has_no_kernel(check, tmp_path):
    name = "blk.1.attn_q_a.weight"
    path = write_gguf(tmp_path / "m.gguf", random_model(), lambda n: "Q4_0" if n == name else "F32")
    with path.open("r+b") as file:
        file.seek(next(open_checkpoint(path).tensors[name].stored(0, 1)).offset)
        file.write(b"\xff\xff")
    assert f"{name} has a NaN" in check(path, status=1).out


def test_a_model_agrees_with_its_own_answers(check, recorded, tmp_path):
    path = write_answers(tmp_path, recorded)
    out, _ = check("demo", "--answers", path, "--min-agreement", 100, "--chunk", 16, *CPU, status=0)
    total = sum(len(record["token_ids"]) for record in recorded) + 1  # and one end of sequence
    assert f"agreement 100.0%: {total} of {total} tokens, and 2 of 2 answers" in out


def test_a_changed_token_is_one_disagreement(check, recorded, tmp_path):
    *kept, last = recorded[1]["token_ids"]
    changed = {"prompt": recorded[1]["prompt"], "token_ids": [*kept, last + 1]}
    path = write_answers(tmp_path, [changed])
    out, err = check("demo", "--answers", path, "--min-agreement", 81, *CPU, status=1)
    assert "'line 1' at 1 of 5 tokens, first at 4" in out
    assert "agreement 80.0%: 4 of 5 tokens, and 0 of 1 answers" in out
    assert "below 81%" in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_answers_saved_on_windows_read_the_same(recorded, tmp_path, encoding):
    vocabulary = open_checkpoint("demo").vocabulary

    def cases(*form):
        name = str(write_answers(tmp_path, recorded, *form))
        return read_cases(name, file_text("--answers", name, 2**20), vocabulary)

    assert cases(encoding, "\r\n\r\n") == cases()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt": None}, "is not an answer: prompt"),
        ({"token_ids": [1.5]}, "is not an answer: token_ids"),
        ({"finish_reason": "STOP"}, "is not an answer: finish_reason"),
        ({"token_ids": [10**6]}, "ids outside 0 to"),
        ({"token_ids": [], "text": ""}, "no tokens"),
        ({"prompt_tokens": 1}, "recorded as 1 tokens"),
        ({"text": "Another."}, "do not spell its text"),
    ],
)
def test_a_bad_answer_is_refused_by_its_line(check, recorded, tmp_path, change, cause):
    path = write_answers(tmp_path, [recorded[0], recorded[1] | change])
    out, err = check("demo", "--answers", path, status=1)
    assert f"Line 2 of {path}" in err
    assert cause in err
    assert not out  # before any weights were read


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"\n", "no answers"),
        (b"{", "Invalid JSON"),
        (b"\xe9!", "not UTF-8"),
    ],
)
def test_a_file_that_holds_no_answers_is_refused(check, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a").write_bytes(content)
    assert cause in check("demo", "--answers", tmp_path / "a", status=1).err


def test_deepseeks_recorded_answers_parse_and_render(vectors):
    """Reading checks each prompt's billed length, and that each answer's ids spell its text."""
    path = vectors / "official-api/continuations-0731.jsonl"
    cases = read_cases(str(path), path.read_text("utf-8"), real_vocabulary())
    assert len(cases) == 100
    assert sum(case.answer[-1] == 1 for case in cases) == path.read_text().count('"stop"')
