"""Several API keys: their file, their names, and reading them again."""

import json
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from finback.core.errors import OptionError
from finback.server.keys import Keys
from support.serving import Clients
from support.waiting import PATIENCE


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("k1\n", {"k1": "key-1"}),
        ("  #k1=  \n\n", {"#k1=": "key-1"}),
        ("k1\nk2\n", {"k1": "key-1", "k2": "key-2"}),
        (
            "# staff\nann k1\n\n\tbob\tk#2  # until May\n#eve k3\n",
            {"k1": "ann", "k#2": "bob", "k3": None, "ann": None},
        ),
        ("ann: k1\nbob = k2=", {"k1": "ann", "k2=": "bob"}),
        ("zoë@example.com k1\nzoë@example.com k2", dict.fromkeys(("k1", "k2"), "zoë@example.com")),
    ],
)
def test_a_file_names_its_keys(text, names):
    keys = Keys(read_file=lambda: text)
    assert {key: keys.name_of(["", key]) for key in names} == names


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not empty"),
        ("# nobody yet\n", "holds no key"),
        ("ann sesame\nbob\n", "line 2 of --api-key-file differs"),
        ("ann sesame\nbob sesame\n", "line 2 of --api-key-file already has another name"),
        ("ann open sesame", "a name and a key on line 1"),
        ("sesame #mine", "a name and a key on line 1"),
        ("ann =\nbob sesame", "a name and a key on line 1"),
        ("ann sesameé", "printable ASCII"),
        ("key-1 sesame", "not key-N"),
        ('a"b sesame', "The name on line 1"),
    ],
)
def test_a_bad_file_is_refused_without_quoting_it(text, cause):
    with pytest.raises(OptionError, match=cause) as refused:
        Keys(read_file=lambda: text)
    assert "sesame" not in str(refused.value)


@pytest.mark.parametrize("leftover", ["ann", "#sesame", "#"])
def test_what_is_left_of_a_removed_key_does_not_become_one(leftover):
    texts = iter(["ann sesame", leftover])
    keys = Keys(read_file=lambda: next(texts))
    with pytest.raises(OptionError):
        keys.reload()


def test_a_made_up_name_never_passes_to_another_key():
    versions = iter(["k1\nk2", "k2\nk3"])
    keys = Keys(read_file=lambda: next(versions))
    keys.reload()
    assert [keys.name_of([key]) for key in ("k1", "k2", "k3")] == [None, "key-2", "key-3"]


def test_sighup_reads_the_file_again_and_a_bad_one_changes_nothing(tmp_path):
    """The log is JSON here, so that every line of a whole run is checked to be so."""
    (path := tmp_path / "keys").write_bytes("ann first\r\nbob second\r\n".encode("utf-8-sig"))
    flags = ["--api-key-file", path, "--log-format", "json", "--alias", "house"]
    command = [sys.executable, "-m", "support.stepped_server", *flags]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[1], text=True, stderr=subprocess.PIPE
    ) as process:
        log = []

        def logged(words):
            for line in process.stderr:
                log.append(json.loads(line))
                if words in log[-1]["message"]:
                    return log[-1]
            pytest.fail(f"The server ended: {log}")

        def admitted():
            return [
                key
                for key in ("first", "second", "third", "")
                if clients.http.post(
                    "/tokenize", json={"prompt": "a"}, headers={"x-api-key": key}
                ).is_success
            ]

        try:
            url = logged("Serving house at")["message"].split()[-1]
            with closing(Clients(url)) as clients:
                assert admitted() == ["first", "second"]
                path.write_text("bob second\neve third\n")
                process.send_signal(signal.SIGHUP)
                logged("Read the keys again")
                assert admitted() == ["second", "third"]
                for spoil in (lambda: path.write_text(""), path.unlink):
                    spoil()
                    process.send_signal(signal.SIGHUP)
                    assert logged("the keys stay as they were")["level"] == "warning"
                    assert admitted() == ["second", "third"]
            process.terminate()
            log += map(json.loads, process.stderr)
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
    assert {line["key"] for line in log if line.get("status") == 200} == {"ann", "bob", "eve"}
    assert {line["reason"] for line in log if line.get("status") == 401} == {"invalid_api_key"}
    assert "third" not in str(log)
