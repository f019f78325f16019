"""Safetensors that were quantised for a GPU."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.families import native, reference, saved, tiny_model
from support.models import edit_json, load, logits_of

from forerun import ModelError

TOKENS = list(range(60))
# The config's settings, the ending of a scale's name, and the rows and columns that share one.
FORMS = {
    "in blocks that overhang": ({"quant_method": "fp8", "weight_block_size": [32, 32]}, "_scale_inv", (32, 32)),
    "by rows": ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "_scale", (1, 999)),
    "by tensors": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", (999, 999)),
}


def in_float8(model, folder, settings, ending, block):
    """The model takes on the values that are stored."""
    file = saved(model, folder) / "model.safetensors"
    tensors = {name: values.clone() for name, values in load_file(file).items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        scales = 0.002 + 0.01 * torch.rand(-(-rows // block[0]), -(-columns // block[1]))
        each = scales[torch.arange(rows) // block[0]][:, torch.arange(columns) // block[1]]
        codes = (tensors[name] / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        model.get_parameter(name).data = codes.float() * each
        tensors |= {name: codes, name + ending: scales.reshape(()) if scales.numel() == 1 else scales}
        tensors[name.replace("weight", "input_scale")] = torch.ones(())
    save_file(tensors, file)
    edit_json(folder / "config.json", quantization_config=settings)
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_fp8_is_converted(tmp_path, form):
    model = tiny_model("qwen3")
    folder = in_float8(model, tmp_path / "model", *FORMS[form])
    np.testing.assert_allclose(logits_of(native(folder), TOKENS), reference(model, TOKENS), atol=3e-4)


def test_scales_that_do_not_fit_are_refused(tmp_path):
    folder = in_float8(tiny_model("qwen3"), tmp_path / "model", {"quant_method": "fp8"}, "_scale", (10, 10))
    with pytest.raises(ModelError, match="weight_scale does not hold the scales"):
        native(folder)


@pytest.mark.parametrize("method", ["awq", "gptq", "bitsandbytes"])
def test_other_methods_are_sent_to_a_gguf_file_and_not_to_pytorch(tmp_path, method):
    folder = saved(tiny_model(), tmp_path / "model")
    edit_json(folder / "config.json", quantization_config={"quant_method": method, "bits": 4})
    with pytest.raises(ModelError, match=f"names {method}.*take a GGUF file") as refusal:
        load(folder)
    assert "torch" not in str(refusal.value).lower()
