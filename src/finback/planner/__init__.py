"""Decides where a model runs and at what sizes, from its header alone.

`preflight.place` is the way in. It probes the machine (`finback.hardware`), checks the install
(`finback.doctor`) and plans. Everything else here is a pure function of the facts that it is given.

    options.py        What the user may decide, checked once.
    option_parsers.py The parsers that those options name.
    preflight.py      Probes, plans and checks, before any weights load.
    plan.py           One node's `Placement`: its devices, its cut and its expert offload.
    cuts.py           The ways to cut the layers into pipeline-parallel stages.
    tensor_split.py   Groups devices into the ranks of tensor-parallel stages.
    cluster.py        Several nodes: each one's layers, and sizes that all of them can hold.
    layer_counts.py   The number of layers for each node that gives a token the least time.
    survivors.py      A cluster's plan again, over the nodes that a running cluster has left.
    layer_ranges.py   Parses `--layers`, and finds the layers that no node has.
    memory/
      budgets.py      What each device and the host may spend.
      demand.py       What stages need on a device, and how many experts must be offloaded.
      capacity.py     The context, the chunk, the slots and the KV cache's pages that fit.
      pool.py         The pages that spare memory adds to the KV cache.
      pinning.py      The host memory that is pinned for offloaded experts.
      engram.py       The host memory for Engram's tables, or for a cache of their rows.
      prefix_cache.py The host memory that the prefix cache gets.
    report/           The plan's table, its reasons, its estimated speeds and what would raise them.

The bytes that a stage takes are not computed here, but in `finback.stage.footprint`.
"""
