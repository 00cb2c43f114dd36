"""Does LagrangeConstraint need tuning? Its defaults on 33 problems, beside its peers.

A method passes a problem if, over the last fifth of the run and in the mean over seeds, the true
violation is within the problem's slack and the cost within 10% of the best fixed rate's.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from benchmarks.problems import GROUPS
from benchmarks.problems.ours import ABLATIONS
from benchmarks.problems.peers import SETTINGS
from benchmarks.problems.runs import BEST_RATE, PROBLEMS, Run, scores
from benchmarks.problems.scoring import Score, passes
from benchmarks.timing import parser, peer, row, table

PARTS = ("default", "units", "peers", "ablations")
SCALES = ((1e-3, 1.0), (1e3, 1.0), (1.0, 1e-3), (1.0, 1e3))

Scorer = Callable[..., dict[str, Score]]


def failures(scored: Scorer, names: Iterable[str], method: str, *scales: tuple) -> list[str]:
    found, best = scored(names, method, *scales), scored(names, BEST_RATE)
    return [name for name in found if not passes(PROBLEMS[name](), found[name], best[name])]


def each_problem(scored: Scorer, groups: dict[str, list[str]]) -> None:
    columns = ("slack", "our violation", "our cost", "best rate's violation", "its cost", "passes")
    table("The default, in a Trainer", "group", "problem", *columns)
    for group, names in groups.items():
        found, best = scored(names, "default"), scored(names, BEST_RATE)
        for name in names:
            problem, both = PROBLEMS[name](), (found[name], best[name])
            cells = [text for s in both for text in (f"{s.violation:+.2%}", f"{s.cost:.3g}")]
            row(
                group,
                name,
                f"{problem.slack:.2%}",
                *cells,
                "yes" if passes(problem, *both) else "NO",
            )


def tally(scored: Scorer, groups: dict[str, list[str]], label: str, *method: object) -> None:
    failed = [failures(scored, names, *method) for names in groups.values()]
    counts = [len(names) - len(lost) for names, lost in zip(groups.values(), failed, strict=True)]
    lost = [name for names in failed for name in names]
    row(label, *counts, sum(counts), ", ".join(lost) if len(lost) < 8 else f"{len(lost)} problems")


def main(argv: Sequence[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    options.add_argument("--workers", type=int, default=2)
    options.add_argument("--cache", type=Path, help="a file that keeps scores between runs")
    args = options.parse_args(argv)
    groups = {group: [make.__name__ for make in makers] for group, makers in GROUPS.items()}
    seeds, steps, workers = tuple(args.seeds), None, args.workers
    if args.quick:
        groups, seeds, steps, workers = {"core": ["large_units"]}, seeds[:1], 5, 1

    def scored(names: Iterable[str], method: str, scales: tuple = (1.0, 1.0)) -> dict[str, Score]:
        runs = [Run(name, method, seeds, scales, steps) for name in names]
        if missing := [run for run in runs if run not in known]:
            known.update(scores(missing, workers, args.cache))
        return {run.problem: known[run] for run in runs}

    known: dict[Run, Score] = {}
    count = partial(tally, scored, groups)
    if "default" in args.parts:
        each_problem(scored, groups)
    if {"units", "peers"} & set(args.parts):
        table("Problems passed", "method", *groups, "all", "fails")
        count("the default", "default")
    if "units" in args.parts:
        for loss, quantity in SCALES:
            count(f"loss × {loss:g}, quantity × {quantity:g}", "plain loop", (loss, quantity))
        count("in a plain loop, step() with no arguments", "plain loop, step() alone")
    everything = [name for names in groups.values() for name in names]
    for (module, label), settings in SETTINGS.items() if "peers" in args.parts else ():
        if peer(module):
            methods = [f"{label}: {setting}" for setting in settings]
            best = min(methods, key=lambda method: len(failures(scored, everything, method)))
            count(best, best)
    if "ablations" in args.parts:
        groups.pop("set aside", None)
        table("Problems passed with one mechanism taken out", "without", *groups, "all", "fails")
        for name in ABLATIONS:
            count(name, f"without {name}")


if __name__ == "__main__":
    main()
