"""Command lines that were written for ds4 or lucebox, and flags that nobody knows."""

import json
import shlex
from pathlib import Path

import pytest

from finback.cli.dispatch import build_parser
from finback.cli.foreign_flags import COUNTERPARTS
from finback.cli.main import main

ROOT = Path(__file__).parents[2]


def parsed(line):
    return vars(build_parser().parse_args(shlex.split(line)))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("run -c 512 demo --tokens 9 --nothink", "run demo --ctx 512 -n 9 --no-think"),
        ("run demo --tokens=9 -sys 'Be brief' -p=-c", "run demo -n9 --system 'Be brief' -p-c"),
        ("chat --think-max demo", "chat demo --effort max"),
        ("chat --think -m demo --seed -1", "chat -mdemo --effort high --seed=-1"),
        ("serve --batched-session 4 --cors demo", "serve demo --max-streams 4 --cors-origin *"),
        ("serve --cuda demo", "serve demo --devices cuda:0"),
        ("serve --backend rocm demo", "serve demo --devices hip:0"),
        ("worker --cpu demo", "worker demo --devices cpu"),
        ("plan demo --cuda --gpu-devices 1,0", "plan demo --devices cuda:1,cuda:0"),
        ("plan demo --cuda --gpu-vram 8,9", "plan demo --devices cuda:0,cuda:1 --gpu-vram 8,9"),
        (
            "serve demo --cuda --cuda-tensor-parallel --gpu-devices 0,2,1,3 --gpu-vram 5,7,6,8",
            "serve demo --tensor-parallel 2 --gpu-devices 0,1,2,3 --gpu-vram 5,6,7,8",
        ),
        (
            "serve demo --cuda --cuda-tensor-parallel --gpu-vram auto",
            "serve demo --tensor-parallel 2 --gpu-devices 0,1 --gpu-vram auto",
        ),
        ("serve demo --dspark --mtp-model d.gguf", "serve demo --draft d.gguf"),
        (
            "serve demo --max-concurrency 2 --no-draft",
            "serve demo --max-streams 2 --no-speculation",
        ),
        ("serve demo --kv-cache-budget 64", "serve demo --kv-disk-space-mb 64"),
        ("run -p '--why not?' -- -c", "run --prompt='--why not?' -- -c"),
    ],
)
def test_a_flag_with_an_exact_counterpart_works(theirs, ours):
    assert parsed(theirs) == parsed(ours)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("serve --bogus 512", "arguments: --bogus."),
        ("serve --bogus demo", "arguments: --bogus."),
        ("serve -m demo --bogus 512 --other=1", "arguments: --bogus --other."),
        ("serve --threads 8 demo", "--threads is ds4's: set OMP_NUM_THREADS"),
        ("serve --prefix-cache-slots 8 demo", "--prefix-cache-slots is lucebox's: use --kv-ram"),
        ("serve demo --dspark", "name the drafter with --draft"),
        ("serve demo --max-stream 2", "Did you mean --max-streams?"),
        ("serve -mg 0", "arguments: -mg."),
        ("serve -model demo", "Did you mean --model?"),
        ("run demo -ngl 99", "arguments: -ngl."),
        ("run demo --think-max=1", "--think-max takes no value"),
        ("plan demo --nothink", "Our --nothink is --no-think, which `finback plan` does not take"),
        ("plan demo --cpu --gpu-devices 0", "--cpu: not allowed with"),
        ("plan demo --cuda --cpu", "--cpu: not allowed with"),
        ("pull --bogus q2", "arguments: --bogus."),
        ("-m demo", "must come before -m"),
    ],
)
def test_any_other_flag_is_named_and_never_taken_for_the_model(capsys, line, said):
    with pytest.raises(SystemExit, match="2"):
        main(shlex.split(line))
    assert said in capsys.readouterr().err


def test_a_reported_line_of_ds4s_server_is_obeyed_or_refused_by_name(capsys):
    case = json.loads((ROOT / "tests/data/reports/ds4-command-line.json").read_text("utf-8"))
    try:
        args = build_parser().parse_args(case["command"])
    except SystemExit:
        said = capsys.readouterr().err
        assert any(flag in said for flag in case["expect"]["error_names"])
    else:
        assert (args.model, args.model_flag, args.max_tokens) == (None, "demo", 512)


def test_the_docs_list_every_counterpart():
    page = (ROOT / "docs" / "migrating.md").read_text("utf-8")
    assert [flag for flag in COUNTERPARTS if f"`{flag}" not in page] == []
