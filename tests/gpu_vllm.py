"""`./spout test --vllm [RELEASE] [pytest's arguments]`: tries a GPU release of vLLM on this CPU.

Its Python runs on the CPU build's compiled kernels, and its Triton kernels in Triton's interpreter. The environment
borrows all that it can from this one, so it adds about 1 GB and not 8.
"""

import re
import subprocess
import sys
import sysconfig
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
PINS = (ROOT / "requirements/gpu.txt").read_text()
UV = [sys.executable, "-m", "uv", "--quiet"]
# The kernels are built for this torch, and nothing here can use the rest.
ONLY_FOR_A_GPU = re.compile(
    "torch|nvidia|cuda|nccl|nvtx|pynv|flashinfer|tilelang|tokenspeed|quack|humming|z3|instanttensor|fastsafetensors"
)
SELECTION = ["-m", "each_vllm and not slow"]
# With CUDA_VISIBLE_DEVICES empty, vLLM keeps Triton on although it finds no driver.
VARIABLES = {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, **options)


def pins_for(release):
    if not release or f"vllm=={release}" in PINS.split():
        return PINS.split()
    with TemporaryDirectory() as folder:
        (pins := Path(folder, "pins.txt")).write_text(PINS)  # uv keeps these versions where they fit.
        command = [*UV, "pip", "compile", "-", "--no-header", "--no-annotate", "--output-file", pins]
        run(*command, input=f"vllm=={release}".encode(), stdout=subprocess.DEVNULL)
        return pins.read_text().split()


def build(release=None):
    """The Python of an environment with this release, or by default the GPU set's."""
    present = {f"{re.sub('[_.]', '-', one.name.lower())}=={one.version}" for one in distributions()}
    pins = [pin for pin in pins_for(release) if pin not in present and not ONLY_FOR_A_GPU.match(pin)]
    folder = Path(sys.prefix, next(pin for pin in pins if pin.startswith("vllm==")).replace("==", "-"))
    python, stamp, recipe = folder / "bin/python", folder / "built", f"{pins} {Path(__file__).read_text()}"
    if stamp.exists() and stamp.read_text() == recipe:
        return python
    print(f"spout: installing {folder.name} for the tests", file=sys.stderr)
    run(*UV, "venv", "--clear", "--python", sys.executable, folder)
    run(*UV, "pip", "install", "--python", python, "--no-deps", "--compile-bytecode", *pins)
    (site,) = folder.glob("lib/*/site-packages")
    for library in list((site / "vllm").rglob("*.so")):
        library.unlink()
    for library in Path(find_spec("vllm").origin).parent.glob("_C*.so"):
        (site / "vllm" / library.name).symlink_to(library)
    (site / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\nimport os; os.environ.update({VARIABLES})\n")
    (site / "interpreted.py").symlink_to(ROOT / "tests/support/interpreted.py")
    (plugin := site / "interpreted-0.dist-info").mkdir()
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: interpreted\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text("[vllm.general_plugins]\ninterpreted = interpreted:install\n")
    stamp.write_text(recipe)
    return python


def main(arguments):
    release = arguments.pop(0) if arguments and arguments[0][:1].isdigit() else None
    try:
        python = build(release)
    except subprocess.CalledProcessError:
        return "spout: that vLLM could not be installed, for the reason above."
    if misfits := subprocess.run([python, "-m", "tests.support.misfits"]).returncode:
        print("spout: the tests that start an engine will fail until those are mended.", file=sys.stderr)
    return subprocess.run([python, "-P", "-m", "pytest", *SELECTION, *arguments]).returncode or misfits
