"""Our cases of `field`, `stages`, `pipeline` and `changes`, beside the same on the commit AGAINST=, or HEAD.

Each side has a process of its own, and the two take turns. ONLY= is a pattern for the cases, and RUNS= their number.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from . import harness

HERE = Path(__file__).parents[1]


class Side:
    """`cases.py` on the package in `checkout`."""

    def __init__(self, checkout):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(checkout), str(HERE)])}
        command = [sys.executable, "-m", "benchmarks.cases", str(harness.folder)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, cwd=harness.folder, env=environment, **pipes)

    def ask(self, question):
        print(question, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()


def run():
    commit, runs = os.environ.get("AGAINST", "HEAD"), int(os.environ.get("RUNS", 9))
    with tempfile.TemporaryDirectory() as other:
        archive = subprocess.check_output(["git", "archive", commit, "resumable_streams"], cwd=HERE)
        subprocess.run(["tar", "x", "-C", other], input=archive, check=True)
        ours, theirs = Side(HERE), Side(other)
        while (case := ours.ask("next")) and case == theirs.ask("next"):
            if re.search(os.environ.get("ONLY", ""), case):
                times = {ours: [], theirs: []}
                for turn in range(runs + 1):
                    for side in (ours, theirs) if turn % 2 else (theirs, ours):
                        times[side].append(float(side.ask("time")))
                now, before = (each[1:] for each in times.values())  # the first run warms up
                ratio = statistics.median(one / other for one, other in zip(now, before))
                yield {"case": case, "ms": statistics.median(now) * 1e3, f"beside {commit}": f"{ratio - 1:+.1%}"}
        for side in (ours, theirs):
            side.process.stdin.close()
            if side.process.wait():
                raise SystemExit("A case has failed.")
