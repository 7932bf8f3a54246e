"""Compile the kernels of each GPU case for five GPUs, and fail if one spills registers.

It needs no GPU. Triton's interpreter must be off.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

import vecprep
from testing.gpu.case import Case, all_cases
from testing.gpu.watching import dry_run

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
TARGETS = {
    **{f"sm_{arch}": GPUTarget("cuda", arch, 32) for arch in (75, 80, 90, 120)},
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def launches_of(case: Case) -> list[tuple[Any, ...]]:
    launches = []
    with vecprep.use_device_path():
        contest = case.build("cpu", False)
    with dry_run(lambda *launch: launches.append(launch)):
        contest.ours()
    return launches


def compile_for(target: str, kernel: Any, grid: Any, args: Any, constants: Any) -> Any:
    """Compile what this launch would, with the alignments that its arguments have."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: target,
            get_current_stream=lambda device: None,
            get_current_target=lambda: TARGETS[target],
        )
    )
    return kernel.run(*args, grid=grid, warmup=True, **constants)


def registers_and_spills(compiled: Any) -> tuple[int, int]:
    if "amdgcn" in compiled.asm:
        usage = compiled.asm["amdgcn"]
        names = r"\.vgpr_count: +", r"\.vgpr_spill_count: +"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            command = [CUOBJDUMP, "-res-usage", file.name]
            usage = subprocess.check_output(command, text=True)
        names = "REG:", "STACK:"
    registers, spills = (int(re.search(rf"{name}(\d+)", usage)[1]) for name in names)
    return registers, spills


def spread(launches: list[Any], targets: list[str]) -> Iterator[tuple[Any, str]]:
    """Pair one kernel's launches with targets, so that each launch and each target occurs."""
    pairs = zip(itertools.cycle(launches), itertools.cycle(targets))
    return itertools.islice(pairs, max(len(launches), len(targets)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m checks.kernels", description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="only cases whose name holds this")
    parser.add_argument("--targets", nargs="+", default=list(TARGETS), choices=list(TARGETS))
    parser.add_argument(
        "--quick",
        action="store_true",
        help="every kernel for every target, but each of its launches for as few as one",
    )
    args, by_kernel, spilling = parser.parse_args(), {}, []
    for case in (case for case in all_cases() if args.match in case.name):
        for launch in launches_of(case):
            by_kernel.setdefault(launch[0], []).append((case, launch))
    pair = spread if args.quick else itertools.product
    for kernel, launches in by_kernel.items():
        for (case, launch), target in pair(launches, args.targets):
            registers, spills = registers_and_spills(compile_for(target, *launch))
            line = f"{case} | {kernel.fn.__name__} | {target} | {launch[1]} programs"
            print(f"{line} | {registers} registers | {spills} spilled", flush=True)
            spilling += [line] * bool(spills)
    sys.exit("\n".join(["These spill registers:", *spilling]) if spilling else 0)


if __name__ == "__main__":
    main()
