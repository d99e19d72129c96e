import os
import shutil
import sys

import pytest

from tests.support.models import ROOT
from tests.support.processes import UV, run
from tests.support.runners import no_network

QUIET = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LANGSMITH_TRACING": "false", "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="package")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    run(*UV, "venv", "--python", sys.executable, folder)
    run(*UV, "pip", "install", "--python", folder / "bin/python", "-r", ROOT / "requirements/clients.txt")

    def run_offline(*arguments, **variables):
        with no_network() as offline:
            return run(folder / "bin/python", *arguments, env=os.environ | QUIET | offline | variables)

    yield run_offline
    shutil.rmtree(folder)
