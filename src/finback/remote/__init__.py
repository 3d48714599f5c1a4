"""Pipeline parallel across processes: a coordinator with the engine, and a link to each worker.

A worker connects and is admitted (`handshake`, `registry`), is told its layers, and then answers
each step with hidden states or tokens (`link`, `steps`). Workers never talk to each other.
"""
