"""`./spout bench`: Spout beside its peers, over loopback."""
