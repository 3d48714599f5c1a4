"""A *stage* is a range of layers on one device, with everything that it needs to run.

`interface.py` is what the engine sees. `local.py` is a stage in this process: it reads its weights
with `loading/`, and steps through `runner/`. `pipeline/` puts stages in a row, `offload/` keeps
cold experts in host memory, and `kv_transfer/` moves the KV cache for the prefix cache.
"""
