"""Every public name, one to a line. To freeze a release's: python tests/released/surface.py > surface-N.txt"""

import contextlib
import dataclasses
import inspect
import io
import re

import forerun
from forerun.cli import main


def _help(*words):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*words, "--help"])
    return text.getvalue()


def _commands():
    for command in re.findall(r"^    (\w+)\b", _help().partition("COMMAND\n")[2], re.MULTILINE):
        usage = _help(command).partition("\n\n")[0]
        yield f"forerun {command}"
        yield from (f"forerun {command} {flag}" for flag in re.findall(r"[\[ ](--?[a-z][\w-]*)", usage))
        for flag, choices in re.findall(r"(--[\w-]+ )?\{([\w,]+)\}", usage):
            yield from (f"forerun {command} {flag}{choice}" for choice in choices.split(","))


def _parameters(name, function):
    for at, one in enumerate(inspect.signature(function).parameters.values()):
        if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            place = f"{at}: " * (one.kind is one.POSITIONAL_OR_KEYWORD)
            yield f"{name}({place}{one.name}{'' if one.default is one.empty else f'={one.default!r}'})"


def _python():
    for name in forerun.__all__:
        yield name
        exported = getattr(forerun, name)
        if inspect.isfunction(exported):
            yield from _parameters(name, exported)
        elif issubclass(exported, dict):
            yield from (f"{name}[{key}]" for key in exported.__annotations__)
        elif not issubclass(exported, Exception):
            fields = dataclasses.fields(exported) if dataclasses.is_dataclass(exported) else ()
            members = {*dir(exported), *(field.name for field in fields)}
            yield from (f"{name}.{member}" for member in members if not member.startswith("_"))
    for method in "__init__", "generate", "generate_batch", "stream", "agenerate", "agenerate_batch", "astream":
        yield from _parameters(f"LLM.{method}", getattr(forerun.LLM, method))


def surface():
    return {*_commands(), *_python()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
