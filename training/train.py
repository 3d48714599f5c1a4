"""Trains the demo model on one CPU core: `python -m training.train FOLDER`.

FOLDER receives the tokenizer and a checkpoint. Running the command again resumes from them.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DeepseekV4ForCausalLM, DynamicCache

from training.drills import Drills
from training.initial import untrained
from training.lessons import UNGRADED, Curriculum, Lesson
from training.muon import Muon
from training.vocabulary import learn_tokenizer

WARM_UP_STEPS = 10
SAVE_EVERY = 50
BIAS_RATE = 1e-3


def losses(model: DeepseekV4ForCausalLM, lesson: Lesson) -> Tensor:
    """The cross-entropy of each graded token."""
    tokens = pad_sequence([torch.tensor(row.tokens) for row in lesson.rows], batch_first=True)
    labels = pad_sequence(
        [torch.tensor(row.labels) for row in lesson.rows], batch_first=True, padding_value=UNGRADED
    )
    model.config.sliding_window = lesson.window
    cache = None
    if lesson.opening:
        cache = DynamicCache(config=model.config)
        with torch.no_grad():  # an opening is mostly boilerplate, not worth a backward pass
            model.model(torch.tensor([lesson.opening]), cache=cache)
        cache.batch_repeat_interleave(len(lesson.rows))
    hidden = model.model(tokens[:, :-1], cache=cache, use_cache=False).last_hidden_state
    graded = labels[:, 1:] != UNGRADED
    logits = model.lm_head(hidden[graded])
    return nn.functional.cross_entropy(logits, labels[:, 1:][graded], reduction="none")


def skip_indexers(model: DeepseekV4ForCausalLM) -> None:
    """Attend to every compressed row, which is what the top-k picks in sequences this short."""
    for layer in model.model.layers:
        if layer.self_attn.compressor is not None:
            layer.self_attn.compressor.indexer = None


def balance_experts(router: nn.Module, _: object, output: tuple[Tensor, Tensor, Tensor]) -> None:
    """A forward hook with DeepSeek's rule: nudge the routing bias towards idle experts."""
    if torch.is_grad_enabled():
        bias = router.get_buffer("e_score_correction_bias")
        load = output[2].flatten().bincount(minlength=len(bias)).float()
        bias += BIAS_RATE * (load.mean() - load).sign()


def optimisers(model: DeepseekV4ForCausalLM) -> list[torch.optim.Optimizer]:
    projections, large, small = [], [], []  # the last two by the size of their values
    for name, weight in model.named_parameters():
        if "_proj" in name:
            projections.append(weight)
        elif name.endswith(("fn", "gate.weight", "model.norm.weight")):
            small.append(weight)
        else:
            large.append(weight)
    groups = [{"params": large, "peak": 2e-2}, {"params": small, "peak": 2e-3}]
    return [
        Muon([{"params": projections, "peak": 4e-3}], weight_decay=0.05),
        torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True),
    ]


def share_of_peak_rate(step: int, steps: int) -> float:
    return min((step + 1) / WARM_UP_STEPS, 1 - step / steps)


def train(folder: Path, steps: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary, checkpoint = folder / "tokenizer.json", folder / "checkpoint.pt"
    if not vocabulary.exists():
        learn_tokenizer().save(str(vocabulary))
    tokenizer = Tokenizer.from_file(str(vocabulary))
    model = untrained(tokenizer)
    skip_indexers(model)
    for layer in model.model.layers:
        if not layer.mlp.is_hash:
            layer.mlp.gate.register_forward_hook(balance_experts)
    solvers, first = optimisers(model), 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        for solver, state in zip(solvers, saved["optimisers"], strict=True):
            solver.load_state_dict(state)
        first = saved["step"]

    drills = Drills(0)
    curriculum = Curriculum(tokenizer, drills)
    recent: dict[str, list[float]] = defaultdict(list)
    for step in range(first, steps):
        drills.random.seed(step)  # so that a resumed run equals an unbroken one
        for lesson in curriculum.lessons(step / steps):
            loss = losses(model, lesson)
            loss.sum().backward()
            recent[lesson.name].append(loss.sum().item() / len(lesson.rows))
        nn.utils.clip_grad_norm_(model.parameters(), 100.0)
        for solver in solvers:
            for group in solver.param_groups:
                group["lr"] = group["peak"] * share_of_peak_rate(step, steps)
            solver.step()
        model.zero_grad()

        if (done := step + 1) % SAVE_EVERY == 0 or done == steps:
            states = [solver.state_dict() for solver in solvers]
            partial = checkpoint.with_suffix(".partial")
            torch.save({"model": model.state_dict(), "optimisers": states, "step": done}, partial)
            partial.replace(checkpoint)
            report = ", ".join(f"{name} {mean(values):.2f}" for name, values in recent.items())
            print(f"{time.strftime('%X')} step {done}: loss a conversation: {report}", flush=True)
            recent.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)  # sharp softmaxes make many, and they are slow
    train(arguments.folder, arguments.steps)


if __name__ == "__main__":
    main()
