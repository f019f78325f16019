"""The same tokens from a language model, sooner, with no draft model.

The names here are the public API; every submodule is internal.
"""

from forerun.core.request import Stats
from forerun.core.sampling import Logprobs
from forerun.errors import ForerunError, InputError, ModelError
from forerun.generation import Stream
from forerun.job import Output
from forerun.llm import LLM

__all__ = ["LLM", "ForerunError", "InputError", "Logprobs", "ModelError", "Output", "Stats", "Stream"]
