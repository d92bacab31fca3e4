#!/usr/bin/env python3
"""Checks a release build against `transformers` and PEFT on SmolLM2-135M-Instruct: chat rows, the
serving example, a short tensor-parallel fine-tune with its export, and LoRA from `init` on.

It needs torch, transformers, peft, pyarrow and tensorboard, and
`cargo build --release --bins --example serve`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import pyarrow
import pyarrow.parquet
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RELEASE = Path(__file__).resolve().parent.parent / "target" / "release"
QUESTIONS = ["What is gravity?", "Write a haiku about Rust.", "Combien font 12 × 34 ?"]
NEW_TOKENS = 48

Chat = list[dict[str, str]]


def chat(*contents: str) -> Chat:
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": it} for role, it in zip(roles, contents, strict=False)]


def objects(command: list[Any], given: str = "") -> list[Any]:
    done = subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def check(what: str, holds: bool) -> None:
    print(f"{'ok' if holds else 'FAILED'}: {what}", flush=True)
    if not holds:
        sys.exit(1)


def ids(tokenizer: object, messages: Chat, asks: bool = False) -> list[int]:
    apply = transformers.PreTrainedTokenizerBase.apply_chat_template
    return list(apply(tokenizer, messages, add_generation_prompt=asks)["input_ids"])


def replies(folder: str | Path, questions: list[str]) -> tuple[list[list[int]], list[str]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    is_adapter = (Path(folder) / "adapter_config.json").exists()
    kind = peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32)
    tokens = []
    for prompt in (ids(tokenizer, chat(question), asks=True) for question in questions):
        output = model.generate(
            input_ids=torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False
        )
        tokens.append(output[0, len(prompt) :].tolist())
    return tokens, tokenizer.batch_decode(tokens, skip_special_tokens=True)


def train(folder: Path, files: dict[str, list[Chat]], *flags: str) -> list[Any]:
    for name, chats in files.items():
        rows = (json.dumps({"messages": messages}) + "\n" for messages in chats)
        (folder / f"{name}.jsonl").write_text("".join(rows))
    data = "\n".join(f'{name} = "{name}.jsonl"' for name in files)
    (folder / "run.toml").write_text(f'[model]\npath = "{MODEL}"\n[data]\n{data}\n')
    return objects([RELEASE / "rankwise", "train", folder / "run.toml", "--json", *flags])


def check_rows(folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chats = [
        chat("Hi", "Hello!"),
        chat("  2026-12-25,  3.14159\n\n", "\n  你好 🦀  12345 ", "<|im_end|> and?", "", "x", "y"),
        [{"role": "system", "content": "Be brief."}, *chat("Why?", "Because.\n")],
    ]
    rows = train(folder, {"path": chats}, "--set=data.shuffle=false", "--show-rows=9")
    expected = [ids(tokenizer, messages) for messages in chats]
    check(
        "chat rows have the ids of apply_chat_template", [r["input_ids"] for r in rows] == expected
    )
    for row, messages in zip(rows[::2], chats[::2], strict=True):
        prompt = len(ids(tokenizer, messages[:-1], asks=True))
        labels = [-100] * prompt + row["input_ids"][prompt:]
        check("only the reply has a loss", row["labels"] == labels)


def check_serving() -> None:
    expected, _ = replies(MODEL, QUESTIONS)
    for ranks in "234":
        command = [RELEASE / "examples" / "serve", ranks, str(NEW_TOKENS)]
        served = [it["tokens"] for it in objects(command, "\n".join(QUESTIONS))]
        check(f"the serving example has the greedy tokens on {ranks} ranks", served == expected)


def counting() -> list[Chat]:
    return [chat(f"What comes after {n}?", f"Arr, that be {n + 1}, matey!") for n in range(32)]


def loss_of_replies(folder: Path, chats: list[Chat]) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()
    total, count = 0.0, 0
    for messages in chats:
        row, prompt = ids(tokenizer, messages), len(ids(tokenizer, messages[:-1], asks=True))
        labels = torch.tensor([[-100] * prompt + row[prompt:]])
        total += model(torch.tensor([row]), labels=labels).loss.item() * (len(row) - prompt)
        count += len(row) - prompt
    return total / count


def check_fine_tune(folder: Path) -> None:
    """At this rate, rounding to the source's bf16 would undo most of the update."""
    settings = ["cluster.world_size=2", "tensor_parallel.tp_size=2", "train.steps=20"]
    settings += ["train.global_batch=4", "optimizer.lr=2e-5", f"train.output={folder / 'out'}"]
    files = {"path": counting()[:26], "eval_path": counting()[26:]}
    summary = train(folder, files, *(f"--set={it}" for it in settings))[-1]["summary"]
    before, after = summary["first_eval_loss"], summary["final_eval_loss"]
    check(f"the evaluation loss falls from {before:.4f} to {after:.4f}", after < before)
    scored = loss_of_replies(folder / "out", files["eval_path"])
    check(f"transformers scores the export at {scored:.4f}", abs(scored / after - 1) < 0.02)


def check_lora(folder: Path) -> None:
    def rankwise(*words: str) -> str:
        command = [str(RELEASE / "rankwise"), *words]
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
        return done.stdout

    folder.mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"messages": counting()}), folder / "chats.parquet")
    rankwise("init", "--model", MODEL, "--data", "chats.parquet", "--lora")
    steps = rankwise("train", "rankwise.toml", "--json").splitlines()[:-1]
    questions = ["What comes after 40?", *QUESTIONS]
    expected, [learnt, *_] = replies(folder / "trained", questions)
    check(f"PEFT loads the adapter, and says {learnt!r}", "Arr" in learnt)
    for ranks in "13":
        flags = [f"--max-new-tokens={NEW_TOKENS}", f"--set=tensor_parallel.tp_size={ranks}"]
        made = (
            rankwise("generate", "trained", "--json", "--prompt", it, *flags) for it in questions
        )
        tokens = [json.loads(it)["tokens"] for it in made]
        check(f"generate has PEFT's greedy tokens on {ranks} ranks", tokens == expected)

    curve = EventAccumulator(str(folder / "trained" / "tensorboard")).Reload().Scalars("train/loss")
    printed = [(it["step"], torch.tensor(it["loss"]).item()) for it in map(json.loads, steps)]
    check("TensorBoard reads the printed losses", [(it.step, it.value) for it in curve] == printed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        check_rows(Path(name))
        check_serving()
        check_fine_tune(Path(name))
        check_lora(Path(name) / "lora")
