"""SmolVLM-256M-Instruct, a real model that sees, converted once and kept in the user's cache."""

import json
import shutil

import numpy as np
from gguf.utility import SafetensorsLocal

from homeserve.models import convert
from homeserve.models.catalog import Recipe
from homeserve.models.download import lock_folder, publish
from homeserve.models.progress import no_progress
from homeserve.models.remote import DESCRIPTION_FILES, WEIGHTS_FILE, download_sources
from tests.support.projectors import write_projector

SMOLVLM = Recipe(
    "smolvlm-256m",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    "SmolVLM-256M-Instruct-Q8_0.gguf",
    370_000_000,
)
LAYER = {"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
LAYER |= {f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")}


def build_smolvlm():
    """The model's path. Its projector lies beside it."""
    path, sources = SMOLVLM.path, SMOLVLM.path.with_name("sources")
    with lock_folder(path.parent, no_progress):
        if not path.exists():
            download_sources(SMOLVLM, (*DESCRIPTION_FILES, WEIGHTS_FILE), sources)
            config = json.loads((sources / "config.json").read_bytes())
            write_seeing_half(config, sources, path.with_name("mmproj-SmolVLM-256M-Instruct-F16.gguf"))
            write_writing_half(config["text_config"], sources, partial := path.with_suffix(".part"))
            publish(partial, path)
            shutil.rmtree(sources)
    return path


def write_writing_half(config, sources, path):
    weights = {
        name: weight._replace(source_name=weight.source_name.replace("model.", "model.text_model.", 1))
        for name, weight in convert.plan_llama(config).items()
    }
    weights["output.weight"] = weights["token_embd.weight"]._replace(source_name="lm_head.weight")
    convert.write(config, weights, sources, path, "SmolVLM 256M Instruct")


def write_seeing_half(config, sources, path):
    vision = config["vision_config"]
    biased = {"v.patch_embd": "embeddings.patch_embedding", "v.post_ln": "post_layernorm"}
    for index in range(vision["num_hidden_layers"]):
        biased |= {f"v.blk.{index}.{ours}": f"encoder.layers.{index}.{it}" for ours, it in LAYER.items()}
    names = {
        f"{ours}.{part}": f"model.vision_model.{theirs}.{part}"
        for ours, theirs in biased.items()
        for part in ("weight", "bias")
    }
    names["v.position_embd.weight"] = "model.vision_model.embeddings.position_embedding.weight"
    names["mm.model.fc.weight"] = "model.connector.modality_projection.proj.weight"
    stored = SafetensorsLocal(sources / WEIGHTS_FILE).tensors
    tensors = {ours: convert.read_values(stored[theirs]) for ours, theirs in names.items()}
    tensors |= {
        n: each.astype(np.float16) for n, each in tensors.items() if each.ndim > 1 and "embd" not in n
    }
    facts = {
        "embedding_length": vision["hidden_size"],
        "feed_forward_length": vision["intermediate_size"],
        "block_count": vision["num_hidden_layers"],
        "attention.head_count": vision["num_attention_heads"],
        "image_size": vision["image_size"],
        "patch_size": vision["patch_size"],
        "projection_dim": config["text_config"]["hidden_size"],
        "projector.scale_factor": config["scale_factor"],
        "preproc_image_size": 2048,
    }
    write_projector(path, "idefics3", facts, tensors)
