"""Stored results, and the tables made from them. Run it to rewrite those tables in the docs.

A benchmark's `--save NAME` writes results/NAME.json. `<!-- table: NAME -->` in a page stands for the rows of every
NAME*.json, with their commands and CPUs; `<!-- rows: NAME -->` for the rows alone.
"""

import json
import re
import sys
from pathlib import Path

FOLDER = Path(__file__).with_name("results")
PAGES = [FOLDER.parents[1] / name for name in ("README.md", "docs/benchmarks.md", "docs/tuning.md")]
_MARKED = re.compile(r"(<!-- (table|rows): ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def add_option(parser):
    parser.add_argument("--save", metavar="NAME", help="store the figures as results/NAME.json, for the docs")


def table_of(rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([str(row.get(column, "")) for column in columns] for row in rows)]
    head, *body = (f"| {' | '.join(line)} |\n" for line in lines)
    return "".join([head, "|---" * len(columns) + "|\n", *body])


def report(name, rows):
    """Prints them, and stores them if there is a name."""
    print(table_of(rows), flush=True)
    if name:
        import cpuinfo

        words = [Path(word).name if Path(word).exists() else word for word in sys.argv]
        at = words.index("--save")
        run = {
            "cpu": cpuinfo.get_cpu_info()["brand_raw"],
            "command": f"python benchmarks/{' '.join(words[:at] + words[at + 2 :])}",
        }
        lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
        (FOLDER / f"{name}.json").write_text(f'{json.dumps(run)[:-1]}, "rows": [\n{lines}\n]}}\n')


def filled(page):
    def fill(found):
        runs = [json.loads(path.read_text()) for path in sorted(FOLDER.glob(f"{found[3]}*.json"))]
        text = table_of([row for run in runs for row in run["rows"]])
        if found[2] == "table":
            commands = dict.fromkeys(f"`{run['command']}`" for run in runs)
            text += f"\n<sub>{'; '.join(dict.fromkeys(run['cpu'] for run in runs))}: {', '.join(commands)}</sub>\n"
        return found[1] + text + found[4]

    return _MARKED.sub(fill, page.read_text("utf-8"))


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page), "utf-8")
