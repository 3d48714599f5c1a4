"""`finback plan` says where the model fits twice."""

import json

import pytest

from finback.cli.main import main

PAIRS = [[f"cuda:{n}", f"cuda:{n + 1}"] for n in range(0, 8, 2)]


def planned(capsys, cards, *flags):
    assumed = [word for card in cards for word in ("--assume", card)]
    assert main(["plan", "q2", *assumed, *flags]) == 0
    return capsys.readouterr().out


def alike(count, card, node=""):
    return [f"{node}cuda:{n}={card}" for n in range(count)]


@pytest.mark.parametrize(
    ("cards", "flags", "expected"),
    [
        (alike(1, "h200"), [], []),
        (alike(2, "h200"), [], [["cuda:0"], ["cuda:1"]]),
        (alike(2, "h200"), ["--gpu-vram", "139,60"], []),
        (alike(3, "h200"), ["--devices", "cuda:2,cuda:0"], [["cuda:2"], ["cuda:0"]]),
        (alike(3, "h100"), [], []),
        (alike(8, "h100"), [], PAIRS),
        (alike(1, "h200") + alike(2, "h100", "b/"), [], [["cuda:0"], ["b/cuda:0", "b/cuda:1"]]),
    ],
)
def test_replicas_are_groups_that_hold_the_model_whole(capsys, cards, flags, expected):
    assert json.loads(planned(capsys, cards, "--json", *flags))["replicas"] == expected


def test_the_report_names_each_replicas_devices(capsys):
    text = " ".join(planned(capsys, alike(4, "h100")).split())
    assert "The model fits twice: on cuda:0,cuda:1 and on cuda:2,cuda:3." in text
    assert "fits twice" not in planned(capsys, alike(2, "h100"))
