"""What llama.cpp's own helper makes of a prompt with pictures, sharing none of homeserve's handling of them.

python -m tests.support.picture_reference MODEL PROJECTOR PROMPT PICTURE... prints the log probabilities.
"""

import ctypes
import json
import sys
from pathlib import Path

import llama_cpp
import numpy as np
from PIL import Image

from homeserve.llama.native.model import create_context, load_model
from homeserve.llama.native.projector import mtmd
from homeserve.values.engine import EngineParams, Placement

if __name__ == "__main__":
    model_path, projector, prompt, *files = sys.argv[1:]
    model = load_model(Path(model_path), Placement())
    context = create_context(model, EngineParams(1, 2048, 2048, 1))
    parameters = mtmd.mtmd_context_params_default()
    parameters.n_threads, parameters.image_max_tokens = 1, 256  # a limit changes how tiles are cut
    sight = mtmd.mtmd_init_from_file(projector.encode(), model, parameters)
    pixels = ctypes.POINTER(ctypes.c_uint8)
    bitmaps = [
        mtmd.mtmd_bitmap_init(*p.size, ctypes.cast(ctypes.c_char_p(p.tobytes()), pixels))
        for p in map(Image.open, files)
    ]
    text, chunks = (
        mtmd.mtmd_input_text(prompt.encode(), len(prompt), True, True),
        mtmd.mtmd_input_chunks_init(),
    )
    pointers = (ctypes.c_void_p * len(bitmaps))(*bitmaps)
    assert not mtmd.mtmd_tokenize(sight, chunks, ctypes.byref(text), pointers, len(bitmaps))
    position = ctypes.byref(llama_cpp.llama_pos())
    assert not mtmd.mtmd_helper_eval_chunks(sight, context, chunks, 0, 0, 512, True, position)
    size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    logits = np.array(llama_cpp.llama_get_logits_ith(context, -1)[:size])
    logprobs = logits - np.logaddexp.reduce(logits)
    print(json.dumps({"tokens": mtmd.mtmd_helper_get_n_tokens(chunks), "logprobs": sorted(logprobs)[::-1]}))
