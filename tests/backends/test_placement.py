"""Where a model goes on GPUs that are made up, and what is said without the extra. None of it needs the library."""

import random

import pytest
from support.gguf_models import write_gguf

from forerun import LLM, InputError, ModelError
from forerun.backends import choice
from forerun.backends.llama import library
from forerun.backends.llama.library import Gpu, named_among
from forerun.backends.llama.placement import Wish, place, usable_bytes
from forerun.backends.llama.survey import Footprint, Survey

GB = 10**9
USUAL = Wish(None, 4 * GB, 24 * GB, 32)


def shaped(layers, dense, experts, token, context=131072, **more):
    footprint = Footprint(token, more.pop("state", 0), 0.4 * GB, 2000)
    sizes = [int(dense * GB / layers)] * layers, [int(experts * GB / layers)] * layers
    return Survey(context, *sizes, GB // 2, GB // 3, footprint, **more)


DENSE_8B, DENSE_32B = shaped(32, 4.1, 0, 131072), shaped(64, 18.7, 0, 262144)
MIXTURE = shaped(48, 0.6, 17.4, 98304)
WINDOWED = shaped(48, 6.5, 0, 393216, sliding=Footprint(65536, GB // 2, 0.6 * GB, 2000))
RECURRENT = shaped(32, 4.5, 0, 32768, state=8 * 53_000_000, is_recurrent=True, rollback=7)


def card(gb, shares_memory=False):
    return [Gpu("GPU0", "", gb * GB, shares_memory)]


def test_a_model_that_fits_gets_a_cache_from_what_is_left():
    small, large = place(DENSE_8B, card(8), USUAL), place(DENSE_8B, card(24), USUAL)
    assert (small.is_all_on_gpu, large.is_all_on_gpu) == (True, True)
    assert (8192 < small.tokens < 16384, large.tokens) == (True, 65536)
    assert large.cpu_bytes == pytest.approx(DENSE_8B.inputs)
    assert place(DENSE_8B, card(24), USUAL._replace(cache_bytes=GB)).tokens == GB // 131072


def test_experts_stay_behind_before_any_layer_does():
    placement = place(MIXTURE, card(12), USUAL)
    _, layers, behind = placement.offload
    assert (layers, placement.beats_the_cpu, placement.tokens > 24_000) == (-1, True, True)
    assert 28 <= len(behind) <= 34
    assert abs(sum(layer < 24 for layer in behind) - len(behind) / 2) <= 1


def test_a_dense_model_goes_there_only_if_most_of_it_fits():
    most, little = place(DENSE_32B, card(20), USUAL), place(DENSE_32B, card(8), USUAL)
    assert (40 < most.offload.layers < 65, most.beats_the_cpu) == (True, True)
    assert (0 < little.offload.layers < 20, little.beats_the_cpu) == (True, False)


def test_windows_give_up_trees_only_for_a_context_that_an_agent_needs():
    assert (place(WINDOWED, card(48), USUAL).chains, place(WINDOWED, card(16), USUAL).chains) == (0, 4)
    assert place(WINDOWED, card(16), USUAL).tokens > 32768


def test_a_gpu_that_shares_the_memory_leaves_most_of_it():
    placement = place(DENSE_8B, card(48, shares_memory=True), USUAL._replace(memory=48 * GB))
    assert placement.is_all_on_gpu
    assert 8 * GB < placement.cpu_bytes < 10 * GB


@pytest.mark.parametrize("survey", [DENSE_8B, DENSE_32B, MIXTURE, WINDOWED, RECURRENT])
def test_no_plan_takes_more_than_is_free(survey):
    rng = random.Random(0)
    for _ in range(200):
        gpus = [Gpu("", "", int(2 ** rng.uniform(20, 36)), False) for _ in range(rng.choice([1, 1, 2]))]
        placement = place(survey, gpus, USUAL._replace(cache_bytes=rng.choice([None, None, GB, 9 * GB])))
        assert 0 <= placement.gpu_bytes <= usable_bytes(gpus)
        assert placement.gpu_bytes + placement.cpu_bytes > survey.weights + placement.tokens * placement.footprint.token
        assert (placement.tokens >= 2048, placement.chains or not survey.is_recurrent) >= (True, True)


def test_devices_go_by_the_usual_names():
    known = [Gpu(name, "", 0, False) for name in ("CUDA0", "CUDA1", "Vulkan0", "MTL0")]
    wanted = {"cuda": "CUDA0 CUDA1", "cuda:1": "CUDA1", "VULKAN0": "Vulkan0", "mps": "MTL0", "metal": "MTL0"}
    assert {device: " ".join(gpu.name for gpu in named_among(known, device)) for device in wanted} == wanted
    with pytest.raises(InputError, match="no device 'cuda:2'; it has cpu, CUDA0"):
        named_among(known, "cuda:2")


def test_without_the_extra_one_line_says_how_to_use_a_gpu(tmp_path, tiny, monkeypatch, capsys):
    path = write_gguf(tmp_path / "m.gguf")
    LLM(path)
    assert "GPU" not in capsys.readouterr().err
    monkeypatch.setattr(choice, "_GPU_DRIVERS", ["/"])
    for model in path, tiny:
        LLM(model)
        [line] = [line for line in capsys.readouterr().err.splitlines() if "GPU" in line]
        assert line.startswith("this machine's GPU is idle: Forerun's extra 'llama' runs GGUF files on it")
    LLM(path, device="cpu")
    assert "GPU" not in capsys.readouterr().err


def test_without_the_extra_each_refusal_names_it(tmp_path, tiny, cli):
    path, named = write_gguf(tmp_path / "m.gguf"), "Forerun's extra 'llama'"
    for options in {"backend": "llama"}, {"device": "cuda"}:
        with pytest.raises(InputError, match=named):
            LLM(path, **options)
    with pytest.raises(ModelError, match=f"'falcon' is not supported.*{named}"):
        LLM(write_gguf(tmp_path / "falcon.gguf", header={"general.architecture": "falcon"}))
    embedder = write_gguf(tmp_path / "embedder.gguf", header={"llama.pooling_type": 1})
    status, _, said = cli("serve", tiny, embedder, "--port", 0)
    assert (status, f"is for embedding, which needs {named}" in said) == (1, True)
    with pytest.raises(ModelError, match="makes embeddings, and writes no text"):
        LLM(embedder)


def test_another_version_of_the_bindings_is_not_loaded(monkeypatch):
    monkeypatch.setattr(library, "PACKAGE", "numpy")
    assert "which would replace numpy" in library.lack()
