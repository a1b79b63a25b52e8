"""llama.cpp's C interface, through llama-cpp-python, whose `Llama` has only one sequence."""

import ctypes
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scripts.errors import ScriptError

llama: Any = import_module("llama_cpp")

TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q5_1": 7, "q8_0": 8, "f8_e4m3": 43}  # as in ggml 1.0
BATCH_TOKENS = 512


class Model:
    def __init__(self, path: Path) -> None:
        llama.llama_backend_init()
        self.handle = llama.llama_model_load_from_file(
            bytes(path), llama.llama_model_default_params()
        )
        if not self.handle:
            raise ScriptError(f"llama.cpp cannot load {path}")
        self.vocabulary = llama.llama_model_get_vocab(self.handle)

    def close(self) -> None:
        llama.llama_model_free(self.handle)

    def tokenize(self, text: str) -> list[int]:
        data = text.encode()
        tokens = (llama.llama_token * len(data))()
        count = llama.llama_tokenize(self.vocabulary, data, len(data), tokens, len(data), 0, 0)
        return list(tokens[:count])


class Context:
    def __init__(self, model: Model, formats: str, tokens: int, **options: object) -> None:
        """`formats` is like "q8_0/q4_0", and `options` are fields of llama_context_params."""
        k_format, _, v_format = formats.partition("/")
        parameters = llama.llama_context_default_params()
        usual = {
            "n_ctx": tokens,
            "n_threads": 2,
            "n_threads_batch": 2,
            "type_k": TYPES[k_format],
            "type_v": TYPES[v_format or k_format],
        }
        for name, value in (usual | options).items():
            setattr(parameters, name, value)
        self._handle = llama.llama_init_from_model(model.handle, parameters)
        if not self._handle:
            raise ScriptError(f"llama.cpp cannot create a context with {formats} and {options}")
        self._memory = llama.llama_get_memory(self._handle)
        self._batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)
        self._logit_count = llama.llama_vocab_n_tokens(model.vocabulary)

    def close(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self._handle)

    def length(self, sequence: int) -> int:
        return int(llama.llama_memory_seq_pos_max(self._memory, sequence)) + 1

    def decode(self, tokens: dict[int, Sequence[int]], every: bool = False) -> NDArray[np.float32]:
        """Adds tokens to some sequences in one batch.

        Returns the logits after each sequence's last, or after `every` token.
        """
        if sum(map(len, tokens.values())) > BATCH_TOKENS:
            raise ScriptError(f"a batch has room for {BATCH_TOKENS} tokens")
        batch = self._batch
        batch.n_tokens = 0
        for sequence, own in tokens.items():
            for position, token in enumerate(own, self.length(sequence)):
                i = batch.n_tokens
                batch.token[i], batch.pos[i], batch.logits[i] = token, position, every
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
                batch.n_tokens += 1
            batch.logits[batch.n_tokens - 1] = True
        if status := llama.llama_decode(self._handle, batch):
            raise ScriptError(f"llama_decode returned {status}")
        wanted = (i for i in range(batch.n_tokens) if batch.logits[i])
        rows = (llama.llama_get_logits_ith(self._handle, i) for i in wanted)
        return np.array([np.ctypeslib.as_array(row, (self._logit_count,)) for row in rows])

    def share(self, source: int, target: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def truncate(self, sequence: int, length: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, length, -1)

    def shift(self, sequence: int, kept: int, dropped: int) -> None:
        """Drops some tokens after the first `kept`, and moves the rest up."""
        llama.llama_memory_seq_rm(self._memory, sequence, kept, kept + dropped)
        llama.llama_memory_seq_add(self._memory, sequence, kept + dropped, -1, -dropped)

    def save(self, sequence: int) -> bytes:
        size = llama.llama_state_seq_get_size(self._handle, sequence)
        state = (ctypes.c_uint8 * size)()
        size = llama.llama_state_seq_get_data(self._handle, state, size, sequence)
        return bytes(state)[:size]

    def restore(self, sequence: int, saved: bytes) -> None:
        state = (ctypes.c_uint8 * len(saved)).from_buffer_copy(saved)
        if llama.llama_state_seq_set_data(self._handle, state, len(saved), sequence) == 0:
            raise ScriptError("llama.cpp could not restore a sequence")

    def copy_cache_of(self, other: "Context") -> None:
        size = llama.llama_state_get_size(other._handle)
        state = (ctypes.c_uint8 * size)()
        size = llama.llama_state_get_data(other._handle, state, size)
        if llama.llama_state_set_data(self._handle, state, size) != size:
            raise ScriptError("llama.cpp could not copy a cache")
