"""Saving, loading, copying and reading a KVCache, and its file as the manual describes it."""

import copy
import io
import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from oracle import error, normal

import kvattn

# What make_sample() gave in version 1 of the format. It must open for ever, so it never changes.
SAMPLE = Path(__file__).parents[1] / "saved" / "cache-1.kvattn"
# Formats, window, and the error that K and V may have.
SAMPLE_LAYERS = (
    ("kv3/kv5", None, 0.06, 0.004),
    ("kv4/kv2", None, 0.015, 0.2),
    ("q4_0/f8_e4m3", 8, 0.015, 0.002),
)
SAMPLE_TOKENS, SAMPLE_CUT, SAMPLE_PADDING = 280, 250, 3


def waves(seed, tokens=SAMPLE_TOKENS, size=16):
    """Like noise, but the same in every version of NumPy."""
    steps = np.arange(tokens * size, dtype=np.float64).reshape(1, 1, tokens, size)
    return np.sin(steps * steps * 0.37 + seed).astype(np.float32)


def make_sample():
    cache = kvattn.KVCache(sequences=2)
    for formats, window, *_ in SAMPLE_LAYERS:
        layer = cache.add_layer(1, 16, formats, window=window, exact_tokens=8)
        cache.append(layer, waves(layer) + 2, waves(layer + 10))
        cache.attend(layer, waves(20), np.arange(SAMPLE_TOKENS) >= SAMPLE_PADDING)
    cache.seal()
    cache.copy_sequence(0, 1)
    cache.truncate(SAMPLE_CUT, 1)
    return cache


def saved(cache, sequence=None):
    stream = io.BytesIO()
    cache.save(stream, sequence)
    return stream.getvalue()


def step(cache, tokens):
    key, value, query = (normal(cache.sequences, 2, tokens, 48, seed=seed) for seed in range(3))
    cache.append(0, key, value)
    return cache.attend(0, query)


def filled(formats="kv4/kv3"):
    cache = kvattn.KVCache(1, 2, 48, formats, sequences=2)
    step(cache, 300)
    return cache


def test_the_sample_opens_whole():
    cache = kvattn.KVCache.load(SAMPLE)
    assert (cache.layers, cache.sequences) == (len(SAMPLE_LAYERS), 2)
    for layer, (formats, window, key_bound, value_bound) in enumerate(SAMPLE_LAYERS):
        own = cache.describe_layer(layer)
        assert (own["formats"], own["window"], own["exact_tokens"]) == (formats, window, 8)
        for sequence, length in enumerate((SAMPLE_TOKENS, SAMPLE_CUT)):
            key, value = cache.read(layer, sequence)
            assert error(key - 2, waves(layer)[:, :, :length]) < key_bound
            assert error(value, waves(layer + 10)[:, :, :length]) < value_bound
    first = np.s_[:, :, SAMPLE_PADDING : SAMPLE_PADDING + 4]
    assert np.array_equal(cache.read(1)[1][first], waves(11)[first].astype(np.float16))
    assert saved(cache) == SAMPLE.read_bytes()


def test_a_latent_layer_goes_on_after_loading():
    cache = kvattn.KVCache(1, 1, 48, "kv4", value_size=32, latent=True)
    cache.append(0, waves(0, size=48))
    cache.seal()
    loaded = pickle.loads(pickle.dumps(cache))
    assert loaded.describe_layer(0) == cache.describe_layer(0)
    for one in (cache, loaded):
        one.append(0, waves(1, 100, 48))
    assert np.array_equal(loaded.attend(0, waves(2, 1, 48)), cache.attend(0, waves(2, 1, 48)))


class Records:
    def __init__(self, data):
        self.stream, self.checksum = io.BytesIO(data), 0

    def read(self, layout):
        record = self.stream.read(struct.calcsize("<" + layout))
        self.checksum = zlib.crc32(record, self.checksum)
        assert self.stream.read(4) == self.checksum.to_bytes(4, "little")
        return struct.unpack("<" + layout, record)


def decode_rows(rows, bits):
    rows = np.frombuffer(rows, np.uint8).reshape(128, -1)
    codes = np.unpackbits(rows[:, 2:], axis=1, bitorder="little").reshape(128, -1, bits)
    levels = 2 * (codes @ 2 ** np.arange(bits)) - 2**bits + 1
    return rows[:, :2].copy().view(np.float16).astype(np.float64) * levels


def unrotate(rows):
    before, after = (1 - 2 * (signs >> np.arange(16) & 1) for signs in (0x0359, 0xEE90))
    pair = np.array([[1, 1], [1, -1]])
    return rows * after @ np.kron(np.kron(pair, pair), np.kron(pair, pair)) * before / 4


def test_the_manual_is_enough_to_decode_the_sample():
    data = SAMPLE.read_bytes()
    records = Records(data)
    assert records.read("8sq") == (b"kvattn\r\n", 1)
    assert records.read("4q")[:3] == (len(data), 3, 2)
    layers = [records.read("8q") for _ in SAMPLE_LAYERS]
    assert layers[0] == (1, 16, 16, 103, 105, 0, 0, 8)
    assert records.read("7q") == (280, 0, 256, 280, 3, 7, 1)
    records.read(f"q{2 * 4 * 16}e")  # the first tokens
    records.read(f"q{16 * 17 // 2}f")  # the moments
    records.read(f"q{128 * (8 + 12)}s16e")
    number, keys, values, *mean = records.read(f"q{128 * 8}s{128 * 12}s16e")
    key, value = kvattn.KVCache.load(SAMPLE).read(0, 0, 128, 256)
    assert number == 0
    assert error(key[0, 0], unrotate(decode_rows(keys, 3) + mean)) < 1e-12
    assert error(value[0, 0], unrotate(decode_rows(values, 5))) < 1e-12


@pytest.mark.parametrize("formats", ["f16", "q8_0/turbo3", "kv4/kv3"])
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda cache: pickle.loads(pickle.dumps(cache)),
        lambda cache: kvattn.KVCache.load(io.BytesIO(saved(cache))),
    ],
    ids=["copy", "pickle", "stream"],
)
def test_a_duplicate_continues_with_the_same_bits(formats, duplicate):
    cache = filled(formats)
    other = duplicate(cache)
    for tokens in (1, 200, 1):
        expected = step(cache, tokens)
        assert other.length() == cache.length() - tokens
        assert np.array_equal(step(other, tokens), expected)


def test_one_sequence_moves_to_another_cache(tmp_path):
    cache, other = filled(), kvattn.KVCache(1, 2, 48, "kv4/kv3", sequences=3)
    cache.save(tmp_path / "one", 1)
    other.restore(tmp_path / "one", 2)
    assert [other.length(0, sequence) for sequence in range(3)] == [0, 0, 300]
    assert np.array_equal(other.read(0, 2), cache.read(0, 1))


def test_caches_may_follow_each_other_in_a_stream():
    stream = io.BytesIO(saved(filled("q4_0")) + saved(filled("kv2")))
    loaded = [kvattn.KVCache.load(stream).describe_layer(0)["formats"] for _ in range(2)]
    assert loaded == ["q4_0/q4_0", "kv2/kv2"]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "cache"
    path.write_bytes(b"earlier")

    def fail(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="No space"):
        filled().save(path)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"earlier")]


def newer(data):
    record = data[:8] + struct.pack("<q", 2)
    return record + struct.pack("<I", zlib.crc32(record)) + data[20:]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:], "damaged"),
        (lambda data: data.replace(b"\r\n", b"\n"), "not a saved kvattn cache"),
        (newer, "newer kvattn"),
        (lambda data: saved(filled("kv4/kv2")), "value_format kv2"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, spoil, message):
    cache = filled()
    whole = saved(cache)
    (tmp_path / "bad").write_bytes(spoil(whole))
    with pytest.raises(ValueError, match=message):
        cache.restore(tmp_path / "bad")
    assert saved(cache) == whole


def test_a_refused_file_leaves_no_pages_behind():
    cache = filled()
    step(cache, 2000)
    other = kvattn.KVCache(1, 2, 48, "kv4/kv3")
    with pytest.raises(ValueError, match="damaged"):
        other.restore(io.BytesIO(saved(cache)[:-4] + b"oops"))
    assert other.allocated_bytes < cache.used_bytes / 10


def test_a_streams_own_error_comes_through():
    class Full(io.BytesIO):
        def write(self, data):
            raise BlockingIOError("full")

    with pytest.raises(BlockingIOError, match="full"):
        filled().save(Full())
    with pytest.raises(TypeError, match="binary file"):
        filled().save(io.StringIO())
