"""A *stage* is a range of layers on one device, with everything that it needs to run.

The engine calls `Stage.step` (`interface.py`), and the step goes through these files:

1. `watched.py` checks that the model's files are unchanged, if steps read them.
2. `pipeline/pipeline.py`, which `assemble.py` builds even for one GPU, queues it for each lane.
3. `pipeline/lane_stages.py` calls `LocalStage.launch` (`local.py`) on the lane's thread.
4. `runner/model_runner.py` replays a CUDA graph, or runs `model/forward.py` kernel by kernel.
5. `runner/results.py` copies the sampled tokens to the host, for `StepFuture.wait` to return.

`loading/` reads a stage's weights, `offload/` keeps cold experts in host memory, and
`kv_transfer/` moves the KV cache for the prefix cache. `tensor_parallel/` spreads one stage over
several devices, and `engram/` holds V4.1's tables on the host.
"""
