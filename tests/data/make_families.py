"""Writes families/: a tiny random model of each family with the figures of `transformers`, and
chats.json: what it makes of some conversations under each template in templates/."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from reference_loop import groups, take_steps

HERE = Path(__file__).parent
STEPS = 5
SOURCE = f"torch {torch.__version__}, transformers {transformers.__version__}"
SIZES: dict[str, Any] = {"vocab_size": 251, "hidden_size": 24, "intermediate_size": 29}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.15}
# Of the pairs of a head, one stays, one blends and two are stretched.
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
DEEP = {"num_hidden_layers": 6, "num_key_value_heads": 2, "tie_word_embeddings": True}
FAMILIES: dict[str, tuple[str, torch.dtype, dict[str, Any]]] = {
    "llama3": ("llama", torch.float32, {"head_dim": 8, "rope_parameters": LLAMA3}),
    "qwen2": ("qwen2", torch.bfloat16, {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", torch.float16, {"num_key_value_heads": 2, "head_dim": 10}),
    # The rows have up to 23 tokens.
    "mistral": ("mistral", torch.bfloat16, {"num_key_value_heads": 2, "sliding_window": 5}),
    "six-layers": ("llama", torch.float32, DEEP),
    "qwen3-window": ("qwen3", torch.float16, {"num_key_value_heads": 2, "head_dim": 6} | WINDOW),
}


def say(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


CALL = {"function": {"name": "sum", "arguments": {"z": [1, 2.5], "a": "<é>"}}}
CHATS: list[dict[str, Any]] = [
    {"messages": [say("user", "Hi"), say("assistant", "Hello.")]},
    {
        "messages": [
            say("system", "Be brief."),
            say("user", " Is 你好 a word? "),
            say("assistant", "<think>\nIt is.\n</think>\n\nYes"),
            say("user", "Yes?"),
            say("assistant", "Yes"),
        ]
    },
    {
        "messages": [
            say("user", "Add."),
            say("assistant", "") | {"tool_calls": [CALL], "name": None, "thinking": "I must add."},
            say("tool", "3.5"),
            say("assistant", "Done"),
            say("user", "Done"),
            say("assistant", "One."),
            say("assistant", "Two."),
        ],
        "tools": [{"name": "sum", "about": {"z": None, "a": True}}],
    },
]


def train(folder: Path) -> list[dict[str, float]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    optimizer = torch.optim.AdamW(groups(model), lr=0.003, betas=(0.9, 0.95))
    return list(take_steps(model, optimizer, STEPS))


def make_models() -> None:
    expected: dict[str, Any] = {"source": SOURCE}
    for name, (kind, dtype, options) in FAMILIES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **(SIZES | options))
        model = transformers.AutoModelForCausalLM.from_config(config)
        # Norms start as ones and biases as zeros, which would hide their mistakes.
        for parameter in (p for p in model.parameters() if p.dim() == 1):
            parameter.data += 0.3 * torch.randn_like(parameter)
        model.to(dtype).save_pretrained(HERE / "families" / name)
        expected[name] = train(HERE / "families" / name)
    (HERE / "families" / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def make_chats() -> None:
    expected: dict[str, Any] = {"source": SOURCE, "chats": CHATS}
    for file in sorted((HERE / "templates").glob("*.jinja")):
        tokenizer = transformers.ByT5Tokenizer(bos_token="<s>", chat_template=file.read_text())
        expected[file.stem] = [
            tokenizer.apply_chat_template(chat["messages"], tools=chat.get("tools"), tokenize=False)
            for chat in CHATS
        ]
    text = json.dumps(expected, indent=1, ensure_ascii=False)
    (HERE / "templates" / "chats.json").write_text(text + "\n")


if __name__ == "__main__":
    make_models()
    make_chats()
