"""A batch's file of results, format 1. It is also the only record of what is done."""

import json
import os
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from forerun import storage
from forerun.batch.plan import Keys, Plan, Task, key_of
from forerun.errors import InputError
from forerun.ownership import BATCH_ID, BATCH_RESULTS, ForeignFileError

_START = f'{{"id": "{BATCH_ID}'.encode()


def result_of(task: Task, status: int, body: Any, unused: list[str]) -> bytes:
    """`body` is the reply, or the error in OpenAI's form."""
    name, line = f"{BATCH_ID}{task.key:016x}", task.line
    error = (
        None
        if status == 200
        else {"code": body["error"]["code"] or "invalid_request", "message": body["error"]["message"]}
    )
    response = None if line.problem else {"status_code": status, "request_id": name, "body": body}
    result = {"id": name, "custom_id": line.custom_id, "line": line.number, "response": response, "error": error}
    return json.dumps(result | ({"unused": unused} if unused else {})).encode() + b"\n"


class Summary(NamedTuple):
    key: int
    id_key: int
    outcome: str  # answered, cut off or failed
    unused: list[str]

    @classmethod
    def of(cls, result: bytes) -> "Summary":
        given = json.loads(result)
        body = {} if given["error"] else given["response"]["body"]
        reasons = {
            body.get("status"),
            body.get("stop_reason"),
            *(one["finish_reason"] for one in body.get("choices", ())),
        }
        outcome = (
            "failed"
            if given["error"]
            else "cut off"
            if reasons & {"length", "incomplete", "max_tokens"}
            else "answered"
        )
        return cls(
            int(given["id"].removeprefix(BATCH_ID), 16), key_of(given["custom_id"]), outcome, given.get("unused", [])
        )


class Results:
    """Only one batch has it open at a time."""

    def __init__(self, path: Path, plan: Plan) -> None:
        self._path, self._open, self.outcomes = path, ExitStack(), Counter[str]()
        self._file = self._open.enter_context(storage.appending(path, BATCH_RESULTS))
        try:
            self.done = self._resume(plan)
        except BaseException:
            self._open.close()
            raise

    def add(self, result: bytes) -> Summary:
        self._file.write(result)
        self._file.flush()
        self.outcomes[(summary := Summary.of(result)).outcome] += 1
        return summary

    def close(self) -> None:
        with self._open:
            os.fsync(self._file.fileno())

    def _whole_lines(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            yield from (line for line in file if line.strip())

    def _resume(self, plan: Plan) -> Keys:
        """Drops the line that a kill has cut short, and the errors, whose cause may have been mended since."""
        numbers, outcomes, ends_well = array("Q"), list[str](), True
        for number, line in enumerate(self._whole_lines(), 1):
            ends_well = line.endswith(b"\n")
            try:
                summary = Summary.of(line)
                numbers.extend([summary.key, summary.id_key])
                outcomes.append(summary.outcome)
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
                if ends_well or line[: len(_START)] != _START[: len(line)]:
                    raise ForeignFileError(f"result {number} in {self._path} is not as a batch wrote it") from None
        keys, ids = np.array(numbers, np.uint64).reshape(-1, 2).T
        stays, is_asked = np.array([outcome != "failed" for outcome in outcomes], bool), np.isin(keys, plan.keys)
        if len(others := np.flatnonzero(stays & ~is_asked & np.isin(ids, plan.ids))):
            raise InputError(
                f"result {others[0] + 1} in {self._path} answers another request with the same custom_id, or is of "
                "another model or other options; give another --out, or take that result out"
            )
        if not (stays.all() and ends_well):
            self._rewrite(stays.tolist())
        self.outcomes.update(compress(outcomes, stays & is_asked))
        done: Keys = keys[stays]
        return done

    def _rewrite(self, stays: list[bool]) -> None:
        with storage.replacing(self._path, BATCH_RESULTS, mode=self._path.stat().st_mode & 0o777) as file:
            file.writelines(
                line.rstrip() + b"\n" for line, keep in zip(self._whole_lines(), stays, strict=False) if keep
            )
            self._open.close()  # Windows replaces no open file
        self._file = self._open.enter_context(storage.appending(self._path, BATCH_RESULTS))
