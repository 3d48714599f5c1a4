"""Tensor parallelism: one stage on several devices, with a process, or *rank*, for each.

Every rank is a `LocalStage` with a shard of the weights and a whole copy of the KV cache. Rank 0,
the *leader*, is in the pipeline's own process. It tells the *followers* of each thing that it is
about to launch, so that all ranks enter the same collectives in the same order.

| Module | Owns |
|---|---|
| `leader.py` | The stage that the pipeline sees |
| `follower.py` | The program of every other rank |
| `supervisor.py` | The followers' processes, and noticing that one has died or is frozen |
| `watchdog.py` | Noticing that a step hangs |
| `commands.py` | What the leader and a follower tell each other |
| `exchange.py`, `selftest.py` | The collectives, over NCCL, RCCL or Gloo, and their check |
"""
