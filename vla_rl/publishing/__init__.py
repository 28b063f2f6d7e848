"""`vla-rl publish`: a model that loads on any machine, with a card that says how it was made and how it did."""
