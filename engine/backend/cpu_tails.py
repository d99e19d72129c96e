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
    KVCacheManager.free = _free_leaving_tail
    KVCacheManager.get_computed_blocks = _find_with_tail


def _blocks_of_a_row(manager: Any, request: Any) -> Any:
    """The keeper of this request's blocks, if it asks for a whole row and the cache is of the plain kind."""
    if not request.sampling_params or request.sampling_params.logprobs != -1:
        return None
    keeper, *others = manager.coordinator.single_type_managers or [None]
    plain = type(keeper) is FullAttentionManager and not others and not manager.enable_kv_cache_events
    return keeper if plain and manager.prefix_cache_lookup_enabled(request) else None


def _name(tokens: list[int]) -> bytes:
    return sha256(array("q", tokens)).digest()


def _free_leaving_tail(manager: Any, request: Any) -> None:
    tokens = request.prompt_token_ids
    # Only an answer shows that the block is filled in: vLLM counts tokens as computed when it schedules them.
    if (keeper := _blocks_of_a_row(manager, request)) and request.num_output_tokens:
        index, filled = divmod(len(tokens), keeper.block_size)
        blocks = keeper.req_to_blocks.get(request.request_id, ())
        if filled and index < len(blocks):
            name = make_block_hash_with_group_id(_name(tokens), 0)
            manager.block_pool._insert_block_hash(name, blocks[index], len(tokens))
    _free(manager, request)


def _find_with_tail(manager: Any, request: Any) -> Any:
    blocks, count, boundary = _find_cached(manager, request)
    if keeper := _blocks_of_a_row(manager, request):
        earlier = request.prompt_token_ids[:-1]
        if 0 < len(earlier) - count < keeper.block_size and (
            tail := manager.block_pool.get_cached_block(_name(earlier), [0])
        ):
            # A tail serves once. It then crowds nothing out, and a request with no room for the copy does without.
            manager.block_pool._maybe_evict_cached_block(tail[0])
            return manager.create_kv_cache_blocks(([*blocks.blocks[0], *tail],)), len(earlier), boundary
    return blocks, count, boundary
