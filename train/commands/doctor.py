"""`thdpack doctor`: print what is installed, and the results of the backends' self-tests."""

import os
from typing import TYPE_CHECKING, Any

import click

from thdpack.packing.errors import ThdpackError, printable, require
from thdpack.packing.options import flags, take_options
from thdpack.train.backends import BACKENDS
from thdpack.train.distributed.slurm import become_srun_rank, srun_tasks
from thdpack.train.options import DoctorOptions

if TYPE_CHECKING:
    from thdpack.train.doctor.comparison import Comparison
    from thdpack.train.doctor.self_test import SelfTest
    from thdpack.train.model.probe import Needs


@click.command("doctor", short_help="Report the GPU and the attention backends, and test them.")
@flags(DoctorOptions)
def command(**given: Any) -> None:
    """Report the GPU, torch, cuDNN, Transformer Engine and MagiAttention, and test them.

    The exit status is 1 if a combination is known to be bad, the model is refused or a test
    fails. --backend, --cp-size and --trees imply --self-test. Ranks share GPUs if there are too
    few, and use the CPU if there is none.

    \b
    Examples:
      thdpack doctor
      thdpack doctor --model google/gemma-3-4b-it
      thdpack doctor --self-test --cp-size 8
      thdpack doctor --backend te --cp-size 4 --backend-option cp_comm=a2a
      torchrun --nnodes 2 --nproc-per-node 8 ... -m thdpack doctor --cp-size 16
    """
    from thdpack.train.doctor.inventory import TORCH_INSTALL, take_inventory

    options = DoctorOptions(**take_options(DoctorOptions, given))
    if srun_tasks() % (options.cp_size or 1) == 0:  # otherwise each task starts its own ranks
        become_srun_rank()
    named = options.backends
    components = take_inventory()
    for component in components:
        _say(f"{component.name:<20}{component.found}")
        for step in component.install.split(" && ") if component.install else ():
            _say(f"{'':<22}{step}")
    relevant = [each for each in components if not named or each.backend in (None, *named)]
    problems = [each for each in relevant if each.problem]
    for component in problems:
        _say(f"\nProblem with {component.name}: {component.problem}")
    passed = not problems
    needs = None
    if options.model is not None:
        require("torch", TORCH_INSTALL)
        from thdpack.train.doctor.model_report import CP_SIZES, describe_model, examine_model

        needs = examine_model(options.model)
        _say(f"\nModel {options.model}")
        for line in describe_model(needs, (*CP_SIZES, options.cp_size or 1)):
            _say(f"  {line}")
        for layer in needs.delta_layers:
            layer.check_cp_size(options.cp_size or 1)
    if options.self_test or named or options.cp_size or options.trees:
        require("torch", TORCH_INSTALL)
        from thdpack.train.doctor.self_test import run_self_tests

        names = named or [each.backend for each in relevant if each.backend and each.usable]
        tests = [test for name in names if (test := _self_test(name, options, needs))]
        for test, found in run_self_tests(tests, timeout=options.timeout):
            chosen = "".join(f", {key}={value}" for key, value in test.options.items())
            _say(f"\nSelf-test of {test.backend} at CP size {test.cp_size}{chosen}: largest errors")
            passed &= _report(found)
        if not named and (left_out := [name for name in BACKENDS if name not in names]):
            _say(f"\nCannot run here, and so not tested: {', '.join(left_out)}")
    if not passed:
        raise click.exceptions.Exit(1)


def _self_test(backend: str, options: DoctorOptions, needs: "Needs | None") -> "SelfTest | None":
    """A backend's test. There is none if the backend cannot serve the model, and was not named."""
    from thdpack.train.doctor.self_test import SelfTest

    cp_size, given = options.cp_size or 1, options.backend_options
    if needs is None:
        return SelfTest(backend=backend, cp_size=cp_size, options=given, trees=options.trees)
    from thdpack.train.doctor.model_report import options_for

    serving = options_for(needs, backend, cp_size)
    if serving is None and not options.backends:
        _say(f"\nCannot serve the model at CP size {cp_size}, and so not tested: {backend}")
        return None
    variants = tuple(dict.fromkeys(needs.variants))
    return SelfTest(
        backend=backend,
        cp_size=cp_size,
        options=given or serving or {},
        variants=variants,
        trees=options.trees,
    )


def _report(found: "dict[str, Comparison] | ThdpackError") -> bool:
    """Print one backend's result, and return whether it passed."""
    if isinstance(found, ThdpackError):
        _say(f"  FAILED  {found}")
        return False
    for pack, comparison in found.items():
        _say(f"  {'FAILED' if comparison.faults else 'ok':<8}{pack:<16}{comparison}")
        for fault in comparison.faults:
            _say(f"{'':<10}{fault}")
    return not any(comparison.faults for comparison in found.values())


def _say(text: str) -> None:
    """Print on the first rank of each node only. Under torchrun, every rank runs this command."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        click.echo(printable(text, keep="\n"))
