"""Model files: reading them, checking them and writing synthetic ones. Imports no torch.

`checkpoint.py` opens a model. It reads the headers through `containers.py`, which chooses `gguf/`
or `safetensors/`, and checks the tensors against `schema.py`. `tensors.py` then reads a tensor's
bytes in one of the `formats.py` that kernels take, through `convert/` if the file has another.
`drafters/` opens the draft models of speculative decoding, `hub/` downloads models, and `synth/`
writes random ones.
"""
