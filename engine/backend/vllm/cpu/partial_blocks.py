"""Lets each step of a mix reuse the last, partly filled KV block of the step before.

vLLM 0.32 caches only full blocks, so a mix would compute half a block of each prompt again for every token. A GPU
hardly notices, but on a CPU that is most of the step. vLLM already copies a block that a cache hit ends inside;
this gives it such hits. It can go once `prefix_match_unit` works for models with one kind of attention.
"""

from array import array
from hashlib import sha256
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

_free = KVCacheManager.free
_find_cached = KVCacheManager.get_computed_blocks


def install() -> None:
    KVCacheManager.free = _free_keeping_last_block
    KVCacheManager.get_computed_blocks = _find_with_last_block


def _cache_for(manager: Any, request: Any) -> Any:
    """The manager of this request's blocks, if it is a step of a mix and the model has only full attention."""
    if not request.sampling_params or request.sampling_params.logprobs != -1:
        return None
    cache, *others = manager.coordinator.single_type_managers or [None]
    plain = type(cache) is FullAttentionManager and not others and not manager.enable_kv_cache_events
    return cache if plain and manager.prefix_cache_lookup_enabled(request) else None


def _block_hash(request: Any, tokens: list[int]) -> bytes:
    salt = sha256((request.cache_salt or "").encode()).digest()
    return sha256(salt + array("q", tokens).tobytes()).digest()


def _free_keeping_last_block(manager: Any, request: Any) -> None:
    tokens = request.prompt_token_ids
    # Only an answer shows that the block is filled in: vLLM counts tokens as computed when it schedules them.
    if (cache := _cache_for(manager, request)) and request.num_output_tokens:
        index, filled = divmod(len(tokens), cache.block_size)
        blocks = cache.req_to_blocks.get(request.request_id, ())
        if filled and index < len(blocks):
            name = make_block_hash_with_group_id(_block_hash(request, tokens), 0)
            manager.block_pool._insert_block_hash(name, blocks[index], len(tokens))
    _free(manager, request)


def _find_with_last_block(manager: Any, request: Any) -> Any:
    blocks, count, boundary = _find_cached(manager, request)
    if cache := _cache_for(manager, request):
        earlier = request.prompt_token_ids[:-1]
        if 0 < len(earlier) - count < cache.block_size and (
            last := manager.block_pool.get_cached_block(_block_hash(request, earlier), [0])
        ):
            # Evict the block as it is used. That keeps it from displacing full blocks, and if there is no room to
            # copy it, the scheduler's next try computes those tokens instead.
            manager.block_pool._maybe_evict_cached_block(last[0])
            return manager.create_kv_cache_blocks(([*blocks.blocks[0], *last],)), len(earlier), boundary
    return blocks, count, boundary
