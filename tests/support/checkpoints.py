"""Checkpoints with the small model's tokenizer. Each writer returns a model with the same weights, dequantised."""

import json
import re
import runpy
import shutil
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from engine.settings import installed_device

from .models import load_small, small_folder

GROUP = 64
# Marlin and Machete take these widths, also when they are split in two.
TINY = {
    **{"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128},
}


def library_file(package, path):
    """One file of a format's own library. The packages themselves import only beside an older transformers."""
    if not (spec := find_spec(package)):
        pytest.skip(f"{package} has no build for this Python")
    return runpy.run_path(str(Path(spec.origin).parent / path))


def linear_layers(model):
    return {name: layer for name, layer in model.named_modules() if name.endswith("_proj")}


def load_tiny():
    """A random Llama. Its inputs differ in weight, so that an input under another group's scale is far off."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(small_folder(), **TINY)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    model.get_input_embeddings().weight.normal_(std=0.1)
    for layer in linear_layers(model).values():
        layer.weight.normal_(std=layer.in_features**-0.5).mul_(0.2 + torch.rand(layer.in_features))
    for weight in model.parameters():
        weight.copy_(weight.half())  # As it will be saved.
    return model


def load_base():
    """The small model's widths don't suit a GPU's kernels."""
    return load_small() if installed_device() == "cpu" else load_tiny()


def save(folder, model, packed, config, shards=1):
    """`packed` replaces the weights of the layers that it names."""
    folder.mkdir(exist_ok=True)
    for path in small_folder().iterdir():
        if path.suffix in (".json", ".txt"):
            shutil.copyfile(path, folder / path.name)
    config = {name: getattr(model.config, name) for name in TINY} | config
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    plain = {name: value.half() for name, value in model.named_parameters() if name[: -len(".weight")] not in packed}
    tensors = plain | {f"{layer}.{key}": value.contiguous() for layer in packed for key, value in packed[layer].items()}
    names = list(tensors)
    for shard in range(shards):
        file = "model.safetensors" if shards == 1 else f"output-{shard + 1:05d}-of-{shards:05d}.safetensors"
        save_file({name: tensors[name] for name in names[shard::shards]}, folder / file, {"format": "pt"})


def _pack_columns(values, order):
    """`order` has the column that goes in each place of a word, from the lowest."""
    shifts = torch.arange(0, 32, 32 // len(order), dtype=torch.int32)
    return (values.reshape(len(values), -1, len(order))[:, :, list(order)].int() << shifts).sum(-1, dtype=torch.int32)


def write_awq(folder, model=None):
    """AutoAWQ's GEMM layout."""
    model, packed, order = model or load_base(), {}, [0, 2, 4, 6, 1, 3, 5, 7]
    for name, layer in linear_layers(model).items():
        groups = layer.weight.T.reshape(-1, GROUP, layer.out_features)
        low, high = groups.amin(1), groups.amax(1)
        scales = ((high - low) / 15).clamp(min=1e-5).half()
        zeros = (-low / scales).round().clamp(0, 15)
        values = ((groups / scales[:, None]).round() + zeros[:, None]).clamp(0, 15)
        packed[name] = {
            "qweight": _pack_columns(values.flatten(0, 1), order),
            "qzeros": _pack_columns(zeros, order),
            "scales": scales,
        }
        layer.weight.copy_(((values - zeros[:, None]) * scales[:, None]).flatten(0, 1).T)
    settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    save(folder, model, packed, {"quantization_config": settings, "torch_dtype": "float16"})
    return model


def _g_idx(model, name, group):
    """Each input's group under act-order. Layers with the same input get the same, as they do from GPTQ."""
    first = model.get_submodule(re.sub("[kv]_proj", "q_proj", name).replace("up_proj", "gate_proj"))
    return (first.weight.norm(dim=0).argsort().argsort() // group).int()


def write_gptq(folder, model=None, act_order=False, group=GROUP, bits=4):
    """As AutoGPTQ saved them before config.json had a place for their settings."""
    model, packed, middle = model or load_base(), {}, 2 ** (bits - 1)
    layers = linear_layers(model)
    g_idxs = {
        name: _g_idx(model, name, group) if act_order else torch.arange(layer.in_features).int() // group
        for name, layer in layers.items()
    }
    for name, layer in layers.items():
        weight, g_idx = layer.weight.T, g_idxs[name]
        largest = weight[g_idx.argsort()].unflatten(0, (-1, group)).abs().amax(1)
        scales = (largest / (middle - 0.5)).clamp(min=1e-5).half()
        values = (weight / scales[g_idx]).round().clamp(-middle, middle - 1)
        weight.copy_(values * scales[g_idx])
        packed[name] = {
            "qweight": _pack_columns(values.T + middle, range(32 // bits)).T,
            "qzeros": _pack_columns(torch.full_like(scales, middle - 1), range(32 // bits)),  # GPTQ stores one less.
            "scales": scales,
            "g_idx": g_idx,
            "bias": torch.zeros(layer.out_features).half(),
        }
    save(folder, model, packed, {"torch_dtype": "float16"}, shards=2)
    settings = {"bits": bits, "group_size": group, "damp_percent": 0.01, "desc_act": act_order, "sym": True}
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    return model


def write_compressed_tensors(folder, model=None, act_order=False):
    """Quantised, packed and dequantised by the compressed-tensors library.

    Its newer releases can't write act-order, so it gets each layer's inputs sorted by group, and they are put back.
    """
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": GROUP}
    config = QuantizationConfig(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
    model = model or load_base()
    quantised = deepcopy(model)
    apply_quantization_config(quantised, config)
    g_idxs = {name: _g_idx(model, name, GROUP) for name in linear_layers(model) if act_order}
    for name, layer in linear_layers(quantised).items():
        order = g_idxs[name].argsort() if act_order else slice(None)
        layer.weight.data = layer.weight[:, order]
        groups, scheme = layer.weight.reshape(layer.out_features, -1, GROUP), layer.quantization_scheme.weights
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme)
        layer.weight_scale.data, layer.weight_zero_point.data = scale, zero
        model.get_submodule(name).weight[:, order] = fake_quantize(layer.weight, scale, zero, scheme)
    compressor = ModelCompressor.from_pretrained_model(quantised, quantization_format="pack-quantized")
    compressor.compress_model(quantised)
    packed = {name: layer.state_dict() for name, layer in linear_layers(quantised).items()}
    for name, g_idx in g_idxs.items():
        values = unpack_from_int32(packed[name]["weight_packed"], 4, model.get_submodule(name).weight.shape)
        packed[name] |= {"weight_packed": pack_to_int32(values[:, g_idx.argsort().argsort()], 4), "weight_g_idx": g_idx}
    save(folder, model, packed, {})
    compressor.update_config(folder)
    if act_order:
        saved = json.loads((folder / "config.json").read_text())
        (scheme,) = saved["quantization_config"]["config_groups"].values()
        scheme["weights"]["actorder"] = "group"
        (folder / "config.json").write_text(json.dumps(saved))
    return model


def _pack_stream(values, bits):
    """Each column as a little-endian bit stream in 32-bit words, by shifting and not as the reader does it."""
    words = np.zeros((len(values) * bits // 32 + 1, values.shape[1]), dtype=np.uint64)
    for row, value in enumerate(values.astype(np.uint64)):
        word, shift = divmod(row * bits, 32)
        words[word] |= (value << np.uint64(shift)) & np.uint64(0xFFFFFFFF)
        words[word + 1] |= value >> np.uint64(32 - shift)
    return words[:-1].astype(np.uint32).view(np.int32)


def pack_exl2(weight, plan, random):
    """One matrix in EXL2, and what it stands for. `plan` has the (bits, rows) of each group."""
    outputs, inputs = weight.shape
    order = random.permutation(inputs)
    matrix = np.pad(weight.T[order], ((0, 0), (0, -outputs % 32)))
    words, codes, maxima, groups, restored, row = [], [], [], [], [], 0
    for bits, rows in plan:
        block, middle = matrix[row : row + rows], 2 ** (bits - 1)
        needed = np.abs(block).max(0) / (middle - 0.5) + 1e-9
        top = np.float16(needed.max())
        code = np.ceil(np.sqrt(needed / top) * 16).clip(1, 16)
        scale = ((code**2).astype(np.float16) * (top * np.float16(1 / 256))).astype(np.float32)
        values = (np.round(block / np.maximum(scale, 1e-12)) + middle).clip(0, 2**bits - 1)
        groups += [bits, sum(map(len, words))]
        words.append(_pack_stream(values, bits))
        codes.append(code - 1)
        maxima.append(top)
        restored.append(((values - middle) * scale).astype(np.float16))
        row += rows
    parts = {
        "q_weight": np.concatenate(words),
        "q_scale": np.ascontiguousarray(_pack_stream(np.array(codes).T, 4).T),
        "q_scale_max": np.array(maxima),
        "q_groups": np.array(groups, dtype=np.int16),
        "q_invperm": np.argsort(order).astype(np.int32),
    }
    plain = np.empty((inputs, outputs), dtype=np.float16)
    plain[order] = np.concatenate(restored)[:, :outputs]
    return parts, plain.T


def write_exl2(folder):
    """Every bit width, a row permutation, and a quantised head whose odd width needs padding."""
    model, packed, random = load_base(), {}, np.random.default_rng(0)
    model.resize_token_embeddings(49_155, mean_resizing=False)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    for name, layer in (linear_layers(model) | {"lm_head": model.lm_head}).items():
        low = [(5, 64), (4, 32)] if "layers.9." not in name else [(4, 32), (3, 32), (2, 32)]
        rest = layer.in_features - 224
        head = [(8, 128)] * 4 + [(6, 64)] * (layer.in_features // 64 - 8)
        plan = head if name == "lm_head" else [(8, 128), *[(6, 32)] * (rest // 32), *low]
        parts, plain = pack_exl2(layer.weight.numpy(), plan, random)
        packed[name] = {key: torch.from_numpy(value) for key, value in parts.items()}
        layer.weight.copy_(torch.from_numpy(plain))
    save(folder, model, packed, {"vocab_size": 49_155, "quantization_config": {"quant_method": "exl2"}}, shards=2)
    return model
