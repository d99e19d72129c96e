"""Quantised checkpoints made from the small model. Each writer returns a model with the same weights, dequantised."""

import json
import runpy
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from .models import load_small, small_folder

GROUP = 64


def library_file(package, path):
    """One file of a format's own library. The packages themselves import only beside an older transformers."""
    if not (spec := find_spec(package)):
        pytest.skip(f"{package} has no build for this Python")
    return runpy.run_path(str(Path(spec.origin).parent / path))


def linear_layers(model):
    return {name: layer for name, layer in model.named_modules() if name.endswith("_proj")}


def save(folder, model, packed, config, shards=1):
    """`packed` replaces the weights of the layers that it names."""
    folder.mkdir(exist_ok=True)
    for path in small_folder().iterdir():
        if path.suffix in (".json", ".txt"):
            shutil.copyfile(path, folder / path.name)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    plain = {name: value.half() for name, value in model.named_parameters() if name[: -len(".weight")] not in packed}
    tensors = plain | {f"{layer}.{key}": value.contiguous() for layer in packed for key, value in packed[layer].items()}
    names = list(tensors)
    for shard in range(shards):
        file = "model.safetensors" if shards == 1 else f"output-{shard + 1:05d}-of-{shards:05d}.safetensors"
        save_file({name: tensors[name] for name in names[shard::shards]}, folder / file, {"format": "pt"})


def _pack_columns(values, order):
    shifted = values.reshape(len(values), -1, 8)[:, :, order].int() << torch.arange(0, 32, 4, dtype=torch.int32)
    return shifted.sum(-1, dtype=torch.int32)


def write_awq(folder):
    """AutoAWQ's GEMM layout. Its own reader dequantises it."""
    dequantise = library_file("awq", "utils/packing_utils.py")["dequantize_gemm"]
    model, packed, order = load_small(), {}, [0, 2, 4, 6, 1, 3, 5, 7]
    for name, layer in linear_layers(model).items():
        groups = layer.weight.T.reshape(-1, GROUP, layer.out_features)
        low, high = groups.amin(1), groups.amax(1)
        scales = ((high - low) / 15).clamp(min=1e-5).half()
        zeros = (-low / scales).round().clamp(0, 15)
        values = ((groups / scales[:, None]).round() + zeros[:, None]).clamp(0, 15).flatten(0, 1)
        parts = {"qweight": _pack_columns(values, order), "qzeros": _pack_columns(zeros, order), "scales": scales}
        packed[name] = parts
        layer.weight.copy_(dequantise(parts["qweight"], parts["qzeros"], scales.float(), 4, GROUP).T)
    settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    save(folder, model, packed, {"quantization_config": settings, "torch_dtype": "float16"})
    return model


def write_gptq(folder):
    """Packed by AutoGPTQ, as it saved them before config.json had a place for their settings."""
    quant_linear = library_file("auto_gptq", "nn_modules/qlinear/qlinear_cuda_old.py")["QuantLinear"]
    model, packed = load_small(), {}
    for name, layer in linear_layers(model).items():
        groups = layer.weight.reshape(layer.out_features, -1, GROUP)
        scales = (groups.abs().amax(2) / 7.5).clamp(min=1e-5).half().float()
        layer.weight.copy_(((groups / scales[..., None]).round().clamp(-8, 7) * scales[..., None]).flatten(1))
        writer = quant_linear(4, GROUP, layer.in_features, layer.out_features, bias=True)
        writer.pack(layer, scales, torch.full_like(scales, 8), None)
        packed[name] = writer.state_dict()
    save(folder, model, packed, {"torch_dtype": "float16"}, shards=2)
    settings = {"bits": 4, "group_size": GROUP, "damp_percent": 0.01, "desc_act": False, "sym": True}
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    return model


def write_compressed_tensors(folder):
    """Quantised, packed and dequantised by the compressed-tensors library."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": GROUP}
    config = QuantizationConfig(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
    quantised, model = load_small(), load_small()
    apply_quantization_config(quantised, config)
    for name, layer in linear_layers(quantised).items():
        groups, scheme = layer.weight.reshape(layer.out_features, -1, GROUP), layer.quantization_scheme.weights
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme)
        layer.weight_scale.data, layer.weight_zero_point.data = scale, zero
        model.get_submodule(name).weight.copy_(fake_quantize(layer.weight, scale, zero, scheme))
    compressor = ModelCompressor.from_pretrained_model(quantised, quantization_format="pack-quantized")
    compressor.compress_model(quantised)
    save(folder, model, {name: layer.state_dict() for name, layer in linear_layers(quantised).items()}, {})
    compressor.update_config(folder)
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
    model, packed, random = load_small(), {}, np.random.default_rng(0)
    model.resize_token_embeddings(49_155, mean_resizing=False)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    for name, layer in (linear_layers(model) | {"lm_head": model.lm_head}).items():
        low = [(5, 64), (4, 32)] if "layers.9." not in name else [(4, 32), (3, 32), (2, 32)]
        rest = layer.in_features - 224
        plan = [(8, 128), *[(6, 32)] * (rest // 32), *low] if name != "lm_head" else [(8, 128)] * 4 + [(6, 64)]
        parts, plain = pack_exl2(layer.weight.numpy(), plan, random)
        packed[name] = {key: torch.from_numpy(value) for key, value in parts.items()}
        layer.weight.copy_(torch.from_numpy(plain))
    save(folder, model, packed, {"vocab_size": 49_155, "quantization_config": {"quant_method": "exl2"}}, shards=2)
    return model
