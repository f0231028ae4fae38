"""Changes a process's card as soon as it has imported torch. The proxy never pays for that."""

import os
import sys
from importlib.machinery import PathFinder


def change_the_card():
    if "SIMULATED_CARD" in os.environ:
        import simulated_gpu

        simulated_gpu.plug_in(os.environ["SIMULATED_CARD"])
    else:
        from support import cards

        cards.pose_as_t4()


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_plug_in(module):
            execute(module)
            change_the_card()

        spec.loader.exec_module = execute_and_plug_in
        return spec


sys.meta_path.insert(0, AfterTorch())
