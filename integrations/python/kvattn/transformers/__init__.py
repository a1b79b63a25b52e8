"""kvattn in Hugging Face's transformers.

Importing this registers `attn_implementation="kvattn"`, and `"kvattn_exact"`, which computes in
float32 throughout.
"""

from functools import partial

from transformers import AttentionInterface, AttentionMaskInterface

from kvattn.transformers._attention import attention_forward
from kvattn.transformers._cache import KVattnCache
from kvattn.transformers._masks import make_mask

__all__ = ["KVattnCache"]

AttentionInterface.register("kvattn", attention_forward)
AttentionInterface.register("kvattn_exact", partial(attention_forward, precision="exact"))
AttentionMaskInterface.register("kvattn", make_mask)
AttentionMaskInterface.register("kvattn_exact", make_mask)
