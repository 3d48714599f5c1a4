"""Every op in plain f32 torch: the definition that other backends are tested against."""
