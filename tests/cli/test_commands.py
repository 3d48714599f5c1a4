"""What the commands ask of the model and print, over scripted tokens."""

import io
from importlib import metadata

import pytest

import finback
from finback.cli import terminal_chat
from finback.cli.main import main
from support.scripted import scripted_model
from support.vocabularies import small_vocabulary


class Session:
    def __init__(self, monkeypatch, capsys, cache=False):
        self.model, self.stage = scripted_model(small_vocabulary(), ctx=700, cache=cache)
        self._monkeypatch, self._capsys = monkeypatch, capsys
        monkeypatch.setattr(finback, "load", self._load)

    def _load(self, path, *, progress, **options):
        self.loaded = path, options
        return self.model

    def run(self, *argv, says="", stdin=b"", status=0):
        self.stage.script = self.model.tokenizer.encode(says, markers=True)
        self._monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        assert main(argv) == status
        return self._capsys.readouterr()

    @property
    def prompts(self):
        return [self.model.tokenizer.decode(served.prompt) for served in self.stage.served]


@pytest.fixture
def session(monkeypatch, capsys):
    session = Session(monkeypatch, capsys)
    with session.model:
        yield session


def test_run_puts_only_the_answer_on_stdout(session):
    out, err = session.run("run", "m.gguf", "-p", "Hi", says="Let me see.</think>Hello.")
    assert out == "Hello.\n"
    assert "Let me see.\n" in err
    assert "answer: 18 tokens" in err


def test_the_timings_of_a_chat_count_cached_tokens(monkeypatch, capsys):
    session = Session(monkeypatch, capsys, cache=True)
    _, err = session.run("chat", "m.gguf", "--no-think", stdin=b"a" * 300 + b"\nb\n", says="Yes.")
    first, second = (line for line in err.splitlines() if line.startswith("prompt:"))
    assert first.startswith("prompt: 304 tokens in ")
    assert second.startswith("prompt: 313 tokens (256 cached) in ")


def test_flags_reach_the_model_in_any_spelling(session):
    flags = "-m m.gguf --max-ctx 512 --prefill-chunk 64 --gpu-devices 1,0 --max-streams 2"
    flags += " --target-layer-split 2,1 --gpu-vram 24,auto --host-ram 48 --pinned-ram 0"
    flags += " --expert-profile hot --cold-experts cpu"
    flags += " --layers 0:2 --listen localhost 9 --workers 2 --target-shard-ipc-bin rocm"
    flags += " --secret-file key --worker-grace 5 --dist-activation-bits 16"
    flags += " --temp 0.5 --top-k 4 --top-p 0.9 --min-p 0.1 --seed 3 --no-think --system Brief."
    session.run("run", *flags.split(), stdin="\ufeffÇa va?".encode())
    sizes = {"ctx": 512, "chunk": 64, "max_streams": 2}
    places = {"devices": "cuda:1,cuda:0", "split": "2,1", "backend": None, "expert_profile": "hot"}
    budgets = {"gpu_vram": "24,auto", "host_ram": "48", "pinned_ram": "0", "cold_experts": "cpu"}
    cluster = {
        "layers": "0:2",
        "listen": ["localhost", "9"],
        "workers": 2,
        "spawn_worker": ["rocm"],
    }
    cluster |= {"secret_file": "key", "worker_grace": 5, "dist_activation_bits": 16}
    unnamed = dict.fromkeys(["kv_ram", "kv_disk_dir", "kv_disk_space_mb", "speculation", "draft"])
    unnamed |= {"pool_tokens": None, "tensor_parallel": None, "replan": False}
    unnamed |= {"prefix_cache": True, "graphs": True, "kernel_check": True}
    assert session.loaded == ("m.gguf", sizes | places | budgets | cluster | unnamed)
    assert session.prompts[0].endswith("Brief.<｜User｜>Ça va?<｜Assistant｜></think>")
    sampling = session.stage.served[0].sampling
    assert (sampling.temperature, sampling.top_k, sampling.seed) == (0.5, 4, 3)
    assert (sampling.top_p, sampling.min_p) == (0.9, 0.1)


def test_a_limit_reached_while_thinking_is_explained(session):
    out, err = session.run("run", "m.gguf", "-p", "Hi", "-n", "3", says="Let me see.")
    assert out.strip() == ""
    assert "still thinking. Raise -n or pass --no-think" in err


def test_the_models_text_cannot_drive_the_terminal(session):
    text = "\x1b]0;title\x07\x9b2J\r[bold]a[/red] :smile:\tb"
    spelled = "\\x1b]0;title\\x07\\x9b2J\\r[bold]a[/red] :smile:"
    out, err = session.run("run", "m.gguf", "-p", "Hi", says=f"{text}</think>{text}")
    assert out == f"{spelled}\tb\n"
    assert spelled in err


def test_chat_remembers_turns_until_cleared_and_survives_a_long_one(session):
    lines = b"one\n\n" + b"x" * 800 + b"\ntwo\n/clear\nthree\n/exit\nfour\n"
    out, err = session.run("chat", "m.gguf", "--no-think", says="Yes.", stdin=lines)
    assert out == "Yes.\n" * 3
    assert "maximum context length is 700" in err
    assert [prompt.count("<｜User｜>") for prompt in session.prompts] == [1, 2, 1]
    assert "one<｜Assistant｜></think>Yes." in session.prompts[1]


def test_ctrl_c_in_a_chat_stops_only_that_answer(session, monkeypatch):
    shown = []

    def interrupt_once(text):
        shown.append(text)
        if len(shown) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(terminal_chat, "show", interrupt_once)
    session.run("chat", "m.gguf", "--no-think", says="Yes.", stdin=b"one\ntwo\n")
    assert "".join(shown) == "YYes.\n"
    assert "one" not in session.prompts[1]


def test_bench_asks_for_enough_slots_and_prints_a_line_for_each_run(session):
    out, _ = session.run("bench", "m.gguf", "--depth", "8,16", "--streams", "1,2")
    assert (session.loaded[1]["max_streams"], session.loaded[1]["ctx"]) == (2, None)
    lines = [line.split()[:2] for line in out.splitlines()[-4:]]
    assert lines == [["8", "1"], ["8", "2"], ["16", "1"], ["16", "2"]]


@pytest.mark.parametrize(
    ("argv", "stdin", "seen"),
    [
        (["run"], "\ufeffÇa\r\nva?".encode(), "Ça\nva?"),
        (["run"], "Ça\r\nva?".encode("utf-16"), "Ça\nva?"),
        (["run", "-p", "\ufeffÇa\r\nva?", "--system", "\ufeffA\r\nB"], b"", "Ça\nva?"),
        (["chat"], "\ufeffÇa va?\r\n".encode(), "Ça va?"),
    ],
)
def test_prompts_saved_on_windows_read_the_same(session, argv, stdin, seen):
    session.run(*argv, "-m", "m.gguf", stdin=stdin, says="</think>Oui.")
    (prompt,) = session.prompts
    assert f"<｜User｜>{seen}<｜Assistant｜>" in prompt
    assert not {"\ufeff", "\r"} & set(prompt)


def test_the_version_needs_no_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"{metadata.version('finback')}\n"


def test_a_mistyped_command_is_not_sent_to_the_model(session):
    _, err = session.run("chat", "m.gguf", "--no-think", stdin=b"/claer\n/etc/hosts?\n", says="No.")
    assert "no command /claer" in err
    (prompt,) = session.prompts
    assert "/etc/hosts?" in prompt


@pytest.mark.parametrize("lines", [b"caf\xe9\ntwo\n", "one\n".encode("utf-16")])
def test_a_piped_chat_stops_at_a_line_that_it_cannot_read(session, lines):
    _, err = session.run("chat", "m.gguf", stdin=lines, status=1)
    assert "finback: A line on stdin is not UTF-8" in err
    assert not session.prompts
