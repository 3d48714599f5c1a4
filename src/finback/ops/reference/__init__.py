"""Every op in plain f32 torch: the specification that other backends are tested against.

Shapes use T for the tokens of a step (or of a `Run`), D for `hidden_size`, and N for KV entries.
"""
