"""The forms in which models write tool calls."""

from forerun.chat.tool_formats.base import ToolFormat
from forerun.chat.tool_formats.gemma4 import Gemma4
from forerun.chat.tool_formats.harmony import Harmony
from forerun.chat.tool_formats.hermes import Hermes
from forerun.chat.tool_formats.llama3 import Llama3
from forerun.chat.tool_formats.minicpm import MiniCpmXml
from forerun.chat.tool_formats.mistral import Mistral, MistralList, MistralWithIds
from forerun.chat.tool_formats.pythonic import Pythonic
from forerun.chat.tool_formats.qwen_xml import QwenXml

HERMES = Hermes()
_FORMATS = (
    Harmony(),
    Gemma4(),
    QwenXml(),
    MiniCpmXml(),
    Pythonic(),
    MistralWithIds(),
    Mistral(),
    MistralList(),
    Llama3(),
    HERMES,
)


def format_of(template: str) -> ToolFormat | None:
    return next((one for one in _FORMATS if one.is_in(template)), None)
