"""Fits packed layers again, to the outputs of their float originals."""
