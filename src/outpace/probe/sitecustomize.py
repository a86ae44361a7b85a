"""The probe's entry point.

Python imports this at start-up, from a folder that the harness puts on PYTHONPATH.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys


def _run_the_shadowed_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    others = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = importlib.util.module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    try:
        _run_the_shadowed_sitecustomize()
    finally:
        # Helper tools of the job may run on an older Python than the probe supports.
        if "OUTPACE_PROBE" in os.environ and sys.version_info >= (3, 9):
            importlib.import_module("_outpace_probe.boot").start()
