"""Engines with a prefix cache over the fake stage, which checks every restore."""

import random

from finback.core.batch import PAGE_TOKENS
from finback.core.placement import Capacity
from finback.core.sampling import Sampling
from finback.engine.cache.settings import CacheSettings, DiskSettings
from finback.engine.engine import Engine
from support.fake_stage import EOS, LAYER_KEYS, PAGE_BYTES, SNAPSHOT_BYTES, VOCAB, FakeStage, alone

PLENTY = 2**30


def text(seed, length):
    return random.Random(seed).choices(range(2, VOCAB), k=length)


def room_for(tokens, snapshots):
    return tokens // PAGE_TOKENS * PAGE_BYTES + snapshots * SNAPSHOT_BYTES


class Cached:
    """An engine, whose every answer is compared with what the sequence gives alone."""

    def __init__(
        self,
        *,
        host=PLENTY,
        folder=None,
        disk=PLENTY,
        keys=LAYER_KEYS,
        ctx=16384,
        chunk=512,
        slots=4,
        pages=512,
        devices=1,
        stage=None,
        decoder_lead=0,
        **behaviour,
    ):
        capacity = Capacity(ctx=ctx, chunk=chunk, slots=slots, pages=pages)
        self.stage = stage(capacity) if stage else FakeStage(capacity, devices=devices, **behaviour)
        on_disk = folder and DiskSettings(
            folder=folder,
            budget_bytes=disk,
            layer_keys=keys,
            page_bytes={0: PAGE_TOKENS, 1: PAGE_BYTES - PAGE_TOKENS, 2: 0},
            snapshot_bytes={0: SNAPSHOT_BYTES},
        )
        cache = CacheSettings(host_bytes=host, disk=on_disk)
        self.engine = Engine(
            self.stage,
            capacity,
            vocab=VOCAB,
            eos=EOS,
            devices=devices,
            cache=cache,
            decoder_lead=decoder_lead,
        )
        self.stats, self.close = self.engine.stats, self.engine.close

    def submit(self, prompt, count=1, seed=0, **options):
        options = {"max_tokens": count, "ignore_eos": True, **options}
        generation = self.engine.submit(prompt, Sampling(seed=seed), **options)
        generation.reply = alone(prompt, seed, count, ignore_eos=options["ignore_eos"])
        return generation

    def ask(self, *arguments, **options):
        return finished(self.submit(*arguments, **options))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def finished(generation):
    assert [token.id for token in generation] == generation.reply
    return generation
