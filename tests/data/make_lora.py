"""Writes lora/: a random PEFT adapter for some of the tiny models, with PEFT's figures for training
it, and the greedy tokens of the result."""

import json
import os
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from reference_loop import groups, take_steps

STEPS, NEW_TOKENS = 5, 12
PROMPT = [5, 9, 2, 7, 8, 1, 4, 30, 6]
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("tiny-llama", {"r": 2, "lora_alpha": 5, "target_modules": "all-linear"}),
    "qwen2": ("families/qwen2", {"r": 3, "lora_alpha": 4, "target_modules": "all-linear"}),
    "qwen3": ("families/qwen3-window", {"r": 2, "target_modules": ["k_proj", "down_proj"]}),
    "mistral": (
        "families/mistral",
        {"r": 4, "use_rslora": True, "target_modules": r".*\.1\..*(v|o|up)_proj"},
    ),
}


def train(model: torch.nn.Module) -> list[dict[str, float]]:
    optimizer = torch.optim.AdamW(groups(model), lr=0.003, betas=(0.9, 0.95))
    return list(take_steps(model, optimizer, STEPS))


def load(folder: str) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def main() -> None:
    versions = (f"{it.__name__} {it.__version__}" for it in [torch, transformers, peft])
    expected: dict[str, Any] = {"source": ", ".join(versions), "prompt": PROMPT}
    for name, (folder, options) in ADAPTERS.items():
        torch.manual_seed(0)
        # With this, `B` does not start as zeros, which would hide mistakes in `A`.
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
        model = peft.get_peft_model(load(folder), config)
        model.save_pretrained(f"lora/{name}")
        Path(f"lora/{name}/README.md").unlink()
        expected[name] = train(model)
        tokens = model.generate(torch.tensor([PROMPT]), max_new_tokens=NEW_TOKENS, do_sample=False)
        expected[f"{name} tokens"] = tokens[0, len(PROMPT) :].tolist()

    model = load("families/qwen2")
    for frozen in [model.model.embed_tokens, model.model.layers[0], model.model.norm]:
        frozen.requires_grad_(False)
    expected["frozen"] = train(model)
    Path("lora/expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    # An adapter's config holds its model's path.
    os.chdir(Path(__file__).parent)
    main()
