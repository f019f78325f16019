"""Which back end a GGUF file gets, with the extra installed. The GPUs are made up; the loads are real."""

import numpy as np
import pytest
from support.gguf_models import write_gguf

from forerun import LLM, InputError, ModelError
from forerun.backends import choice
from forerun.backends.llama import context, library, loading, survey
from forerun.backends.llama.library import Gpu


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "m.gguf")


@pytest.fixture
def with_gpu(monkeypatch):
    def load_on_the_cpu(paths, name, offload, **settings):
        return context.load_model(paths, name, context.Offload(), **settings)

    def set_free(free):
        cards = [Gpu("CUDA0", "a card", free, False)]
        monkeypatch.setattr(library, "gpus", lambda device=None: cards * bool(free and device != "cpu"))

    monkeypatch.setattr(survey, "load_model", load_on_the_cpu)
    monkeypatch.setattr("forerun.backends.llama.backend.load_model", load_on_the_cpu)
    monkeypatch.setattr(choice, "_GPU_DRIVERS", ["/"])
    return set_free


@pytest.mark.parametrize(
    ("free", "options", "backend", "said"),
    [
        (8 << 30, {}, "llama", "llama back end: CUDA0 (a card); the GPU can hold it; with other drafts"),
        (1 << 20, {}, "native", "; the GPU would hold only 0% of it\n"),
        (0, {}, "native", "library has no GPU\nthis machine's GPU is idle: llama.cpp's library was built without it"),
        (8 << 30, {"disk_cache_gb": 1}, "native", "; disk_cache_gb rules out the GPU\n"),
        (8 << 30, {"device": "cpu"}, "native", "(F32)\n"),
        (8 << 30, {"backend": "native"}, "native", "(F32)\n"),
        (8 << 30, {"device": "cuda"}, "llama", "CUDA0 (a card); with other drafts"),
    ],
)
def test_the_first_line_says_which_and_why(path, with_gpu, capsys, free, options, backend, said):
    with_gpu(free)
    llm = LLM(path, converted="memory", **options)
    assert (llm.backend, len(llm.generate("a", 3, ignore_eos=True).token_ids)) == (backend, 3)
    assert said in capsys.readouterr().err


def test_less_goes_on_a_gpu_whose_memory_has_been_taken_meanwhile(path, with_gpu, monkeypatch):
    with_gpu(8 << 30)
    real, frees = loading.LlamaBackend, []

    def too_small_at_first(checkpoint, paths, placement, config):
        frees.append(placement.offload.gpus[0].free)
        if len(frees) == 1:
            raise MemoryError
        return real(checkpoint, paths, placement, config)

    monkeypatch.setattr(loading, "LlamaBackend", too_small_at_first)
    with pytest.warns(UserWarning, match="did not fit the GPU as planned"):
        assert LLM(path).generate("a", 1).token_ids
    assert frees[1] < frees[0]


@pytest.mark.parametrize(("rows", "factor"), [(1, -1), (4, -1), (32, np.nan)])
def test_a_gpu_with_a_wrong_kernel_is_left_idle(path, with_gpu, monkeypatch, rows, factor):
    with_gpu(8 << 30)
    real, expected = loading.LlamaBackend._logits, LLM(path).generate("a", 9).token_ids

    def faulty(backend, batch, copied):
        return real(backend, batch, copied=copied) * (factor if backend.on_gpu and len(batch) == rows else 1)

    monkeypatch.setattr(loading.LlamaBackend, "_logits", faulty)
    for asked, backend in ("auto", "native"), ("llama", "llama"):
        with pytest.warns(UserWarning, match=r"wrongly on CUDA0 \(a card\), so it runs on the CPU"):
            llm = LLM(path, backend=asked)
        assert (llm.backend, llm.generate("a", 9).token_ids) == (backend, expected)
    with pytest.raises(ModelError, match="wrongly on CUDA0"):
        LLM(path, device="cuda")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "q4"}, "the quant q4 does not go with the llama back end"),
        ({"disk_cache_gb": 1}, "disk_cache_gb does not go with the llama back end"),
        ({"device": "cuda:7"}, "has no device 'cuda:7'; it has cpu"),
    ],
)
def test_what_it_cannot_do_is_refused(path, tiny, options, message):
    with pytest.raises(InputError, match=message):
        LLM(path, backend="llama", **options)
    with pytest.raises(InputError, match="runs GGUF files"):
        LLM(tiny, backend="llama")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"general.architecture": "novel"}, "library cannot load .*unknown model architecture: 'novel'"),
        ({"general.architecture": "falcon"}, "library cannot load .*key not found in model: falcon"),
        ({"llama.block_count": 0}, "llama.block_count must be"),
    ],
)
def test_a_file_that_nothing_runs_gets_a_reason(tmp_path, header, message):
    with pytest.raises(ModelError, match=message):
        LLM(write_gguf(tmp_path / "m.gguf", header=header))


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"llama.block_count": 600}, "LLAMA_MAX_LAYERS"),
        ({"llama.expert_count": 2}, "n_expert_used_max > 0"),
        ({"llama.rope.scaling.type": "odd"}, "rope_scaling_type"),
    ],
)
def test_a_file_that_fails_an_assertion_of_the_library_does_not_end_the_process(tmp_path, header, cause):
    with pytest.raises(ModelError, match=rf"library cannot load .*m.gguf: GGML_ASSERT.*{cause}.* failed$"):
        LLM(write_gguf(tmp_path / "m.gguf", header=header), backend="llama")


def test_the_native_core_takes_such_a_file_if_it_can(tmp_path, with_gpu, capsys):
    with_gpu(8 << 30)
    assert LLM(write_gguf(tmp_path / "m.gguf", header={"llama.expert_used_count": 2})).backend == "native"
    assert "the GPU is idle: llama.cpp's library cannot load" in capsys.readouterr().err
