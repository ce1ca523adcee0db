"""Loads quantised checkpoints onto the kernels, through transformers' quantiser interface.

`configs` reads a quantization_config into `schemes`, which know each format's tensors. `checkpoints` finds which of
them make each module's `matrices`, `modules` holds those, and `quantizer` does all this inside `from_pretrained`.
"""
