"""Draw speed against depth from the lines that `long_context.py` printed.

    python benchmarks/plot_depth.py depth.jsonl docs/depth.svg --others

Needs matplotlib.
"""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

PANELS = {"prefill_tok_s": "Prefill, up to this depth", "decode_tok_s": "Decode, one stream"}

# On the `flash` preset and an H200; docs/performance.md has their versions and commands.
OTHERS_DEPTHS = (2048, 8192, 32768)
OTHERS = {
    "llama.cpp": {"prefill_tok_s": (2390, 2130, 2080), "decode_tok_s": (69, 67, 64)},
    "ds4": {"prefill_tok_s": (1380, 1740, 1640), "decode_tok_s": (61, 42, 39)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lines", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--others", "--peers", action="store_true", help="for `flash` on an H200")
    args = parser.parse_args()

    results = [json.loads(line) for line in args.lines.read_text().splitlines() if line[:1] == "{"]
    setup = next(result for result in results if result["kind"] == "setup")
    runs = [result for result in results if result["kind"] == "speed"]
    depths = [run["depth"] for run in runs]

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    figure.suptitle(f"{setup['model']} on {setup['device']}", parse_math=False)
    for axes, (key, title) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        rates = [run[key] for run in runs]
        axes.plot(depths, rates, marker="o", label="finback")
        for name, figures in OTHERS.items() if args.others else ():
            axes.plot(OTHERS_DEPTHS, figures[key], marker="o", label=name)
        axes.set_xscale("log", base=2)
        axes.set_xticks(depths, [f"{d // 1024}K" if d % 1024 == 0 else str(d) for d in depths])
        axes.set(title=title, xlabel="depth in tokens", ylabel="tokens/s")
        axes.set_ylim(0, 1.1 * max(rates))
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    with rc_context({"svg.fonttype": "none"}):  # text stays text, and the file small
        figure.savefig(args.picture)


if __name__ == "__main__":
    main()
