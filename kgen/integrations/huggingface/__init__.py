"""`attn_implementation="kgen"` for Hugging Face transformers.

A model computes what it does with "eager", or is refused.
"""

import warnings


def register() -> None:
    try:
        from transformers import AttentionInterface, AttentionMaskInterface

        from kgen.integrations.huggingface import _dynamo, attention, batching, hooks, masks, patterns
    except ImportError as error:
        return warnings.warn(f'attn_implementation="kgen" will not work: {error}', RuntimeWarning, stacklevel=3)
    AttentionMaskInterface.register("kgen", masks.make_mask)
    AttentionInterface.register("kgen", attention.attend)
    if batching.has_paged_names():
        AttentionInterface.register(batching.PAGED, attention.attend_paged)
    _dynamo.install()
    batching.install()
    patterns.install()
    return hooks.install()
