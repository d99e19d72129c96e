"""Real traffic: seeded sessions of four kinds that arrive over time, played to each peer in turn."""
