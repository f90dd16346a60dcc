# ELU with the self-normalising constants.
kind: selu
