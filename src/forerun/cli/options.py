"""Flags, from the fields of the configs."""

import argparse
from collections.abc import Collection
from dataclasses import MISSING, fields
from typing import Any, NoReturn

from forerun.config import DEFAULT_MODEL, MODEL_VARIABLE, AnswerTokens, Config, SamplingParams
from forerun.errors import InputError


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)  # a later option must not change what a prefix means

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _model_names(prefix: str, **_: object) -> list[str]:
    from argcomplete.completers import FilesCompleter

    from forerun.runtime.library import models_here

    return [*(entry.name for entry in models_here()), *FilesCompleter()(prefix)]


def add_model(parser: Parser, *names: str, **settings: Any) -> None:
    """An argument that names a model, which a shell can complete."""
    settings.setdefault("metavar", "MODEL")
    vars(parser.add_argument(*names, **settings))["completer"] = _model_names


def add_flags(
    parser: Parser,
    config: type[Config],
    *,
    only: Collection[str] = (),
    but: Collection[str] = (),
    sparse: bool = False,
) -> None:
    """A flag for each field that has a help text. `config.among(vars(options))` reads them back.

    If they are `sparse`, those that are not given stay out of the options.
    """
    for field in fields(config):
        option, flag = field.metadata.get("option"), field.name.replace("_", "-")
        if not (option and option.help) or field.name in but or (only and field.name not in only):
            continue
        if field.default is MISSING:  # left unset, so that the config reads the environment
            told = f"{option.help} (default: {MODEL_VARIABLE}, or {DEFAULT_MODEL})"
            add_model(parser, "-m", f"--{flag}", default=argparse.SUPPRESS, help=told)
        elif field.name == "learn":
            parser.add_argument("--learn", action="store_true", default=None, help=option.help)
            told = "store neither the lines typed in a chat nor timings"
            parser.add_argument("--no-learn", dest="learn", action="store_false", default=None, help=told)
        elif option.kind is bool:
            flag, action = (f"no-{flag}", "store_false") if field.default else (flag, "store_true")
            parser.add_argument(f"--{flag}", dest=field.name, action=action, help=option.help)
        else:
            parser.add_argument(
                f"--{flag}",
                type=str.lower if option.choices or field.name == "device" else option.kind,
                default=argparse.SUPPRESS if sparse else field.default,
                choices=option.choices,
                metavar=None if option.kind is str else "N",
                help=option.help
                + ("" if field.default is None else f" (default: {'as advised, or ' * sparse}{field.default})"),
            )
        if field.name == "heads":
            parser.add_argument("--no-heads", dest="heads", action="store_const", const=False, help="use none")


def add_prompt_flags(parser: Parser, max_tokens: int | str) -> None:
    told = f"default: {max_tokens}" + ", not counting a thought" * isinstance(max_tokens, AnswerTokens)
    parser.add_argument("--max-tokens", type=int, default=max_tokens, metavar="N", help=told)
    parser.add_argument("--raw", action="store_true", help="skip the chat template")


def add_sampling_flags(parser: Parser, *, sparse: bool = False) -> None:
    add_flags(parser, SamplingParams, sparse=sparse)
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this; may be repeated")
