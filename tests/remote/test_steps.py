"""Steps and results through their encoding and back."""

import math
from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from finback.core.batch import LogitsEdit, Scoring, Span, SpanResult
from finback.core.errors import LinkError
from finback.core.placement import Capacity, LayerRange
from finback.core.sampling import Sampling, Token
from finback.model.forward import HiddenStates
from finback.remote.messages import Assignment, decode, encode
from finback.remote.steps import StepCodec
from finback.weights.checkpoint import open_checkpoint

CONFIG = open_checkpoint("demo").config
SPAN = Span(
    slot=1,
    start=127,
    tokens=[7, 8],
    pages=tuple(range(8192)),
    sampling=Sampling(temperature=np.float32(0.5), top_p=0.1, seed=-(2**70), logprobs=2),
    logits_edit=LogitsEdit({3: -math.inf, 4: 0.1}, bytes(range(192)) * 2),
    scoring=Scoring([8], 1),
    drafts=1,
    propose=True,
    wants_logits=True,
    saves=((0, 128),),
)


def codec(bits=32):
    capacity = Capacity(ctx=2**20, chunk=8, slots=2, pages=8192)
    layer_range = LayerRange(3, 6, True)
    return StepCodec(
        CONFIG,
        Assignment(
            layer_range=layer_range, capacity=capacity, roundings=True, activation_bits=bits
        ),
    )


def random_values(*shape):
    return torch.from_numpy(np.random.default_rng(0).standard_normal(shape, np.float32))


def crossed(frame):
    return decode(encode(frame[0])), frame[1].copy()


STREAMS = HiddenStates(random_values(2, CONFIG.hc_mult, CONFIG.hidden_size))


def test_every_field_of_a_span_and_its_result_crosses():
    token = Token(5, -0.1, ((5, -0.1), (6, -math.inf)))
    result = SpanResult((), random_values(2, CONFIG.vocab), False, (token,))
    drawn = SpanResult((Token(8), token), proposal=(1, 2))
    for field in (
        field for field in fields(Span) if field.name != "restore"
    ):  # see test_kv_transfer.py
        assert getattr(SPAN, field.name) != field.default, f"add {field.name} to this test"
    names = [field.name for field in fields(SpanResult)]
    assert names == ["tokens", "logits", "finite", "scores", "saved", "proposal"]

    batch, hidden = codec().unpack_step(*crossed(codec().pack_step([SPAN], STREAMS)))
    assert batch == [SPAN]
    assert torch.equal(hidden.values, STREAMS.values)
    batch.append(replace(SPAN, slot=0, wants_logits=False))
    results, _ = codec().unpack_reply(batch, *crossed(codec().pack_reply([result, drawn], None)))
    assert torch.equal(results[0].logits, result.logits)
    assert [replace(results[0], logits=None), results[1]] == [replace(result, logits=None), drawn]


def test_pages_cross_only_when_they_change():
    sender, receiver = codec(), codec()
    plain = replace(SPAN, logits_edit=None)
    frames = [sender.pack_step([s], STREAMS) for s in (plain, plain, replace(plain, pages=(9,)))]
    first, second, third = (receiver.unpack_step(*crossed(frame))[0][0] for frame in frames)
    assert len(encode(frames[1][0])) < 400
    assert second.pages is first.pages  # which is how a stage sees that nothing changed
    assert third.pages == (9,)


def test_sixteen_bits_halve_the_payload():
    frame = codec(16).pack_step([SPAN], STREAMS)
    assert len(frame[1]) == STREAMS.values.nbytes // 2
    _, hidden = codec(16).unpack_step(*crossed(frame))
    assert torch.equal(hidden.values, STREAMS.values.bfloat16().float())


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": [1]},
        {"tokens": [1, -1]},
        {"slot": 2},
        {"drafts": 2},
        {"saves": ((0, 256),)},
        {"logits_edit": LogitsEdit({CONFIG.vocab: 1.0})},
        {"scoring": Scoring([1, 2, 3], 0)},
    ],
)
def test_a_step_that_does_not_fit_the_model_is_refused(change):
    frame = crossed(codec().pack_step([replace(SPAN, **change)], STREAMS))
    with pytest.raises(LinkError):
        codec().unpack_step(*frame)


@pytest.mark.parametrize(
    "results",
    [
        [],
        [SpanResult()],
        [SpanResult((Token(CONFIG.vocab),))],
        [SpanResult((Token(9), Token(5)))],  # goes on past a draft that it rejected
        [SpanResult((Token(5),), proposal=(CONFIG.vocab,))],
    ],
)
def test_a_reply_that_does_not_answer_its_step_is_refused(results):
    frame = crossed(codec().pack_reply(results, None))
    with pytest.raises(LinkError):
        codec().unpack_reply([replace(SPAN, wants_logits=False)], *frame)
