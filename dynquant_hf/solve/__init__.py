"""From float weights to packed ones. Tensors in, tensors out."""
