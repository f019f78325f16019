"""The tools and the items of OpenAI's Responses API, as functions and messages."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from forerun.chat.request import joined_parts
from forerun.chat.tools import MAX_TOOLS, earlier_call
from forerun.server.call import Json, Stored
from forerun.server.protocols.fields import FREE_TEXT, Fields, Items, Parts, Schema, joined, readable
from forerun.server.protocols.options import FreeTextTool, Function, announced
from forerun.server.stored import call_id_of

_SEARCH = "tool_search"


class Callee(NamedTuple):
    """What the client knows a function as."""

    kind: str  # of the item that calls it
    name: str
    namespace: str


def full_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace else name


class Tool(Function):
    type: str
    name: str = ""
    format: Schema = {}
    execution: str = "server"
    tools: "Items[Tool]" = Field([], max_length=MAX_TOOLS)

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if self.type in ("function", "custom", "namespace"):
            Function(name=self.name)
        return self

    def functions(self, namespace: str = "", about: str = "") -> Iterator[tuple[Function, Callee]]:
        """`about` describes the namespace."""
        if self.type == "namespace":
            for at, tool in enumerate(self.tools):
                yield from tool.functions(self.name, "" if at else self.description or "")
        elif self._is_the_clients:
            own: Function = self
            if self.type == "custom":
                own = FreeTextTool(name=self.name, description=self.description or "", format=self.format).function()
            name = self.name or _SEARCH
            description = "\n\n".join(filter(None, [about, own.description])) or own.description
            changes = {"name": full_name(namespace, name), "description": description, "defer_loading": False}
            kind = {"function": "function_call", "custom": "custom_tool_call"}.get(self.type, "tool_search_call")
            yield own.model_copy(update=changes), Callee(kind, name, namespace)

    @property
    def _is_the_clients(self) -> bool:
        return self.type in ("function", "custom") or (self.type, self.execution) == (_SEARCH, "client")

    def unmet(self) -> Iterator[str]:
        yield from ["defer_loading"] * self.defer_loading + ["format"] * ("definition" in self.format)

    def unused(self) -> list[str]:
        return super().unused() if self._is_the_clients or self.type == "namespace" else [self.type]


def _as_known(given: object) -> object:
    """An item of any type, as one of the few that are read."""
    match given:
        case {"type": "message" | "reasoning" | "item_reference" | "additional_tools" | "tool_search_output"}:
            return given
        case {"type": "function_call", "arguments": str()} | {"type": "function_call_output", "output": str() | list()}:
            return given
        case {"type": str(kind), **rest} if kind.endswith("_call"):
            arguments: Any = {FREE_TEXT: rest["input"]} if isinstance(rest.get("input"), str) else {}
            arguments = next(filter(None, map(rest.get, ("arguments", "action", "operation"))), arguments)
            call = {name: rest[name] for name in ("name", "namespace", "call_id") if isinstance(rest.get(name), str)}
            call["arguments"] = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            if "call_id" not in call:  # a server has run it, and its result is in this item
                result = readable([rest.get(name) for name in ("output", "outputs", "results", "error")])
                call |= {"call_id": str(rest.get("id", "")), "output": result or "It has been run."}
            return {"type": "function_call", "name": kind.removesuffix("_call")} | call
        case {"type": str(kind), "call_id": str(call_id), **rest} if kind.endswith("_output"):
            output = rest.get("output") if kind == "custom_tool_call_output" else readable(rest.get("output"))
            return {"type": "function_call_output", "call_id": call_id, "output": output or ""}
        case {"type": str(kind), **rest}:
            text = readable(rest.get("content") or rest.get("text"))
            return {"role": "user", "content": text} if text else {"type": "left_out", "name": kind}
    return given


class Item(Fields):
    harmless = frozenset(["status", "parsed_arguments", "caller", "phase", "execution"])
    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = []
    summary: Parts = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = ""
    output: Parts = []
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)

    @model_validator(mode="before")
    @classmethod
    def _of_any_type(cls, given: object) -> object:
        return given if isinstance(given, dict) and given.get("type") == "left_out" else _as_known(given)

    @model_validator(mode="after")
    def _has_a_role(self) -> Self:
        if self.type == "message" and not self.role:
            if self.model_fields_set != {"id"}:
                raise ValueError("a message needs a role")
            self.type = "item_reference"
        return self

    def unmet(self) -> Iterator[str]:
        yield from [self.name] * (self.type == "left_out")

    def resolved(self, stored: Mapping[str, Stored]) -> "Item":
        if self.type != "item_reference":
            return self
        found = stored.get(call_id_of(self.id))
        own = (item for item in (json.loads(found.response)["output"] if found else ()) if item["id"] == self.id)
        return Item.model_validate(next(own, {"type": "left_out", "name": self.type}))


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Input = Annotated[Items[Item], BeforeValidator(_as_items)]


class Conversation:
    """A tool that comes up within it is told of there, so that the prefix before that place holds."""

    def __init__(self, tools: Sequence[Tool], items: Sequence[Item]) -> None:
        self.messages, self.callees = list[Json](), dict[str, Callee]()
        self.functions = [function for tool in tools for function in self._noted(tool)]
        for item in items:
            if item.type in ("additional_tools", "tool_search_output"):
                self._add_tools(item)
            elif item.type == "function_call_output":
                self._add_result(item, joined(item.output))
            elif item.type == "message" and item.role != "assistant":
                self.messages.append(
                    {"role": "user" if item.role == "user" else "system", "content": joined(item.content)}
                )
            elif item.type != "left_out":
                self._add_to_answer(item)

    def _noted(self, tool: Tool) -> list[Function]:
        functions = list(tool.functions())
        self.callees |= {function.name: callee for function, callee in functions}
        return [function for function, _ in functions]

    def _add_tools(self, item: Item) -> None:
        added = {function.name: function for tool in item.tools for function in self._noted(tool)}
        # The template tells how to call tools only if it is shown one.
        is_late = bool(self.functions) and any(message["role"] != "system" for message in self.messages)
        places = {function.name: at for at, function in enumerate(self.functions)}
        for name, function in added.items():
            function.defer_loading = self.functions[places[name]].defer_loading if name in places else is_late
            self.functions[(at := places.get(name, len(self.functions))) : at + 1] = [function]
        if item.type == "tool_search_output":
            self._add_result(item, announced(list(added.values())))
        elif is_late and added:
            self.messages.append({"role": "system", "content": announced(list(added.values()))})

    def _add_result(self, item: Item, text: str) -> None:
        self.messages.append({"role": "tool", "content": text, "tool_call_id": item.call_id})

    def _add_to_answer(self, item: Item) -> None:
        """A thought, a text and the calls after them are one turn of the assistant's."""
        turn = self.messages[-1] if self.messages and self.messages[-1]["role"] == "assistant" else None
        if not turn or (item.type != "function_call" and turn["content"]):
            self.messages.append(turn := {"role": "assistant", "content": ""})
        if item.type == "function_call":
            call = earlier_call(item.call_id, full_name(item.namespace, item.name), item.arguments)
            turn.setdefault("tool_calls", []).append(call)
            if item.output:
                self._add_result(item, joined(item.output))
        elif item.type == "reasoning":
            turn["reasoning_content"] = joined_parts(
                [turn.get("reasoning_content", ""), joined(item.content or item.summary)]
            )
        else:
            turn["content"] = joined(item.content)
