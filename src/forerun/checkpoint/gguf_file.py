"""A GGUF file, or the parts of a split one: its settings, and where its tensors lie."""

import re
from collections.abc import Callable

from gguf import LlamaFileType

from forerun.checkpoint.gguf_header import GgufHeader
from forerun.checkpoint.metadata import Metadata
from forerun.checkpoint.ollama_layout import in_llama_layout
from forerun.checkpoint.source_file import SourceFile
from forerun.checkpoint.tensors import Tensor, Tensors
from forerun.errors import ModelError

MAX_PARTS = 1024
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def _read_header(file: SourceFile) -> GgufHeader:
    path = file.path
    if file.read(0, min(4, file.size)).tobytes() != b"GGUF":
        raise ModelError(f"{path} is not a GGUF file; give one, or the folder that holds config.json and safetensors")
    try:
        return GgufHeader(file)
    except ValueError as error:
        raise ModelError(f"{path} is truncated, damaged or of a kind that is not read: {str(error)[:300]}") from None


class GgufFile:
    def __init__(self, name: str, fetch: Callable[[str], SourceFile]) -> None:
        """Any part of a split file stands for all. `fetch` finds a file by its name."""
        names = [name]
        if (match := _PART.fullmatch(name)) and 0 < int(match[2]) <= MAX_PARTS:
            names = [f"{match[1]}-{part:05}-of-{match[2]}{match[3]}" for part in range(1, int(match[2]) + 1)]
        files = list(map(fetch, names))
        by_name: dict[str, Tensor] = {}
        self.header_sizes: list[int] = []  # of each part
        for number, file in enumerate(files):
            header = _read_header(file)
            settings = Metadata(header.values, f"{file.path.name}: ")
            # llama.cpp writes a count of 0 into a file that it has merged.
            if (settings.get("split.no", 0), settings.get("split.count") or 1) != (number, len(files)):
                raise ModelError(
                    f"{file.path} is not the part of a split model that its name says; "
                    "the parts lie side by side, named like model-00001-of-00003.gguf"
                )
            if not number:
                first = settings
            by_name |= header.tensors
            self.header_sizes.append(header.size)
        self.settings, self.tensors = in_llama_layout(first, Tensors(files, by_name))
        has_eyes = any(name.startswith("v.") for name in by_name)  # llama.cpp keeps those in a file of their own
        is_same = self.settings.values == first.values and self.tensors.by_name.keys() == by_name.keys()
        self.is_translated = has_eyes or not is_same

    @property
    def quantisation(self) -> str:
        """The name of its mix of types, if it has one."""
        stated = self.settings.get("general.file_type")
        return next((kind.name.partition("_")[2] for kind in LlamaFileType if kind == stated), "")
