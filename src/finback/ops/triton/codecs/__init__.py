"""A packer and an unpacker (dequantiser) for each weight format. `tiles.py` describes the layout.

A packer takes, for each of some units: `row`, the file's row as u16; `unit`, its number in that
row; its tile's `body` and the matrix's `headers`, as u32; `tile`; `thread`, 0 to 31 within the
warp; and `half`, which is 0 for the thread's row g and 1 for its row g + 8.

An unpacker takes, for each thread: `loaded`, its pieces and then its single words of the body;
`body`, `headers`, `tile` and `thread`, to load the rest; and its `table` from the codebook. It
returns 32 f16 pairs: 16 of row g, then 16 of row g + 8. It loads only whole words.
"""
