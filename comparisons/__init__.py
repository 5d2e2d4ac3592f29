"""Studies that measure pmfield against exact answers, NUTS, the paper and its peers."""
