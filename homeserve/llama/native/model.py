"""Load a model where a placement says, and make contexts on it."""

import ctypes
import functools
from pathlib import Path

import llama_cpp

from homeserve.llama.native.devices import open_devices
from homeserve.llama.native.library import Handle, Pointer, backend_function, take_error, unbound
from homeserve.values.engine import EXPERT_TENSORS, EngineParams, Placement
from homeserve.values.errors import EngineError

_GGML_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "bf16": 30}
_NO_TENSOR = "^$"
_THREADPOOL_PARAMS_BYTES = 1024  # ggml fills them in, so their layout does not matter here

_kept_alive: list[object] = []  # arrays that llama.cpp keeps pointers into


class _BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", Handle))


def load_model(
    path: Path, placement: Placement, *, dry: bool = False, vocab_only: bool = False, mtp_head: bool = False
) -> Pointer:
    """Load a model. A dry one reads no weights: its contexts can be measured, but never decoded."""
    devices = open_devices(placement)
    native = llama_cpp.llama_model_default_params()
    native.vocab_only = vocab_only
    native.no_alloc = dry
    native.load_mtp = mtp_head
    # Do not mmap the file. Weights that are read can use huge pages, can be pinned for a card to copy from,
    # and survive if the file is overwritten.
    native.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    # Weights repacked for AMX take more memory than a dry run says, abort some architectures, and end in
    # SIGILL if GCC 12 compiled the engine. llama.cpp has one switch for all repacking.
    native.use_extra_bufts = b"AMX_INT8" not in llama_cpp.llama_print_system_info()

    handles = (Handle * (len(devices) + 1))(*devices)
    native.devices = ctypes.addressof(handles)
    native.n_gpu_layers = (-1 if placement.gpu_layers is None else placement.gpu_layers) if devices else 0
    shares = (ctypes.c_float * llama_cpp.llama_max_devices())(*placement.split)
    native.tensor_split = shares
    # Any override also turns off pipelining between cards. It would copy a step's inputs four times, and
    # gains nothing while a step is one micro-batch.
    layers = "|".join(map(str, range(placement.ram_expert_layers)))
    in_ram = rf"blk\.({layers}){EXPERT_TENSORS}" if layers else _NO_TENSOR
    host = unbound("ggml_backend_cpu_buffer_type", Handle)()
    overrides = (_BufferOverride * 2)(_BufferOverride(in_ram.encode(), host))
    native.tensor_buft_overrides = ctypes.addressof(overrides)
    _kept_alive.extend((handles, shares, overrides))

    if model := llama_cpp.llama_model_load_from_file(bytes(path), native):
        return model
    raise EngineError(
        f"llama.cpp cannot load {path} ({take_error() or 'no reason given'}).",
        "If memory ran out, `homeserve estimate` says what fits; otherwise download the file again or "
        "choose another model.",
    )


def create_context(model: Pointer, params: EngineParams, head_of: Pointer = None) -> Pointer:
    """Make a context. With `head_of` it drafts for that context, and may use its tensors and cache."""
    native = llama_cpp.llama_context_default_params()
    native.n_ctx = params.pool_tokens
    native.n_batch = native.n_ubatch = params.step_tokens
    native.n_seq_max, native.n_outputs_max = params.sequences, params.outputs
    native.n_rs_seq = params.rollback_tokens
    native.moe_cache_size = params.expert_cache_bytes
    native.ctx_other = head_of
    if head_of and llama_cpp.llama_model_n_layer_nextn(model):
        native.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
    native.n_threads = native.n_threads_batch = params.threads
    native.type_k = native.type_v = _GGML_TYPES[params.kv_type]
    native.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO
    native.kv_unified, native.swa_full, native.no_perf = True, False, True
    if not (context := llama_cpp.llama_init_from_model(model, native)):
        raise EngineError(
            f"llama.cpp cannot make a {params.kv_type} cache of {params.pool_tokens:,} tokens for this "
            f"model ({take_error() or 'no reason given'}).",
            "`homeserve estimate` says what fits.",
        )
    _attach_threads(context, params.threads)
    return context


def create_pooling_context(model: Pointer, params: EngineParams, reranks: bool) -> Pointer:
    """Make a context that gives one vector or score for each input. An input must fit in one pass."""
    native = llama_cpp.llama_context_default_params()
    native.n_ctx = native.n_batch = native.n_ubatch = params.step_tokens
    native.n_seq_max = params.sequences
    native.n_threads = native.n_threads_batch = params.threads
    native.embeddings, native.kv_unified, native.no_perf = True, True, True
    if reranks:  # many files name no pooling, or that of the embedder they were trained from
        native.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_RANK
    if not (context := llama_cpp.llama_init_from_model(model, native)):
        raise EngineError(
            f"llama.cpp cannot read {params.step_tokens:,} tokens at once with this model "
            f"({take_error() or 'no reason given'}).",
            "Lower its `limits.context`.",
        )
    _attach_threads(context, params.threads)
    return context


def _attach_threads(context: Pointer, threads: int) -> None:
    unbound("llama_attach_threadpool", None, Handle, Handle, Handle)(context, _threadpool(threads), None)


@functools.cache
def _threadpool(threads: int) -> int | None:
    """Make a pool of threads. Without one, a build that lacks OpenMP starts threads for every CPU layer."""
    native = ctypes.create_string_buffer(_THREADPOOL_PARAMS_BYTES)
    unbound("ggml_threadpool_params_init", None, Handle, ctypes.c_int)(native, threads)
    create = backend_function("CPU", "ggml_threadpool_new", Handle, Handle)
    return create and create(native)
