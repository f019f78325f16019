"""A LoRA adapter, from PEFT's folder or from a GGUF file, under the names of the weights that it changes."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint import views
from forerun.checkpoint.files import ADAPTER_CONFIG, ModelFiles
from forerun.checkpoint.metadata import Metadata
from forerun.checkpoint.safetensors_file import read_safetensors
from forerun.checkpoint.tensors import FLOATS, QUANTISED, Tensor, Tensors
from forerun.core.sampling import Floats
from forerun.errors import ModelError
from forerun.models import naming
from forerun.models.config import ModelConfig
from forerun.models.family import ByName
from forerun.models.layers import RECURRENT, DeltaNet
from forerun.models.registry import BY_GGUF_ARCHITECTURE

MAX_RANK = 1024
_WEIGHTS, _PICKLED = "adapter_model.safetensors", "adapter_model.bin"
_PEFT_NAME = re.compile(r"(?:base_model\.model\.)?(.+?)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_GGUF_NAME = re.compile(r"(.+)\.lora_([ab])")
# Each makes another method of it, whose arithmetic is not implemented.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "layer_replication",
    "fan_in_fan_out",
    "trainable_token_indices",
    "lora_bias",
    "arrow_config",
    "kasa_config",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")  # the others also change the model's own weights


class Factors(NamedTuple):
    """`up` times `down` is added to a matrix. An embedding's `down` has an input for each token."""

    name: str  # in its file
    down: Floats  # [rank, input]
    up: Floats  # [output, rank]


class _Pair(NamedTuple):
    down: Floats  # [rank, input], or a stack of those
    scale: float


def holds_adapter(files: ModelFiles) -> bool:
    return not files.is_gguf and files.has(ADAPTER_CONFIG) and any(map(files.has, (_WEIGHTS, _PICKLED)))


class Lora:
    """Only its headers are read until its `factors` are wanted."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        if file := files.gguf:
            self._settings, self.stored = file.settings, file.tensors
            if (file.settings.get("general.type"), file.settings.get("adapter.type")) != ("adapter", "lora"):
                raise self.refusal("is a GGUF file, but not of a LoRA")
            variants = ["adapter.alora.invocation_tokens"]
        else:
            self._settings = Metadata(files.read_json(ADAPTER_CONFIG), f"{ADAPTER_CONFIG} of {files.name}: ")
            if self._settings.get("peft_type", "LORA") != "LORA":
                self._settings.refuse("peft_type", "'LORA'")
            if self._settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
                cause = "which changed the model's own weights too; have PEFT save it as a plain LoRA, or merge it"
                raise self.refusal(f"has init_lora_weights {self._settings.get('init_lora_weights')!r:.40}, {cause}")
            if not files.has(_WEIGHTS) and files.has(_PICKLED):
                raise self.refusal(f"has its weights only as a pickle, which could run code; save it as {_WEIGHTS}")
            self.stored, variants = read_safetensors([files.open(_WEIGHTS)]), list(_VARIANTS)
        if variant := next(filter(self._settings.get, variants), None):
            raise self.refusal(f"uses {variant}, which is not supported; merge it into the weights")
        self._pattern = _GGUF_NAME if files.is_gguf else _PEFT_NAME

    def refusal(self, cause: str) -> ModelError:
        return ModelError(f"the adapter {self.files.name} {cause}")

    def base(self, refresh: bool) -> ModelFiles:
        """The model that a PEFT folder was trained on. A relative path may start from that folder, too."""
        name, revision = self._settings.get("base_model_name_or_path"), self._settings.get("revision")
        way_on = f"give the model, and --lora {self.files.name}"
        if not name or not isinstance(name, str):
            raise self.refusal(f"does not name its model; {way_on}")
        beside = self.files.require(ADAPTER_CONFIG).parent / name
        try:
            if local := next((path for path in (Path(name), beside) if path.exists()), None):
                return ModelFiles(local)
            files = ModelFiles(name, revision=revision if isinstance(revision, str) else None, refresh=refresh)
            _ = files.gguf or files.require("config.json")
        except (ModelError, OSError, ValueError) as error:
            raise self.refusal(f"is for {name!r:.200}, which cannot be had ({error}); {way_on}") from None
        return files

    @cached_property
    def digest(self) -> str:
        """Of all that decides what it computes."""
        return f"{self.stored.digest()} {self._settings.values!r}"

    @property
    def unties(self) -> bool:
        """Whether a whole new embedding leaves a tied head as it was, and the other way round."""
        return bool(self._settings.get("modules_to_save")) and not self._settings.get("ensure_weight_tying")

    def replacements(self, config: ModelConfig) -> ByName:
        """The weights that it holds whole, such as a trained norm or a larger embedding."""
        whole = {
            name if self.files.is_gguf else _module_name(name): tensor
            for name, tensor in self.stored.by_name.items()
            if not self._pattern.fullmatch(name)
        }
        named = self._named(whole, config)
        if reordered := [tensor.name for name, tensor in named.items() if self._head_order(name, config) is not None]:
            raise self.refusal(f"replaces {reordered[0]}, and so needs its model in the same kind of file")
        return named

    def factors(self, config: ModelConfig) -> dict[str, Factors]:
        halves: dict[str, dict[str, Tensor]] = {}
        for name, tensor in self.stored.by_name.items():
            if found := self._pattern.fullmatch(name):
                halves.setdefault(found[1], {})[found[2].upper()] = tensor
        ups, pairs = ByName(), {}
        for module, own in halves.items():
            if len(own) < 2:
                raise self.refusal(f"has only one of the two factors of {module}")
            read = self._from_gguf if self.files.is_gguf else self._from_peft
            name, up, pairs[own["B"].name] = read(module, self._floats(own["A"]), self._floats(own["B"]), config)
            if not 0 < pairs[own["B"].name].down.shape[-2] <= MAX_RANK:
                raise self.refusal(f"has a rank above {MAX_RANK} in {module}")
            ups[name] = views.of_values(own["B"].name, up)
        factors = {
            name: self._factors(name, up, pairs[up.name], config) for name, up in self._named(ups, config).items()
        }
        if not (factors or self.replacements(config)):
            raise self.refusal("changes none of the text model's weights")
        return factors

    def _floats(self, tensor: Tensor) -> Floats:
        if tensor.dtype not in FLOATS + QUANTISED or len(tensor.shape) not in (2, 3) or not all(tensor.shape):
            raise self.refusal(f"has a tensor {tensor.name} that is no matrix of numbers")
        values = tensor.floats(0, math.prod(tensor.shape[:-1])).reshape(tensor.shape)
        if not np.isfinite(values).all():
            raise self.refusal(f"has a weight that is not finite in {tensor.name}")
        return values

    def _from_gguf(self, name: str, down: Floats, up: Floats, config: ModelConfig) -> tuple[str, Floats, _Pair]:
        alpha = self._settings.positive("adapter.lora.alpha") if self._settings.get("adapter.lora.alpha") else None
        return name, up, _Pair(down.T if name == "token_embd.weight" else down, alpha / up.shape[-1] if alpha else 1)

    def _from_peft(self, module: str, down: Floats, up: Floats, config: ModelConfig) -> tuple[str, Floats, _Pair]:
        name, experts = _module_name(module), config.experts
        if experts and name.endswith(".experts") and down.ndim == up.ndim == 2 and not len(down) % experts.count:
            # Each of the module's stacks that is adapted wraps it once more.
            targets = self._settings.items("target_parameters", str)
            stacks = [one for one in ("down_proj", "gate_up_proj") if any(target.endswith(one) for target in targets)]
            if (depth := module.count(".base_layer")) >= len(stacks) or up.shape[1] != len(down):
                raise self.refusal(f"has factors of {module} that its target_parameters do not account for")
            name, down = f"{name}.{stacks[depth]}", down.reshape(experts.count, -1, down.shape[1])
            order = (2, 1, 0) if config.family.safetensors.transposed_experts else (2, 0, 1)
            up = up.reshape(len(up), -1, experts.count).transpose(order)
        rank = down.shape[-2]
        return (
            f"{name}.weight",
            up,
            _Pair(down, self._alpha(name) / (rank**0.5 if self._settings.get("use_rslora") else rank)),
        )

    def _alpha(self, module: str) -> float:
        own = self._settings.within("alpha_pattern")
        try:
            key = next((key for key in own.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except re.error:
            self._settings.refuse("alpha_pattern", "an object whose keys are regular expressions")
        return own.positive(key) if key is not None else self._settings.positive("lora_alpha", 8)

    def _named(self, by_name: ByName, config: ModelConfig) -> ByName:
        tensors = Tensors([], by_name)
        if not self.files.is_gguf:
            return dict(naming.from_safetensors(naming.of_text_model(tensors), config).by_name)
        architecture = self._settings.text("general.architecture")
        family, own = BY_GGUF_ARCHITECTURE.get(architecture), config.family.gguf_architecture
        # The safetensors of one family may be converted to another's architecture, as Mistral's are to Llama's.
        if not family or (own and not own.startswith(architecture)):
            raise self.refusal(f"is for the architecture {architecture!r:.40}, which is not the model's")
        return dict(naming.from_gguf(tensors, replace(config, family=family)).by_name)

    def _head_order(self, name: str, config: ModelConfig) -> Callable[[int], NDArray[np.intp]] | None:
        """If the model orders its value heads otherwise: for each of so many rows or inputs, the adapter's own."""
        layer = naming.layer_of(name, config)
        if not (layer and RECURRENT in name and isinstance(net := layer.mixer, DeltaNet)):
            return None
        if net.tiled == (self.files.is_gguf and config.family.gguf.tiled_values) or name.endswith("norm.weight"):
            return None
        heads = np.arange(net.value_heads).reshape((net.key_heads, -1) if net.tiled else (-1, net.key_heads)).T.ravel()

        def order(count: int) -> NDArray[np.intp]:
            rows = np.arange(count)
            if (values := rows[-net.values :]).size % net.value_heads == 0:  # or its shape is refused later
                values[:] = values.reshape(net.value_heads, -1)[heads].ravel()
            return rows

        return order

    def _factors(self, name: str, tensor: Tensor, pair: _Pair, config: ModelConfig) -> Factors:
        down, expert = pair.down, re.search(rf"{naming.EXPERTS}\.(\d+)\.", name)
        if down.ndim == 3 and expert and int(expert[1]) < len(down):
            down = down[int(expert[1])]
        if len(tensor.shape) != 2 or down.ndim != 2 or tensor.shape[1] != len(down):
            raise self.refusal(f"has a factor {tensor.name} that does not fit the other")
        up = tensor.floats(0, tensor.shape[0]) * np.float32(pair.scale)
        if (order := self._head_order(name, config)) and "out_proj" in name:
            down = down[:, order(down.shape[1])]
        elif order:
            up = up[order(len(up))]
        return Factors(tensor.name, down, up)


def _module_name(name: str) -> str:
    """As the model has it, without PEFT's wrappers. A model that was loaded without its head lacks `model.`."""
    name = re.sub(r"^base_model\.model\.|\.(base_layer|modules_to_save(\.default)?)(?=\.|$)", "", name)
    return f"model.{name}" if name.startswith(("layers.", "embed_tokens", "norm.")) else name
