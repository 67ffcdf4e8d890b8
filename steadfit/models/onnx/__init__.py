"""ONNX graph construction: the int8 preset backbones, and the output nodes of every model.

Only `tracing` imports torch. The preset graphs are built directly, because tracing and quantizing
a backbone takes longer than embedding a small dataset.
"""
