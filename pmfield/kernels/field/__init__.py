"""The Markov chain prior of a field, and the O(G) solver for its saddle."""
