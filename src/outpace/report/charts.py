"""The HTML report's charts, as inline SVG."""

import io
import math

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, MaxNLocator

from outpace.diagnose.diagnosis import PHASES, named_phases
from outpace.diagnose.missing import unless_it_fails
from outpace.report.view import View
from outpace.verify import goals

_INK = "#777f8c"
_GOOD = "#1a8a55"
_BAD = "#cf4338"
_PHASE_COLOURS = ("#e69f00", "#56b4e9", "#0072b2", "#009e73", "#cc79a7", "#d55e00", "#999999")
_MOST_PANELS = 3
_STYLE = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    **dict.fromkeys(
        ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK
    ),
}


def draw(view: View) -> dict[str, str]:
    """Return the SVG of each chart that the run has data for, by the chart's name."""
    charts = {}
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        for name, height, plot in (
            ("trajectory", 2.6, _trajectory),
            ("phases", 1.8, _phases),
            ("directions", 2.8, _directions),
        ):
            with unless_it_fails(f"the chart of the {name}", view.failed_parts):
                figure = Figure(figsize=(8, height), layout="constrained")
                if plot(figure.subplots(), view):
                    figure.legend(loc="outside upper left", ncols=3 if name == "directions" else 7)
                    charts[name] = _svg(figure)
        with unless_it_fails("the chart of the trade-off", view.failed_parts):
            figure = Figure(figsize=(8, 3.2), layout="constrained")
            if _trade_off(figure, view):
                charts["trade_off"] = _svg(figure)
    return charts


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    blank = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    figure.savefig(text, format="svg", transparent=True, metadata=blank)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _trajectory(axes: Axes, view: View) -> bool:
    """Plot each trial's speedup and the best so far. Return whether anything was drawn."""
    if not view.trials or view.evolution or any(trial.score is not None for trial in view.trials):
        return False
    best = [1.0]
    for trial in view.trials:
        best.append(trial.speedup if trial.status == "kept" and trial.speedup else best[-1])
    axes.axhline(1, color=_INK, linewidth=0.6, linestyle=":")
    axes.step(range(len(best)), best, where="post", color=_GOOD, linewidth=1.2)
    groups = {"kept": (_GOOD, "o"), "no better": (_INK, "o"), "rejected or failed": (_BAD, "x")}
    for label, (colour, marker) in groups.items():
        named = {"kept": "kept", "no_gain": "no better"}
        trials = [
            trial for trial in view.trials if named.get(trial.status, "rejected or failed") == label
        ]
        if trials:
            numbers = [trial.number for trial in trials]
            speedups = [trial.speedup or 1.0 for trial in trials]
            axes.plot(numbers, speedups, marker, color=colour, label=label)
    ticks = ["baseline", *(str(trial.number) for trial in view.trials)]
    if speedup := view.outcome.speedup:
        reach = [[speedup.estimate - speedup.low], [speedup.high - speedup.estimate]]
        axes.errorbar(
            len(ticks),
            speedup.estimate,
            reach,
            fmt="D",
            color=_GOOD,
            capsize=4,
            label="confirmed, 95%",
        )
        ticks.append("fresh runs")
    axes.set_xticks(range(len(ticks)), ticks)
    axes.set_ylabel("speedup")
    axes.yaxis.set_major_formatter(FormatStrFormatter("%.2fx"))
    return True


def _trade_off(figure: Figure, view: View) -> bool:
    """Plot a server's throughput against each latency that matters. Return whether it drew."""
    serving = view.setup.job.serving
    if not (serving and view.diagnosis and any(trial.figures for trial in view.trials)):
        return False
    named = dict.fromkeys([*serving.limits, serving.objective])
    latencies = [goal for goal in named if goal != "throughput"][:_MOST_PANELS] or ["ttft"]
    panels = figure.subplots(1, len(latencies), sharey=True, squeeze=False)[0]
    for axes, goal in zip(panels, latencies, strict=True):
        _latency_panel(axes, view, goal)
        if goal in serving.limits:
            axes.axvline(
                serving.limits[goal], color=_BAD, linewidth=0.8, linestyle="--", label="limit"
            )
        axes.set_xlim(left=0)
        axes.set_xlabel(f"{goals.title(goal)} (seconds)")
    panels[0].set_ylabel("tokens a second")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper left", ncols=5)
    return True


def _latency_panel(axes: Axes, view: View, goal: str) -> None:
    def point(figures: dict[str, float]) -> tuple[float, float]:
        return figures[goal], figures["throughput"]

    if view.diagnosis and view.diagnosis.figures:
        axes.plot(*point(view.diagnosis.figures), "s", color=_INK, label="baseline")
    trials = [trial for trial in view.shown_trials if trial.figures]
    for label, colour, marker, group in (
        ("trial", _GOOD, "o", [trial for trial in trials if trial.fate == "ran"]),
        (
            "over a limit, or rejected",
            _BAD,
            "x",
            [trial for trial in trials if trial.fate != "ran"],
        ),
    ):
        if group:
            across, up = zip(*(point(trial.figures) for trial in group), strict=True)
            axes.plot(across, up, marker, color=colour, label=label)
    for trial in trials:
        axes.annotate(str(trial.number), point(trial.figures), (4, 3), textcoords="offset points")
    if (measured := view.outcome.measurement) and measured.figures:
        seconds, throughput = point({name: both[1] for name, both in measured.figures.items()})
        reach = None
        for result in measured.limits:
            if result.name == goal and (found := result.candidate).high is not None:
                seconds = found.estimate
                reach = [[seconds - found.low], [found.high - seconds]]
        label = "winner in fresh runs" + (", 95%" if reach else "")
        axes.errorbar(seconds, throughput, xerr=reach, fmt="D", color=_GOOD, capsize=4, label=label)


def _directions(axes: Axes, view: View) -> bool:
    """Plot the gain of each direction. Return whether anything was drawn.

    The layers are stacked on a logarithmic scale, on which gains add.
    """
    if not (evolution := view.evolution) or not evolution.milestones:
        return False
    named = [direction for direction, _, _ in evolution.gains[: len(_PHASE_COLOURS) - 1]]
    steps = evolution.steps
    layers = [[step.get(direction.number, 0.0) for step in steps] for direction in named]
    rest = [
        sum(step.values()) - sum(own)
        for step, own in zip(steps, zip(*layers, strict=True), strict=True)
    ]
    others = [rest] if len(evolution.gains) > len(named) else []
    heights = [np.cumsum([0.0, *layer, 0.0]) for layer in (*layers, *others)]
    versions = [
        0,
        *(milestone.node for milestone in evolution.milestones),
        len(evolution.nodes) + 1,
    ]
    titles = [direction.title[:40].replace("$", r"\$").lstrip("_") for direction in named]
    if others:
        titles.append("others")
    axes.stackplot(
        np.maximum.accumulate(versions), heights, labels=titles, colors=_PHASE_COLOURS, step="post"
    )
    whole = sum(height[-1] for height in heights)
    axes.yaxis.set_major_formatter(
        lambda y, _: f"{y / whole:.0%}" if evolution.is_scored else f"{math.exp(y):.2f}x"
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("version")
    return True


def _phases(axes: Axes, view: View) -> bool:
    """Plot an update's time by phase. Return whether anything was drawn."""
    if measured := view.outcome.measurement:
        bars = list(
            zip(("before", "after"), measured.phase_shares, measured.update_seconds, strict=True)
        )
    elif view.diagnosis:
        bars = [("baseline", view.diagnosis.phase_shares, view.diagnosis.update_seconds)]
    else:
        return False
    if not bars[0][1]:
        return False
    starts = [0.0] * len(bars)
    labels = dict(zip(bars[0][1], named_phases(bars[0][1]), strict=True))
    for phase, colour in zip(PHASES, _PHASE_COLOURS, strict=True):
        widths = [shares.get(phase, 0.0) * seconds * 1000 for _, shares, seconds in bars]
        if any(widths):
            axes.barh(
                [bar[0] for bar in bars],
                widths,
                left=starts,
                color=colour,
                label=labels.get(phase, phase),
                height=0.6,
            )
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
    axes.invert_yaxis()
    axes.set_xlabel("milliseconds an update")
    return True
