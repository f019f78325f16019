"""Which parts the weights of each kind of drafter make up, and their conversion."""

from dataclasses import dataclass
from typing import NamedTuple

from forerun import _native
from forerun.backends.native.parts import Vector
from forerun.backends.native.plan import Parts, plan_layers, plan_part, tensors_in
from forerun.backends.native.weights import PackedWeights
from forerun.checkpoint import views
from forerun.checkpoint.tensors import Tensors
from forerun.heads.assistant import AssistantWeights
from forerun.heads.block import CONVOLUTIONS, BlockWeights
from forerun.heads.spec import HeadWeights, Intake
from forerun.models.config import ModelConfig


class Host(NamedTuple):
    """The model that a drafter is loaded beside."""

    cpu: _native.Cpu
    config: ModelConfig
    weights: PackedWeights
    quant: str
    converted: str  # the option

    @property
    def embedding(self) -> str:
        return "embedding" if "embedding" in self.weights else "head"

    def planner(self, tensors: Tensors, quant: str | None) -> "Planner":
        """With None for the model's own quant. Beside a model of floats, nothing is rounded."""
        quant = quant or self.quant if self.weights.quantised else "none"
        if quant == "q4":  # rounding twice can cost a drafter only acceptance, and here halves its time
            by_name = {
                name: views.decoded(one) if one.dtype == "Q8_0" else one for name, one in tensors.by_name.items()
            }
            tensors = Tensors(tensors.files, by_name)
        return Planner(self, tensors, quant, {})


@dataclass(frozen=True)
class Planner:
    host: Host
    tensors: Tensors
    quant: str
    parts: Parts

    @property
    def fine(self) -> str:
        """For what is small, or read only by rows."""
        return "none" if self.quant == "none" else "q8"

    def has(self, tensor: str) -> bool:
        return f"{tensor}.weight" in self.tensors.by_name

    def matrix(self, tensor: str, outputs: int, inputs: int, quant: str, name: str = "") -> None:
        self.parts[name or tensor] = plan_part(self.tensors, tensor, outputs, inputs, quant)

    def vector(self, tensor: str, size: int) -> None:
        self.parts[tensor] = Vector({f"{tensor}.weight": size})

    def converted(self, stored_as: tuple[str, str] | None, progress: bool, *unplanned: str) -> PackedWeights:
        self.tensors.check_all_used({*unplanned, *tensors_in(self.parts)})
        host, (label, kind) = self.host, stored_as or ("", "")
        packed = PackedWeights(
            label,
            f"{self.quant}-{kind}",
            self.parts,
            self.tensors,
            host.cpu,
            progress and bool(label),
            host.converted if label else "memory",
            beside=host.weights.bytes_read(1),
        )
        host.weights.drafter_bytes += len(packed.bytes)
        return packed


def head_weights(host: Host, head: HeadWeights, progress: bool) -> PackedWeights:
    spec, plan = head.spec, host.planner(head.tensors, head.quant)
    plan.parts.update(plan_layers(spec.block, plan.tensors, "block", plan.quant, joined=spec.entry is Intake.BESIDE))
    for name, shape in spec.shapes().items():
        if len(shape) == 1:
            plan.parts[name] = Vector({name: shape[0]})
        elif name != "out.weight":  # which is multiplied into the output layer
            # A few channels of raw states are huge, and in 8-bit activations they would drown the others.
            exact = name == "fuse.weight" and not spec.centred
            plan.matrix(name.removesuffix(".weight"), shape[0], shape[1], "none" if exact else plan.quant, name)
    if spec.embeds and plan.has("lm_head"):
        plan.matrix("lm_head", len(head.vocabulary), spec.block.hidden, plan.quant)
    if spec.embeds and plan.has("embedding"):
        plan.matrix("embedding", spec.block.vocab_size, spec.block.hidden, plan.quant)
    return plan.converted(head.stored_as, progress, *spec.shapes())


def block_weights(host: Host, block: BlockWeights, progress: bool) -> PackedWeights:
    spec, plan, config = block.spec, host.planner(block.tensors, "q4"), block.spec.block
    width, rows = config.hidden, config.vocab_size if block.listed is None else len(block.listed)
    plan.matrix("fuse", width, spec.state_width, plan.fine)
    plan.vector("context_norm", width)
    # The context has another norm than the slots, and a convolution comes between a norm and its matrix.
    balanced = () if spec.convolution_taps else ("gate_up",)
    plan.parts.update(plan_layers(config, plan.tensors, "block", plan.quant, balanced=balanced))
    for layer in range(len(config.layers) if spec.convolution_taps else 0):
        for name in CONVOLUTIONS:
            kernels = 2 * spec.convolution_taps
            plan.matrix(f"block.{layer}.{name}.kernel_projection", kernels * spec.convolution_groups, width, plan.fine)
            plan.vector(f"block.{layer}.{name}.base_kernel", kernels * width)
    plan.vector("out_norm", width)
    if plan.has("lm_head"):
        plan.matrix("lm_head", rows, width, plan.quant)
    if plan.has("embedding"):
        plan.matrix("embedding", config.vocab_size, width, plan.fine)
    if spec.rank or spec.candidates:
        plan.matrix("previous", config.vocab_size, spec.rank, plan.fine)
        plan.matrix("next", config.vocab_size if spec.candidates else rows, spec.rank, plan.fine)
    if spec.candidates:
        plan.matrix("selector", spec.rank, width, plan.fine)
    return plan.converted(block.stored_as, progress)


def assistant_weights(host: Host, assistant: AssistantWeights, progress: bool) -> PackedWeights:
    config, plan = assistant.block, host.planner(assistant.tensors, "q4")
    plan.matrix("entry", config.hidden, 2 * host.config.hidden, plan.fine)
    plan.parts.update(plan_layers(config, plan.tensors, "block", plan.quant))
    plan.vector("out_norm", config.hidden)
    plan.matrix("exit", host.config.hidden, config.hidden, plan.fine)
    plan.matrix("lm_head", config.vocab_size, config.hidden, plan.fine if assistant.clusters else plan.quant)
    if assistant.clusters:
        plan.matrix("centroids", len(assistant.clusters.tokens), config.hidden, plan.fine)
    return plan.converted(assistant.stored_as, progress)
