"""The report, in Markdown. Each line is written at once, so a hang or a reset loses nothing."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path


class Report:
    """Any thread may add to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The summary repeats these: what went well, what was left out, and what went wrong.
        self.results: list[str] = []
        self.gaps: list[str] = []
        self.failures: list[str] = []
        self._lock = threading.Lock()
        self._is_in_log = False
        path.write_text("# kvattn on a GPU\n")

    def _write(self, text: str, is_log: bool) -> None:
        with self._lock:
            text = ("" if is_log and self._is_in_log else "\n") + text + "\n"
            self._is_in_log = is_log
            data = text.encode(errors="replace")
            with self.path.open("ab", buffering=0) as file:
                file.write(data)
                if not is_log:
                    os.fsync(file.fileno())
            with contextlib.suppress(OSError):  # the terminal may have gone
                os.write(1, data)

    def log(self, text: str) -> None:
        """Commands and their output."""
        self._write("\n".join(f"    {line}" for line in text.splitlines()), is_log=True)

    def text(self, markdown: str) -> None:
        self._write(markdown, is_log=False)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        lines = [header, ["---"] * len(header), *rows]
        self.text("\n".join(f"| {' | '.join(line)} |" for line in lines))

    def fail(self, what: str) -> None:
        self.failures.append(what)
        self.log(f"FAILED: {what}")

    def leave_out(self, what: str) -> None:
        self.gaps.append(what)
        self.log(f"LEFT OUT: {what}")

    def summarise(self, seconds: float) -> None:
        self.text("## Summary")
        for title, items in (
            ("Done", self.results),
            ("Left out", self.gaps),
            ("Failed", self.failures),
        ):
            if items:
                self.text(f"{title}:\n\n" + "\n".join(f"- {item}" for item in items))
        verdict = "FAILED" if self.failures else "PASSED IN PART" if self.gaps else "PASSED"
        self.text(f"**{verdict}**, after {seconds:.0f} s.")
