"""The check that a first update has replaced every random weight with which a server started.

SGLang skips a tensor whose name it doesn't know, and reports success. In bfloat16 the probe may
miss that, but checksums need no tolerance.
"""

import re

import msgspec

from hpc_rl.lm.engines.sglang.client import SGLangClient

# The encoders for images and sound, which text never reaches, and Gemma's norms without a scale.
_UNTRAINED = r"visual|vision|audio|multi_modal|\.v_norm\.|\.router\.norm\."
# The server also lists constants under other names.
_TRAINED = re.compile(rf"(?!.*(?:{_UNTRAINED})).*(?:weight|bias)")


async def weight_checksums(server: SGLangClient) -> set[tuple[int, str, str]]:
    """The rank, name and checksum of each tensor. A fused one, such as `qkv_proj`, is one."""
    reply = msgspec.json.decode(await server.call("weights_checker", {"action": "checksum"}))
    return {
        (rank, name, checksum)
        for rank, part in enumerate(reply["ranks"])
        for name, checksum in part["checksums"].items()
        if _TRAINED.fullmatch(name)
    }
