"""A program that compiles the kernels for AVX2 and for Arm, and runs pytest on the first.

Its arguments are pytest's. Numba must be told by its variables to compile for AVX2, with no cache.
"""

import sys

import pytest
from llvmlite import binding

from engine_worker.torch_engine.compiled import compiling


def arm_assembly(kernel):
    """Arm has panels as wide as AVX2's, so it has the same code until LLVM picks instructions."""
    target = binding.Target.from_triple("aarch64-unknown-linux-gnu")
    machine = target.create_target_machine(cpu="neoverse-n1")
    module = binding.parse_assembly(kernel.code.inspect_llvm())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    return machine.emit_assembly(module)


def main():
    compiling.IS_X86 = False  # which leaves out only a hint to a spinning core
    from engine_worker.torch_engine.compiled import kernels, tiles

    assert tiles.PANEL == 16
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    for kernel in (kernels.PRODUCT, kernels.ATTENTION, kernels.STEP):
        assert "fmla" in arm_assembly(kernel)
    return pytest.main(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
