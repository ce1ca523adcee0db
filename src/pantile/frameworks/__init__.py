"""The adapters to the libraries that own tensors. `runtime.frameworks` imports each with its first tensor."""
