"""A race's tallies as figures, and as a table."""

from typing import Any

from forerun.bench.race import BASELINE, Tally

OVERALL = "overall"
Row = dict[str, Any]


def _ratio(amount: float, per: float) -> float | None:
    return amount / per if per else None  # an answer may end at its first token


def rows_of(tallies: dict[str, dict[str, Tally]], baseline: str = BASELINE) -> list[Row]:
    """A row for each task and drafter, and then the sums over all tasks."""
    groups = [(task, {name: by_task[task] for name, by_task in tallies.items()}) for task in tallies[baseline]]
    groups.append((OVERALL, {name: sum(by_task.values(), Tally()) for name, by_task in tallies.items()}))
    return [
        {
            "task": task,
            "drafter": name,
            "prompts": tally.prompts,
            "equal": tally.equal,
            "tokens": tally.tokens,
            "tokens_per_step": _ratio(tally.tokens, tally.steps),
            "nodes_per_step": _ratio(tally.nodes, tally.steps),
            "tokens_per_second": _ratio(tally.tokens, tally.seconds),
            "speed_up": _ratio(tally.tokens * group[baseline].seconds, tally.seconds * group[baseline].tokens),
            "outside_model": _ratio(tally.outside_seconds, tally.seconds),
            "prompt_tokens_per_second": _ratio(tally.prompt_tokens, tally.prompt_seconds),
            "whole_seconds": tally.prompt_seconds + tally.seconds,
        }
        for task, group in groups
        for name, tally in group.items()
    ]


def table_of(rows: list[Row]) -> str:
    columns = {
        "tokens/step": ("tokens_per_step", "{:.2f}"),
        "nodes/step": ("nodes_per_step", "{:.1f}"),
        "tokens/s": ("tokens_per_second", "{:.1f}"),
        "speed-up": ("speed_up", "{:.2f}x"),
        "outside model": ("outside_model", "{:.1%}"),
    }
    lines = [["task", "drafter", *columns, "same tokens"]]
    for row in rows:
        figures = ["-" if row[key] is None else form.format(row[key]) for key, form in columns.values()]
        same = f"{'yes' if row['equal'] == row['prompts'] else 'NO'} {row['equal']}/{row['prompts']}"
        task = row["task"] if row["task"].isprintable() else ascii(row["task"])
        lines.append([task, row["drafter"], *figures, same])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[at]) if at < 2 else cell.rjust(widths[at]) for at, cell in enumerate(line))
        for line in lines
    )
