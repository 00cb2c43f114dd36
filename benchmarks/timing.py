"""Clocks, memory meters and tables that the benchmarks share."""

import argparse
import importlib
import math
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from types import ModuleType

import torch


def parser(description: str | None) -> argparse.ArgumentParser:
    """Arguments that every benchmark takes."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--device", default="cpu")
    result.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    return result


def peer(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        print(f"{name} is not importable, so its columns are left empty.")
        return None


def once(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def race(
    *contenders: Callable[[], object],
    seconds: float = 0.4,
    before: Callable[[], object] = lambda: None,
) -> list[float]:
    """Median seconds of each contender. They take turns, so that noise hits all alike.

    Up to three first rounds warm caches and compilers, and are dropped if more follow. `before`
    runs ahead of each turn, off the clock.
    """
    rounds: list[list[float]] = []
    while len(rounds) < 2 or (sum(map(sum, rounds)) < seconds and len(rounds) < 200):
        rounds.append([(before(), once(work))[1] for work in contenders])
    kept = rounds[min(3, len(rounds) // 2) :]
    return [statistics.median(times) for times in zip(*kept, strict=True)]


def peak_megabytes(prepare: Callable[..., Callable[[], object]], *args: object) -> float:
    """How far `prepare(*args)()` raises the peak resident memory of a fresh process."""
    # A spawned process would inherit our own peak; one forked from a fresh server does not.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_peak_growth, prepare, *args).result()


def _peak_growth(prepare: Callable[..., Callable[[], object]], *args: object) -> float:
    work = prepare(*args)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    work()
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return growth / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def geometric_mean(values: Iterable[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, values)))


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


def ratio(times: Sequence[float]) -> str:
    """How many times as fast the first contender is as the best other one."""
    return f"{min(times[1:]) / times[0]:.1f}x" if len(times) > 1 else ""
