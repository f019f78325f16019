"""A model that is ready to run: its weights on a back end, its tokenizer and its chat template."""

import sys
from functools import cached_property
from typing import TYPE_CHECKING

from forerun.backends.choice import check_backend, load_backend
from forerun.chat.render import ChatText, RenderedPrompt, Renderer
from forerun.chat.request import Prompt
from forerun.chat.template import ChatTemplate
from forerun.config import LoadConfig
from forerun.drafters.table_store import TableName
from forerun.models.checkpoint import Checkpoint
from forerun.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from forerun.chat.grammar import Vocabulary


class Model:
    def __init__(self, config: LoadConfig) -> None:
        check_backend(config)
        self.checkpoint = checkpoint = Checkpoint(config.model)
        self.name, self.public_name = checkpoint.files.name, checkpoint.files.public_name
        self.tokenizer = tokenizer = Tokenizer(checkpoint.files)
        self.table_name = TableName(checkpoint.files.label, tokenizer.digest)
        self.backend = load_backend(config, checkpoint)
        self.end_ids = checkpoint.end_ids | tokenizer.end_ids
        template = ChatTemplate(tokenizer.chat_template, tokenizer.named_tokens)
        self.renderer = Renderer(template, tokenizer.special, self.end_ids, config.parse_special)
        checkpoint.files.remember()
        if config.progress:
            print(f"{self.backend.name} back end: {self.backend.summary}", file=sys.stderr, flush=True)

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        from forerun.chat.grammar import Vocabulary  # slow to import

        return Vocabulary(self.tokenizer, self.backend.vocab_size, self.end_ids)

    def encode(self, prompt: Prompt) -> list[int]:
        return self.tokenize(self.renderer.prompt(prompt))

    def tokenize(self, prompt: RenderedPrompt) -> list[int]:
        if isinstance(prompt, ChatText):
            return self.tokenizer.encode(prompt.text, aliased=prompt.aliased)
        return self.tokenizer.encode(prompt, add_special_tokens=True) if isinstance(prompt, str) else prompt
