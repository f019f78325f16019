"""The real command in a pseudo-terminal, with an emulator of its screen."""

import os
import signal
import time

import pexpect
import pyte

UP, CTRL_C, CTRL_D = "\x1b[A", "\x03", "\x04"


class Terminal:
    def __init__(self, command, rows=24, columns=80, **variables):
        self.screen = pyte.HistoryScreen(columns, rows, history=5000)
        self._emulator, self.raw = pyte.Stream(self.screen), ""
        environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
        self.process = pexpect.spawn(
            command[0],
            command[1:],
            env=environment | {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8"} | variables,
            dimensions=(rows, columns),
            encoding="utf-8",
            codec_errors="replace",  # at Ctrl-C a terminal drops its output, also within a character
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )
        self.screen.write_process_input = self.send = self.process.send

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.close(force=True)

    @property
    def rows(self):
        """With those that have scrolled off. Each is a list of cells."""
        every = [*self.screen.history.top, *map(self.screen.buffer.__getitem__, range(self.screen.lines))]
        columns = range(self.screen.columns)
        return [[row[column] for column in columns] for row in every]

    @property
    def text(self):
        return "\n".join("".join(cell.data for cell in row).rstrip() for row in self.rows).rstrip()

    def wait(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.text
            assert self._read() or condition(), self.text
        return self.text

    def wait_for_prompt(self):
        cursor = self.screen.cursor
        return self.wait(lambda: cursor.x == 2 and self.screen.display[cursor.y].rstrip() == ">")

    def enter(self, keys, end="\r"):
        """Gives what the screen has gained by the next prompt."""
        before, prompts = self.wait_for_prompt(), self.raw.count("\x1b[?2004l")
        self.send(keys + end)
        self.wait(lambda: self.raw.count("\x1b[?2004l") > prompts)  # the editor has let go of the terminal
        self.wait(lambda: self.raw.rfind("\x1b[?2004h") > self.raw.rfind("\x1b[?2004l"))
        return self.wait_for_prompt()[len(before) :]

    def status(self):
        self.wait(lambda: self.process.eof())
        return self.process.wait()

    def _read(self):
        try:
            self.raw += (data := self.process.read_nonblocking(65536, 0.05))
            self._emulator.feed(data)
        except pexpect.TIMEOUT:
            pass
        except pexpect.EOF:
            return False
        return True
