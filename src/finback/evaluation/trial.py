"""The checks of `finback check --run`, which need nothing but the model's files.

The loaded model is used only as a client would use it, so the checks hold for any placement and
run the kernels, graphs and drafts that serving does. The reference runs after it has closed.
"""

import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from finback.api import Model
from finback.chat.prompt import encode_chat
from finback.core.errors import DeviceError, EngineError
from finback.core.progress import Progress
from finback.core.sampling import MAX_LOGPROBS
from finback.evaluation.agreement import Agreement, Logits
from finback.evaluation.expert_order import ExpertOrder
from finback.evaluation.questions import Question, exam_for
from finback.evaluation.reference import Peak, run_reference
from finback.evaluation.replies import Attempt, ask, logprob_gap
from finback.evaluation.report import CheckResult, Status
from finback.ops.backend import BACKENDS
from finback.weights.checkpoint import Checkpoint

PROBE_TOKENS = 256  # twice the window, so that every kind of layer reads compressed KV
SMALL_STEP = 23  # takes a decode's kernels, and cuts through the groups that compressors pool
RECALL_ROOM = 384  # of the context, for the fact, its question and the reply
F16_MAX = torch.finfo(torch.float16).max


class Trial:
    """One run of the checks on a loaded model."""

    def __init__(self, checkpoint: Checkpoint, model: Model, progress: Progress) -> None:
        self._checkpoint = checkpoint
        self._model = model
        self._progress = progress
        self._exam = exam_for(checkpoint.vocabulary)
        self._salt = secrets.token_hex()  # or a disk cache would answer for an earlier run
        transcript = encode_chat(model.tokenizer, self._exam.transcript(), thinking=False)
        self._probe = transcript.tokens[:PROBE_TOKENS]
        self._logits: dict[int, Logits] = {}  # the probe's, by the size of its steps
        self._right = 0  # answers so far
        self._cold: Attempt | None = None  # at the buried fact

    def run_and_close(self) -> Iterator[CheckResult]:
        """Yield each check's result. The model is closed midway, to give the reference room."""
        yield _expert_order(self._checkpoint)
        for topic, questions in itertools.groupby(self._exam.questions, lambda each: each.topic):
            yield _guarded(topic, partial(self._answers, topic, list(questions)))
            if not self._right:  # it would ramble to the limit of every reply, slowly on a CPU
                yield CheckResult("other questions", "skipped", "the first were all wrong")
                break
        yield _guarded("recall", self._recall)
        yield _guarded("cache", self._cache)
        yield _guarded("chunks", self._chunks)
        self._model.close()
        yield from self._against_reference()

    def _answers(self, topic: str, questions: Sequence[Question]) -> CheckResult:
        wrong = []
        for question in questions:
            everything = self._exam.questions
            self._progress("Asking questions", everything.index(question), len(everything))
            if not (attempt := ask(self._model, question, self._salt)).right:
                wrong.append(attempt)
        self._right += len(questions) - len(wrong)
        detail = f"{len(questions) - len(wrong)} of {len(questions)} right"
        return CheckResult(topic, _status(not wrong), detail + (_miss(wrong[0]) if wrong else ""))

    def _recall(self) -> CheckResult:
        buried, model = self._exam.buried, self._model
        distance = min(buried.distance, model.ctx - RECALL_ROOM)
        self._progress(f"Reading {distance:,} tokens", 0, 1)
        question = buried.question(model.tokenizer, distance)
        cold = self._cold = ask(model, question, self._salt, MAX_LOGPROBS)
        self._progress(f"Reading {distance:,} tokens", 1, 1)
        detail = f"a fact {distance:,} tokens back"
        if distance < buried.distance:
            detail += ", which is all that --ctx allows"
        return CheckResult(
            "recall", _status(cold.right), detail + ("" if cold.right else _miss(cold))
        )

    def _cache(self) -> CheckResult:
        if self._model.placement.cache_bytes is None:
            return CheckResult("cache", "skipped", "the prefix cache is off")
        if not (cold := self._cold) or not cold.tokens:
            return CheckResult("cache", "skipped", "the cold run gave no reply")
        cached = ask(self._model, cold.question, self._salt, MAX_LOGPROBS)
        if not cached.cached_tokens:
            return CheckResult("cache", "skipped", "the prefix cache had no room for the prompt")
        detail = f"resumed at token {cached.cached_tokens:,}"
        if cold.right and not cached.right:
            return CheckResult("cache", "FAULT", detail + _miss(cached), blames_engine=True)
        if not cached.tokens:
            return CheckResult("cache", "skipped", "the cached run gave no reply")
        gap = logprob_gap(cold, cached)
        detail += f", log-probabilities {gap:.3f} from the cold run's"
        close = gap <= self._exam.max_logprob_gap
        return CheckResult("cache", _status(close), detail, blames_engine=True)

    def _chunks(self) -> CheckResult:
        large = min(len(self._probe), self._model.placement.capacity.chunk)
        small = min(SMALL_STEP, max(large // 2, 1))
        for size in (large, small):
            self._logits[size] = Logits.of(self._model.logits(self._probe, size))
        found = Agreement.between(self._logits[small], self._logits[large])
        detail = f"steps of {small} against steps of {large}, {found}"
        return CheckResult("chunks", _status(found.close), detail, blames_engine=True)

    def _against_reference(self) -> list[CheckResult]:
        checkpoint, placement = self._checkpoint, self._model.placement
        if not checkpoint.holds(range(checkpoint.config.layers), embedding=True, head=True):
            return _without_reference("the reference needs every layer in this node's files")
        try:
            expected, peak = run_reference(checkpoint, placement, self._probe, self._progress)
        except (DeviceError, RuntimeError) as error:  # a GPU that has faulted fails this too
            return _without_reference(f"the reference failed: {error!s:.200}")
        return [self._kernels(expected), self._headroom(peak)]

    def _kernels(self, expected: Logits) -> CheckResult:
        if not self._logits:
            return CheckResult("kernels", "skipped", "the model gave no logits")
        found = {size: Agreement.between(each, expected) for size, each in self._logits.items()}
        size = max(found, key=lambda size: (not found[size].close, found[size].median))
        detail = f"steps of {size} against the reference, {found[size]}"
        return CheckResult("kernels", _status(found[size].close), detail, blames_engine=True)

    def _headroom(self, peak: Peak) -> CheckResult:
        share = peak.value / F16_MAX
        detail = f"the largest activation is {peak.value:.4g}, {share:.2%} of the limit"
        uses_f16 = any(BACKENDS[s.backend].input_bytes == 2 for s in self._model.placement.stages)
        return CheckResult("f16", _status(share <= 1 or not uses_f16), f"{detail}, at {peak.place}")


def _expert_order(checkpoint: Checkpoint) -> CheckResult:
    found = ExpertOrder.of(checkpoint)
    if found.swapped:
        pairs = ", and of ".join(f"layers {a} and {b}" for a, b in found.swapped)
        return CheckResult("experts", "FAULT", f"the routed experts of {pairs} seem to be swapped")
    detail = f"those of {found.in_place} of {found.layers} layers are clearly in place"
    return CheckResult("experts", "ok" if found.in_place else "skipped", detail)


def _without_reference(cause: str) -> list[CheckResult]:
    return [CheckResult(name, "skipped", cause) for name in ("kernels", "f16")]


def _guarded(name: str, check: Callable[[], CheckResult]) -> CheckResult:
    """Run a check. A request that fails is a fault, and belongs in the report."""
    try:
        return check()
    except EngineError as error:
        return CheckResult(name, "FAULT", str(error))


def _status(passed: bool) -> Status:
    return "ok" if passed else "FAULT"


def _miss(attempt: Attempt) -> str:
    unfinished = "" if attempt.ended else " and no end"
    return f"; expected {attempt.question.answer!r}, got {attempt.text[:60]!r}{unfinished}"
