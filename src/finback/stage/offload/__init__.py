"""Expert offload: MoE experts that do not fit on the GPU stay in host memory until they are used.

`cache` owns a stage's hot and cold experts, `layer` decides when to fetch them, and `source` says
where they come from. `footprint` and `tiers` divide the GPU's and the host's memory, for the
planner too. The kernels are in `ops.triton.residency` and `transfers`; see `docs/offload.md`.
"""
