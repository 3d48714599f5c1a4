"""A packer and a decoder for each weight format. `tiles.py` describes the layout.

A packer takes, for each of some units: `row`, the file's row as u16; `unit`, its number in that
row; its tile's `body` and the matrix's `headers`, as u32; `tile`; `thread`, 0 to 31 within the
warp; and `half`, which is 0 for the thread's row g and 1 for its row g + 8.

A decoder loads nothing but its `table`, so that a kernel can issue every load early. It takes, for
each thread: `loaded`, its quads and then its single words of the body; `extras`, the words that
the format's `load_extras` gave; and `tile`, `thread` and `half`. It returns that half's unit.

A float format's unit is 16 f16 pairs. An integer format's is exact, and has five parts:

- `codes`: 8 words of four int8 each.
- `factor`: f32.
- `scales`: an i32 for each 16 codes, or () if both are 1.
- `minima`: a word whose two low bytes are each 16 codes' minimum, and an f32 factor for those; or
  () if there are none.
- `palette`: (), or if the codes have at most four magnitudes, a quicker way to f16. That is a word
  of those magnitudes, and for each four codes a selector. Its nibbles hold their magnitudes'
  places, plus 4 for a negative code.

A weight is factor * scale * code + its minimum * the minima's factor.
"""
