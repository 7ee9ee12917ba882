"""Load a model where a placement says, and make contexts on it."""

import ctypes
import functools
from pathlib import Path

import llama_cpp

from homeserve.engine.native.devices import open_devices
from homeserve.engine.native.library import Handle, Pointer, backend_function, take_error, unbound
from homeserve.values.errors import EngineError
from homeserve.values.geometry import EXPERT_TENSORS, Geometry, Placement

_GGML_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "bf16": 30}
_NO_TENSOR = "^$"
_THREADPOOL_PARAMS_BYTES = 1024  # ggml fills them in, so their layout does not matter here

_borrowed: list[object] = []  # arrays that llama.cpp keeps pointers into


class _BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", Handle))


def load_model(
    path: Path, placement: Placement, *, dry: bool = False, vocab_only: bool = False, mtp_head: bool = False
) -> Pointer:
    """A dry model reads no weights: its contexts can be measured, but never decoded."""
    devices = open_devices(placement)
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = vocab_only
    params.no_alloc = dry
    params.load_mtp = mtp_head
    # Read, not mapped: only then can weights in RAM lie in huge pages, be pinned for a card to copy from,
    # and outlive their file being overwritten.
    params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    # Weights repacked for AMX take more than a dry run says, abort some architectures, and end in SIGILL if
    # GCC 12 compiled the engine. llama.cpp has one switch for all repacking.
    params.use_extra_bufts = b"AMX_INT8" not in llama_cpp.llama_print_system_info()

    handles = (Handle * (len(devices) + 1))(*devices)
    params.devices = ctypes.addressof(handles)
    params.n_gpu_layers = (-1 if placement.gpu_layers is None else placement.gpu_layers) if devices else 0
    shares = (ctypes.c_float * llama_cpp.llama_max_devices())(*placement.split)
    params.tensor_split = shares
    # Any override also turns off pipelining between cards. It would copy a step's inputs four times, and
    # gains nothing while a step is one micro-batch.
    layers = "|".join(map(str, range(placement.ram_expert_layers)))
    in_ram = rf"blk\.({layers}){EXPERT_TENSORS}" if layers else _NO_TENSOR
    host = unbound("ggml_backend_cpu_buffer_type", Handle)()
    overrides = (_BufferOverride * 2)(_BufferOverride(in_ram.encode(), host))
    params.tensor_buft_overrides = ctypes.addressof(overrides)
    _borrowed.extend((handles, shares, overrides))

    if model := llama_cpp.llama_model_load_from_file(bytes(path), params):
        return model
    raise EngineError(
        f"llama.cpp cannot load {path} ({take_error() or 'no reason given'}).",
        "If memory ran out, `homeserve estimate` says what fits; otherwise download the file again or "
        "choose another model.",
    )


def create_context(model: Pointer, geometry: Geometry, head_of: Pointer = None) -> Pointer:
    """With `head_of`, a context for a head that drafts for that one, and may use its tensors and cache."""
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = geometry.pool_tokens
    params.n_batch = params.n_ubatch = geometry.step_tokens
    params.n_seq_max, params.n_outputs_max = geometry.sequences, geometry.outputs
    params.n_rs_seq = geometry.rollback_tokens
    params.moe_cache_size = geometry.expert_cache_bytes
    params.ctx_other = head_of
    if head_of and llama_cpp.llama_model_n_layer_nextn(model):
        params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
    params.n_threads = params.n_threads_batch = geometry.threads
    params.type_k = params.type_v = _GGML_TYPES[geometry.kv_type]
    params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO
    params.kv_unified, params.swa_full, params.no_perf = True, False, True
    if not (context := llama_cpp.llama_init_from_model(model, params)):
        raise EngineError(
            f"llama.cpp cannot make a {geometry.kv_type} cache of {geometry.pool_tokens:,} tokens for this "
            f"model ({take_error() or 'no reason given'}).",
            "`homeserve estimate` says what fits.",
        )
    _attach_threads(context, geometry.threads)
    return context


def create_pooling_context(model: Pointer, geometry: Geometry, reranks: bool) -> Pointer:
    """For one vector or score an input. Every token is an output, and an input lies whole in one pass."""
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = geometry.step_tokens
    params.n_seq_max = geometry.sequences
    params.n_threads = params.n_threads_batch = geometry.threads
    params.embeddings, params.kv_unified, params.no_perf = True, True, True
    if reranks:  # many files name no pooling, or that of the embedder they were trained from
        params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_RANK
    if not (context := llama_cpp.llama_init_from_model(model, params)):
        raise EngineError(
            f"llama.cpp cannot read {geometry.step_tokens:,} tokens at once with this model "
            f"({take_error() or 'no reason given'}).",
            "Lower its `limits.context`.",
        )
    _attach_threads(context, geometry.threads)
    return context


def _attach_threads(context: Pointer, threads: int) -> None:
    unbound("llama_attach_threadpool", None, Handle, Handle, Handle)(context, _threadpool(threads), None)


@functools.cache
def _threadpool(threads: int) -> int | None:
    """Without one, a build that lacks OpenMP starts new threads for every layer that runs on the CPU."""
    params = ctypes.create_string_buffer(_THREADPOOL_PARAMS_BYTES)
    unbound("ggml_threadpool_params_init", None, Handle, ctypes.c_int)(params, threads)
    create = backend_function("CPU", "ggml_threadpool_new", Handle, Handle)
    return create and create(params)
