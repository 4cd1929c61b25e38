"""Running sums and moments, and the normalisers that are made of them."""
