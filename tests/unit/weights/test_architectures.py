"""`init` judges an architecture by the GPU image's vLLM, whichever is installed."""

import re
from pathlib import Path

import pytest

from engine.weights.architectures import architecture_problem, registry
from tests.support.list_architectures import read_architectures
from tests.support.models import ROOT

pytestmark = pytest.mark.each_vllm


def test_the_list_is_of_the_pinned_vllm():
    assert f"vllm=={registry()['vllm']}" in (ROOT / "requirements/gpu.txt").read_text().split()


def test_the_list_is_the_installed_registry():
    import vllm

    if (installed := vllm.__version__.partition("+")[0]) != registry()["vllm"]:
        pytest.skip(f"vLLM {installed} is not the GPU's")
    assert registry() == read_architectures(Path(vllm.__file__).parent)


def test_a_registry_is_read_as_vllm_has_it():
    import vllm
    from vllm.model_executor.models import registry as real

    found = read_architectures(Path(vllm.__file__).parent)
    assert {*found["generative"], *found["other"]} == real._VLLM_MODELS.keys()
    assert set(found["generative"]) >= real._TEXT_GENERATION_MODELS.keys() | real._MULTIMODAL_MODELS.keys()
    assert (found["removed"], found["plugins"]) == (real._PREVIOUSLY_SUPPORTED_MODELS, real._OOT_SUPPORTED_MODELS)


@pytest.mark.parametrize("name", ["Llama", "Qwen2", "SmolLM3", "GptOss", "Lfm3", "MistralLarge4"])
def test_a_listed_family_has_no_problem(name):
    assert architecture_problem({"architectures": [f"{name}ForCausalLM"]}) is None


def test_an_omni_model_is_judged_by_its_thinker():
    for name in ("Qwen2_5OmniModel", "Qwen3OmniMoeForConditionalGeneration"):
        assert architecture_problem({"architectures": [name], "thinker_config": {}}) is None


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        (["JambaForCausalLM"], "no longer supports.*another family, or serve this one with vLLM 0.34.0 or older"),
        (["BartForConditionalGeneration"], "bart-plugin.*requirements.txt"),
        (["Qwen2Model"], "not one that generates text"),
        (["NewForCausalLM"], "doesn't list its architecture, NewForCausalLM"),
        (None, "names no architecture"),
        (7, "names no architecture"),
    ],
)
def test_a_problem_names_its_cause(names, problem):
    assert re.search(problem, architecture_problem({"architectures": names}))
