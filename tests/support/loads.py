"""A body of any size for each route that takes one, and what a server and its workers have used."""

from contextlib import suppress

import psutil
from support.servers import CHAT, COMPLETE, user


def bodies_with(text):
    chat, short = {"messages": user(text)}, {"max_tokens": 1}
    return {
        CHAT: chat | short,
        f"{CHAT}/input_tokens": chat,
        COMPLETE: {"prompt": text} | short,
        "/v1/responses": {"input": text} | short,
        "/v1/responses/input_tokens": {"input": text},
        "/v1/messages": chat | short,
        "/v1/messages/count_tokens": chat,
        "/api/chat": chat | {"options": short},
        "/api/generate": {"prompt": text, "options": short},
        "/completion": {"prompt": text} | short,
        "/infill": {"input_prefix": text, "input_suffix": "a"} | short,
        "/tokenize": {"content": text, "with_pieces": True},
        "/detokenize": {"tokens": list(text.encode()[: len(text) // 4])},
        "/apply-template": chat,
    }


def _of_each_process(server, measure):
    main, total = psutil.Process(server.process.pid), 0
    for process in main, *main.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += measure(process)
    return total


def memory_mb(server):
    return _of_each_process(server, lambda process: process.memory_info().rss) / 1e6


def cpu_seconds(server):
    """With that of workers which have ended."""
    return _of_each_process(server, lambda process: sum(process.cpu_times()[:4]))


def own_peak_mb(server):
    """Of the server's own process, on Linux."""
    with open(f"/proc/{server.process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1e3
