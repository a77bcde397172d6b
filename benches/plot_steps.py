"""Draws a step's time against its tokens, from the prefill rows of `portfire bench --json`.

python benches/plot_steps.py benches/steps.json docs/steps.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot


def main(results: str, picture: str) -> None:
    rows = [row for row in json.loads(Path(results).read_text()) if row["test"] == "prefill"]
    tokens = [row["tokens"] for row in rows]
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    axes.loglog(tokens, [1000 * row["tokens"] / row["tokens_per_second"] for row in rows], "o-")
    axes.set(title=f"{rows[0]['model']}, {rows[0]['card']}", xlabel="Tokens", ylabel="Milliseconds")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.savefig(picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
