"""Draws a benchmark as each implementation's share of the hardware's limit."""

from itertools import cycle
from pathlib import Path

from matplotlib.figure import Figure

from kgen.bench.results import Results, limit_names

# The lengths have no common factor, so 42 peers get different pairs.
MARKERS = "s^DvoPX"
COLOURS = "#E69F00", "#009E73", "#CC79A7", "#777777", "#0072B2", "#D55E00"


def draw(report: Results, path: Path) -> None:
    groups = [report.cases_of(summary) for summary in report.summaries]
    peers = dict.fromkeys(peer for summary in report.summaries for peer in summary.over_peers)
    styles = dict(zip(peers, zip(cycle(MARKERS), cycle(COLOURS)), strict=False))
    figure = Figure(figsize=(9, 0.23 * len(report.cases) + 1.1 * len(groups) + 0.4), layout="constrained")
    figure.suptitle(f"{report.gpu}: further right is faster")
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=[len(cases) + 1 for cases in groups])[:, 0]
    for panel, cases, summary in zip(panels, groups, report.summaries, strict=True):
        rows = range(len(cases))
        panel.barh(rows, [100 * case.limit / case.kgen for case in cases], 0.7, color="#9ECAE9", label="kgen")
        for peer in summary.over_peers:
            marker, colour = styles[peer]
            shares = {row: 100 * case.limit / case.peers[peer] for row, case in enumerate(cases) if peer in case.peers}
            panel.scatter(list(shares.values()), list(shares), 18, colour, marker=marker, label=peer, zorder=3)
        panel.axvline(100, color="black", linewidth=0.8)
        panel.set_yticks(rows, [case.workload for case in cases], fontsize=8)
        panel.set(title=summary.title, xlabel=f"% of the speed of torch's {limit_names(cases)}")
        panel.set(xlim=(0, None), ylim=(len(cases) - 0.4, -0.6))
        panel.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)
