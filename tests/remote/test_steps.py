"""Steps and results through their encoding and back."""

import math
from concurrent.futures import Future
from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from finback.core.batch import LAST_PROPOSED, LAST_SAMPLED, LogitsEdit, Scoring, Span, SpanResult
from finback.core.errors import LinkError
from finback.core.placement import Capacity, LayerRange
from finback.core.sampling import Sampling, Token
from finback.model.forward import HiddenStates
from finback.remote.messages import Assignment, decode, encode
from finback.remote.steps import StepCodec
from finback.weights.checkpoint import open_checkpoint

CONFIG = open_checkpoint("demo").config
EDIT = LogitsEdit({3: -math.inf, 4: 0.1}, bytes(range(192)) * 2, bytes(range(64, 256)) * 2, 1.1)
SPAN = Span(
    slot=1,
    start=127,
    tokens=[7, 8],
    pages=tuple(range(8192)),
    sampling=Sampling(temperature=np.float32(0.5), top_p=0.1, seed=-(2**70), logprobs=2),
    logits_edit=EDIT,
    scoring=Scoring([8], 1),
    drafts=1,
    propose=True,
    wants_logits=True,
    skips_decoder=True,
    saves=((0, 128),),
)
AHEAD = replace(
    SPAN,
    tokens=[LAST_SAMPLED, LAST_PROPOSED],
    rewinds=True,
    logits_edit=None,
    saves=(),
    scoring=None,
)


def codec(bits=32, head=True):
    capacity = Capacity(ctx=2**20, chunk=8, slots=2, pages=8192)
    layer_range = LayerRange(3, 6, head)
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


HIDDEN = HiddenStates(random_values(2, CONFIG.hc_mult, CONFIG.hidden_size))


def step_across(batch, outcomes=None, **options):
    """The spans, the input message, the hidden states and the outcomes that a worker gets."""
    sender, receiver = codec(**options), codec(**options)
    arrived = receiver.unpack_step(crossed(sender.pack_step(batch, background=False))[1])
    message, payload = crossed(sender.pack_input(batch, HIDDEN, outcomes))
    return arrived, message, *receiver.unpack_input(arrived, message, payload)


def test_every_field_of_a_span_and_its_result_crosses():
    token = Token(5, -0.1, ((5, -0.1), (6, -math.inf)))
    result = SpanResult((), random_values(2, CONFIG.vocab), False, (token,))
    sampled = SpanResult((Token(8), token), proposal=(1, 2))
    elsewhere = {"restore", "late_edit", "rewinds"}  # in test_kv_transfer.py, and below
    for field in (field for field in fields(Span) if field.name not in elsewhere):
        assert getattr(SPAN, field.name) != field.default, f"add {field.name} to this test"
    names = [field.name for field in fields(SpanResult)]
    assert names == ["tokens", "logits", "finite", "scores", "saved", "proposal"]

    [span], message, hidden, _ = step_across([SPAN])
    assert span.late_edit is not None
    assert replace(span, late_edit=None, logits_edit=message.edits[span.slot]) == SPAN
    assert torch.equal(hidden.values, HIDDEN.values)
    batch = [SPAN, replace(SPAN, slot=0, wants_logits=False)]
    results, _ = codec().unpack_reply(batch, *crossed(codec().pack_reply([result, sampled], None)))
    assert torch.equal(results[0].logits, result.logits)
    assert [replace(results[0], logits=None), results[1]] == [replace(result, logits=None), sampled]


def test_a_span_crosses_before_its_late_edit_exists():
    sender, edit = codec(), Future()
    batch = [replace(AHEAD, late_edit=edit)]
    [span] = codec().unpack_step(sender.pack_step(batch, background=False)[1])
    assert replace(span, late_edit=None) == AHEAD
    edit.set_result(EDIT)
    assert crossed(sender.pack_input(batch, HIDDEN, None))[0].edits == {AHEAD.slot: EDIT}


def test_the_outcomes_of_a_head_on_one_worker_reach_another():
    asked, answer = replace(AHEAD, wants_logits=False), SpanResult((Token(9),), proposal=(4, 5))
    _, outcomes = codec().unpack_reply([asked], *crossed(codec().pack_reply([answer], None)))
    *_, received = step_across([AHEAD], outcomes, head=False)
    assert received[AHEAD.slot].tolist() == [9, -1, 4, 5, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("column", "value"), [(0, CONFIG.vocab), (1, 1), (1, -8), (8, -1)])
def test_an_outcome_that_no_head_could_give_is_refused(column, value):
    outcomes = torch.zeros(3, 9, dtype=torch.int32, device="cpu")
    outcomes[AHEAD.slot, column] = value
    with pytest.raises(LinkError, match="outcome outside"):
        step_across([AHEAD], outcomes, head=False)


def test_pages_cross_only_when_they_change():
    sender, receiver = codec(), codec()
    spans = (SPAN, SPAN, replace(SPAN, pages=(9,)))
    payloads = [sender.pack_step([span], background=False)[1] for span in spans]
    first, second, third = (receiver.unpack_step(payload)[0] for payload in payloads)
    assert len(payloads[1]) < 200
    assert second.pages is first.pages  # which is how a stage sees that nothing changed
    assert third.pages == (9,)


def test_sixteen_bits_halve_the_payload():
    assert len(codec(16).pack_input([SPAN], HIDDEN, None)[1]) == HIDDEN.values.nbytes // 2
    _, _, hidden, _ = step_across([SPAN], bits=16)
    assert torch.equal(hidden.values, HIDDEN.values.bfloat16().float())


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": [1]},
        {"tokens": [1, LAST_SAMPLED]},
        {"tokens": [1, LAST_PROPOSED]},
        {"slot": 2},
        {"drafts": 2},
        {"saves": ((0, 256),)},
        {"logits_edit": LogitsEdit({CONFIG.vocab: 1.0})},
        {"logits_edit": LogitsEdit({}, b"short")},
        {"logits_edit": LogitsEdit({}, None, b"short", 1.1)},
        {"logits_edit": replace(EDIT, repetition_penalty=0.0)},
        {"logits_edit": replace(EDIT, repetition_penalty=math.nan)},
        {"scoring": Scoring([1, 2, 3], 0)},
    ],
)
def test_a_step_that_does_not_fit_the_model_is_refused(change):
    with pytest.raises(LinkError):
        step_across([replace(SPAN, **change)])


@pytest.mark.parametrize("length", [1, 60, 100])
def test_a_step_that_is_cut_short_is_refused(length):
    _, payload = codec().pack_step([SPAN], background=False)
    with pytest.raises(LinkError, match="cannot be read"):
        codec().unpack_step(payload[:length])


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
