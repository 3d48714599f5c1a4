"""`rope_scaling` in a `config.json` is read as it was meant, or refused."""

import pytest

from finback.core.errors import ModelFileError
from finback.weights.safetensors.config import translate

STRETCH = {"factor": 16, "original_max_position_embeddings": 65536}
YARN = STRETCH | {"beta_fast": 32, "beta_slow": 1}


def read(**settings):
    return translate({"model_type": "deepseek_v4", **settings}).metadata


@pytest.mark.parametrize("kind", [{}, {"type": None}, {"rope_type": None, "type": "yarn"}])
def test_settings_that_only_yarn_has_need_no_type(kind):
    assert read(rope_scaling=YARN | kind) == read(rope_scaling=YARN | {"type": "yarn"})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rope_scaling": STRETCH}, "rope_scaling has no type"),
        ({"rope_parameters": {"compress": STRETCH}}, r"rope_parameters\.compress has no type"),
        ({"rope_parameters": {"main": YARN, "compress": YARN}}, r"main\.rope_type is 'yarn'"),
        ({"rope_scaling": YARN | {"type": "yarn", "rope_type": "default"}}, "agree"),
        ({"rope_scaling": YARN, "rope_parameters": {"rope_type": "default"}}, "agree"),
    ],
)
def test_scaling_with_two_readings_is_refused(settings, cause):
    with pytest.raises(ModelFileError, match=cause):
        read(**settings)
