"""A model's tokenizer, and what its files say about chat."""

import gc
import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from forerun.checkpoint.files import ModelFiles
from forerun.checkpoint.metadata import Metadata
from forerun.errors import InputError, ModelError
from forerun.text.core import Core, Json, build_core, encode, part_of, without_first_space
from forerun.text.kept import compact, kept
from forerun.text.special import SpecialTokens, with_aliases

MAX_CHARACTERS = 4_000_000  # in one text; tokenizing more would take long only to overflow the context
MAX_TEXT_BYTES = 4 * MAX_CHARACTERS
_LARGE_BYTES = 8_000_000  # of a tokenizer.json. A smaller one is read in a few tenths of a second
_FILL_IN_ENDS = ("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")  # Qwen-Coder's, after the middle that it filled in
_NOT_PICKLED = ("core", "aliased", "unspaced", "_in_order")


@contextmanager
def _no_collections() -> Iterator[None]:
    """Half a million new pairs would make Python search them for cycles many times over."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Tokenizer:
    def __init__(self, files: ModelFiles) -> None:
        self._in_order: Sequence[str | None] | None = None  # its tokens, if they are at hand
        self._is_gguf = bool(files.gguf)
        if files.gguf:
            self._read_gguf(files.gguf.settings, files.label)
        else:
            self._read_json(files)
        self.end_ids |= {token for token in map(self.core.token_to_id, _FILL_IN_ENDS) if token is not None}

    def __getstate__(self) -> dict[str, Any]:
        """For a worker process. The library's objects are built again there, as not every version can pickle them."""
        _ = self.special  # whose secret both processes must have
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, core=build_core(state["_json"]), _in_order=None)

    def _read_gguf(self, header: Metadata, label: str) -> None:
        from forerun.text.gguf_vocabulary import GgufVocabulary  # slow to import

        with _no_collections():
            vocabulary = GgufVocabulary(header, label)
        self._json, self.core, self.end_ids = vocabulary.json, vocabulary.core, vocabulary.end_ids
        self.chat_template: str | None = header.text("tokenizer.chat_template", "")
        self.named_tokens, self._in_order = vocabulary.special, vocabulary.in_order

    def _read_json(self, files: ModelFiles) -> None:
        path = files.require("tokenizer.json")
        try:
            if len(data := path.read_bytes()) > _LARGE_BYTES:
                with _no_collections():
                    self._json, self.core = kept(files.label, data, partial(_compacted, data))
            else:
                self._json = data.decode("utf-8-sig")
                self.core = build_core(self._json)
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"{path} is not a tokenizer: {error}") from None

        settings = files.read_json("tokenizer_config.json", required=False)
        texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
        special = {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}
        self.chat_template, self.named_tokens = _template_source(files, settings), special
        end = self.core.token_to_id(special["eos_token"]) if "eos_token" in special else None
        self.end_ids = set() if end is None else {end}

    @cached_property
    def digest(self) -> str:
        """The same for tokenizers that number the same tokens alike."""
        return hashlib.sha256(json.dumps(self.tokens).encode()).hexdigest()[:16]

    @property
    def tokens(self) -> Sequence[str | None]:
        return self._in_order or list(map(self.core.id_to_token, range(self.core.get_vocab_size())))

    def part(self, name: str) -> Json | None:
        return part_of(self._json, name)

    @cached_property
    def special(self) -> SpecialTokens:
        return SpecialTokens.of(self.core, self._json)

    def _with_aliases(self, **parts: Json | None) -> Core:
        with _no_collections():
            return build_core(with_aliases(self._json, self.special, parts))

    @cached_property
    def aliased(self) -> Core:
        """The same tokenizer, except that only its alias makes a special token."""
        return self._with_aliases()

    @cached_property
    def unspaced(self) -> Core | None:
        """As `aliased`, but it puts no space before a text. None if this tokenizer never does."""
        parts = {name: self.part(name) for name in ("normalizer", "piece_normalizer", "pre_tokenizer")}
        changed = {name: without_first_space(part) for name, part in parts.items()}
        return (
            None if changed == parts else self._with_aliases(**{name: changed[name] for name in parts if parts[name]})
        )

    def encode_within(self, text: str) -> list[int]:
        """A stretch from the middle of an answer, in which nothing is a special token."""
        tokens = encode(self.unspaced or self.core, text, False)
        is_text = self.unspaced or self._special_ids.isdisjoint(tokens)
        return tokens if is_text else encode(self.aliased, text, False)

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(self.special.ids.values())

    def encode(self, text: str, *, add_special_tokens: bool = False, aliased: bool = False) -> list[int]:
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"the text has {len(text)} characters; the limit is {MAX_CHARACTERS}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start}") from None
        return encode(self.aliased if aliased else self.core, text, add_special_tokens)

    def encode_prompt(self, text: str, *, is_chat: bool = False, aliased: bool = False) -> list[int]:
        """With exactly one BOS token, if the tokenizer adds that.

        transformers leaves a chat's to the template. llama.cpp adds it, so templates in GGUF files may leave it out.
        """
        tokens = self.encode(text, add_special_tokens=not is_chat, aliased=aliased)
        if self._added_bos is None or (is_chat and not self._is_gguf):
            return tokens
        written = next((at for at, token in enumerate(tokens) if token != self._added_bos), len(tokens))
        return [self._added_bos, *tokens[written:]]

    @cached_property
    def _added_bos(self) -> int | None:
        bos = self.core.token_to_id(self.named_tokens.get("bos_token", ""))
        return bos if self.encode("", add_special_tokens=True)[:1] == [bos] else None


def _compacted(data: bytes) -> tuple[str, Core]:
    text = compact(json.loads(data))
    return text, build_core(text)


def _template_source(files: ModelFiles, settings: dict[str, Any]) -> str | None:
    if path := files.find("chat_template.jinja"):
        return path.read_text("utf-8-sig", "replace")
    source = settings.get("chat_template")
    if isinstance(source, list):
        source = next(
            (named.get("template") for named in source if isinstance(named, dict) and named.get("name") == "default"),
            None,
        )
    return source if isinstance(source, str) else None
