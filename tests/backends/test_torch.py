"""What is particular to the PyTorch back end. test_contract.py has what it shares with the native one."""

import gc
import json
import subprocess
import sys
import weakref
from collections import Counter
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.families import saved, tiny_model
from support.models import edit_json, load, write_model

from forerun import LLM, InputError, ModelError
from forerun.backends import choice
from forerun.backends.pytorch import loading, logits, paths
from forerun.backends.pytorch.cache import GrowingCache
from forerun.backends.pytorch.device import sent
from forerun.backends.pytorch.general import GeneralBackend
from forerun.backends.pytorch.pool import PagedCache, PagePool
from forerun.config import SamplingParams
from forerun.core.protocols import Feed
from forerun.core.sampling import Sampler
from forerun.errors import UnsupportedError

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7, "seed": 5, "top_k": 20},
        {"temperature": 0.5, "seed": 5, "presence_penalty": 0.5, "logprobs": 2},
    ],
    ids=["greedy", "on the device", "on the host"],
)
def test_drafters_and_batches_change_no_token(tiny, options):
    prompts = ["abc" * 30, "x", "hello"]
    plain = LLM(tiny, drafter="none", backend="torch", device="cpu")
    expected = [plain.generate(prompt, max_tokens=25, **options).token_ids for prompt in prompts]
    llm = LLM(tiny, tree_nodes=8, backend="torch", device="cpu", learn=False)
    for _ in range(2):
        outputs = llm.generate_batch(prompts, max_tokens=25, **options)
        assert [output.token_ids for output in outputs] == expected
    assert outputs[0].stats.tokens_per_step > 1.1


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.3}, {"top_k": 5, "top_p": 0.8, "min_p": 0.1}]
)
def test_the_device_picks_as_the_host_would_with_the_same_noise(options, monkeypatch):
    def noise(seed, position, vocabulary):
        return logits.gumbel_noise(torch.tensor([divmod(seed, 2**32)]), torch.tensor([position]), vocabulary)[0].numpy()

    monkeypatch.setattr("forerun.core.sampling.random_draws", noise)
    monkeypatch.setattr("forerun.core.sampling.gumbel_noise", lambda draws: draws)
    values = torch.randn(200, 30, generator=torch.Generator().manual_seed(0))
    host, device = (Sampler(SamplingParams(temperature=0.8, seed=-3, **options), [0], 30) for _ in range(2))
    picked = logits.DeviceLogits.of(values.to(DEVICE), [Feed.chain(GrowingCache(), [0] * 200, 200, device)])
    assert [picked[row] for row in range(200)] == [host.pick(row) for row in values.numpy()]


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_the_devices_noise_samples_the_distribution(varied):
    counter, zeros, shares = (
        torch.arange(20_000),
        torch.zeros(20_000, dtype=torch.long),
        torch.tensor([0.5, 0.3, 0.15, 0.05]),
    )
    seeds, positions = (counter, zeros) if varied == "seed" else (zeros, counter)
    picks = (shares.log() + logits.gumbel_noise(torch.stack([zeros, seeds], 1), positions, 4)).argmax(1).tolist()
    pairs = Counter(pairwise(picks))
    found = [[pairs[first, second] / 20_000 for second in range(4)] for first in range(4)]
    np.testing.assert_allclose(found, shares[:, None] * shares, atol=0.012)


def test_the_default_is_the_native_core_unless_it_lacks_the_architecture(tiny, tmp_path, capsys):
    assert LLM(tiny).backend == "native"
    assert "native back end: " in capsys.readouterr().err
    folder = saved(tiny_model("gpt2"), tmp_path / "gpt2")
    llm = LLM(folder)
    assert (llm.backend, len(llm.generate("abc", max_tokens=3).token_ids)) == ("torch", 3)
    assert "torch back end: cpu" in capsys.readouterr().err
    with pytest.raises(ModelError, match=r"'gpt2' is not supported by the native core.*torch back end"):
        LLM(folder, "q8")


def test_a_gpu_is_taken_unless_a_quant_is_named_or_the_model_does_not_fit(tiny, monkeypatch):
    asked = []

    def too_small(config, checkpoint, device):
        asked.append(device)
        raise MemoryError("it does not fit on cuda")

    monkeypatch.setattr(choice, "_has_cuda", lambda: True)
    monkeypatch.setattr(choice, "_load_torch", too_small)
    assert (LLM(tiny, "q4").backend, LLM(tiny, device="cpu").backend, asked) == ("native", "native", [])
    with pytest.warns(UserWarning, match="does not fit on cuda, so it runs on the CPU"):
        assert (LLM(tiny).backend, asked) == ("native", ["cuda"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "jax"}, "unknown backend"),
        ({"backend": "torch", "quant": "q4"}, "the quant q4 does not go with the torch back end"),
        ({"backend": "native", "device": "cuda"}, "the native back end does not go with the device cuda"),
        ({"device": "cuda:99"}, "the device 'cuda:99' cannot be used"),
        ({"device": "gpu"}, "the device 'gpu' cannot be used"),
    ],
)
def test_wishes_that_cannot_be_met_are_refused(tiny, options, message):
    with pytest.raises(InputError, match=message):
        LLM(tiny, **options)


def test_a_folders_code_and_pickles_are_left_alone(tmp_path):
    folder = write_model(tmp_path / "model")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "adapter_model.bin").write_bytes(b"not read")
    edit_json(
        folder / "config.json",
        auto_map={"AutoModelForCausalLM": "custom.Model"},
        transformers_weights="adapter_model.bin",
        attn_implementation="nobody/kernel",
    )
    assert load(folder, backend="torch").backend.model.config._attn_implementation == "sdpa"
    assert not (tmp_path / "ran").exists()


def test_missing_weights_are_not_made_up(tmp_path):
    folder = write_model(tmp_path / "model", edit=lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"))
    with pytest.raises(ModelError, match=r"lack the tensor model\.layers\.1\.mlp\.up_proj"):
        load(folder, backend="torch")


def test_a_model_that_ignores_positions_fails_the_check():
    model = tiny_model()
    model.model.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"position_ids": None}), with_kwargs=True
    )
    with pytest.raises(UnsupportedError, match="logits in a trial differ"):
        paths.backend_for(model)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
class TestTunedPath:
    @pytest.fixture(autouse=True)
    def tuned(self, monkeypatch):
        monkeypatch.setattr(paths, "_wants_tuning", lambda model: True)

    @pytest.mark.triton
    @pytest.mark.parametrize(
        ("family", "changes"),
        [
            ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}, "mlp_bias": True}),
            ("qwen2", {"use_sliding_window": False}),
            ("mistral", {"sliding_window": None, "head_dim": 32}),
        ],
    )
    def test_the_family_passes_the_check_and_keeps_its_weights(self, family, changes, tmp_path):
        model = tiny_model(family, **changes).to(DEVICE)
        before = {name: weight.clone() for name, weight in model.state_dict().items()}
        assert "tuned" in paths.backend_for(model).summary
        torch.testing.assert_close(type(model).from_pretrained(saved(model, tmp_path)).to(DEVICE).state_dict(), before)

    def test_other_models_take_the_general_path(self):
        hooked = tiny_model()
        hooked.model.layers[0].register_forward_hook(lambda *_: None)
        for model in hooked, tiny_model("mistral"), tiny_model("qwen3"):
            assert isinstance(paths.backend_for(model.to(DEVICE)), GeneralBackend)

    def test_the_pool_grows_and_gets_every_page_back(self):
        from forerun.backends.pytorch.pool import PagedCache, PagePool

        pool, first, second = PagePool(1, 1, 2, torch.zeros(1)), PagedCache(), PagedCache()
        pool.reserve(first, 100)
        pool.tensor[:, :, first.slots(range(100))] = torch.arange(100.0)[:, None, None]
        pool.commit(first, [*range(70), 99])
        pool.reserve(second, 5000)
        forked = pool.fork(first, 71)
        assert pool.tensor[0, 0, forked.slots(range(71)), 0, 0].tolist() == [*range(70), 99]
        del first, second, forked
        assert sorted(pool.free) == list(range(1, pool.tensor.shape[2] // 64))

    @pytest.mark.triton
    def test_the_kernels_compile_for_an_h100(self, monkeypatch):
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        done = subprocess.run(
            [sys.executable, Path(__file__).with_name("compile_kernels.py")], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert all(size > 1000 for size in json.loads(done.stdout).values())

    def test_the_gpu_script_runs_on_a_bare_machine(self, tmp_path):
        """It has what PyTorch, Triton and transformers bring, and the checkout."""
        absent = [
            "forerun._native",
            "gguf",
            "platformdirs",
            "psutil",
            "llguidance",
            "xxhash",
            "cpuinfo",
            "fastapi",
            "pydantic",
            "accelerate",
        ]
        script = Path(__file__).parents[2] / "benchmarks/gpu.py"
        run = f"sys.modules.update(dict.fromkeys({absent})); runpy.run_path({str(script)!r}, run_name='__main__')"
        command = [sys.executable, "-c", f"import runpy, sys; {run}", "--shape", "tiny", "--device", DEVICE]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert (done.returncode, "tokens equal: yes" in done.stdout) == (0, True), done.stderr


@pytest.fixture
def small_gpu(monkeypatch):
    """The CPU stands in for it. It notes whether the model was still held whenever memory was given back."""
    gpu = SimpleNamespace(free=0, models=[], held=[])
    backend_for = loading.backend_for

    def noting(model):
        gpu.models.append(weakref.ref(model))
        return backend_for(model)

    def give_back(device):
        gc.collect()
        gpu.held.append(any(model() for model in gpu.models))

    monkeypatch.setattr(loading, "backend_for", noting)
    monkeypatch.setattr(loading, "free_bytes", lambda device: gpu.free)
    monkeypatch.setattr(loading, "give_back", give_back)
    return gpu


def test_the_cache_is_sized_from_the_devices_memory(tmp_path, small_gpu):
    folder, small_gpu.free = write_model(tmp_path, max_position_embeddings=200_000), 5.1e8
    llm = LLM(folder, backend="torch")
    assert 10_000 < llm.max_context < 1e7 / llm._model.backend.token_bytes
    with pytest.raises(InputError, match="leaves no room"):  # at once, and not in mid-request
        llm.generate([1] * 30_000)
    assert LLM(folder, backend="torch", cache_gb=0.001).max_context < 3000


@pytest.mark.parametrize("failure", ["weights", "cache", "cache_gb"])
def test_a_model_that_does_not_fit_gives_its_memory_back(tiny, small_gpu, monkeypatch, failure):
    def out_of_memory(model):
        small_gpu.models.append(weakref.ref(model))
        raise RuntimeError("MPS backend out of memory")

    small_gpu.free = 1e9 * (failure == "cache_gb")
    if failure == "weights":
        monkeypatch.setattr(loading, "backend_for", out_of_memory)
    with pytest.raises(MemoryError, match="does not fit on cpu"):
        LLM(tiny, backend="torch", cache_gb=1 if failure == "cache_gb" else None)
    assert (len(small_gpu.models), small_gpu.held) == (1, [False])


def test_a_pool_grows_where_the_device_cannot_hold_two(monkeypatch):
    pool, empty, refusals = PagePool(2, 1, 4, torch.zeros(1)), torch.empty, []
    expected, old = pool.tensor.normal_().clone(), weakref.ref(pool.tensor)

    def within_memory(*shape, **options):
        if old() is not None:
            refusals.append(shape)
            raise torch.OutOfMemoryError
        return empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", within_memory)
    pool.reserve(cache := PagedCache(), 40 * 64)
    assert (len(refusals), len({page.number for page in cache.pages})) == (1, 40)
    assert torch.equal(pool.tensor[:, :, : expected.shape[2]], expected)


def test_only_cuda_is_sent_a_temporary_without_waiting(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking: non_blocking)
    assert [sent([1], torch.device(kind)) for kind in ("cuda", "mps", "xpu")] == [True, False, False]
    sources = Path(logits.__file__).parent.glob("*.py")
    assert [path.name for path in sources if "non_blocking" in path.read_text()] == ["device.py"]
