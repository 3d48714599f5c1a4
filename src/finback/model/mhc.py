"""The mHC copies of the hidden states, as they pass through one sub-layer after another.

With manifold-constrained hyper-connections (mHC), a token carries `hc_mult` copies of its hidden
state. `hc_pre` mixes them into a sub-layer's input. The sub-layer's output is left in the
`Residual`, and the next `hc_pre`, or a last `hc_post`, mixes it back into the copies, by weights
that `hc_mixing` finds while the sub-layer runs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from finback.model.ranks import Ranks
from finback.ops.interface import Ops
from finback.ops.operands import HyperConnection, Residual

Sublayer = Callable[[Tensor], Tensor | tuple[Tensor, ...]]
"""Maps an input [T, D] to its output f32 [T, D], or to parts of that as `Residual.outputs`."""


@dataclass
class Mhc:
    """One step's mHC copies. It alone holds the residual, so each output is freed once used."""

    ops: Ops
    ranks: Ranks
    residual: Residual

    def read(self, hc: HyperConnection) -> Tensor:
        """Mix the copies into a sub-layer's input, [T, D]."""
        x, self.residual = self.ops.hc_pre(self.residual, hc)
        return x

    def through(self, hc: HyperConnection, sublayer: Sublayer) -> None:
        """Run a sub-layer inside its hyper-connection."""
        ops, x = self.ops, self.read(hc)
        y, mixed = ops.fork_join(partial(sublayer, x), partial(ops.hc_mixing, self.residual, hc))
        outputs = y if isinstance(y, tuple) else (y[:, None],)
        self.residual = replace(mixed, outputs=self.ranks.all_reduce(ops, outputs))

    def settle(self) -> Tensor:
        """Mix in any pending output -> f32 [T, hc_mult, D]. As at a cut, no bits change."""
        self.residual = Residual(self.ops.hc_post(self.residual), pre=self.residual.pre)
        return self.residual.hidden
