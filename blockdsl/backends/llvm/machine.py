"""LLVM's target machine: LLVM IR text comes in; optimised IR, assembly or an object file goes out.

llvmlite is imported on first use, since loading its library is most of a short process's time.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple


@functools.cache
def llvm() -> Any:
    """Return `llvmlite.binding`, initialised with every target that it was built for."""
    import llvmlite.binding

    llvmlite.binding.initialize_all_targets()
    llvmlite.binding.initialize_all_asmprinters()
    return llvmlite.binding


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: str = ""  # as "+avx2,+fma"
    level: int = 2  # the optimisation level of the code generator

    def create(self) -> Any:
        target = llvm().Target.from_triple(self.triple)
        return target.create_target_machine(
            self.cpu, self.features, self.level, reloc="pic", codemodel="default"
        )

    def optimize(self, text: str, passes: int | Sequence[str]) -> Any:
        """Parse, verify and optimise a module. `passes` is a level (2 for -O2) or a list of passes.

        A pass goes by llvmlite's name for it: "sroa" is `add_sroa_pass`.
        """
        binding, machine = llvm(), self.create()
        module = binding.parse_assembly(text, binding.create_context())
        module.triple, module.data_layout = self.triple, str(machine.target_data)
        module.verify()
        tuning = binding.create_pipeline_tuning_options(passes if isinstance(passes, int) else 1)
        builder = binding.create_pass_builder(machine, tuning)
        if isinstance(passes, int):
            manager = builder.getModulePassManager()
        else:
            manager = binding.create_new_module_pass_manager()
            for name in passes:
                getattr(manager, f"add_{name}_pass")()
        manager.run(module, builder)
        return module

    def assembly(self, module: Any) -> str:
        """Return the assembly. Code generation changes `module`, so it cannot be used again."""
        text: str = self.create().emit_assembly(module)
        return text

    def object_code(self, module: Any) -> bytes:
        code: bytes = self.create().emit_object(module)
        return code


def generic_object_code(text: str, triple: str) -> bytes:
    """Compile the runtime's own functions quickly, for any processor of `triple`."""
    machine = Machine(triple, "generic", level=1)
    return machine.object_code(machine.optimize(text, ["sroa", "simplify_cfg"]))
