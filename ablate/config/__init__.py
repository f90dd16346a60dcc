"""Overrides in, validated jobs out. OmegaConf objects go no further."""
