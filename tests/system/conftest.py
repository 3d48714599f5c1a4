import pytest

pytest.register_assert_rewrite("support.game", "support.game_parts")
