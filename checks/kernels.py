"""Compile each case's kernels for other GPUs: `python -m testing.gpu.compiling [NAME]`.

It needs no GPU, and a process in which Triton's interpreter is off.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

import vecprep
from testing.gpu.case import Case, all_cases
from testing.gpu.watching import dry_run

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
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = subprocess.check_output(command, text=True)
        names = "REG:", "STACK:"
    registers, spills = (int(re.search(rf"{name}(\d+)", usage)[1]) for name in names)
    return registers, spills


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m testing.gpu.compiling", description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="only cases whose name holds this")
    parser.add_argument("--targets", nargs="+", default=list(TARGETS), choices=list(TARGETS))
    args, spilling = parser.parse_args(), []
    for case in (case for case in all_cases() if args.match in case.name):
        for launch in launches_of(case):
            for target in args.targets:
                registers, spills = registers_and_spills(compile_for(target, *launch))
                line = f"{case} | {launch[0].fn.__name__} | {target} | {launch[1]} programs"
                print(f"{line} | {registers} registers | {spills} spilled", flush=True)
                spilling += [line] * bool(spills)
    sys.exit("\n".join(["These spill registers:", *spilling]) if spilling else 0)


if __name__ == "__main__":
    main()
