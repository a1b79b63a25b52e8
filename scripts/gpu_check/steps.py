"""Runs the programs of a check, and copies their commands and output into the report."""

from __future__ import annotations

import json
import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.gpu_check import process
from scripts.gpu_check.process import Command, Deadline, LineHandler, Outcome
from scripts.gpu_check.report import Report

# A driver that complains about every call must not bury the results.
MAX_LINES_PER_STEP = 200

Json = dict[str, Any]


def json_object(text: str) -> Json | None:
    """Ignores what a driver printed before or after it."""
    try:
        return dict(json.JSONDecoder().raw_decode(text, text.index("{"))[0])
    except ValueError:
        return None


@dataclass(frozen=True)
class Steps:
    report: Report
    program: Path
    environment: dict[str, str]  # for kvattn alone
    patience: float  # seconds of silence after which kvattn counts as hung

    def kvattn(self, *arguments: object, **variables: str) -> Command:
        return Command([str(self.program), *map(str, arguments)], self.environment | variables)

    def logger(self, label: str = "") -> LineHandler:
        """The label tells apart steps that run at the same time."""
        count = 0

        def log(line: str) -> None:
            nonlocal count
            count += 1
            if count <= MAX_LINES_PER_STEP:
                self.report.log(f"[{label}] {line}" if label else line)
            elif count == MAX_LINES_PER_STEP + 1:
                self.report.log("(further output of this step is left out)")

        return log

    def run(
        self,
        command: Command,
        deadline: Deadline,
        on_output: LineHandler | None = None,
        label: str = "",
        may_be_silent: bool = False,
    ) -> Outcome:
        self.report.log("$ " + shlex.join([Path(command.words[0]).name, *command.words[1:]]))
        log = self.logger(label)
        patience = math.inf if may_be_silent else self.patience
        return process.run(command, deadline, on_output or log, log, patience)

    def ask(self, command: Command, deadline: Deadline) -> tuple[Outcome, Json | None]:
        """For a program that prints one JSON object."""
        lines: list[str] = []
        outcome = self.run(command, deadline, lines.append)
        answer = json_object("\n".join(lines)) if outcome.succeeded else None
        if answer is None:
            log = self.logger()
            for line in lines:
                log(line)
        return outcome, answer
