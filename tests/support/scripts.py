"""Random requests to a tiny model, each with all that an engine makes of it alone.

The model's indexer keeps 12 rows, so it chooses from the 52nd token on. A choice, of rows or of
experts, can be too close to survive a sum in another order. Such a request is drawn again.
"""

import random
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from unittest.mock import patch

import torch
from torch.nn.functional import softplus

import finback
from finback.core.batch import PAGE_TOKENS
from finback.core.config import V4
from finback.core.progress import no_progress
from finback.engine import loop
from finback.ops.reference import attention, experts
from finback.weights.checkpoint import open_checkpoint
from finback.weights.drafters.names import antirez_name
from finback.weights.drafters.schema import drafter_tensors, with_blocks
from finback.weights.formats import F16
from finback.weights.gguf.metadata import read_config
from finback.weights.synth import MIXES, Preset, drafters
from finback.weights.synth.mixes import Mix, Rule
from finback.weights.synth.presets import describe
from finback.weights.synth.recipes import recipes
from finback.weights.synth.v41 import V41Preset, describe_v41, v41_config, v41_recipes
from finback.weights.synth.writer import write_recipes

PLAIN = {"backend": "reference", "roundings": False, "ctx": 4 * PAGE_TOKENS}
VOCAB, EOS = 320, 1
CLOSEST = 2e-5  # between the last score chosen and the next; another order moves it by 5e-6
CROWD = (PAGE_TOKENS - 4, 2 * PAGE_TOKENS - 4)  # both are admitted, and only one can grow
OTHERS = 6
SCORED, CONSTRAINED, STOPPING, LONG, HOT = range(len(CROWD), len(CROWD) + 5)  # among the scripts
EXPERTS = 6
# The CPU's help computes float experts in f32, as the reference does. Others it rounds to int8.
FLOATS = Mix(1, (Rule("", F16),))
V41_WINDOW = 32
V41_LEAD = 3 * V41_WINDOW


def write_model(path):
    """Four layers, of which three have pages."""
    sizes = {"hidden_size": 128, "q_rank": 64, "out_rank": 32, "expert_size": 64, "vocab": VOCAB}
    counts = {"layers": 4, "heads": 2, "out_groups": 2, "experts": EXPERTS, "index_heads": 16}
    changes = {
        "hash_layer_count": 1,
        "attention.compress_ratios": (4, 0, 128, 4),
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.indexer.key_length": 64,
        "expert_used_count": 2,
        "hyper_connection.sinkhorn_iterations": 3,
    }
    preset, mix = Preset(index_top_k=12, **sizes, **counts), FLOATS
    metadata = describe(preset, mix) | {f"{V4}.{k}": v for k, v in changes.items()}
    tensors = recipes(read_config(metadata, VOCAB), mix)
    write_recipes(path, metadata, tensors, preset.experts, 0, no_progress)
    return path


def write_v41_model(path, mix=MIXES["mxfp4"], experts=4):
    """Five layers. Cuts before the second and the fourth carry all that a cut can.

    Its window is short, so that a prompt of two pages can skip the decoder.
    """
    sizes = {"hidden_size": 128, "q_rank": 64, "out_rank": 32, "expert_size": 64, "vocab": VOCAB}
    counts = {"heads": 2, "out_groups": 2, "experts": experts, "index_heads": 16}
    layers = {"ratios": (2, 2, 1, 1, 1), "kv_sources": (0, 2), "index_sources": (0, 2, 4)}
    engram = {"engram_layers": (1, 2), "engram_heads": 1, "buckets": 50}
    changes = {
        "head_dim": 128,
        "sliding_window": V41_WINDOW,
        "num_experts_per_tok": 2,
        "hc_sinkhorn_iters": 3,
    }
    preset = V41Preset(candidate_blocks=4, index_top_k=12, **sizes, **counts, **layers, **engram)
    metadata = describe_v41(preset) | {f"deepseek41.{k}": v for k, v in changes.items()}
    tensors = v41_recipes(v41_config(metadata, VOCAB), mix)
    write_recipes(path, metadata, tensors, preset.experts, 0, no_progress)
    return path


def write_drafter(path, model, kind):
    """One block. DSpark reads only the last layer, so that the model can be cut anywhere."""
    main = open_checkpoint(model).config
    design = replace(drafters._design(kind, main), layers=range(main.layers, main.layers + 1))
    design = replace(design, taps=design.taps[-1:])
    config = with_blocks(main, design)
    ordinary = {recipe.name: recipe for recipe in recipes(config, FLOATS)}
    tensors = [
        replace(
            ordinary.get(spec.name) or drafters._extra(spec), name=antirez_name(spec.name, design)
        )
        for spec in drafter_tensors(config, design)
    ]
    write_recipes(path, drafters._metadata(design, config), tensors, config.experts, 0, no_progress)
    return path


class Halves:
    """A constraint that allows even ids for three tokens, then odd ones, and so on."""

    def __init__(self, vocab):
        self._vocab, self._count = vocab, 0

    def allowed(self):
        return bytes([0b01010101 << self._count // 3 % 2]) * (self._vocab // 8)

    def advance(self, token):
        self._count += 1


@dataclass(frozen=True)
class Script:
    prompt: list
    options: dict
    constrained: bool = False

    # What it gives alone
    answer: list = ()
    finish_reason: str = ""
    prompt_scores: list = ()
    logits: torch.Tensor = None  # at every position that is run

    @property
    def text(self):
        return self.prompt + [token.id for token in self.answer]

    def submit(self, model, salt=None):
        constraint = Halves(len(model.vocabulary.tokens)) if self.constrained else None
        return model.submit(self.prompt, constraint=constraint, cache_salt=salt, **self.options)


@contextmanager
def tapped(model, show):
    """Calls `show(generation, span, logits)` for each span that a request takes a result from.

    The logits are those of its positions, without the drafts that were not kept. A span that skips
    the decoder has none.
    """
    step, deliver = model._stage.step, loop.deliver

    def step_with_logits(batch, **options):
        return step(
            [replace(span, wants_logits=not span.skips_decoder) for span in batch], **options
        )

    def deliver_and_show(request, span, result, now):
        ending = deliver(request, span, replace(result, logits=None), now)
        end = len(request.sequence.tokens) - 1 if span.drafts else span.end
        logits = None if span.skips_decoder else result.logits[: end - span.start]
        show(request.generation, span, logits)
        return ending

    with (
        patch.object(model._stage, "step", step_with_logits),
        patch.object(loop, "deliver", deliver_and_show),
    ):
        yield


@contextmanager
def margins():
    """Yields two lists, which get how close the choices of rows and of experts were."""
    rows, routes, list_best, route = [], [], attention.list_best, experts.route

    def gaps(scores, chosen):
        gap = -scores.sort(descending=True).values.diff()[:, chosen - 1 : chosen]
        return gap[gap.isfinite()].tolist()  # the others had no more to choose from

    def watched_list(scores, lists):
        rows.extend(gaps(scores, lists.shape[1]))
        list_best(scores, lists)

    def watched_route(config, logits, router, tokens):
        if router.table is None:
            routes.extend(gaps(softplus(logits).sqrt() + router.bias, config.experts_used))
        return route(config, logits, router, tokens)

    with (
        patch.object(attention, "list_best", watched_list),
        patch.object(experts, "route", watched_route),
    ):
        yield rows, routes


def draw_prompt(rng, earlier):
    """Most end just short of a page, so that their answers need another."""
    length = rng.choice([1, 1, 2, 2, 3]) * PAGE_TOKENS + rng.choice([-5, -4, -3, -2, -1, 0, 1, -99])
    start = rng.choice(earlier).text if rng.random() < 0.6 else []
    if rng.random() < 0.5:  # an edit, and otherwise a next turn
        start = start[: rng.randint(0, len(start))]
    phrase = rng.choices(range(VOCAB), k=rng.choice([5, length]))  # lookup drafts if it repeats
    return (start + phrase * length)[:length]


def draw_script(rng, earlier):
    """The first are the crowd, and the next few are what their numbers are named for."""
    number = len(earlier)
    options = {"max_tokens": 16, "temperature": rng.choice([0, 1]), "logprobs": 2}
    options |= {"ignore_eos": number != STOPPING, "seed": rng.getrandbits(64)}
    if number < len(CROWD):
        return Script(rng.choices(range(VOCAB), k=CROWD[number]), options)
    if number == LONG:  # enough for V4.1 to skip its decoder
        return Script(rng.choices(range(VOCAB), k=3 * PAGE_TOKENS - 3), options | {"max_tokens": 4})
    prompt = draw_prompt(rng, earlier)
    if number == STOPPING:
        return Script(prompt, options | {"temperature": 1, "logit_bias": {EOS: 7}})
    if number == HOT:  # a drafter samples with the same noise, so even a random one is often right
        return Script(prompt, options | {"temperature": 12})
    options |= {
        "max_tokens": rng.choice([1, 8, 12, 16] if number > HOT else [8, 12]),
        "frequency_penalty": rng.choice([0, 0, 0, 0.5]),
        "logit_bias": rng.choice([None, None, dict.fromkeys(prompt[-2:], 30)]),
        "prompt_logprobs": 2 if number == SCORED else None,
    }
    return Script(prompt, options, constrained=number == CONSTRAINED)


def run_alone(model, script):
    """The script with what it gives, or None if it should have ended early and did not."""
    spans = []
    with tapped(model, lambda _, span, logits: spans.append(logits)):
        generation = script.submit(model)
        answer = list(generation)
    ending = "length" if script.options["ignore_eos"] else "stop"
    if generation.finish_reason != ending:
        return None
    results = {"answer": answer, "prompt_scores": generation.prompt_scores}
    return replace(script, finish_reason=ending, logits=torch.cat(spans), **results)


def draw_scripts(seed, run):
    rng, scripts = random.Random(seed), []
    while len(scripts) < len(CROWD) + OTHERS:
        if script := run(draw_script(rng, scripts)):
            scripts.append(script)
    return scripts


@cache
def scripts_for(path, seed):
    """Each is run on a fresh reference, and has no choice that is too close."""

    def run(script):
        with (
            finback.load(path, devices=["cpu"], prefix_cache=False, **PLAIN) as fresh,
            margins() as (rows, routes),
        ):
            played = run_alone(fresh, script)
        assert rows or len(script.prompt) < PAGE_TOKENS // 2, "the indexer never had to choose"
        return played if min(rows + routes) >= CLOSEST else None

    return draw_scripts(seed, run)
