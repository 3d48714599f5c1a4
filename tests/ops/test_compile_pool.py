"""A kernel that Triton's front end refuses only once is compiled, and a wrong one is not."""

from unittest import mock

import pytest
import triton

from finback.ops.triton.launcher import CompilePool


def test_only_an_error_that_comes_again_is_raised():
    refusal = triton.CompilationError(None, None, "refused")
    compile_kernel = mock.Mock(side_effect=[refusal, "kernel", refusal, refusal, OSError, "unused"])
    with CompilePool(1) as pool:
        assert pool.submit(compile_kernel).result() == "kernel"
        for error in (triton.CompilationError, OSError):
            with pytest.raises(error):
                pool.submit(compile_kernel).result()
    assert compile_kernel.call_count == 5
