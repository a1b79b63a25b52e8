"""Results as a Markdown table, with a line for each shape and format."""

import statistics
from collections.abc import Sequence

from bench.contest import OURS, Result

PEERS = ("ik", "ggml", "torch")


def peer_of(results: Sequence[Result], ours: Result, name: str) -> Result | None:
    cell = (ours.preset, ours.keys, ours.format, name)
    return next((r for r in results if (r.preset, r.keys, r.format, r.contestant) == cell), None)


def lead(ours: Result, peer: Result | None) -> str:
    if peer is None:
        return ""
    return f"{peer.seconds / ours.seconds:.1f} x" if peer.right else "wrong"


def table(results: Sequence[Result]) -> str:
    peers = [name for name in PEERS if any(result.contestant == name for result in results)]
    headings = ["Row", "Format", "ms", "Speed", "Of roofline", "Error"]
    lines = [[*headings, *(f"vs {peer}" for peer in peers)]]
    lines.append(["---"] * len(lines[0]))
    for ours in (result for result in results if result.contestant == OURS):
        lines.append(
            [
                ours.preset,
                ours.format,
                f"{ours.seconds * 1e3:.2f}",
                f"{ours.speed / 1e9:.1f} GB/s"
                if ours.streaming
                else f"{ours.speed / 1e9:.0f} GFLOP/s",
                "" if ours.share_of_roofline is None else f"{ours.share_of_roofline:.0%}",
                f"{ours.error:.0e}" + ("" if ours.right else " WRONG"),
                *(lead(ours, peer_of(results, ours, name)) for name in peers),
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def summary(results: Sequence[Result]) -> str:
    lines = []
    for name in PEERS:
        pairs = [(r, peer_of(results, r, name)) for r in results if r.contestant == OURS]
        leads = [peer.seconds / ours.seconds for ours, peer in pairs if peer and peer.right]
        if leads:
            lines.append(
                f"Against {name}, in {len(leads)} cells: at least {min(leads):.2f} x, "
                f"geometric mean {statistics.geometric_mean(leads):.2f} x."
            )
    return "\n".join(lines)
