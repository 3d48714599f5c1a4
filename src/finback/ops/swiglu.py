"""The exponential in an expert's SwiGLU, which a GPU and the CPU share for equal bits."""

# 2**x for |x| <= 1/2, from the lowest power up. These are the Cephes library's figures.
EXP2_TERMS = (
    1.0,
    6.931472028550421e-1,
    2.402264791363012e-1,
    5.550332471162809e-2,
    9.618437357674640e-3,
    1.339887440266574e-3,
    1.535336188319500e-4,
)
