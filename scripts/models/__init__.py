"""Small real models as GGUF files, fetched from Hugging Face on first use."""

import sys
from collections.abc import Callable
from pathlib import Path

from scripts.cache import cached_directory
from scripts.models.bert import write_bert
from scripts.models.checkpoint import Checkpoint
from scripts.models.smollm import write_smollm

# Raise this when a writer's output changes, so that cached files are written again.
_WRITER_REVISION = 1


def smollm2() -> Path:
    """A chat model: 9 query heads on 3 KV heads of size 64, and a context of 8,192 tokens."""
    return _converted("HuggingFaceTB/SmolLM2-135M-Instruct", write_smollm)


def smollm2_360m() -> Path:
    """Its larger sibling: 15 query heads on 5 KV heads."""
    return _converted("HuggingFaceTB/SmolLM2-360M-Instruct", write_smollm)


def minilm() -> Path:
    """An embedding model: 12 heads of size 32, no cache, and a context of 512 tokens."""
    return _converted("sentence-transformers/all-MiniLM-L6-v2", write_bert)


def e5_small() -> Path:
    """An embedding model of the same shape, and twice as deep."""
    return _converted("intfloat/e5-small-v2", write_bert)


def _converted(repository: str, write: Callable[[Checkpoint, Path], None]) -> Path:
    name = repository.split("/")[1]
    file_name = f"{name}-f16.gguf"

    def fill(directory: Path) -> None:
        print(f"Converting {repository} to {directory / file_name}", file=sys.stderr)
        write(Checkpoint(repository), directory / file_name)

    return cached_directory(f"{name}-r{_WRITER_REVISION}", fill) / file_name
