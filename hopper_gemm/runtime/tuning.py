def lookup(problem, card): return None
