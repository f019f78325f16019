"""One call of the API: its prompts, each with its options."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from forerun.api.options import GenerationOptions, check_names
from forerun.api.translate import output_of, request_of
from forerun.chat.events import Finished, Output
from forerun.chat.render import RenderedRequest
from forerun.errors import InputError, naming_prompt
from forerun.runtime.confinement import check_survivable
from forerun.runtime.job import Job, JobMaker
from forerun.runtime.model import Model

_UNUSED = {
    "thinking": "the options for thinking have no effect: this model or prompt has no thought",
    "schema.parameters": "no grammar can be made of a tool's schema, so only its arguments' types are enforced",
    "ignore_eos": "ignore_eos has no effect with a schema, a grammar or tools",
}
_WANTS_MESSAGES = (
    "a string is continued as it is, and this is a chat model; to ask it something, pass messages: "
    '[{"role": "user", "content": ...}]'
)


class ApiCall:
    """Its options are checked when it is made. It gathers warnings, so that they can point at the user's line."""

    def __init__(
        self, model: Model, prompts: Sequence[Any], options: Sequence[Mapping[str, Any]], drafter: str
    ) -> None:
        self._model, self._options, self._requests = model, options, []
        for index, (prompt, given) in enumerate(zip(prompts, options, strict=True)):
            check_names(given, GenerationOptions.__annotations__)
            with naming_prompt(index, len(prompts)):
                self._requests.append(request_of(prompt, given))
        self.choices = sum(request.n for request in self._requests)
        self._warnings: dict[str, bool] = {}  # and whether each has been given
        if drafter != "auto" and any(given.get("prediction") for given in options):
            self._warnings["prediction has no effect: only the drafter 'auto' reads it"] = False
        if any(self._lacks_template(prompt) and prompt.rstrip().endswith("?") for prompt in prompts):
            self._warnings[_WANTS_MESSAGES] = False

    @classmethod
    def of_batch(
        cls, model: Model, prompts: Any, shared: Mapping[str, Any], predictions: Any, per_prompt: Any, drafter: str
    ) -> "ApiCall":
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts, not one string")
        check_names(shared, GenerationOptions.__annotations__)
        predictions = [None] * len(prompts) if predictions is None else predictions
        if isinstance(predictions, str) or len(predictions) != len(prompts):
            raise InputError("generate_batch takes a list with one prediction, or None, for each prompt")
        per_prompt = [{}] * len(prompts) if per_prompt is None else per_prompt
        if len(per_prompt) != len(prompts) or not all(isinstance(own, Mapping) for own in per_prompt):
            raise InputError("per_prompt takes a list with one dict of options for each prompt")
        options = [{**shared, "prediction": text, **own} for text, own in zip(predictions, per_prompt, strict=True)]
        return cls(model, prompts, options, drafter)

    def jobs(self, maker: JobMaker) -> list[Job]:
        """Rendering, tokenizing and compiling, which can take a while."""
        return maker.cohort(list(self._rendered()))

    def outputs(self, ends: Iterable[Finished]) -> list[Output]:
        waiting, outputs = iter(sorted(ends, key=lambda end: end.choice)), []
        for request, given in zip(self._requests, self._options, strict=True):
            outputs.append(output := output_of([next(waiting) for _ in range(request.n)], given.get("response_format")))
            if self._lacks_template(request.prompts[0]) and self._model.end_ids.intersection(output.token_ids[:1]):
                self._warnings.setdefault(_WANTS_MESSAGES, False)
        return outputs

    def only_output(self, ends: Iterable[Finished], depth: int = 0) -> Output:
        [output] = self.outputs(ends)
        self.warn(1 + depth)
        return output

    def warn(self, depth: int = 0) -> None:
        """Of each thing once. `depth` counts the frames between the API's method and this call."""
        for message, done in self._warnings.items():
            if not done:
                self._warnings[message] = True
                warnings.warn(message, stacklevel=3 + depth)

    def _lacks_template(self, prompt: object) -> bool:
        """Whether it is a string for a chat model, and not a chat that was written out."""
        has_template, control = self._model.template.source, self._model.tokenizer.special.control
        return isinstance(prompt, str) and bool(has_template) and not any(token in prompt for token in control)

    def _rendered(self) -> Iterator[RenderedRequest]:
        for index, request in enumerate(self._requests):
            with naming_prompt(index, len(self._requests)):
                check_survivable(request)
                rendered = self._model.renderer.render(request)
            for name in rendered.unused:
                keyword = name.removeprefix("schema.")
                self._warnings.setdefault(
                    _UNUSED.get(name, f"the schema's {keyword} is not enforced, and left to the model"), False
                )
            yield rendered
