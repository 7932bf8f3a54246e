"""Fuzz the state loader and the readers of other libraries' files (Linux).

Each file must be accepted, or refused with a ValueError, within a cap on memory and time. A trial
depends only on its target and number, so `--first N --trials 1` repeats a fault.
"""

import argparse
import faulthandler
import itertools
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from random import Random

from testing.fuzz.targets import TARGETS, pickles, torch_archive
from testing.subjects import RECIPES

EXTRA_MEMORY = 1 << 30
CPU_SECONDS_A_TRIAL = 20  # enough to compile a kernel for a dtype that the damage brought in


class TooSlow(BaseException):
    """Not an Exception, so that no reader takes it for damage."""


def set_caps():
    def give_up(*_):
        raise TooSlow

    signal.signal(signal.SIGVTALRM, give_up)
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + EXTRA_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def run_trial(target, number, file, faults):
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS_A_TRIAL)
    faulthandler.dump_traceback_later(30 * CPU_SECONDS_A_TRIAL, exit=True)  # for a hang in C
    try:
        return target(Random(number), file)
    except (Exception, TooSlow) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        report = f"{target.__name__}, trial {number}:\n{traceback.format_exc()}"
        faults.setdefault((type(error), place.filename, place.lineno), report)
        return "faults"
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        faulthandler.cancel_dump_traceback_later()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="of CPU time")
    parser.add_argument("--trials", type=int, help="for each target, in place of --seconds")
    parser.add_argument("--first", type=int, default=0, help="the number of the first trial")
    args = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    for prepare in (pickles, torch_archive, *(subject.used for subject in RECIPES.values())):
        prepare()  # imports and compiles, before the caps
    set_caps()
    counts, faults = {target: Counter() for target in TARGETS}, {}
    end = time.process_time() + args.seconds
    with tempfile.TemporaryDirectory() as folder:
        for number in itertools.islice(itertools.count(args.first), args.trials):
            for target, count in counts.items():
                count[run_trial(target, number, Path(folder, "file"), faults)] += 1
            if args.trials is None and time.process_time() > end:
                break
    print(*faults.values(), sep="\n", file=sys.stderr, end="")
    for target, count in counts.items():
        outcomes = (f"{count[outcome]} {outcome}" for outcome in ("refused", "accepted", "faults"))
        print(f"{target.__name__}: {', '.join(outcomes)}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
