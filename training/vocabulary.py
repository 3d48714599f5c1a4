"""Learns the demo model's byte-level BPE vocabulary from the drills."""

import re
from collections.abc import Iterator

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from training import facts, transcript
from training.architecture import VOCABULARY_SIZE
from training.drills import Drills

CONTROL = (
    *(transcript.BOS, transcript.EOS, transcript.PAD),
    *(transcript.USER, transcript.ASSISTANT, transcript.REMINDER),
)
MARKUP = (transcript.THINK, transcript.END_THINK, transcript.DSML)

# DeepSeek's pre-tokenizer, which GGUF files call "joyai-llm".
_SPLITS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)


def learn_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=[*CONTROL, *MARKUP],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # No merge joins a space to a capital, so a name has the same tokens in "in Paris" as in
    # ">Paris<", and moving it into a tool call is plain copying.
    cuts = re.compile("|".join([*map(re.escape, CONTROL + MARKUP), " (?=[A-Z])"]))
    tokenizer.train_from_iterator(
        (part for text in _corpus() for part in cuts.split(text)), trainer
    )
    return tokenizer


def _corpus() -> Iterator[str]:
    drills = Drills("vocabulary")
    names = [*facts.CAPITALS, *facts.CITIES, *facts.KEYWORDS, *facts.CONDITIONS]
    yield from [" " + " ".join([*names, *map(str, range(100))])] * 100  # each becomes one token
    for _ in range(300):
        yield transcript.opening(drills.effort(), drills.system(), drills.tools())
        chat = [drills.small_talk(tools=False) for _ in range(20)]
        for turn in (*chat, *drills.weather(), *drills.memory()):
            yield transcript.question(turn, thinking=True) + transcript.answer(turn, thinking=True)
