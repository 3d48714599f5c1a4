"""What a name on the hub stands for: the short names of the published files, or REPO[:PATTERN]."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::(.+))?", re.ASCII)
_UNSLOTH_V41 = "unsloth/DeepSeek-V4.1-Flash-1017-GGUF"


@dataclass(frozen=True)
class RepoPattern:
    """A repository on the hub, and a pattern that chooses one of its models."""

    repo: str
    pattern: str = ""  # chooses among the repository's models


@dataclass(frozen=True)
class Published:
    """A model that `finback pull` knows by a short name."""

    source: RepoPattern
    nbytes: int  # of the weights' files
    summary: str


def _antirez(middle: str) -> RepoPattern:
    return RepoPattern("antirez/deepseek-v4-gguf", f"DeepSeek-V4-Flash-{middle}.gguf")


def _unsloth(quant: str) -> RepoPattern:
    return RepoPattern("unsloth/DeepSeek-V4-Flash-0731-GGUF", f"*UD-{quant}-*-of-*.gguf")


def _antirez_v41(ending: str) -> RepoPattern:
    return RepoPattern(
        "antirez/deepseek-v4.1-flash-gguf", f"DeepSeek-V4.1-Flash-1017-{ending}.gguf"
    )


def _unsloth_v41(quant: str) -> RepoPattern:
    return RepoPattern(_UNSLOTH_V41, f"*UD-{quant}-*-of-*.gguf")


def _ista(quant: str) -> RepoPattern:
    return RepoPattern(
        "ISTA-DASLab/DeepSeek-V4.1-Flash-1017-GSQ-RCO-GGUF", f"*RCO-{quant}-*-of-*.gguf"
    )


_Q2 = "IQ2XXS-w2Q2K-AProjQ8-SExpQ8-OutQ8-chat-v2-imatrix"
_Q2_Q4 = "Layers37-42Q4KExperts-OtherExpertLayersIQ2XXSGateUp-Q2KDown-AProjQ8-SExpQ8-OutQ8"
_DENSE = "F16HC-F16Compressor-F16Indexer-Q8Attn-Q8Shared-Q8Out"

MODELS: Mapping[str, Published] = {
    "q2": Published(_antirez(f"{_Q2}-0731"), 86_720_111_488, "antirez: 2-bit experts"),
    "q2-preview": Published(_antirez(_Q2), 86_720_111_488, "q2 of the preview checkpoint"),
    "ud-iq2-xxs": Published(_unsloth("IQ2_XXS"), 90_860_736_928, "unsloth: 2- and 3-bit experts"),
    "q2-q4": Published(
        _antirez(f"{_Q2_Q4}-chat-v2-imatrix-fixed-0731"),
        97_591_747_456,
        "antirez: q2 with six layers at 4 bits",
    ),
    "ud-iq3-xxs": Published(_unsloth("IQ3_XXS"), 104_207_848_032, "unsloth: more 3-bit experts"),
    "mxfp4": Published(
        _antirez(f"MXFP4Experts-{_DENSE}-chat-v2-mxfp4-0731"),
        155_976_458_848,
        "antirez: the experts as released",
    ),
    "bartowski": Published(
        RepoPattern("bartowski/DeepSeek-V4-Flash-0731-GGUF", "*MXFP4*-of-*.gguf"),
        156_380_000_000,
        "as llama.cpp converts it",
    ),
    "q4": Published(
        _antirez(f"Q4KExperts-{_DENSE}-chat-v2-imatrix-0731"),
        164_633_502_592,
        "antirez: Q4_K experts",
    ),
    "official": Published(
        RepoPattern("deepseek-ai/DeepSeek-V4-Flash-0731"), 166_878_536_440, "DeepSeek's safetensors"
    ),
    "v41-gsq-iq1-m": Published(_ista("IQ1_M"), 231_600_000_000, "V4.1, ISTA: 1- and 2-bit experts"),
    "v41-ud-iq1-s": Published(
        _unsloth_v41("IQ1_S"), 232_979_608_420, "V4.1, unsloth: 1-bit experts"
    ),
    "v41-gsq-iq2-xxs": Published(_ista("IQ2_XXS"), 248_834_257_920, "V4.1, ISTA: 2-bit experts"),
    "v41-ud-iq1-m": Published(
        _unsloth_v41("IQ1_M"), 250_404_346_724, "V4.1, unsloth: 1- and 2-bit experts"
    ),
    "v41-gsq-iq2-xs": Published(
        _ista("IQ2_XS"), 265_800_000_000, "V4.1, ISTA: 2- and 3-bit experts"
    ),
    "v41-ud-iq2-xxs": Published(
        _unsloth_v41("IQ2_XXS"), 300_475_464_795, "V4.1, unsloth: 2-bit experts"
    ),
    "v41-ud-q2-k-xl": Published(
        _unsloth_v41("Q2_K_XL"), 334_793_544_836, "V4.1, unsloth: 2- to 4-bit experts"
    ),
    "v41-q2": Published(
        _antirez_v41("IQ2_XXS-Q2_K-imatrix"), 365_713_686_528, "V4.1, antirez: 2-bit experts"
    ),
    "v41-ud-iq3-xxs": Published(
        _unsloth_v41("IQ3_XXS"), 394_736_596_867, "V4.1, unsloth: 3-bit experts"
    ),
    "v41-mxfp4": Published(
        _antirez_v41("MXFP4-experts-*-of-*"),
        501_609_136_128,
        "V4.1, antirez: the experts as released",
    ),
    "v41-official": Published(
        RepoPattern("deepseek-ai/DeepSeek-V4.1-Flash-1017"),
        510_286_023_000,
        "V4.1, DeepSeek's safetensors",
    ),
}

DRAFTERS: Mapping[str, Published] = {
    "dspark": Published(_antirez("DSpark-support-0731"), 5_989_114_272, "DSpark drafter"),
    "mtp": Published(_antirez("MTP-Q4K-Q8_0-F32"), 3_807_602_400, "MTP drafter, for q2-preview"),
    "v41-dspark": Published(
        RepoPattern(_UNSLOTH_V41, "dspark-DeepSeek-V4.1-Flash-1017-Q8_0.gguf"),
        7_976_914_240,
        "V4.1's DSpark drafter",
    ),
}


def short_name(name: str) -> str:
    """Spell a name as the keys of `MODELS` and `DRAFTERS` are."""
    return name.lower().replace("_", "-")


def parse_name(name: str) -> RepoPattern | None:
    """Return the source that a short name or REPO[:PATTERN] stands for, or None for other text."""
    if published := {**MODELS, **DRAFTERS}.get(short_name(name)):
        return published.source
    match = _REPOSITORY.fullmatch(name)
    return RepoPattern(match[1], match[2] or "") if match else None
