"""Refits packed layers to the outputs of their float originals."""
