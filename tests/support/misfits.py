"""A script that says which of the GPU's patches don't fit the installed vLLM."""

import pkgutil
import sys
from importlib import import_module

from engine.backend.vllm import patches
from engine.backend.vllm.patches import targets
from engine.backend.vllm.patches.target import PatchError


def misfits():
    problems = [target.problem() for target in (*targets.IN_CORE, *targets.IN_WORKER)]
    for module in pkgutil.iter_modules(patches.__path__, f"{patches.__name__}."):
        try:
            import_module(module.name)
        except ImportError as error:
            problems.append(f"{module.name}: {error}")
        except PatchError:  # It is among the targets above.
            pass
    return list(filter(None, problems))


if __name__ == "__main__":
    from vllm import __version__

    found = misfits()
    print(f"These patches don't fit vLLM {__version__}:" if found else f"All patches fit vLLM {__version__}.")
    print("".join(f"  {problem}\n" for problem in found), end="")
    sys.exit(bool(found))
