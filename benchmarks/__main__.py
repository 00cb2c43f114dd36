"""Run every benchmark, each in a process of its own. Arguments such as --device are passed on."""

import subprocess
import sys

from benchmarks import NAMES

if __name__ == "__main__":
    for name in NAMES:
        print(f"\n## {name}", flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *sys.argv[1:]], check=True)
