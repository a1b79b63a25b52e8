"""Finds the devices to check, and says why a backend has none."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from scripts.gpu_check.libraries import VULKAN_DRIVER_VARIABLES
from scripts.gpu_check.process import Deadline
from scripts.gpu_check.steps import Json, Steps

BACKENDS = ("cuda", "hip", "metal", "vulkan")
# So that a Vulkan driver which crashes as it starts does not take the other backends with it.
WITHOUT_VULKAN = dict.fromkeys(VULKAN_DRIVER_VARIABLES, "/dev/null")


@dataclass(frozen=True)
class Device:
    backend: str
    number: int
    name: str
    is_software: bool

    @property
    def flags(self) -> tuple[object, ...]:
        return ("--backend", self.backend, "--device", self.number)

    @property
    def variables(self) -> dict[str, str]:
        return {} if self.backend == "vulkan" else WITHOUT_VULKAN


def _choose(info: Json, backend: str, number: int | None) -> Device | str:
    """The device of that number, or else the first that is not a software driver; or why not."""
    devices = [entry for entry in info["devices"] if entry["backend"] == backend]
    if not devices:
        reasons = (entry.get("reason") for entry in info["backends"] if entry["backend"] == backend)
        return next(filter(None, reasons), "there is no device")
    if number is None:
        devices = [entry for entry in devices if not entry["software"]]
        reason = "there is only a software driver, which --device selects by its number"
    else:
        devices = [entry for entry in devices if entry["device"] == number]
        reason = f"there is no device {number}"
    for entry in devices:
        if entry["available"]:
            return Device(backend, entry["device"], entry["device_name"], entry["software"])
        reason = f"{entry['device_name']}: {entry['reason']}"
    return reason


def _info(steps: Steps, deadline: Deadline, variables: dict[str, str]) -> Json | None:
    outcome, info = steps.ask(steps.kvattn("info", "--json", **variables), deadline)
    if info is None:
        how = "without" if variables else "with"
        steps.report.fail(f"`kvattn info`, {how} Vulkan, {outcome.description} and gave no answer")
    return info


def find(
    steps: Steps, deadline: Deadline, required: Sequence[str], number: int | None
) -> list[Device]:
    """With `required` backends, only those are taken, and it is a failure if one has no device."""
    report = steps.report
    info = _info(steps, deadline.share(1 / 2), {})
    backends = [name for name in BACKENDS if name in required or not required]
    if info is None:
        backends = [name for name in backends if name != "vulkan"]
        info = _info(steps, deadline, WITHOUT_VULKAN)
    if info is None:
        return []
    report.log(f"kvattn {info['version']} on {info['processor']}")
    for entry in info["devices"]:
        report.log(f"{entry['backend']} device {entry['device']}: {entry['device_name']}")

    choices = {backend: _choose(info, backend, number) for backend in backends}
    devices = [choice for choice in choices.values() if isinstance(choice, Device)]
    # Few machines have more than one of the vendors' own backends.
    has_native = any(device.backend != "vulkan" for device in devices)
    for backend, choice in choices.items():
        if isinstance(choice, Device):
            continue
        is_usual = (backend == "metal") == (sys.platform == "darwin")
        is_missed = is_usual and (backend == "vulkan" or not has_native)
        note = report.leave_out if is_missed else report.log
        (report.fail if required else note)(f"{backend} is not checked: {choice}")
    if isinstance(choices.get("vulkan"), str) and number is None:
        report.log("What the Vulkan loader says about its drivers:")
        steps.ask(steps.kvattn("info", "--json", VK_LOADER_DEBUG="error,warn"), deadline)
    return devices
