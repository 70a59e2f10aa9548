"""Draw the ratios in the JSON file that compare.py or graphs.py wrote."""

import argparse
import json
from pathlib import Path

from harness import compute_speedup
from matplotlib import pyplot
from tables import select_median_pass


def draw_chart(output, path):
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cynn"})
    count = len(output["tables"])
    figure, (panels,) = pyplot.subplots(
        1, count, figsize=(3 * count, 2.9), sharey=True, squeeze=False, layout="constrained"
    )
    for panel, (title, results) in zip(panels, output["tables"].items(), strict=True):
        ratios = [compute_speedup(select_median_pass(passes)) for passes in results.values()]
        panel.bar_label(panel.barh(list(results), ratios), fmt="%.1fx", padding=2)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(
            title=title, xticks=[1], xticklabels=["fastest peer"], xlim=(0, 1.2 * max(1, *ratios))
        )
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    draw_chart(json.loads(options.json.read_text()), options.chart)
