"""Runs `kvattn check` for each variant of a device, in a process for each family of cases."""

from __future__ import annotations

import collections
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from scripts.gpu_check.devices import Device
from scripts.gpu_check.process import Deadline, End
from scripts.gpu_check.steps import Steps, json_object

# After a crash, a new process goes on from the next case, until there have been this many.
MAX_CRASHES = 3


def processor_count() -> int:
    affinity = getattr(os, "sched_getaffinity", None)  # macOS has none
    return len(affinity(0)) if affinity else os.cpu_count() or 1


@dataclass
class Family:
    """Its progress on one variant."""

    name: str
    size: int
    position: int = 0  # of the next case, in the order of `kvattn check`
    current_case: str | None = None  # one that has started and not ended
    turns: int = 0
    right: int = 0
    wrong: int = 0
    lost: int = 0  # to a crash or a hang
    worst_share: float = 0
    kernels: set[str] = field(default_factory=set)
    is_abandoned: bool = False

    @property
    def left(self) -> int:
        return self.size - self.position

    @property
    def total(self) -> int:
        """Without the cases that have turned out to be beyond a GPU's limits."""
        return self.right + self.wrong + self.lost + self.left

    def follow(self, line: str) -> list[str] | None:
        """Takes a line of `kvattn check --events`, and gives its failures; None if it is text."""
        event = json_object(line) or {}
        if "starting" in event:
            self.position, self.current_case = event["starting"] + 1, event["case"]
            return []
        if "failures" not in event:
            return None
        self.current_case = None
        if event["failures"]:
            self.wrong += 1
        else:
            self.right += event["cases"]
        share = event["share_of_bound"]  # JSON has null for infinity
        self.worst_share = max(self.worst_share, float("inf") if share is None else share)
        self.kernels.update(event["kernels"])
        return list(event["failures"])


@dataclass
class VariantCheck:
    steps: Steps
    device: Device
    variant: str
    families: list[Family]
    jobs: int
    # No case starts after `slot`. One that has started may go on until `deadline`, so that a
    # hang is always told from a slow case.
    slot: Deadline
    deadline: Deadline

    @property
    def label(self) -> str:
        return f"{self.device.backend} {self.variant}"

    def run(self) -> None:
        waiting = collections.deque(self.families)

        def work(family: Family | None) -> None:
            while family is not None and self.deadline.left() > 0:
                # Time is shared with those that have yet to have their turn in this round.
                rivals = sum(other.turns <= family.turns for other in waiting.copy())
                self._take_turn(family, self.slot.share(jobs / (jobs + rivals)))
                family.turns += 1
                if family.left and not family.is_abandoned:
                    waiting.append(family)
                try:
                    family = waiting.popleft() if self.slot.left() > 0 else None
                except IndexError:
                    return

        jobs = min(self.jobs, len(waiting))
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(work, [waiting.popleft() for _ in range(jobs)]))
        self._report()

    def _take_turn(self, family: Family, turn: Deadline) -> None:
        label = f"{self.label}, {family.name}"
        log = self.steps.logger(label)

        def on_output(line: str) -> None:
            failures = family.follow(line)
            for text in [line] if failures is None else [f"WRONG: {each}" for each in failures]:
                log(text)

        first, wrong_before = family.position, family.wrong
        command = self.steps.kvattn(
            *("check", *self.device.flags, "--variant", self.variant, "--family", family.name),
            *("--skip", first, "--seconds", f"{turn.left():.1f}", "--events"),
            OMP_NUM_THREADS=str(max(processor_count() // self.jobs, 1)),
            **self.device.variables,
        )
        outcome = self.steps.run(command, self.deadline, on_output, label)
        if family.current_case is not None:
            case = f"case {family.position - 1} ({family.current_case})"
            self.steps.report.fail(f"{label}: in {case}, kvattn {outcome.description}")
            family.current_case = None
            family.lost += 1
            family.is_abandoned = outcome.end is End.HUNG or family.lost == MAX_CRASHES
        elif family.position == first:
            self.steps.report.fail(f"{label}: kvattn {outcome.description} before its first case")
            family.is_abandoned = True
        elif not outcome.succeeded and not (outcome.status == 1 and family.wrong > wrong_before):
            self.steps.report.fail(f"{label}: after its last case, kvattn {outcome.description}")
            family.is_abandoned = True
        self.steps.report.log(f"[{label}] {family.right} are right, and {family.left} are left")

    def _report(self) -> None:
        report = self.steps.report
        rows = [
            [
                family.name,
                f"{family.right} of {family.total}",
                *map(str, (family.wrong, family.lost, family.left)),
                f"{family.worst_share:.1%}" if family.right or family.wrong else "",
            ]
            for family in self.families
        ]
        report.table(
            [
                "Family",
                "Right",
                "Wrong",
                "Crashed or hung",
                "Not run",
                "Worst share of the bound",
            ],
            rows,
        )
        kernels = sorted({kernel for family in self.families for kernel in family.kernels})
        report.text(f"Kernels that ran: {', '.join(kernels) or 'none'}.")
        right, wrong, left, total = (
            sum(getattr(family, count) for family in self.families)
            for count in ("right", "wrong", "left", "total")
        )
        report.results.append(
            f"{self.label} on {self.device.name}: {total - left} of {total} cases ran, "
            f"and {right} are right"
        )
        if wrong:
            report.fail(f"{self.label}: {wrong} of {total} cases are wrong")
        elif not right:
            report.fail(f"{self.label}: no case was checked")
        if left:
            report.leave_out(f"{self.label}: {left} of {total} cases were not run")


def check(steps: Steps, device: Device, jobs: int, slot: Deadline, deadline: Deadline) -> None:
    steps.report.text(f"## Conformance of {device.backend} on {device.name}")
    if deadline.left() == 0:
        steps.report.fail(f"{device.backend}: no case was checked, since time had run out")
        return
    command = steps.kvattn("check", *device.flags, "--list", "--json", **device.variables)
    outcome, listing = steps.ask(command, deadline)
    if listing is None:
        steps.report.fail(f"{device.backend}: `kvattn check --list` {outcome.description}")
        return
    variants = [entry["variant"] for entry in listing["variants"]]
    for done, variant in enumerate(variants):
        steps.report.text(f"### {device.backend} {variant}")
        families = [Family(entry["family"], entry["cases"]) for entry in listing["families"]]
        share = slot.share(1 / (len(variants) - done))
        VariantCheck(steps, device, variant, families, jobs, share, deadline).run()
