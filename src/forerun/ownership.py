"""Which files Forerun may delete or overwrite: only those that it can prove it wrote.

The proof is a file's name together with its content. `storage` asks here before it changes anything.
"""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from forerun.errors import InputError

PLOT_MARK = "Drawn by forerun bench"
BATCH_ID = "batch_req_forerun1_"
COPY_MARK = "forerun.source"  # the first key of a GGUF file that Forerun has rewritten
_START_BYTES = 1 << 20
_JSON_BYTES = 1 << 28
_LABEL = r"[\w.-]*-[0-9a-f]{12}"  # a model's name, and a digest of where it lies
_DIGEST = "[0-9a-f]{16}"

Proof = Callable[[BinaryIO], bool]


class ForeignFileError(InputError, OSError):
    """A file of someone else's lies where Forerun was to write."""


class Kind(NamedTuple):
    what: str
    proof: Proof
    name: str = "(?s:.*)"
    # Its name holds a digest or a time that nobody else would come by. That name proves a damaged file too, if
    # Forerun has worked it out itself: now, to write the file, or earlier, as its lock beside the file shows.
    unique_name: bool = False

    @property
    def partial_suffix(self) -> str:
        """Of the next version, while it is being written."""
        return ".partial" if self.unique_name else ".forerun-partial"


def _holds(pattern: bytes) -> Proof:
    """Near its start, so that a file which was cut short still shows it."""
    return lambda file: bool(re.search(pattern, file.read(_START_BYTES), re.DOTALL))


def _safetensors_with(entry: bytes) -> Proof:
    return _holds(rb'\A.{8}\{(?=")[^\0]*?' + entry)


def _json_with(keys: str, optional: str = "", version: int | None = None) -> Proof:
    """An object with these keys and no others."""

    def proof(file: BinaryIO) -> bool:
        found = json.loads(file.read(_JSON_BYTES))
        if not isinstance(found, dict) or version not in (None, found.get("version")):
            return False
        return found.keys() - optional.split() == set(keys.split())

    return proof


def _in_home(what: str, name: str, start: bytes) -> Kind:
    return Kind(what, _holds(rb"\A" + start), name, unique_name=True)


WEIGHTS = _in_home(
    "converted weights",
    rf"{_LABEL}-((none|q8|q4)(-(mtp|eagle3|dflash2?|dspark|assistant|ends))?|llama)\.bin",
    rb"(forerun weights \d+\n|GGUF.{28}" + re.escape(COPY_MARK).encode() + b")",
)
TABLE = _in_home("a draft table", rf"{_LABEL}\.{_DIGEST}(\.key-{_DIGEST})?\.npz", rb"PK\x03\x04.{26}version\.npy")
COSTS = _in_home("the costs of a step", rf"{_LABEL}\.{_DIGEST}\.v\d+\.json", rb"\[[-\d]")
NOTE = _in_home("a note of the hub's files", rf"{_LABEL}\.json", rb'\{"version": \d+, "(revision|files)": ')
DOWNLOADS = _in_home("a list of downloads", rf"{_LABEL}\.downloads", rb'\["')
FINDINGS = _in_home("findings about weights", rf"{_LABEL}\.findings", rb'\{"stamp": ')
TOKENIZER = _in_home("a tokenizer", rf"{_LABEL}\.tokenizer", rb"forerun tokenizer \d+\n")
PREFIX_FOLDER = rf"{_LABEL}\.{_DIGEST}(\.key-{_DIGEST})?"
PREFIX = _in_home("a stored prefix", r"[0-9a-f]{32}\.prefix", rb"forerun prefix \d+\n")
PIECE = _in_home("a piece of a stored prefix", r"[0-9a-f]{32}\.piece", rb"forerun prefix \d+\n")
RECORD = Kind("a record", _safetensors_with(b'"accepted":'), r"\d{20}-\d+\.safetensors", unique_name=True)
HISTORY = Kind("the history of forerun chat", _holds(rb"\A\r?\n# \d{4}-\d\d-\d\d [\d:.]+\r?\n\+"), "history")

HEADS_CONFIG = Kind(
    "the config of heads", _json_with("version model architecture depth without", "width taps private"), r"heads\.json"
)
HEADS_WEIGHTS = Kind("the weights of heads", _safetensors_with(rb'"vocabulary":\{"dtype":"I32"'), r"heads\.safetensors")
TRAINING_REPORT = Kind(
    "a report of training",
    _json_with("tokens answer_tokens passages epochs steps seconds held_out curve"),
    r"training\.json",
)
# A PNG by Matplotlib, of 1080 by 432 pixels.
CURVES = Kind("a plot of training", _holds(rb"\A\x89PNG.{8}IHDR\0\0\x048\0\0\x01\xb0.{,40}Matplotlib"), r"curves\.png")
JOURNAL = Kind("a journal of training", _json_with("settings seconds shards"), r"journal\.json")
CHECKPOINT = Kind("a checkpoint of training", _safetensors_with(rb'"place":"\['), r"checkpoint\.safetensors")
FEATURES = Kind("features", _safetensors_with(b'"top_probabilities":'), r"(training|held-out)-\d{9}\.safetensors")
FEATURES_ORIGIN = Kind("a list of features", _json_with("version model prompts max_tokens", "taps"), r"features\.json")
LOCK = Kind("a lock", lambda file: not file.read(1), r"(run|computing|features\.json|heads\.safetensors)\.lock")

SAVED_CHAT = Kind("a saved conversation", _json_with("version messages", version=1))
BENCH_REPORT = Kind(
    "a report of forerun bench",
    _json_with("version model backend quant machine settings results all_equal", "step_seconds"),
)
BATCH_RESULTS = Kind(
    "a batch's results",  # of which a kill may have left only the first bytes
    lambda file: f'{{"id": "{BATCH_ID}'.encode().startswith(file.read(len(BATCH_ID) + 8)),
)
BENCH_PLOT = Kind("a plot of forerun bench", _holds(PLOT_MARK.encode()))


def _is_file(path: Path) -> bool:
    """And no link, which proves nothing: Forerun makes none."""
    return os.path.isfile(path) and not os.path.islink(path)


def _has_content_of(path: Path, kind: Kind) -> bool:
    with suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
        return kind.proof(file)
    return False


def lock_of(path: Path) -> Path:
    return path.with_name(path.name + ".lock")


def own_versions(path: Path, kind: Kind) -> list[Path]:
    """Of a file, and what a writer has made of its next version, those that may be deleted."""
    if not re.fullmatch(kind.name, path.name, re.ASCII):
        return []
    partial = path.with_name(path.name + kind.partial_suffix)
    was_named = kind.unique_name and _is_file(lock_of(path))
    return [
        version
        for version in filter(_is_file, (path, partial))
        if was_named or (version is partial and not kind.unique_name) or _has_content_of(version, kind)
    ]


def writable_target(path: Path, kind: Kind) -> Path:
    """The file that a write to `path` replaces, which for a link is its target. Raises if that is not allowed."""
    is_link = os.path.islink(path)
    target = Path(os.path.realpath(path)) if is_link else path
    if not os.path.lexists(target):
        return target
    if os.path.isfile(target) and (
        (kind.unique_name and not is_link) or not os.path.getsize(target) or _has_content_of(target, kind)
    ):
        return target
    raise ForeignFileError(f"{path} exists, and is not {kind.what}, so it is left alone")


def is_as_downloaded(file: Path, listing: Path) -> bool:
    """Whether neither a file of the hub's cache nor its link has changed since Forerun listed it as its download."""
    with suppress(OSError):
        return max(file.stat().st_mtime_ns, file.lstat().st_mtime_ns) <= listing.stat().st_mtime_ns
    return False
