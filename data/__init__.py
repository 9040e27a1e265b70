"""Data sets, readers, encoding and splits. Depends on no other part of bpfis."""
