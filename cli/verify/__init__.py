"""`eagle3-mla verify`: reading all that is stored, and repairing what can be."""
