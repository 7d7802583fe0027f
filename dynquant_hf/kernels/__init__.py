"""Operations on packed weights, and the backends that run them."""
